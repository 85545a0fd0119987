"""Onken and Ruthotto's experiment on flows (2020): one start, trained through fixed steps and by the adjoint."""

import copy
from typing import Any

import torch
from pytorch_lightning import Callback
from torch import Tensor, nn

from relode.figures import densities
from relode.ode.integrator import Integrator
from relode.ode.solvers import Adaptive, FixedStep
from relode.timing import working_seconds
from relode.training.flows.module import GRADIENT_NORM, NormalisingFlow

ADJOINT_SOLVER = Adaptive("dopri5", rtol=1e-5, atol=1e-5)  # the tolerances of FFJORD
TOO_FEW = FixedStep("rk4", steps=1)
# Each trained flow is solved again with each of these steps, on so many points.
TRIED_STEPS, TRIED_POINTS = (1, 2, 3, 4, 6, 8, 12, 16, 32), 2048


class FlowStudy(NormalisingFlow):
    """The direct arm, which holds the others. They all start alike, and take each step on the same batch.

    `spent` has each arm's seconds and evaluations, and `curves` its validation NLL against its seconds.
    """

    spent: Tensor

    def __init__(self, integrator: Integrator, **arguments: Any) -> None:
        super().__init__(integrator, **arguments)
        self.automatic_optimization, self.others = False, nn.ModuleDict()
        for name, own in (
            ("adjoint", Integrator(ADJOINT_SOLVER, "adjoint")),
            ("coarse", Integrator(TOO_FEW)),
        ):
            own.backend, self.others[name] = integrator.backend, NormalisingFlow(own, **arguments)
        for arm in list(self.arms.values())[1:]:
            arm.whitening, arm.warp = self.whitening, 0.0
            arm.learner, arm.velocity = copy.deepcopy((self.learner, self.velocity))
        self.register_buffer("spent", torch.zeros(len(self.arms), 2, dtype=torch.float64))
        self.curves: dict[str, list[list[float]]] = {name: [] for name in self.arms}

    @property
    def arms(self) -> dict[str, Any]:
        return {"direct": self, **self.others}

    def training_step(self, batch: Tensor, index: int) -> None:  # type: ignore[override]
        optimizer: Any = self.optimizers()
        optimizer.zero_grad()
        for spent, (name, arm) in zip(self.spent, self.arms.items(), strict=True):
            before = _spent_by(arm)
            self.manual_backward(loss := arm.loss(batch))
            spent += (_spent_by(arm) - before).to(spent)
            nn.utils.clip_grad_norm_(arm.learner.parameters(), GRADIENT_NORM)
            self.log(f"{name}/train/loss", loss)
        optimizer.step()

    def on_train_batch_end(self, outputs: Any, batch: Any, index: int) -> None:
        for arm in self.arms.values():
            arm.average(self.global_step)

    def validation_step(self, batch: Tensor, index: int) -> None:
        scores = {name: arm.nll(batch) for name, arm in self.arms.items()}
        self.log("val/nll", scores["direct"], prog_bar=True)
        for (seconds, _), (name, nll) in zip(self.spent.tolist(), scores.items(), strict=True):
            self.log(f"{name}/val/nll", nll)
            self.curves[name].append([seconds, nll])

    def configure_callbacks(self) -> list[Callback]:
        """The arms are compared after the same number of steps."""
        return []

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["curves"] = self.curves

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.curves = checkpoint["curves"]

    def run_summary(self) -> dict[str, Any]:
        summary, part = super().run_summary(), "test" if "test" in self.rows else "val"
        points, trials = self.rows[part].to(self.device), {}
        for (seconds, evaluations), (name, arm) in zip(self.spent.tolist(), self.arms.items(), strict=True):
            nll = arm.nll(points)
            summary |= {
                f"{name}/{part}/nll": nll,
                f"{name}/seconds": seconds,
                f"{name}/evaluations_per_step": evaluations / max(self.global_step, 1),
                f"{name}/solver/gap": nll - arm.solvers_nll(points),
                f"{name}/solver/inverse_error": arm.inverse_error(points),
            }
            trials[self._title(name)] = _with_fixed_steps(arm, points[:TRIED_POINTS])
        return summary | {
            "losses": densities.nll_by_seconds({self._title(name): own for name, own in self.curves.items()}),
            "too_few_steps": densities.by_steps(TRIED_STEPS, trials),
        }

    def _title(self, name: str) -> str:
        integrator = self.arms[name].integrator
        solver = integrator.solver
        steps = f", {solver.steps} step(s)" if isinstance(solver, FixedStep) else ""
        return f"{solver.method}{steps}, {integrator.gradient}{' (too few)' if name == 'coarse' else ''}"


def _spent_by(arm: NormalisingFlow) -> Tensor:
    stats = arm.integrator.stats
    return torch.tensor(
        [working_seconds(), stats.forward_evaluations + stats.backward_evaluations], dtype=torch.float64
    )


def _with_fixed_steps(arm: NormalisingFlow, points: Tensor) -> list[tuple[float, float]]:
    """The NLL and the inverse error for each of the `TRIED_STEPS` of RK4."""
    found = []
    for steps in TRIED_STEPS:
        with arm.integrator.using(solver=FixedStep("rk4", steps)):
            found.append((arm.solvers_nll(points), arm.inverse_error(points)))
    return found
