"""The adjoint's backward solve, checked against the stored states.

It solves for y backward, which is unstable wherever the state has decayed, and then evaluates the field's Jacobian on
a wrong path. Such a solve arrives far from the next stored state. It is then made again, with a state stored after
every forward step. It stays the continuous adjoint, with the error of its own steps.

Samples with steps of their own always go back that way. The gradient that they share can choose no one's steps, but
their forward steps resolve it.
"""

import math
from contextlib import suppress
from dataclasses import replace

import numpy as np
from torch import Tensor, dist, finfo

from relode.errors import SolveError
from relode.ode.methods import failures
from relode.ode.methods.engine import Engine, Retracing, Solution
from relode.ode.methods.grid import Grid, Knots

# The errors of a few dozen steps add up to less than this many tolerances.
MOST_TOLERANCES = 100
# Fixed steps have no tolerance. By their order, this share of the state is more than sensible ones miss by.
MOST_MISSED = {1: 0.3, 2: 0.1}
MOST_MISSED_AT_HIGH_ORDER = 0.01
# A miss of this share of the state, though every step's state is stored, leaves nothing of the gradient.
HOPELESS = 0.1
# An entry near zero counts as this share of the largest, since the others' errors reach it.
LEAST_SHARE = 0.01
ROUND_OFF = 1000  # units in the last place that the steps there and back may lose


def adjoint_gradients(
    engine: Engine, plan: Retracing, solution: Solution, cotangents: Tensor
) -> list[Tensor]:
    """`solution` holds the stored states."""
    stored, stepper = solution.states, plan.stepper
    tolerances = allowed_miss(
        stepper.control and (stepper.control.rtol, stepper.control.atol), stepper.tableau.order
    )
    if stepper.control is None and len(stepper.grid) < len(stored):  # Every step starts from a stored state.
        return engine.retrace(plan, stored, cotangents).gradients
    if not plan.is_per_sample:
        with suppress(SolveError):  # as from a path that has gone astray
            gradients, arrived = engine.retrace(plan, stored, cotangents)
            if not has_missed(arrived, stored, *tolerances):
                return gradients
    plan, steps = _with_every_state(plan, solution.steps())
    with engine.aside() as again:
        stored = again.march(steps, solution.tableau, stored[0]).states
    gradients, arrived = engine.retrace(plan, stored, cotangents)
    if stepper.control and has_missed(arrived, stored, max(tolerances[0], HOPELESS), tolerances[1]):
        raise astray()
    return gradients


def allowed_miss(tolerances: tuple[float, float] | None, order: int) -> tuple[float, float]:
    """As a relative and an absolute tolerance, from those of the steps if they have any."""
    if tolerances is None:
        return MOST_MISSED.get(order, MOST_MISSED_AT_HIGH_ORDER), 0.0
    return MOST_TOLERANCES * tolerances[0], MOST_TOLERANCES * tolerances[1]


def has_missed(arrived: Tensor, stored: Tensor, rtol: float, atol: float) -> bool:
    """Whether in any interval the root mean square of the miss is above atol + rtol·|y|."""
    width = stored.shape[1:].numel()
    # Most solves miss by less in all intervals together than atol allows in one, which is quicker to see.
    if not width or dist(arrived, stored[:-1]).item() <= atol * math.sqrt(width):
        return False
    limits = finfo(stored.dtype)
    rtol, atol = max(rtol, ROUND_OFF * limits.eps), atol or limits.tiny
    found, states = (failures.as_array(values).reshape(-1, width) for values in (arrived, stored))
    sizes = np.maximum(np.abs(states[:-1]), np.abs(states[1:]))
    allowed = atol + rtol * np.maximum(sizes, LEAST_SHARE * sizes.max(axis=1, keepdims=True))
    with np.errstate(over="ignore", invalid="ignore"):
        ratios = (found - states[:-1]) / allowed
        return not np.einsum("ij,ij->i", ratios, ratios).max() <= width


def astray() -> SolveError:
    return SolveError(
        "The state cannot be retraced backward: it decays too fast, as a stiff one does, so the gradient would be "
        "wrong. Backpropagate through the steps.",
        "blow-up",
    )


def _with_every_state(plan: Retracing, steps: Grid) -> tuple[Retracing, Grid]:
    """The new plan, and the forward `steps` with an output for each state that it stores."""
    backward = plan.stepper
    if backward.control is None and steps.points.shape[1] == 1:  # It keeps its own steps.
        grid = backward.grid
        finer = plan._replace(stepper=backward.over(grid), outputs=grid.outputs[plan.outputs])
        return finer, steps.with_outputs_at(grid.points[:, 0])
    # A stop is a step's number and a place in it, which as a complex number sorts in that order.
    outputs = steps.outputs + 1j * (1 if steps.places is None else steps.places)
    stops = np.union1d(np.arange(len(steps) + 1) + 1j, outputs)
    numbers, places = stops.real.astype(np.int64), stops.imag.copy()
    segments = steps.divided(Knots(numbers[1:] - 1, places[1:]))
    finer = plan._replace(
        stepper=backward.over(segments), outputs=np.searchsorted(stops, outputs[plan.outputs])
    )
    return finer, replace(steps, outputs=numbers, places=places)
