"""An open-loop plan u(t) for the central start: a ResNet's training, with the controls in place of the weights."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from relode.equations.control import Fitted
from relode.ode.integrator import Integrator
from relode.optim.bfgs import SideBySideBFGS
from relode.training.control.controller import Controller, Paths
from relode.training.control.search import PlanSearch, stage_at
from relode.training.control.solving import with_cost

CANDIDATES = 32
# A plan is worth a warning if a change of its start by the first share raises its cost by the second.
NUDGE, MOST_RISE = 1e-6, 0.01


class ControlPlan(Controller):
    """`table` has the best plan's controls at the grid's times, and `lowest` its cost."""

    table: Tensor
    lowest: Tensor

    def __init__(
        self, integrator: Integrator, text: str, fitted: Fitted | None, control: str, nodes: int, levels: int
    ) -> None:
        super().__init__(integrator, text=text, fitted=fitted, control=control, nodes=nodes)
        self.automatic_optimization = False
        starts = self.central_start().expand(CANDIDATES, -1)
        self.search = PlanSearch(self.problem, self.grid.control, levels=levels, starts=starts)
        self.register_buffer("table", starts.new_tensor(self.problem.idle).repeat(len(self.grid.times), 1))
        self.register_buffer("lowest", starts.new_tensor(math.inf))

    def forward(self, t: Any, states: Any) -> Tensor:
        """The same controls (batch, controls) whatever the states are. Outside the horizon, those of its ends."""
        time, states = self.checked(t, states)
        return self._at(time[None]).to(states).expand(len(states), -1).clone()

    def simulate(self, starts: Tensor) -> Paths:
        """The steps end at the plan's nodes too."""
        grid = self.grid.times
        is_apart = np.abs(self.times[:, None] - grid).min(1) > 1e-9 * self.horizon
        times = np.union1d(grid, self.times[is_apart])
        rows, controls = np.abs(self.times[:, None] - times).argmin(1), self._at(starts.new_tensor(times))
        with self.finely():
            states = self.integrator(
                self.plant, with_cost(starts), times, inputs=controls, hold=self.grid.hold
            )
        return states[rows], controls[rows, None].expand(-1, len(starts), -1)

    def configure_optimizers(self) -> SideBySideBFGS:
        return SideBySideBFGS(self.search.values)

    def on_train_start(self) -> None:
        if self.search.stage < 0:
            self.lowest.fill_(self.idle_cost(self.central_start()))
            self.search.begin(self.integrator)

    def on_train_batch_start(self, batch: Any, index: int) -> None:
        self.search.enter(self._stage(), self._optimizer, self.integrator)

    def training_step(self, batch: Any, index: int) -> None:
        optimizer: Any = self.optimizers()
        costs = self.search.costs(self.integrator)
        optimizer.zero_grad()
        self.manual_backward(self.search.total(costs))
        optimizer.step(losses=costs.detach())
        if (finite := self._optimizer.losses[self._optimizer.losses.isfinite()]).numel():
            self.log("train/loss", finite.median(), prog_bar=True)

    def on_train_batch_end(self, outputs: Any, batch: Any, index: int) -> None:
        if self._stage() > self.search.stage or self.trainer.is_last_batch:
            self._keep_the_best()

    def on_train_end(self) -> None:
        self._keep_the_best()

    def validation_step(self, batch: Tensor, index: int) -> None:
        if self.lowest.isfinite() and self.trainer.state.fn == "fit":
            self.log("train/lowest_cost", self.lowest, prog_bar=True)

    def run_summary(self) -> dict[str, Any]:
        summary, start = super().run_summary(), self.central_start()
        states = self.simulate(start)[0][:, 0, :-1]
        nudges = NUDGE * states.abs().amax(0).diag()
        cost, nudged = summary["nominal/cost"], self.costs(start + nudges).max().item()
        if cost and nudged - cost > MOST_RISE * abs(cost):
            summary["plan/warning"] = (
                f"The plant is so unstable that a millionth more at the start raises the cost to {nudged:.4g}. No real "
                "plant would follow this plan, and it may be far from the best. Use model=policy."
            )
        return summary

    def _keep_the_best(self) -> None:
        """Candidates are compared on the problem as it was typed, whatever their stage."""
        plans = self.search.plans(self._optimizer.accepted)
        lowest, best = self.plan_costs(plans).min(0)
        if lowest < self.lowest:
            self.table.copy_(plans[:, best])
            self.lowest.copy_(lowest)

    @property
    def _optimizer(self) -> SideBySideBFGS:
        return self.trainer.optimizers[0]  # type: ignore[return-value]

    def _stage(self) -> int:
        return stage_at(self.global_step, int(self.trainer.estimated_stepping_batches))

    def _at(self, times: Tensor) -> Tensor:
        pieces = len(self.table) - 1
        place = (times / self.horizon).clamp(0, 1) * pieces
        piece = (
            (place + 1e-9).floor().clamp(max=pieces - 1)
        )  # A time on a node belongs to the piece after it.
        before, after = self.table[piece.long()], self.table[piece.long() + 1]
        if self.grid.hold == "zoh":
            return before
        between = before.lerp(after, (place - piece).clamp(0, 1)[:, None])
        return between.clamp(torch.minimum(before, after), torch.maximum(before, after))
