"""Linear feedback around locally best paths, by the iterative linear-quadratic regulator of Li and Todorov.

A plan alone cannot teach a policy: it says nothing of what to do beside its path, and an unstable plant leaves it. Each
iteration here linearises the plant along a path, solves Riccati's recursion backward, and follows its feedback forward.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from relode.equations.relaxed import RelaxedPlant
from relode.ode.integrator import Integrator
from relode.training.control.bounds import Bounded
from relode.training.control.solving import surviving, with_cost

SHARES = (1.0, 0.3, 0.06)  # of a step, which are tried at once
SHIFTS = 6
# A path takes another way if a state is this many of its deviations off, and is worth trying up to this share more cost.
ANOTHER_WAY, RIVALS_EXCESS = 0.3, 0.5
# By this share the other way must be cheaper. A network hesitates where two ways part, so they should part seldom.
PREFERENCE = 0.4
# What a bounded control is taken to cost at least over half its range, as a share of the path's whole cost. Otherwise
# one that is free would get an infinite gain.
LEAST_PRICE = 0.01


class Regulators(NamedTuple):
    """u = controls + gains·(x − states), within the bounds. The first two axes are the times and the paths."""

    states: Tensor
    controls: Tensor
    gains: Tensor
    costs: Tensor  # (paths,), and infinity for a path that has not been solved

    def take(self, paths: Tensor) -> "Regulators":
        return Regulators(
            self.states[:, paths], self.controls[:, paths], self.gains[:, paths], self.costs[paths]
        )


class RegulatorSearch:
    """On the `plant` with the inputs `relaxed` after its controls, at `times`."""

    def __init__(
        self,
        plant: RelaxedPlant,
        relaxed: Tensor,
        bounded: Bounded,
        times: np.ndarray,
        integrator: Integrator,
    ) -> None:
        self.plant, self.relaxed, self.times, self.integrator = plant, relaxed, times, integrator
        self.low, self.high = bounded.low, bounded.high

    def best_from(self, start: Tensor, guesses: Tensor, iterations: int) -> Regulators:
        """The best regulator that any of the `guesses` (times, n, states + controls) leads to, and then the best that
        takes another way, if one is nearly as good. From some starts that one may be far better."""
        width, starts = len(start), start.expand(guesses.shape[1], -1)
        found = self._improved(starts, guesses[..., :width], guesses[..., width:], iterations)
        found = found.take(found.costs.argsort())
        best, lowest = found.states[:, :1], found.costs[0]
        distances = ((found.states - best) / best.std(0)).nan_to_num(0, 0, 0).square().mean(0).amax(1).sqrt()
        is_rival = (distances > ANOTHER_WAY) & (found.costs < lowest + RIVALS_EXCESS * lowest.abs())
        return found.take(torch.cat([is_rival.new_zeros(1, dtype=torch.int64), is_rival.nonzero()[:1, 0]]))

    @torch.no_grad()
    def carried(self, central: Regulators, starts: Tensor, iterations: int) -> Regulators:
        """A regulator for each of the `starts` that can be solved, as it is to be imitated.

        Each `central` one is moved out to each start in several shifts, since in one leap most would land in a worse
        minimum.
        """
        count, ways = len(starts), len(central.costs)
        origin, ends = central.states[0, :1], starts.repeat(ways, 1)
        found, shifts = central.take(torch.arange(ways).repeat_interleave(count)), min(SHIFTS, iterations)
        for shift in range(1, shifts + 1):
            own = max(iterations // (shifts + 2), 1) * (3 if shift == shifts else 1)
            found = self._improved(origin.lerp(ends, shift / shifts), found.states, found.controls, own)
        costs = found.costs.cpu().view(ways, count).clone()
        costs[1:] += PREFERENCE * costs[1:].abs()
        lowest, way = costs.min(0)
        found = found.take((way * count + torch.arange(count))[lowest.isfinite()])
        if not len(found.costs):
            return found
        steps, gains = self._riccati(found.states, found.controls, found.costs, is_for_imitation=True)
        is_on_a_bound = (found.controls <= self.low) | (found.controls >= self.high)
        return found._replace(controls=found.controls + steps * is_on_a_bound, gains=gains)

    @torch.no_grad()
    def _improved(self, starts: Tensor, states: Tensor, controls: Tensor, iterations: int) -> Regulators:
        """From first guesses of the `states` and `controls`, which need not fit the `starts` or the plant."""
        costs, every = torch.full_like(starts[:, 0], torch.inf), torch.arange(len(starts))
        for _ in range(iterations):
            steps, gains = self._riccati(states, controls, costs)
            tried = torch.cat([controls + share * steps for share in SHARES], 1)
            repeated = every.repeat(len(SHARES))
            found = self._follow(
                starts[repeated], Regulators(states[:, repeated], tried, gains[:, repeated], costs)
            )
            best = found.take(found.costs.view(len(SHARES), -1).argmin(0).cpu() * len(starts) + every)
            is_better = (best.costs < costs)[:, None]
            states, controls = best.states.where(is_better, states), best.controls.where(is_better, controls)
            costs = torch.minimum(best.costs, costs)
        return Regulators(states, controls, gains, costs)

    def _follow(self, starts: Tensor, regulators: Regulators) -> Regulators:
        """The paths that they really give."""
        plant, low, high, (count, width) = self.plant, self.low, self.high, regulators.gains.shape[2:]
        relaxed = self.relaxed

        def inputs(y: Tensor, table: Tensor) -> Tensor:
            states, controls, gains = table.split([width, count, count * width], -1)
            change = (gains.unflatten(-1, (count, width)) * (y[..., :-1] - states)[..., None, :]).sum(-1)
            bounded = torch.minimum(torch.maximum(controls + change, low), high)
            return torch.cat([bounded, relaxed.expand(*y.shape[:-1], -1)], -1)

        def solve(rows: slice) -> Tensor:
            return self.integrator(
                lambda t, y, table: plant(t, y, inputs(y, table)),
                with_cost(starts[rows]),
                self.times,
                inputs=tables[:, rows],
                hold="linear",
            ).transpose(0, 1)

        tables = torch.cat([regulators.states, regulators.controls, regulators.gains.flatten(2)], -1)
        paths = surviving(solve, len(starts), (len(self.times), width + 1)).transpose(0, 1).to(starts)
        given = inputs(paths, tables)
        costs = plant.cost(paths[-1], given[-1]).nan_to_num(torch.inf, torch.inf, torch.inf)
        return Regulators(paths[..., :-1], given[..., :count], regulators.gains, costs)

    def _riccati(
        self, states: Tensor, controls: Tensor, costs: Tensor, is_for_imitation: bool = False
    ) -> tuple[Tensor, Tensor]:
        """The step of the controls at each time, and their gains. A control that steps onto its bound gets none.

        For imitation, both are what they would be without that bound, and so tell where the control leaves it.
        """
        width, gaps = states.shape[-1], np.diff(self.times).tolist()
        transitions, running, final = self._expansions(torch.cat([states, controls], -1), width)
        price = (
            LEAST_PRICE
            * costs.abs().nan_to_num(0, 0)[:, None]
            / len(self.times)
            / ((self.high - self.low) / 2) ** 2
        )
        slope, curvature = final[0][:, :width], final[1][:, :width, :width]
        steps, gains = [], []
        for index in reversed(range(len(self.times) - 1)):
            carry = transitions[index]
            first = gaps[index] * running[0][index] + (slope[:, None] @ carry)[:, 0]
            second = gaps[index] * running[1][index] + carry.mT @ curvature @ carry
            right = torch.cat([first[:, width:, None], second[:, width:, :width]], 2)
            damped = second[:, width:, width:] + torch.diag_embed(price)
            solved = -torch.linalg.solve_ex(damped, right).result.nan_to_num(0, 0, 0)
            step = solved[..., 0].clamp(self.low - controls[index], self.high - controls[index])
            gain = solved[..., 1:] * (step == solved[..., 0])[..., None]
            closed = torch.cat([torch.eye(width).to(gain).expand(len(gain), -1, -1), gain], 1)
            slope = ((first + (second[..., width:] @ step[..., None])[..., 0])[:, None] @ closed)[:, 0]
            curvature = closed.mT @ second @ closed
            curvature = (curvature + curvature.mT) / 2
            steps.append(solved[..., 0] if is_for_imitation else step)
            gains.append(solved[..., 1:] if is_for_imitation else gain)
        return torch.stack([*steps[::-1], steps[0]]), torch.stack([*gains[::-1], gains[0]])

    def _expansions(
        self, points: Tensor, width: int
    ) -> tuple[Tensor, tuple[Tensor, Tensor], tuple[Tensor, Tensor]]:
        """About the `points` (x, u): the map from their changes to the next state's, and the two costs' derivatives."""
        with torch.enable_grad():
            points, ends = points.clone().requires_grad_(), points[-1].clone().requires_grad_()
            slopes = self.plant(points.new_tensor(self.times)[:, None, None], *self._arguments(points, width))
            jacobian = torch.stack([_gradient(slope, points) for slope in slopes[..., :-1].unbind(-1)], -2)
            running = _quadratic(slopes[..., -1], points)
            final = _quadratic(self.plant.cost(*self._arguments(ends, width)), ends)
        gaps = points.new_tensor(np.diff(self.times))[:, None, None, None]
        square = torch.nn.functional.pad(jacobian, (0, 0, 0, points.shape[-1] - width))
        return torch.linalg.matrix_exp(gaps * square[:-1])[..., :width, :], running, final

    def _arguments(self, points: Tensor, width: int) -> tuple[Tensor, Tensor]:
        relaxed = self.relaxed.expand(*points.shape[:-1], -1)
        return with_cost(points[..., :width]), torch.cat([points[..., width:], relaxed], -1)


def _gradient(values: Tensor, points: Tensor, create_graph: bool = False) -> Tensor:
    """Of each value by its own point."""
    total = values.sum() + 0 * points.sum()
    return torch.autograd.grad(total, points, retain_graph=True, create_graph=create_graph)[0].nan_to_num(
        0, 0, 0
    )


def _quadratic(values: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients, and the Hessians without their negative curvature, which is taken in units of their diagonal."""
    gradient = _gradient(values, points, create_graph=True)
    hessian = torch.stack([_gradient(part, points) for part in gradient.unbind(-1)], -2)
    units = hessian.diagonal(dim1=-2, dim2=-1).abs().sqrt()
    units = torch.where(units > 0, units, 1.0)
    outer = units[..., None] * units[..., None, :]
    spectrum, axes = torch.linalg.eigh((hessian / outer).nan_to_num(0, 0, 0))
    return gradient.detach(), outer * ((axes * spectrum.clamp(min=0)[..., None, :]) @ axes.mT)
