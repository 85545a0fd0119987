"""The experiments on ResNets. Each trains a few variants of one classifier on the same points."""

from collections.abc import Iterable
from typing import Any, ClassVar

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor

from relode.data.options import SampleOptions
from relode.errors import InputError
from relode.figures import comparison
from relode.figures.diagnostics import pattern_figure
from relode.figures.style import Figures
from relode.keys import Flat
from relode.models.base import Model
from relode.models.refinement import Metrics
from relode.models.resnet import ResNet
from relode.ode.derivatives.sensitivity import Sensitivity
from relode.ode.integrator import uncounted
from relode.ode.solvers import FixedStep
from relode.optim.objective import Batch, Objective
from relode.optim.options import most_general
from relode.optim.stages.stage import Outcome, Stages
from relode.training.task import Task
from relode.training.tasks.networks import Networks
from relode.training.tasks.points import PointsTask


class Comparison(Task):
    """Trains its arms in turn, and saves the last. `changes` are the config keys that make each arm."""

    changes: ClassVar[dict[str, dict[str, Any]]]
    shown: ClassVar[tuple[str, ...]] = ()  # the arms' own figures to keep

    validates = True

    def __init__(self, arms: dict[str, PointsTask]) -> None:
        self.arms, self.arm = arms, [*arms.values()][-1]
        super().__init__(self.arm.training)
        self.data_hash = self.arm.data_hash
        self.stage_count = sum(arm.stage_count for arm in self.arms.values())
        self.outcomes: dict[str, list[Outcome]] = {name: [] for name in self.arms}

    @property
    def model(self) -> Model:  # type: ignore[override]
        return self.arm.model

    def stages(self) -> Stages:
        stats = self.arm.networks.stats  # One count of evaluations serves all arms.
        for name, arm in self.arms.items():
            assert arm.model.integrator is not None
            self.arm, arm.model.integrator.stats, arm.networks.stats = arm, stats, stats
            for stage in arm.stages():
                stage.name, stage.record = f"{name}, {stage.name}", lambda: torch.zeros(0)
                self.outcomes[name].append((yield stage))

    def optimizer(self) -> str:
        return most_general(arm.optimizer() for arm in self.arms.values())

    def settings(self) -> Flat:
        """Those that all arms share."""
        each = [arm.settings() for arm in self.arms.values()]
        return {
            key: value for key, value in each[0].items() if all(other.get(key) == value for other in each)
        }

    def objective(self) -> Objective:
        return self.arm.objective()

    def restore(self, model: Model) -> None:
        self.arm.restore(model)

    def batches(self, part: str) -> Iterable[Batch]:
        return self.arm.batches(part)

    def evaluate(self, part: str, outputs: Tensor, targets: Tensor) -> dict[str, float]:
        return self.arm.evaluate(part, outputs, targets)

    def score(self) -> Metrics:
        metrics: Metrics = {}
        self.arm.tested = self.tested
        for name, arm in self.arms.items():
            own = arm.score()
            own |= {"seconds": sum(outcome.seconds for outcome in self.outcomes[name])}
            kept = ("train/loss", "test/accuracy", "refined/test/accuracy", "seconds")
            metrics |= {f"{name}/{key}": own[key] for key in kept if key in own}
            if "verdict" in own:
                self.notes.append(f"The arm {name} is no better than always giving the same answer.")
            if own.get("refined/agrees") is False:
                self.notes.append(f"The arm {name} has overfitted its discretisation.")
        return metrics | {key: own[key] for key in kept[:-1] if key in own}

    def figures(self) -> Figures:
        views = {name: arm.views() for name, arm in self.arms.items()}
        figures: Figures = {
            "losses": comparison.losses({name: self.curve(name) for name in self.arms}),
            "decision_regions": comparison.decision_regions(views, *self.arm.drawn()),
        }
        for name, arm in self.arms.items():
            own = arm.figures() if self.shown else {}
            for key in self.shown:
                if isinstance(figure := own.get(key), Figure):
                    figure.suptitle(name.replace("_", " "))
                    figures[f"{key}_{name}"] = figure
        return figures

    def curve(self, name: str) -> comparison.Curve:
        outcomes = self.outcomes[name]
        starts = np.cumsum([0, *(outcome.seconds for outcome in outcomes)])
        return comparison.Curve(
            np.concatenate(
                [start + np.array(own.times) for start, own in zip(starts, outcomes, strict=False)]
            ),
            np.concatenate([outcome.losses for outcome in outcomes]),
            np.cumsum([outcome.steps for outcome in outcomes[:-1]], dtype=int),
        )


class Controls(Comparison):
    changes: ClassVar = {
        "constant": {"field.control": "constant", "field.nodes": 1},
        **{
            kind: {"field.control": kind} for kind in ("piecewise_constant", "piecewise_linear", "polynomial")
        },
    }
    shown = ("controls",)


class Propagation(Comparison):
    changes: ClassVar = {"classical": {"model.skip": False}, "resnet": {"model.skip": True}}


class StableFields(Comparison):
    changes: ClassVar = {
        "layer": {"field": "layer"},
        "antisymmetric": {"field": "antisymmetric"},
        "hamiltonian": {"field": "hamiltonian", "solver": "leapfrog"},
    }
    shown = ("stability",)


class Widths(Comparison):
    changes: ClassVar = {f"width_{width}": {"field.width": width} for width in (2, 3)}
    shown = ("transformed",)


class StraightPaths(Comparison):
    """Each trained field is solved again with fewer steps."""

    changes: ClassVar = {"plain": {"model.kinetic": 0.0}, "kinetic": {}}
    shown = ("paths",)
    # The steps that are needed are the fewest whose accuracy is within this of the trained net's.
    tried_steps, most_lost = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64), 0.01

    def score(self) -> Metrics:
        metrics = super().score()
        self.accuracies = {name: self._accuracies(arm) for name, arm in self.arms.items()}
        for name, arm in self.arms.items():
            is_enough = np.array(self.accuracies[name]) >= self._accuracy(arm) - self.most_lost
            if is_enough.any():
                metrics[f"{name}/steps_needed"] = self.tried_steps[is_enough.argmax()]
            metrics |= {f"{name}/train/energy": arm.energy(), f"{name}/straightness": self._straightness(arm)}
        return metrics

    def figures(self) -> Figures:
        return super().figures() | {"steps": comparison.accuracy_by_steps(self.tried_steps, self.accuracies)}

    def _accuracies(self, arm: PointsTask) -> list[float]:
        return [self._accuracy(arm, solver=FixedStep("euler", steps)) for steps in self.tried_steps]

    def _accuracy(self, arm: PointsTask, **changes: Any) -> float:
        """On the validation points, with these changes to the integrator."""
        inputs, labels = arm.held_out["val"]
        with uncounted(arm.model.integrator, **changes):
            return (arm.model.in_chunks(inputs).argmax(1) == labels).double().mean().item()

    @torch.no_grad()
    def _straightness(self, arm: PointsTask) -> float:
        """The distance between the ends of the first block's paths, over their length."""
        network = arm.model.network
        assert isinstance(network, ResNet)
        states = next(network.flows()).path(network.layers[0](arm.model.scaled(arm.train[0])))
        length = states.diff(dim=0).norm(dim=-1).sum()
        return ((states[-1] - states[0]).norm(dim=-1).sum() / length).nan_to_num(1.0).item()


class Multilevel(Comparison):
    changes: ClassVar = {"direct": {"model.levels": 1}, "multilevel": {}}
    shown = ("controls",)

    def score(self) -> Metrics:
        metrics, (_, direct, _), (seconds, losses, _) = super().score(), *map(self.curve, self.arms)
        # Only the finest level's losses are those of the same net.
        finest = len(losses) - self.outcomes["multilevel"][-1].steps
        reached = finest + np.flatnonzero(losses[finest:] <= metrics["direct/train/loss"])
        if len(direct) and len(reached):
            metrics["multilevel/seconds_to_direct_loss"] = seconds[reached[0]]
        else:
            self.notes.append("Multilevel training did not reach the loss of the net trained directly.")
        return metrics


class SensitivityPattern(PointsTask):
    """The sensitivity equations of the first block, for a few samples."""

    samples, most_rows = 3, 2000

    def __init__(self, networks: Networks, data: SampleOptions) -> None:
        super().__init__(networks, data)
        assert self.model.integrator is not None
        solver, rows = self.model.integrator.solver, self.samples * self.model.layout["widths"][0]
        is_ode = networks.is_ode and isinstance(solver, FixedStep) and not solver.max_step
        if not is_ode or rows * (solver.steps << (networks.levels - 1)) > self.most_rows:  # type: ignore[union-attr]
            raise InputError(
                f"The study sensitivity_pattern draws a ResNet with solver.steps × field.width at most "
                f"{self.most_rows // self.samples}. Use fewer fixed steps."
            )

    def figures(self) -> Figures:
        assert isinstance(self.model.network, ResNet)
        lift, flow = self.model.network.layers[0], next(self.model.network.flows())
        start = lift(self.objective_on(self.samples).inputs)
        assert isinstance(flow.integrator.solver, FixedStep)
        system = Sensitivity(
            flow.field, start, flow.times, solver=flow.integrator.solver, backend="torch"
        ).system()
        pattern = pattern_figure(system.matrix.cpu().numpy(), system.right_side.cpu().numpy())
        return super().figures() | {"sensitivity_pattern": pattern}
