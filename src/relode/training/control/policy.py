"""Feedback u(t, x) for all starts, trained through solves of the closed loop.

Descent alone would end in the nearest local minimum, or never catch an unstable plant. So the best plan is searched for
first, regulators carry it to scattered starts, and the network imitates those before its training begins.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from pytorch_lightning import Callback
from torch import Tensor
from torch.quasirandom import SobolEngine

from relode.equations.control import Fitted
from relode.equations.relaxed import RelaxedPlant
from relode.errors import SolveError
from relode.ode.integrator import Integrator
from relode.ode.solvers import Adaptive
from relode.training.control.controller import VALIDATION_SEED, VALIDATION_STARTS, Controller, Paths
from relode.training.control.feedback import Feedback
from relode.training.control.imitation import imitate, take_sizes
from relode.training.control.plan import CANDIDATES
from relode.training.control.regulators import Regulators, RegulatorSearch
from relode.training.control.search import PlanSearch
from relode.training.control.solving import surviving, with_cost
from relode.training.control.timetable import merged
from relode.training.plain.best import KeepBest

# The preparation: the steps of the plans' search, of the regulators and of the imitation. A run of fewer steps than
# `FULL_STEPS` gets that share of each.
SEARCH_STEPS, REGULATOR_STEPS, IMITATION_STEPS, FULL_STEPS = 360, 16, 1500, 500
SCATTERED_STARTS = 47
LEAST_PIECES, MOST_PIECES = 64, 256  # of the regulators, which otherwise have the plan's
COVERED = 2.2  # deviations to each side, within which the regulators' starts lie
SEARCH_SOLVER = Adaptive(rtol=1e-5, atol=1e-9, per_sample=True)
FIRST_BLUR, LAST_BLUR = 0.01, 0.001
# A batch's starts lie from this near to that far, in deviations. The best feedback is the same for any spread of starts,
# so they can favour the centre, where a symmetric problem forces a decision, and still cover the tails.
NEAREST, FARTHEST = -0.15, 1.5
GRADIENT_NORM = 1.0  # of the logarithm of the cost, so it suits any problem


class ControlPolicy(Controller):
    """`typical_cost` is where the loss turns from the cost into its logarithm. `plan_cost` is that of the best plan."""

    typical_cost: Tensor
    plan_cost: Tensor

    def __init__(
        self,
        integrator: Integrator,
        text: str,
        fitted: Fitted | None,
        control: str,
        nodes: int,
        levels: int,
        hidden: Sequence[int],
        batch_size: int,
    ) -> None:
        super().__init__(integrator, text=text, fitted=fitted, control=control, nodes=nodes)
        self.levels, self.batch_size = levels, batch_size if any(self.problem.deviations) else 1
        self.feedback, self.relaxed = Feedback(self.problem, hidden), RelaxedPlant(self.problem)
        self.keep_best = KeepBest()
        self.register_buffer("typical_cost", torch.ones((), dtype=torch.float64))
        self.register_buffer("plan_cost", self.typical_cost * math.inf)
        starts = self.new_starts(VALIDATION_STARTS, VALIDATION_SEED)
        self.example_input_array = starts.new_tensor(self.horizon / 3), starts

    def forward(self, t: Any, states: Any) -> Tensor:
        """The controls (batch, controls) at the time `t`, for the states (batch, states)."""
        return self.feedback(*self.checked(t, states))

    def simulate(self, starts: Tensor) -> Paths:
        feedback, plant = self.feedback, self.plant
        with self.finely():
            states = self.integrator(
                lambda t, y: plant(t, y, feedback(t, y[:, :-1])), with_cost(starts), self.times
            )
        times = starts.new_tensor(self.times).repeat_interleave(len(starts))[:, None]
        return states, feedback(times, states[..., :-1].flatten(0, 1)).unflatten(0, states.shape[:2])

    def training_costs(self, starts: Tensor, blur: float) -> Tensor:
        """By the integrator. It solves for the states in units of their scales, so one atol suits them all."""
        feedback, plant, relaxed = self.feedback, self.relaxed, starts.new_tensor([1.0, 0.0, blur])
        origin, units = with_cost(feedback.centre), torch.cat([feedback.scale, self.typical_cost[None]])

        def arguments(t: Tensor, scaled: Tensor) -> tuple[Tensor, Tensor]:
            y = origin + units * scaled
            return y, torch.cat([feedback(t, y[:, :-1]), relaxed.expand(y.shape[0], -1)], 1)

        def field(t: Tensor, scaled: Tensor) -> Tensor:
            return plant(t, *arguments(t, scaled)) / units

        times = merged(np.array([0.0, self.horizon]), self.plant.switch_times)
        end = self.integrator(field, (with_cost(starts) - origin) / units, times)[-1]
        return plant.cost(*arguments(end.new_tensor(self.horizon), end))

    def on_train_start(self) -> None:
        if not self.trainer.ckpt_path:
            self._prepare(effort=min(self.trainer.estimated_stepping_batches / FULL_STEPS, 1.0))
            self.keep_best.note(
                self, self.costs(self.new_starts(VALIDATION_STARTS, VALIDATION_SEED)).mean().item()
            )

    def training_step(self, batch: Any, index: int) -> Tensor:
        """The best feedback is the best from each start, so a start's cost may count by its logarithm. One from which an
        unstable plant runs away then does not drown the others."""
        progress = min(self.global_step / self.trainer.estimated_stepping_batches, 1.0)
        starts, blur = self._scattered(self.batch_size), FIRST_BLUR * (LAST_BLUR / FIRST_BLUR) ** progress
        costs = surviving(lambda rows: self.training_costs(starts[rows], blur), len(starts))
        if not (is_solved := costs.isfinite()).any():
            self.training_costs(starts, blur)  # for its message
            raise SolveError("The cost is not finite from any start.")
        if not is_solved.all():
            self.log("train/failed", (~is_solved).double().mean())
        self.log(
            "train/loss", loss := torch.asinh(costs[is_solved] / self.typical_cost).mean(), prog_bar=True
        )
        return loss

    def validation_step(self, batch: Tensor, index: int) -> None:
        if (costs := self.costs(batch)).isfinite().all():
            self.log("val/cost", costs.mean(), prog_bar=True)
        self.keep_best.note(self, costs.mean().item())

    def configure_callbacks(self) -> list[Callback]:
        return [self.keep_best]

    def configure_gradient_clipping(
        self, optimizer: Any, gradient_clip_val: Any = None, gradient_clip_algorithm: Any = None
    ) -> None:
        self.clip_gradients(optimizer, gradient_clip_val or GRADIENT_NORM, gradient_clip_algorithm)

    def run_summary(self) -> dict[str, Any]:
        summary = super().run_summary()
        if self.plan_cost.isfinite():
            summary["plan/nominal/cost"] = self.plan_cost
        if not any(self.problem.deviations):
            summary["starts/warning"] = (
                "No start has a deviation, so the policy has seen one path alone and may fail beside it. Give one as "
                "in: x(0) = 3 +- 0.3"
            )
        return summary

    def _scattered(self, count: int) -> Tensor:
        spread = torch.linspace(FARTHEST, NEAREST, count, dtype=torch.float64).flip(0).clamp(min=0)
        noise = spread[:, None] * torch.randn(count, len(self.states), dtype=torch.float64)
        return self.problem.starts(noise).to(self.device)

    def _evenly_scattered(self, count: int) -> Tensor:
        """Few random starts would leave gaps in the tails. The first of Sobol's points after zero is the centre."""
        shares = SobolEngine(len(self.states)).fast_forward(1).draw(count, dtype=torch.float64)
        return self.problem.starts(COVERED * (2 * shares - 1)).to(self.device)

    @torch.no_grad()
    def _prepare(self, effort: float) -> None:
        method = "radau5" if self.integrator.solver.method == "radau5" else SEARCH_SOLVER.method
        integrator = Integrator(replace(SEARCH_SOLVER, method=method), backend=self.integrator.backend)
        centres = self.central_start().expand(CANDIDATES, -1)
        search = PlanSearch(self.problem, self.timetable, levels=self.levels, starts=centres).to(self.device)
        plans = search.run(integrator, math.ceil(effort * SEARCH_STEPS))
        self.plan_cost.fill_(min(self.plan_costs(plans).min().item(), self.idle_cost(centres[:1])))
        self.relaxed.load_state_dict(search.plant.state_dict())
        self.feedback.bounded.load_state_dict(search.bounded.state_dict())

        paths = torch.cat([search.paths(integrator, plans)[..., :-1], plans], -1)
        pieces = min(max(self.timetable.control.pieces, LEAST_PIECES), MOST_PIECES)
        times = merged(np.linspace(0, self.horizon, pieces + 1), self.plant.switch_times)
        regulators = self._regulators(integrator, paths, times, math.ceil(effort * REGULATOR_STEPS))
        if len(regulators.costs):  # Otherwise training's first step says why no start can be solved.
            self.typical_cost.fill_(regulators.costs.abs().median().item() or 1.0)
            take_sizes(self.feedback, regulators, centres.new_tensor(self.problem.deviations))
            imitate(self.feedback, regulators, centres.new_tensor(times), math.ceil(effort * IMITATION_STEPS))

    def _regulators(self, integrator: Integrator, paths: Tensor, times: np.ndarray, steps: int) -> Regulators:
        """The best that any of the plans' `paths` of states and controls leads to, carried to scattered starts."""
        starts = self._evenly_scattered(SCATTERED_STARTS if any(self.problem.deviations) else 1)
        search = RegulatorSearch(
            plant=self.relaxed,
            relaxed=starts.new_tensor([1.0, 0.0, FIRST_BLUR]),
            bounded=self.feedback.bounded,
            times=times,
            integrator=integrator,
        )
        paths = self.timetable.at(paths, times, hold="linear")
        # One more guess is that the plant stays where it is, whose regulator holds it if no plan could.
        held = torch.cat([starts[0], starts.new_tensor(self.problem.idle)]).expand(len(times), 1, -1)
        central = search.best_from(
            starts[0], torch.cat([paths.nan_to_num(0, 0, 0), held], 1), iterations=steps
        )
        return search.carried(central, starts, iterations=steps)
