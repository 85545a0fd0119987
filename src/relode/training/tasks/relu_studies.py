"""The experiments on ReLU nets. Each is a run of one model that also draws it among its relatives."""

from typing import Any

import numpy as np
import torch
from torch import nn

from relode.config.settings import Settings
from relode.errors import InputError
from relode.figures import relu
from relode.relu.checks import checked_count
from relode.relu.measure import dead_units, errors_at, measure, sample
from relode.relu.products import parabola
from relode.relu.targets import evaluate
from relode.relu.tents import takagi_net
from relode.training.stage import Stages
from relode.training.task import Figures, Metrics
from relode.training.tasks.constructed import ConstructedTask
from relode.training.tasks.function import DRAWN_POINTS
from relode.training.tasks.width3 import Trainee, Width3Task

DENOMINATORS = (1.5, 1.7, 2.0, 2.5, 3.0, 4.0, 7.0)
SEEDS = 3


def _checked(settings: Settings, *models: str) -> Settings:
    if settings.model.kind not in models:
        raise InputError(
            f"The study {settings.study} takes model={' or '.join(models)}, not model={settings.model.kind}."
        )
    return settings


def _values(net: nn.Sequential, points: np.ndarray) -> np.ndarray:
    return errors_at(net, [0], points, (points[0], points[-1]))


class TakagiFamily(ConstructedTask):
    def __init__(self, settings: Settings) -> None:
        super().__init__(_checked(settings, "takagi"))

    def figures(self) -> Figures:
        (depth, own), points = self.needed("depth", "denominator"), sample(self.interval, DRAWN_POINTS)
        curves = {d: _values(takagi_net(depth, d, self.dtype), points) for d in sorted({*DENOMINATORS, own})}
        return {"takagi_family": relu.takagi_family(points, curves, depth)}


class Parabolas(ConstructedTask):
    def __init__(self, settings: Settings) -> None:
        super().__init__(_checked(settings, "square"))

    def figures(self) -> Figures:
        (depth,), points, curves = self.needed("depth"), sample(self.interval, DRAWN_POINTS), {}
        for name, coefficients in {"x(1 − x)": (0, 1, -1), "x²": (0, 0, 1)}.items():
            net = parabola(depth, coefficients, self.interval).sequential(self.dtype)
            curves[name] = evaluate(coefficients, points), _values(net, points)
        return {"parabolas": relu.parabolas(points, curves, depth)}


class Activations(ConstructedTask):
    drawn_layers = 12

    def __init__(self, settings: Settings) -> None:
        super().__init__(_checked(settings, "square", "takagi"))
        checked_count("depth", settings.model.depth, self.drawn_layers)


class ErrorByDepth(ConstructedTask):
    def __init__(self, settings: Settings) -> None:
        super().__init__(_checked(settings, "square"))
        self.depths = np.arange(1, checked_count("depth", settings.model.depth, 64) + 1)
        nets = [parabola(depth, self.quadratic(), self.interval) for depth in self.depths.tolist()]
        self.bounds = np.array([net.error[0] for net in nets])
        found = [measure(net.sequential(self.dtype), self.target, self.interval) for net in nets]
        self.largest, self.rms = np.array([(each.max_error, each.mse**0.5) for each in found]).T

    def figures(self) -> Figures:
        return {"error_by_depth": relu.error_by_depth(self.depths, self.largest, self.rms, self.bounds)}

    def tables(self) -> dict[str, dict[str, Any]]:
        columns = {"depth": self.depths, "max_error": self.largest, "rmse": self.rms, "bound": self.bounds}
        return {"error_by_depth.csv": columns}


class TrainedByStart(Width3Task):
    """Each start, at every other depth up to model.depth, on SEEDS seeds. The best of the deepest is saved."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(_checked(settings, "width3"))
        self.depths = list(range(2 - self.depth % 2, self.depth + 1, 2))
        self.trainees: dict[tuple[str, int, int], Trainee] = {}
        for init in [settings.model.init] if settings.model.init else ["random", "constructed", "tent"]:
            for depth in self.depths:
                for seed in range(settings.seed, settings.seed + SEEDS):
                    torch.manual_seed(seed)  # as a run of its own would
                    self.trainees[init, depth, seed] = Trainee(self, self.problem, depth, [init])
        self.stage_count = sum(trainee.stage_count for trainee in self.trainees.values())
        self.rows: list[dict[str, Any]] = []

    def stages(self) -> Stages:
        for (init, depth, seed), trainee in self.trainees.items():
            if error := (yield from trainee.stages(f"depth {depth}, seed {seed}: ")):
                self.notes.append(f"The {init} start at depth {depth}, seed {seed}, ended early. {error}")
        deepest = (trainee for (_, depth, _), trainee in self.trainees.items() if depth == self.depth)
        self.trainee = min(deepest, key=Trainee.held_out_error)
        self.adopt(self.trainee.in_own_units())

    def score(self) -> Metrics:
        nets = {("hand-set", depth, None): self.hand_set(depth) for depth in self.depths}
        trained = {key: trainee.in_own_units() for key, trainee in self.trainees.items()}
        for (start, depth, seed), net in [*nets.items(), *trained.items()]:
            found = measure(net, self.target, self.interval)
            row = {"start": start, "depth": depth, "seed": seed, "rmse": found.mse**0.5}
            row |= {"max_error": found.max_error, "pieces": found.pieces}
            self.rows.append(row | {"dead_units": dead_units(net, sample(self.interval))})
        if collapsed := sum(row["pieces"] == 1 for row in self.rows if row["start"] != "hand-set"):
            self.notes.append(
                f"{collapsed} of the {len(trained)} trained nets ended as a constant or a line."
            )
        return super().score()

    def figures(self) -> Figures:
        return {"trained_by_start": relu.trained_by_start(self.rows, self.name)} | super().figures()

    def tables(self) -> dict[str, dict[str, Any]]:
        return {"trained_by_start.csv": {key: [row[key] for row in self.rows] for key in self.rows[0]}}
