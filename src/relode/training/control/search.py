"""The search for plans: many candidates, improved side by side through a continuation and ever finer grids.

The continuation knows nothing of the problem. Some candidates first see little of what the states cost, which lets
them pass through obstacles that they later steer around. Some first see only the near future, so that they hold an
unstable plant for longer and longer. The others have the true cost throughout.
"""

import numpy as np
import torch
from torch import Tensor, nn

from relode.equations.control import ControlProblem
from relode.equations.relaxed import RelaxedPlant
from relode.ode.integrator import Integrator
from relode.optim.bfgs import SideBySideBFGS
from relode.training.control.bounds import Bounded
from relode.training.control.solving import surviving, with_cost
from relode.training.control.timetable import Timetable

# The stages of a search have equal shares of its steps, but the last has three. The cost is the true one from stage 5.
STAGES, LAST_SHARES, RELAXED_STAGES = 7, 3, 5
# The weight and the discount at which candidates begin, in turn.
CONTINUATIONS = ((1e-4, 0.0), (1.0, 0.0), (1e-2, 0.0), (1.0, 40.0))
FIRST_BLUR, LAST_BLUR = 0.03, 1e-4
JITTER = 1e-3  # before each stage, which takes a candidate off a saddle, such as a symmetric plan
# The sizes that are tried for each control, and by how much its range must exceed the best before it is not its scale.
TRIED_SIZES, LOOSE_BOUNDS = 10.0 ** np.arange(-9, 9.1, 0.5), 30.0
SPEED_LIMIT = 1e6  # times the fastest that the states are seen to move at the start


def stage_at(step: int, steps: int) -> int:
    return min(step * (STAGES - 1 + LAST_SHARES) // max(steps, 1), STAGES - 1)


def relaxations(continuations: Tensor, progress: float, blur: float) -> Tensor:
    """The relaxed plant's last inputs. The weights and discounts reach the true cost at a `progress` of 1."""
    left = 1 - min(progress, 1.0)
    weights, discounts = continuations.unbind(-1)
    return torch.stack([weights**left, (1 + discounts) ** left - 1, torch.full_like(weights, blur)], -1)


class PlanSearch(nn.Module):
    """`values` (candidates, nodes, controls) are plans from the `starts` (candidates, states), before their bounds."""

    starts: Tensor
    continuations: Tensor
    relaxed: Tensor
    stage: Tensor
    typical_cost: Tensor

    def __init__(self, problem: ControlProblem, timetable: Timetable, levels: int, starts: Tensor) -> None:
        super().__init__()
        self.problem, self.timetable, self.levels = problem, timetable, levels
        self.plant, self.bounded = RelaxedPlant(problem), Bounded(problem)
        self.values = nn.Parameter(
            starts.new_zeros(len(starts), timetable.control.nodes, len(problem.controls))
        )
        in_turn = [CONTINUATIONS[index % len(CONTINUATIONS)] for index in range(len(starts))]
        self.register_buffer("starts", starts, persistent=False)
        self.register_buffer("continuations", starts.new_tensor(in_turn), persistent=False)
        self.register_buffer("relaxed", relaxations(self.continuations, progress=1, blur=LAST_BLUR))
        self.register_buffer("stage", torch.tensor(-1))
        self.register_buffer("typical_cost", starts.new_ones(()))

    @torch.no_grad()
    def begin(self, integrator: Integrator) -> None:
        """Find the problem's sizes, and draw the candidates."""
        self._find_sizes(integrator)
        self._draw()
        with integrator.using():
            self.typical_cost.fill_(self.costs(integrator).abs().median().nan_to_num(0, 0).item() or 1.0)

    def _draw(self) -> None:
        """The first of each continuation does nothing."""
        directions = self._directions(stage=0)
        amplitudes = 10 ** (1.5 * torch.rand(len(self.values), 1).to(self.values) - 1.2)
        amplitudes[: len(CONTINUATIONS)] = 0
        drawn = amplitudes * torch.randn(len(self.values), directions.shape[1]).to(self.values) @ directions.T
        self.values.copy_(drawn.view_as(self.values))

    @torch.no_grad()
    def enter(self, stage: int, optimizer: SideBySideBFGS, integrator: Integrator) -> None:
        """Go on to that stage, unless the search is there or further."""
        if stage <= self.stage:
            return
        self.stage.fill_(stage)
        directions, values = self._directions(stage), optimizer.accepted
        if self.timetable.control.kind != "polynomial":
            values = self.bounded.unsaturated(values)
        jitter = JITTER * torch.randn(len(values), directions.shape[1]).to(values) @ directions.T
        self.values.copy_(values + jitter.view_as(values))
        with integrator.using():
            if self._measure_edges(integrator):  # They have run after a gain that does not exist.
                self._draw()
                self._measure_edges(integrator)
        blur = FIRST_BLUR * (LAST_BLUR / FIRST_BLUR) ** (stage / (STAGES - 1))
        self.relaxed.copy_(relaxations(self.continuations, progress=stage / RELAXED_STAGES, blur=blur))
        optimizer.restart(directions)

    def run(self, integrator: Integrator, steps: int) -> Tensor:
        """The whole search without a Trainer. Returns each candidate's plan."""
        self.begin(integrator)
        optimizer = SideBySideBFGS(self.values)
        for step in range(steps):
            self.enter(stage_at(step, steps), optimizer, integrator)
            optimizer.zero_grad()
            with torch.enable_grad():
                costs = self.costs(integrator)
                self.total(costs).backward()
            optimizer.step(losses=costs.detach())
        return self.plans(optimizer.accepted)

    def plans(self, values: Tensor) -> Tensor:
        """The controls at the timetable's times: (times, candidates, controls)."""
        return self.bounded(torch.einsum("tn,knc->tkc", self.timetable.basis.to(values), values))

    def costs(self, integrator: Integrator) -> Tensor:
        """Of each candidate in the present stage, or infinity if it cannot be solved."""
        inputs = self._inputs(self.plans(self.values), self.relaxed)

        def solve(rows: slice) -> Tensor:
            return self.plant.cost(
                self._solve(integrator, self.starts[rows], inputs[:, rows])[-1], inputs[-1, rows]
            )

        return surviving(solve, len(self.starts))

    def total(self, costs: Tensor) -> Tensor:
        """A loss whose gradient is each candidate's own."""
        return costs[costs.isfinite()].sum() + 0 * self.values.sum()

    def paths(self, integrator: Integrator, plans: Tensor) -> Tensor:
        """Of the relaxed plant: (times, candidates, states + 1), and infinity for a candidate that fails."""
        return self._paths(integrator, self.starts, self._inputs(plans, self.relaxed))

    def _paths(self, integrator: Integrator, starts: Tensor, inputs: Tensor) -> Tensor:
        def solve(rows: slice) -> Tensor:
            return self._solve(integrator, starts[rows], inputs[:, rows]).transpose(0, 1)

        return surviving(solve, len(starts), (len(inputs), starts.shape[1] + 1)).transpose(0, 1)

    def _solve(self, integrator: Integrator, starts: Tensor, inputs: Tensor) -> Tensor:
        return integrator(
            self.plant, with_cost(starts), self.timetable.times, inputs=inputs, hold=self.timetable.hold
        )

    def _inputs(self, plans: Tensor, relaxed: Tensor) -> Tensor:
        return torch.cat([plans, relaxed.expand(*plans.shape[:2], -1)], -1)

    def _directions(self, stage: int) -> Tensor:
        """The last two stages are on the finest grid."""
        level = min(stage * (self.levels - 1) // (STAGES - 2), self.levels - 1)
        return self.timetable.directions(2 ** (self.levels - 1 - level), len(self.problem.controls)).to(
            self.values
        )

    def _measure_edges(self, integrator: Integrator) -> bool:
        plans = self.plans(self.values)
        times = plans.new_tensor(self.timetable.times)
        paths, inputs = self.paths(integrator, plans), self._inputs(plans, self.relaxed)
        return self.plant.measure_edges(times, paths, inputs, typical_cost=self.typical_cost.item())

    def _find_sizes(self, integrator: Integrator) -> None:
        """A control's scale is the constant that lowers the cost most, or half its range unless that is far wider.

        They are tried one deviation off the central start, since from that one there may be nothing to do.
        """
        bounded, problem, true_cost = self.bounded, self.problem, self.relaxed[:1]
        start = problem.starts(torch.ones(1, len(problem.states))).to(self.values)
        sizes = start.new_tensor([0.0, *TRIED_SIZES, *-TRIED_SIZES])
        half_ranges = (bounded.high - bounded.low) / 2
        self._limit_speed(start, half_ranges.nan_to_num(posinf=1.0))
        for index, half_range in enumerate(half_ranges):
            tried = bounded.centre.repeat(len(sizes), 1)
            tried[:, index] += sizes
            tried = tried.clamp(bounded.low, bounded.high)
            inputs = self._inputs(tried.expand(len(self.timetable.times), -1, -1), true_cost)
            with integrator.using():
                best = self._lowest_of(integrator, start, inputs, sizes)
            helpful = (tried[best, index] - bounded.centre[index]).abs() if best else start.new_ones(())
            bounded.scale[index] = half_range if half_range < LOOSE_BOUNDS * helpful else helpful
        self._limit_speed(start, bounded.scale)

    def _lowest_of(self, integrator: Integrator, start: Tensor, inputs: Tensor, sizes: Tensor) -> int:
        """The place of the best constant. They are tried from the smallest up, until one does far more harm than good."""
        costs = torch.full_like(sizes, torch.inf)
        for rows in sizes.abs().argsort().split(9):
            paths = self._paths(integrator, start.expand(len(rows), -1), inputs[:, rows])
            is_undefined = self.plant.undefined(
                start.new_tensor(self.timetable.times), paths, inputs[:, rows]
            ).any(0)
            costs[rows] = self.plant.cost(paths[-1], inputs[-1, rows]).masked_fill(is_undefined, torch.inf)
            if (costs[rows[-2:]] - costs[0] > LOOSE_BOUNDS * costs[0].abs()).all():
                break
        return int(costs.nan_to_num(torch.inf, torch.inf).argmin())

    def _limit_speed(self, start: Tensor, scale: Tensor) -> None:
        bounded = self.bounded
        controls = (bounded.centre + torch.stack([scale, -scale])).clamp(bounded.low, bounded.high)
        self.plant.limit_speed(torch.inf)
        slopes = self.plant(
            0.0, with_cost(start).expand(2, -1), self._inputs(controls[None], self.relaxed[:1])[0]
        )
        speeds = torch.cat([slopes[:, :-1].flatten(), start[0] / self.problem.horizon]).abs().nan_to_num(0, 0)
        self.plant.limit_speed(SPEED_LIMIT * (speeds.max().item() or 1.0))
