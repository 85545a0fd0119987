"""The experiments on ReLU nets. Each is a run of one model that also draws it among its relatives."""

from typing import Any

import numpy as np
import torch
from torch import nn

from relode.data.options import FunctionOptions
from relode.figures import relu
from relode.figures.style import Figures
from relode.models.refinement import Metrics
from relode.optim.options import TrainingOptions
from relode.optim.stages.stage import Stages
from relode.relu.checks import checked_count
from relode.relu.measure import dead_units, errors_at, measure, sample
from relode.relu.options import ReluOptions
from relode.relu.products import parabola
from relode.relu.targets import evaluate
from relode.relu.tents import takagi_net
from relode.training.tasks.constructed import ConstructedTask
from relode.training.tasks.function import DRAWN_POINTS
from relode.training.tasks.width3 import NetFit, Width3Task

DENOMINATORS = (1.5, 1.7, 2.0, 2.5, 3.0, 4.0, 7.0)
SEEDS = 3


def _values(net: nn.Sequential, points: np.ndarray) -> np.ndarray:
    return errors_at(net, [0], points, (points[0], points[-1]))


class TakagiFamily(ConstructedTask):
    def figures(self) -> Figures:
        (depth, own), points = self.net.needed("depth", "denominator"), sample(self.interval, DRAWN_POINTS)
        curves = {d: _values(takagi_net(depth, d, self.dtype), points) for d in sorted({*DENOMINATORS, own})}
        return {"takagi_family": relu.takagi_family(points, curves, depth)}


class Parabolas(ConstructedTask):
    def figures(self) -> Figures:
        (depth,), points, curves = self.net.needed("depth"), sample(self.interval, DRAWN_POINTS), {}
        for name, coefficients in {"x(1 − x)": (0, 1, -1), "x²": (0, 0, 1)}.items():
            net = parabola(depth, coefficients, self.interval).sequential(self.dtype)
            curves[name] = evaluate(coefficients, points), _values(net, points)
        return {"parabolas": relu.parabolas(points, curves, depth)}


class Activations(ConstructedTask):
    drawn_layers = 12

    def __init__(self, training: TrainingOptions, net: ReluOptions, data: FunctionOptions) -> None:
        super().__init__(training, net, data)
        checked_count("depth", net.depth, self.drawn_layers)


class ErrorByDepth(ConstructedTask):
    def __init__(self, training: TrainingOptions, net: ReluOptions, data: FunctionOptions) -> None:
        super().__init__(training, net, data)
        self.depths = np.arange(1, checked_count("depth", net.depth, 64) + 1)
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

    def __init__(self, training: TrainingOptions, net: ReluOptions, data: FunctionOptions) -> None:
        super().__init__(training, net, data)
        self.depths = list(range(2 - self.depth % 2, self.depth + 1, 2))
        self.net_fits: dict[tuple[str, int, int], NetFit] = {}
        for init in [net.init] if net.init else ["random", "constructed", "tent"]:
            for depth in self.depths:
                for seed in range(training.seed, training.seed + SEEDS):
                    torch.manual_seed(seed)  # as a run of its own would
                    self.net_fits[init, depth, seed] = NetFit(self, self.problem, depth, [init])
        self.stage_count = sum(net_fit.stage_count for net_fit in self.net_fits.values())
        self.rows: list[dict[str, Any]] = []

    def stages(self) -> Stages:
        for (init, depth, seed), net_fit in self.net_fits.items():
            self.net_fit = net_fit
            if error := (yield from net_fit.stages(f"depth {depth}, seed {seed}: ")):
                self.notes.append(f"The {init} start at depth {depth}, seed {seed}, ended early. {error}")
        deepest = (net_fit for (_, depth, _), net_fit in self.net_fits.items() if depth == self.depth)
        self.net_fit = min(deepest, key=NetFit.held_out_error)
        self.adopt(self.net_fit.in_own_units())

    def score(self) -> Metrics:
        nets = {("hand-set", depth, None): self.hand_set(depth) for depth in self.depths}
        trained = {key: net_fit.in_own_units() for key, net_fit in self.net_fits.items()}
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
