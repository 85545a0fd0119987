"""An open-loop plan u(t) for the central start: a ResNet's training, with the controls in place of the weights."""

import math
from typing import Any

from torch import Tensor

from relode.equations.control import Fitted
from relode.ode.integrator import Integrator
from relode.optim.bfgs import SideBySideBFGS
from relode.training.control.controller import Controller, Paths
from relode.training.control.search import PlanSearch, stage_at

CANDIDATES = 32
# A plan is worth a warning if a change of its start by the first share raises its cost by the second.
NUDGE, MOST_RISE = 1e-6, 0.01


class ControlPlan(Controller):
    """`table` has the best plan's controls at the timetable's times, and `lowest` its cost."""

    table: Tensor
    lowest: Tensor

    def __init__(
        self, integrator: Integrator, text: str, fitted: Fitted | None, control: str, nodes: int, levels: int
    ) -> None:
        super().__init__(integrator, text=text, fitted=fitted, control=control, nodes=nodes)
        self.automatic_optimization = False
        starts = self.central_start().expand(CANDIDATES, -1)
        self.search = PlanSearch(self.problem, self.timetable, levels=levels, starts=starts)
        self.register_buffer(
            "table", starts.new_tensor(self.problem.idle).repeat(len(self.timetable.times), 1)
        )
        self.register_buffer("lowest", starts.new_tensor(math.inf))

    def forward(self, t: Any, states: Any) -> Tensor:
        """The same controls (batch, controls) whatever the states are. Outside the horizon, those of its ends."""
        time, states = self.checked(t, states)
        return self.timetable.at(self.table, time[None].numpy(force=True)).expand(len(states), -1).clone()

    def simulate(self, starts: Tensor) -> Paths:
        return self.follow(self.table[:, None], starts)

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
