"""Generated points: the circle, peaks, the Swiss roll, and a function's graph."""

import numpy as np
import torch

from relode.config.settings import Settings
from relode.data import generated
from relode.data.samples import Samples
from relode.figures import flows
from relode.models.predictors import TablePredictor
from relode.relu.checks import checked_interval
from relode.relu.targets import evaluate
from relode.training.task import Figures
from relode.training.tasks.supervised import Preset, SupervisedTask

TEST_POINTS = 4000
PRESETS = {
    "circle": Preset((3,), decay=1e-5),
    "peaks": Preset((8,), decay=1e-6, optimizer="lbfgs"),
    "swiss_roll": Preset((4,), steps=16, horizon=8.0, decay=1e-6),
    "values": Preset((8,), decay=1e-8),
}


class PointsTask(SupervisedTask):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        data, classes = settings.data, None
        count, streams = data.points or 1000, np.random.default_rng(settings.seed).spawn(2)
        if data.kind == "swiss_roll":
            (train, test), classes = generated.swiss_roll(count), ["inner", "outer"]
        else:
            draw = {"circle": generated.circle, "peaks": generated.peaks_bands}.get(data.kind, self._graph)
            draw = generated.peaks_values if data.task == "regression" else draw
            train, test = draw(count, streams[0]), draw(TEST_POINTS, streams[1])
            if train.targets.ndim == 1:
                bands = [f"band {index + 1}" for index in range(generated.PEAKS_BANDS)]
                classes = ["inner", "outer"] if data.kind == "circle" else bands
        inputs = ["x", "y"][: train.inputs.shape[1]]
        spec = {"inputs": inputs, "categories": [None] * len(inputs), "gaps": [], "dates": []}
        spec |= {"targets": ["class" if classes else "value"], "classes": classes}  # type: ignore[dict-item]
        self.prepare(TablePredictor, spec, train, test, PRESETS[data.kind if classes else "values"])

    def _graph(self, count: int, rng: np.random.Generator) -> Samples:
        data = self.settings.data
        points = rng.uniform(*checked_interval(data.interval or (0, 1)), (count, 1))
        return Samples(points, evaluate(data.coefficients or data.function or "square", points))

    def figures(self) -> Figures:
        figures, model = super().figures(), self.model
        if model.classes is None:
            return figures
        inputs, labels = (values[:2000] for values in self.train)
        points, shown = inputs.cpu().numpy(), (labels.cpu().numpy(), model.classes)
        axes = [torch.linspace(1.1 * side.min(), 1.1 * side.max(), 160) for side in points.T]
        grid = torch.cartesian_prod(*axes).to(inputs)
        regions = model.in_chunks(grid).argmax(1).view(160, 160).T.cpu().numpy()
        figures["features"] = flows.features(points, *shown)
        figures["decision_regions"] = flows.decision_regions(
            axes[0].numpy(), axes[1].numpy(), regions, points, *shown
        )
        *layers, last, read_out = model.network.layers
        before = torch.nn.Sequential(*layers)(model.scaled(inputs))
        plane = read_out.weight.detach().cpu().numpy(), read_out.bias.detach().cpu().numpy()
        figures["transformed"] = flows.transformed(last(before).cpu().numpy(), *shown, *plane)
        if hasattr(last, "path"):
            some = np.linspace(0, len(points) - 1, 120).astype(int)
            paths = last.path(before[some]).cpu().numpy()
            figures["paths"] = flows.paths(paths, shown[0][some], model.classes)
        return figures
