"""Onken and Ruthotto's experiment (2020): one start, trained by direct gradients and by two adjoints."""

import copy
import math
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from relode.errors import SolveError
from relode.figures import convergence
from relode.figures.style import Figures
from relode.figures.taylor import taylor_panels
from relode.models.options import NetworkOptions, OdeOptions
from relode.models.refinement import Metrics
from relode.models.trajectory import Trajectory
from relode.ode.integrator import Integrator
from relode.ode.solvers import Adaptive
from relode.optim.criteria import SquaredError
from relode.optim.options import TrainingOptions
from relode.optim.stages.stage import Outcome, Stage, Stages
from relode.optim.taylor import Line, Taylor
from relode.training.gradients.flat_loss import FlatLoss
from relode.training.tasks.cubic import CubicTask

ITERATIONS = 300
ADJOINTS = {"tight": (1e-7, 1e-9), "loose": (1e-2, 1e-2)}  # rtol and atol


class SumOfSquares(SquaredError):
    """The published loss, for first-order optimisers."""

    def __call__(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return (outputs - targets).square().sum()


@dataclass
class Arm:
    title: str
    model: Trajectory
    outcome: Outcome = field(default_factory=Outcome)


class AdjointStudy(CubicTask):
    """`model`, which is saved and scored as usual, is that of the direct arm."""

    validates = False  # The arms differ in their solvers, so one curve of errors would compare nothing.

    def __init__(
        self,
        training: TrainingOptions,
        ode: OdeOptions,
        network: NetworkOptions,
        points: int | None,
        end: float,
    ) -> None:
        super().__init__(training, ode, network, points, end)
        assert self.model.integrator is not None
        self.stats = self.model.integrator.stats
        self.arms = {"direct": Arm(f"{ode.solver.kind}, direct", self.model)}
        for name, (rtol, atol) in ADJOINTS.items():
            model = copy.deepcopy(self.model)
            model.integrator = Integrator(Adaptive("dopri5", rtol, atol), "adjoint", stats=self.stats)
            self.arms[name] = Arm(f"adjoint, {rtol:.0e} / {atol:.0e}".replace("e-0", "e-"), model)
        self.stage_count = len(self.arms)

    def stages(self) -> Stages:
        self.tests = {name: self._test(arm) for name, arm in self.arms.items()}
        for arm in self.arms.values():
            arm.outcome = yield self._stage(arm)

    def score(self) -> Metrics:
        metrics = super().score() | {"backend": self.stats.backend}
        for name, arm in self.arms.items():
            (taylor, error), outcome, losses = self.tests[name], arm.outcome, self._losses(arm)
            own: Metrics = {
                "order": taylor.order,
                "relative_error": error,
                "last_remainder": taylor.remainder[-1],
                "steps": outcome.steps,
                "best_loss": np.nanmin(losses),
                "final_loss": losses[np.isfinite(losses)][-1],
                "diverged": outcome.error is not None,
            }
            if outcome.steps:
                own["seconds_per_step"] = outcome.seconds / outcome.steps
            # The last step's count would include the check of the final weights.
            if (counted := outcome.steps - 1) > 0:
                evaluations = outcome.records[counted][-1] - outcome.records[0][-1]
                own["evaluations_per_step"] = evaluations.item() / counted
            if outcome.error:
                self.notes.append(
                    f"The arm '{arm.title}' stopped after {outcome.steps} steps. {outcome.error}"
                )
            metrics |= {f"{name}/{key}": x for key, x in own.items() if not math.isnan(x)}
        return metrics

    def figures(self) -> Figures:
        runs = [
            convergence.Run(
                arm.title,
                np.array([*arm.outcome.times, arm.outcome.seconds]),
                self._losses(arm),
                self._paths(arm),
            )
            for arm in self.arms.values()
        ]
        return super().figures() | {
            "taylor": taylor_panels({arm.title: self.tests[name][0] for name, arm in self.arms.items()}),
            "losses": convergence.losses(runs),
            "iterations": convergence.animation(
                self.times, self.states.cpu().numpy(), runs, self.model.names
            ),
        }

    def _flat_loss(self, arm: Arm) -> FlatLoss:
        objective = self.fit(len(self.times) - 1, arm.model)
        objective.criterion = SumOfSquares()
        return FlatLoss(objective, arm.model.integrator)

    def _test(self, arm: Arm) -> tuple[Taylor, float]:
        """The Taylor test along one standard normal direction for all arms, and the gradient's relative error."""
        flat, generator = self._flat_loss(arm), torch.Generator().manual_seed(self.training.seed + 1)
        start = flat.start
        flat.freeze(start)
        line = Line(flat.loss, start, torch.randn(len(start), generator=generator))
        # The last call leaves the weights at the start.
        tested, exact = flat.gradient(start), flat.gradient(start, gradient="direct", backend="torch")
        return line.taylor(tested), ((tested - exact).norm() / exact.norm()).item()

    def _stage(self, arm: Arm) -> Stage:
        @torch.no_grad()
        def record() -> Tensor:
            """The fitted states, flat, and then the evaluations so far."""
            assert arm.model.integrator is not None
            try:
                with arm.model.integrator.using():
                    states = arm.model(self.states[:1]).flatten().cpu()
            except SolveError:
                states = torch.full([self.states.numel()], math.nan)
            count = self.stats.forward_evaluations + self.stats.backward_evaluations
            return torch.cat([states, torch.tensor([count])])

        optimizer, objective = self.training.optimizer.kind, self._flat_loss(arm).objective
        return Stage(arm.title, objective, optimizer, ITERATIONS, record=record, may_fail=True)

    def _paths(self, arm: Arm) -> np.ndarray:
        """The fitted states at the start and after each step."""
        records = torch.stack(arm.outcome.records[: arm.outcome.steps + 1])
        return records[:, :-1].unflatten(1, self.states.shape).numpy()

    def _losses(self, arm: Arm) -> np.ndarray:
        return np.square(self._paths(arm) - self.states.cpu().numpy()).sum((1, 2))
