"""Generated points: the circle, peaks, the Swiss roll, and a function's graph."""

from contextlib import suppress

import numpy as np
import torch

from relode.data import generated
from relode.data.options import SampleOptions
from relode.data.samples import Samples
from relode.data.sets import DataSet
from relode.errors import SolveError
from relode.figures import flows
from relode.figures.style import Figures
from relode.keys import Flat
from relode.models.predictors import TablePredictor
from relode.models.resnet import OdeBlock, ResNet
from relode.relu.checks import checked_interval
from relode.relu.targets import evaluate
from relode.relu.tents import UNIT
from relode.training.tasks.networks import Networks, Preset
from relode.training.tasks.supervised import SupervisedTask

USUAL_POINTS, TEST_POINTS, VALIDATION_POINTS, DRAWN_POINTS, GRID = 1000, 4000, 2000, 2000, 160
PRESETS = {
    "circle": Preset((3,), steps=64, horizon=2.0, decay=1e-4, effort=(150, 0.04)),
    "peaks": Preset((6,), steps=256, horizon=2.5, decay=3e-5, pieces=4, effort=(300, 0.02)),
    "swiss_roll": Preset((6,), steps=128, decay=3e-5, effort=(300, 0.03)),
    "values": Preset((6,), steps=32, horizon=2.5, decay=1e-7, pieces=4, effort=(300, 0.02)),
}


def points_set(data: SampleOptions, seed: int) -> DataSet:
    def graph(count: int, rng: np.random.Generator) -> Samples:
        points = rng.uniform(*checked_interval(data.interval or UNIT), (count, 1))
        return Samples(points, evaluate(data.coefficients or data.function or "square", points))

    count, streams, classes = data.points or USUAL_POINTS, np.random.default_rng(seed).spawn(3), None
    if data.kind == "swiss_roll":
        along, classes = np.linspace(0, 1, count), ["inner", "outer"]
        parts = along[::2], along[1::2], streams[2].random(VALIDATION_POINTS // 2)
        train, test, validation = map(generated.swiss_roll, parts)
    else:
        draw = {"circle": generated.circle, "peaks": generated.peaks_bands}.get(data.kind, graph)
        draw = generated.peaks_values if data.task == "regression" else draw
        train, test, validation = map(draw, (count, TEST_POINTS, VALIDATION_POINTS), streams)
        if train.targets.ndim == 1:
            bands = [f"band {index + 1}" for index in range(generated.PEAKS_BANDS)]
            classes = ["inner", "outer"] if data.kind == "circle" else bands
    inputs = ["x", "y"][: train.inputs.shape[1]]
    spec = {"inputs": inputs, "categories": [None] * len(inputs), "gaps": [], "dates": []}
    spec |= {"targets": ["class" if classes else "value"], "classes": classes}
    settings: Flat = {"data.points": count}
    if data.kind == "peaks":
        settings["data.task"] = "classification"
    if data.kind == "function":
        settings |= {"data.interval": list(UNIT), "data.function": None if data.coefficients else "square"}
    return DataSet(spec=spec, train=train, test=test, validation=validation, settings=settings)


class PointsTask(SupervisedTask):
    def __init__(self, networks: Networks, data: SampleOptions) -> None:
        super().__init__(networks, data.batch_size)
        points = points_set(data, self.training.seed)
        self.prepare(TablePredictor, points, PRESETS[data.kind if points.spec["classes"] else "values"])

    def drawn(self) -> tuple[np.ndarray, np.ndarray, list[str]]:
        """The training points that figures show, their labels, and the classes."""
        points, labels = (values[:DRAWN_POINTS].cpu().numpy() for values in self.train)
        return points, labels, self.model.classes or []

    def regions(self) -> flows.Regions:
        points = self.drawn()[0]
        extent = 1.1 * np.column_stack([points.min(0), points.max(0)])
        grid = torch.cartesian_prod(*(torch.linspace(low, high, GRID) for low, high in extent)).to(
            self.train[0]
        )
        classes = self.model.in_chunks(grid).argmax(1).view(GRID, GRID).T
        return flows.Regions(classes.cpu().numpy(), tuple(extent.flat))

    def views(self) -> dict[str, flows.Regions]:
        """The decision regions, and if the net is an ODE also under a much finer solver."""
        views, integrator = {"as trained": self.regions()}, self.model.integrator
        if integrator and self.networks.is_ode:
            with integrator.using(solver=integrator.refined()), suppress(SolveError):  # `score` has said so
                views["finer solver"] = self.regions()
        return views

    def figures(self) -> Figures:
        figures, model = super().figures(), self.model
        if model.classes is None:
            return figures
        points, labels, classes = self.drawn()
        figures["features"] = flows.features(points, labels, classes)
        figures["decision_regions"] = flows.decision_regions(self.regions(), points, labels, classes)
        if not isinstance(model.network, ResNet):
            return figures
        *layers, last, read_out = model.network.layers
        before = torch.nn.Sequential(*layers)(model.scaled(self.tensor(points)))
        plane = [weight.detach().cpu().numpy() for weight in read_out.parameters()]
        figures["transformed"] = flows.transformed(last(before).cpu().numpy(), labels, classes, *plane)
        if isinstance(last, OdeBlock):
            some = np.linspace(0, len(points) - 1, 120).astype(int)
            figures["paths"] = flows.paths(last.path(before[some]).cpu().numpy(), labels[some], classes)
        return figures
