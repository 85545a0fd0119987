"""What classification, regression and segmentation share: their stages, scores and figures."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from relode.data.sets import DataSet
from relode.figures import learning
from relode.figures.style import Figures
from relode.keys import Flat
from relode.models.base import Model
from relode.models.predictors import Predictor
from relode.models.refinement import Metrics, refined
from relode.models.resnet import ResNet, prolong
from relode.ode.integrator import uncounted
from relode.ode.solvers import FixedStep
from relode.optim.criteria import CrossEntropy, SquaredError
from relode.optim.fit import Fit
from relode.optim.objective import Batch, trainable
from relode.optim.penalty import Penalty
from relode.optim.stages.stage import Stage, Stages
from relode.training.ddp import check_independent
from relode.training.scores import confusion, scores
from relode.training.task import Predictions, Task, joined
from relode.training.tasks.kinetic import KineticFit, mean_energy
from relode.training.tasks.networks import EFFORT, FIRST_ORDER_EFFORT, Networks, Preset
from relode.training.tasks.resnet_figures import inside

# Of the targets' deviation: a finer solver that changes the error by less has changed nothing.
NEGLIGIBLE = 0.01
TRIAL_SAMPLES = 8  # on which a user's module is tried for whether they affect one another


class SupervisedTask(Task):
    """A subclass reads its data, and then calls `prepare`."""

    model: Predictor

    def __init__(self, networks: Networks, batch_size: int | None = None) -> None:
        super().__init__(networks.training)
        self.networks, self.batch_size, self.stage_count = networks, batch_size, networks.levels
        self.held_out: dict[str, list[Tensor]] = {}  # "val" and "test", which training never sees

    def prepare(self, kind: type[Predictor], data: DataSet, preset: Preset) -> None:
        self.notes += data.notes
        self.data_hash, self.data_settings = data.digest(), data.settings
        self.train = [self.tensor(values) for values in data.train]
        for part, samples in {"val": data.validation, "test": data.test}.items():
            if samples is not None and len(samples.inputs):
                self.held_out[part] = [self.tensor(values) for values in samples]
        self.batch_size = self.batch_size or preset.batch_size
        self.validates = self.validates or "val" in self.held_out
        self.model = self.networks.begin(kind, data.spec, self.train, preset, self.batch_size, data.is_split)
        self.preset, chosen = self.networks.preset, self.networks.options
        self.decay = self.preset.decay if chosen.decay is None else chosen.decay
        self.smoothness = self.preset.smoothness if chosen.smoothness is None else chosen.smoothness

    def stages(self) -> Stages:
        levels = self.networks.levels
        for level in range(levels):
            if level:
                coarse, self.model = self.model, self.networks.build(level)
                prolong(coarse, self.model)
            stage = self.stage(
                f"level {level + 1} of {levels}" if levels > 1 else "training", self.objective()
            )
            if levels > 1:
                stage.watch = self._depth
                # A finer level starts near its answer, and each of its steps costs twice as much.
                stage.steps = max(stage.steps >> level, stage.steps // 10, 1)
            yield stage

    def optimizer(self) -> str:
        finest = self.networks.build() if self.networks.levels > 1 else self.model
        return self._optimizer_for(self.fit(finest, self.decay))

    def settings(self) -> Flat:
        penalties = {"model.decay": self.decay, "model.smoothness": self.smoothness}
        penalties |= {"model.kinetic": 0.0} if self.networks.is_ode else {}
        data = {"data.batch_size": self.batch_size or len(self.train[0])}
        return self.networks.settings(self.model) | penalties | data | self.data_settings

    def check_shareable(self) -> None:
        if self.networks.is_own or self.networks.ode.field.custom:
            inputs = self.train[0][:: max(len(self.train[0]) // TRIAL_SAMPLES, 1)][:TRIAL_SAMPLES]
            check_independent(self.model.network, self.model.scaled(inputs), self.model.integrator)

    def stage(self, name: str, objective: Fit) -> Stage:
        optimizer = self._optimizer_for(objective)
        steps, tolerance = (
            self.preset.effort if optimizer == "gauss_newton" else EFFORT.get(optimizer, FIRST_ORDER_EFFORT)
        )
        if objective.batches > 1 or self.preset.is_minibatch:
            steps = self.preset.epochs * objective.batches
        return Stage(name, objective, optimizer, steps, self.preset.lr, tolerance=tolerance, goal=1e-14)

    def objective(self) -> Fit:
        return self.fit(self.model, self.decay)

    def objective_on(self, count: int) -> Fit:
        """The loss on a few rows from all over the training data."""
        return self.fit(self.model, 0.0, torch.linspace(0, len(self.train[0]) - 1, count).long().unique())

    def fit(self, model: Predictor, decay: float, rows: Any = slice(None)) -> Fit:
        """The loss on some of the training rows."""
        batch = model.scaled_batch(*(values[rows] for values in self.train))
        criterion = CrossEntropy() if model.classes else SquaredError()
        penalty, seed = self._penalty(model, decay), self.training.seed
        kinetic = self.networks.options.kinetic
        kind = partial(KineticFit, kinetic=kinetic) if kinetic else Fit
        return kind(model.network, *batch, criterion, penalty, batch_size=self.batch_size, seed=seed)

    def restore(self, model: Model) -> None:
        assert isinstance(model, Predictor)
        self.model = self.networks.build(layout=model.layout)
        self.model.load_state_dict(model.state_dict())

    def batches(self, part: str) -> Iterable[Batch]:
        return self._split(self.held_out[part], self.batch_size) if part in self.held_out else []

    def scored(self, part: str) -> Iterable[Batch]:
        """The batches on which the trained model is scored: within the Trainer's limits, but for "train"."""
        if part == "train":
            return self._split(self.train, None)
        batches = list(self.batches(part))
        return batches[: self.training.batches_used(part, len(batches))]

    def evaluate(self, part: str, outputs: Tensor, targets: Tensor) -> dict[str, float]:
        model = self.model
        if model.classes:
            loss = CrossEntropy()(outputs, targets)
        else:
            deviation = model.target_deviation.view(-1, *[1] * (targets.ndim - 2))
            loss = SquaredError()(outputs / deviation, targets / deviation)
        return scores(part, outputs, targets) | {f"{part}/loss": loss.item()}

    def score(self) -> Metrics:
        parts = {
            part: self.tested if part == "test" and self.tested else self._predicted(part)
            for part in ("train", "val", "test")
        }
        self.found = found = {part: predictions for part, predictions in parts.items() if predictions}
        self.shown = shown = "test" if "test" in found else "train"
        loss = self.evaluate("train", *found["train"])["train/loss"] + float(
            self._penalty(self.model, self.decay).value()
        )
        metrics: Metrics = {"train/loss": loss}
        if kinetic := self.networks.options.kinetic:
            energy = self.energy()
            metrics |= {"train/loss": loss + kinetic * energy, "train/energy": energy}
        if self.model.is_own and self.model.integrator and self.model.integrator.backend_used:
            metrics["backend"] = self.model.integrator.backend_used
        for part, predictions in found.items():
            metrics |= scores(part, *predictions)
        targets = found[shown][1]
        kind = "rmse" if targets.is_floating_point() else "iou" if targets.ndim > 1 else "accuracy"
        key, integrator = f"{shown}/{kind}", self.model.integrator
        if integrator and self.networks.is_ode:
            floor = NEGLIGIBLE * self.model.target_deviation.mean().item()
            metrics = refined(
                integrator,
                metrics,
                score=lambda: scores(shown, *joined(map(self.predict, self.scored(shown)))),
                keys=[key],
                floor=floor,
            )
        if kind != "iou":
            metrics[f"constant/{key}"] = level = scores(shown, self._constant(len(targets)), targets)[key]
            if metrics[key] >= level if kind == "rmse" else metrics[key] <= level:
                metrics["verdict"] = (
                    f"On the {shown} data the model is no better than always giving the same answer."
                )
        return metrics

    def energy(self) -> float:
        """The mean of ½∫‖Y′‖² dt over the training samples."""
        with uncounted(self.model.integrator):
            return mean_energy(self.model.network, [self.model.scaled(x) for x, _ in self.scored("train")])

    def figures(self) -> Figures:
        model, (outputs, targets) = self.model, (values.cpu() for values in self.found[self.shown])
        figures: Figures = {}
        if isinstance(model.network, ResNet):
            figures = inside(model.network, self.objective_on(2 if self.train[0].ndim == 4 else 8).inputs)
        if model.classes is None:
            true, predicted = (values.movedim(1, -1).flatten(0, -2).numpy() for values in (targets, outputs))
            return figures | {
                "predicted": learning.predicted_against_true(true, predicted, model.targets, self.shown)
            }
        counts = confusion(outputs.argmax(1), targets, len(model.classes)).numpy()
        return figures | {"confusion": learning.confusion_matrix(counts, model.classes, self.shown)}

    def _split(self, samples: list[Tensor], size: int | None) -> list[Batch]:
        size = size or self.model.chunk_size(samples[0])
        return list(zip(*(values.split(size) for values in samples), strict=True))

    def _predicted(self, part: str) -> Predictions | None:
        predictions = [self.predict(batch) for batch in self.scored(part)]
        return joined(predictions) if predictions else None

    def _penalty(self, model: Predictor, decay: float) -> Penalty:
        """The biases of a ResNet's lift and read-out are not penalised."""
        last = len(model.network.layers) - 1 if isinstance(model.network, ResNet) else 0
        return Penalty(
            model.network,
            decay,
            self.smoothness,
            exempt=("layers.0.bias", f"layers.{last}.bias").__contains__,
        )

    def _constant(self, count: int) -> Tensor:
        """The outputs of always giving the training data's mean, or their most frequent class."""
        known, classes = self.found["train"][1], self.model.classes
        answer = torch.bincount(known, minlength=len(classes)) if classes else known.mean(0)
        return answer.expand(count, *answer.shape)

    def _optimizer_for(self, objective: Fit) -> str:
        return self.training.choose_optimizer(self._quickest(objective), otherwise="lbfgs")

    def _quickest(self, objective: Fit) -> str:
        # A line search needs the exact gradient of the loss that it sees, which dropout and the like would spoil.
        is_inexact = self.networks.is_own or self.networks.ode.gradient.kind == "adjoint"
        if objective.batches > 1 or self.preset.is_minibatch or is_inexact:
            return "adam"
        rows = objective.targets.numel() * (len(self.model.classes) - 1 if self.model.classes else 1)
        columns = sum(map(torch.numel, trainable(objective)))
        return "gauss_newton" if rows * columns * min(rows, columns) < self.preset.most_work else "lbfgs"

    def _depth(self) -> dict[str, float]:
        solver = self.model.integrator and self.model.integrator.solver
        steps = {"level/steps": solver.steps} if isinstance(solver, FixedStep) else {}
        return {"level/nodes": self.model.layout["fields"][0]["nodes"], **steps}
