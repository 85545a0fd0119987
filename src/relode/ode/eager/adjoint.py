"""The continuous adjoint: differentiate, then discretise.

Backward from the last output, solve y′ = f, z′ = −(∂f/∂y)ᵀz and g′ = −(∂f/∂θ)ᵀz; at the start z and g are the
gradients. At each output z jumps by ∂loss/∂y. Solving for y backward is unstable where solving forward is
stable, so y is reset to its stored value at each output and at each breakpoint of the controls, and where that is
not enough, `methods/retracing.py` has more states stored.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from relode.ode.eager.adaptive import Controller
from relode.ode.eager.own_steps import OwnSteps
from relode.ode.eager.products import pull_back
from relode.ode.eager.stepping import step
from relode.ode.methods import failures
from relode.ode.methods.engine import Retraced, Retracing
from relode.ode.methods.grid import Grid
from relode.ode.methods.tableaus import Tableau
from relode.ode.problem import Problem, Scheme
from relode.ode.solvers import Stats
from relode.ode.step_time import spread

WHOLE_SEGMENT = np.ones(1)


class AdjointSystem:
    """(y, z, g) as one flat vector, whose parts have these `sizes`."""

    def __init__(
        self, problem: Problem, tableau: Tableau, weights: Sequence[Tensor], shape: torch.Size
    ) -> None:
        self.problem, self.tableau, self.weights, self.shape = problem, tableau, weights, shape
        self.sizes = [shape.numel()] * 2 + [weight.numel() for weight in weights]

    def slope(self, grid: Grid, segment: int, s: float, packed: Tensor) -> Tensor:
        """d(y, z, g)/ds."""
        state, adjoint = (part.view(self.shape) for part in packed.split(self.sizes)[:2])
        span = spread(grid.sizes[segment], state)
        state, value = self._value(grid, segment, s, state)
        products = pull_back(value, [state, *self.weights], -span * adjoint)
        return torch.cat([part.reshape(-1).to(packed.dtype) for part in (span * value.detach(), *products)])

    def slope_of_rows(self, grid: Grid, place: float, rows: Tensor) -> Tensor:
        """d(y, z)/dt in the one step of `grid`, where each row holds a sample's y and then its z."""
        state, adjoint = (part.reshape(self.shape) for part in rows.chunk(2, 1))
        state, value = self._value(grid, 0, place, state)
        return self.rows(value.detach(), *pull_back(value, [state], -adjoint))

    def rows(self, state: Tensor, adjoint: Tensor) -> Tensor:
        return torch.cat([part.reshape(self.shape[0], -1) for part in (state, adjoint)], 1)

    def step(self, slope: Callable[[float, Tensor], Tensor], packed: Tensor) -> Tensor:
        """Over a whole segment."""
        fractions = self.tableau.fractions
        return step(self.tableau, lambda stage, point: slope(fractions[stage], point), packed, WHOLE_SEGMENT)[
            0
        ]

    def _value(self, grid: Grid, segment: int, s: float, state: Tensor) -> tuple[Tensor, Tensor]:
        with torch.enable_grad():
            state = state.detach().requires_grad_()
            return state, Scheme(self.problem, grid, self.tableau).evaluate(segment, s, state, {})


def _crossing(
    system: AdjointSystem, grid: Grid, plan: Retracing, stats: Stats
) -> Callable[[int, Tensor], Tensor]:
    """What takes the packed vector across a segment."""
    control, sizes = plan.stepper.control, system.sizes

    def counted(slope: Callable[..., Tensor], *arguments: Any) -> Tensor:
        stats.backward_evaluations += 1
        return slope(*arguments)

    if control is None:
        return lambda segment, packed: system.step(partial(counted, system.slope, grid, segment), packed)
    if not control.per_sample:
        parts = [*system.problem.parts, *system.problem.parts, *([] if plan.seminorm else sizes[2:])]
        controller = Controller(grid, system.tableau, control, parts)
        return lambda segment, packed: controller.cross(
            segment, partial(counted, system.slope, grid, segment), WHOLE_SEGMENT, packed
        )[0]
    accepted: list[Grid] = []
    slope = partial(counted, system.slope_of_rows)
    steps = OwnSteps(
        grid, system.tableau, control, slope, lambda one, _: accepted.append(one), system.shape[0]
    )

    def cross(segment: int, packed: Tensor) -> Tensor:
        """The samples' y and z choose the steps, which are then taken again with g."""
        steps.cross(
            segment, system.rows(*packed.split(sizes)[:2]), judged=lambda rows: list(rows.chunk(2, 1))
        )
        while accepted:
            packed = system.step(partial(system.slope, accepted.pop(0), 0), packed)
        return packed

    return cross


def retrace(
    problem: Problem,
    plan: Retracing,
    weights: Sequence[Tensor],
    stored: Tensor,
    cotangents: Tensor,
    stats: Stats,
) -> Retraced:
    """The gradients are those for y0 and the `weights`."""
    (grid, resets, jumps), shape = plan.events(), stored.shape[1:]
    system = AdjointSystem(problem, plan.stepper.tableau, weights, shape)
    cross, sizes = _crossing(system, grid, plan, stats), system.sizes
    packed, arrivals = stored.new_zeros(sum(sizes)), stored[:-1].clone()
    for segment in range(len(grid)):
        state, adjoint = packed.split(sizes)[:2]
        if resets[segment] >= 0:
            state.copy_(stored[resets[segment]].reshape(-1))
        if jumps[segment] >= 0:
            adjoint += cotangents[jumps[segment]].reshape(-1)
        packed = cross(segment, packed)
        if resets[segment + 1] >= 0:
            arrivals[resets[segment + 1]] = packed[: sizes[0]].view(shape)
    if not packed.isfinite().all():
        raise failures.non_finite(float(grid.points[-1, 0]), "Try more steps. ")
    _, adjoint, *gradients = packed.split(sizes)
    of_weights = [
        flat.view(weight.shape).to(weight.dtype) for flat, weight in zip(gradients, weights, strict=True)
    ]
    return Retraced([adjoint.view(shape) + cotangents[0], *of_weights], arrivals)
