"""Steps for the gradient of a state at rest.

An entry at rest has no error to control, so its steps can be far too long for its gradient, which moves as a
neighbouring solution does: one from a nudged start, under nudged weights. Such a solve takes its neighbour's steps too.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import numpy as np
from torch import Tensor, finfo

from relode.errors import SolveError
from relode.ode.methods import failures
from relode.ode.methods.engine import Adapted, Engine, Nudge
from relode.ode.methods.grid import Knots
from relode.ode.methods.step_control import StepControl, Tolerance

# Entries at rest are moved by NUDGE tolerances, but by no more than the share MOST_NUDGE of 1 or of themselves. They
# are at rest if they move by less than the share RESTING of that.
NUDGE, MOST_NUDGE, RESTING = 1e5, 0.1, 1e-3
# Weights are moved by this share of themselves, and those at zero by this much: little, but far above a tolerance.
WEIGHT_NUDGE = 1e-2
# Where all rests, nothing else bounds the steps, so a looser tolerance than this would hardly notice the nudge.
LOOSEST = 1e-5
# In a large state some entries happen to end where they began. Fewer than this share, and none side by side, are that.
LEAST_RESTING = 1 / 256
# The neighbour's steps are needed if one of ours spans this many of them, or if they are this many times as many.
LONGER_STEP, MORE_STEPS = 1.25, 1.05

Steps = TypeVar("Steps")


class Neighbour(NamedTuple):
    start: np.ndarray
    rtol: Tolerance
    atol: Tolerance


def knots_beside_rest(engine: Engine, control: StepControl, found: Adapted) -> Knots | None:
    """The found steps and the neighbour's together, if the found ones are too long."""
    solution, knots = found.solution, found.solution.knots
    assert knots is not None
    tolerances = control.tolerances(solution.states.shape[1:])
    neighbour = neighbour_of(solution.states, found.after_first_step, *tolerances, control.per_sample)
    if neighbour is None:
        return None

    def steps(nudge: Nudge | None) -> Knots | None:
        with engine.aside(nudge) as beside:
            tighter = control.with_tolerances(neighbour.rtol, neighbour.atol)
            start = solution.states.new_tensor(neighbour.start)
            return beside.adapt(solution.grid, solution.tableau, tighter, start).solution.knots

    others = neighbours_steps(steps)
    if others is None:
        return None
    if not control.per_sample:
        return _united(knots, others)
    rests = (
        (neighbour.start != failures.as_array(solution.states[0]))
        .reshape(len(neighbour.start), -1)
        .any(axis=1)
    )
    united = {
        row: _united(knots.of_sample(row), others.of_sample(row)) for row in np.flatnonzero(rests).tolist()
    }
    if not any(united.values()):
        return None
    return Knots.side_by_side([united.get(row) or knots.of_sample(row) for row in range(len(rests))])


def _united(knots: Knots, others: Knots) -> Knots | None:
    if not are_too_long(knots.segments + knots.ends, others.segments + others.ends):
        return None
    both = np.union1d(knots.segments + 1j * knots.ends, others.segments + 1j * others.ends)
    return Knots(both.real.astype(np.int64), both.imag)


def neighbour_of(
    solved: Tensor, after_first_step: Tensor, rtol: Tolerance, atol: Tolerance, per_sample: bool = False
) -> Neighbour | None:
    """None if nothing rests. An entry that keeps still at first does, though something may move it later."""
    states = failures.as_array(solved)
    size, moved = np.abs(states[0]), np.abs(states[-1] - states[0])
    is_still = failures.as_array(after_first_step) == states[0]
    nudge = np.minimum(NUDGE * (atol + rtol * size), MOST_NUDGE * np.maximum(size, 1))
    if not (is_still | (moved < RESTING * nudge)).any():
        return None
    is_resting = is_still | (np.abs(states - states[0]).max(axis=0) < RESTING * nudge)
    in_order = is_resting.reshape(-1)
    is_chance = in_order.mean() < LEAST_RESTING and not (in_order[1:] & in_order[:-1]).any()
    all_rests = is_resting.reshape(len(size) if per_sample else 1, -1).all(axis=1).any()
    if is_chance and not all_rests and not (is_still & (moved == 0)).any():
        return None
    if all_rests and finfo(solved.dtype).eps < LOOSEST:
        rtol, atol = np.minimum(rtol, LOOSEST), np.minimum(atol, LOOSEST)
    return Neighbour(np.asarray(states[0] + is_resting * nudge * _uneven(size.shape)), rtol, atol)


def neighbours_steps(solve: Callable[[Nudge | None], Steps]) -> Steps | None:
    """With nudged weights, or else with the weights as they are, since a field may not bear other ones."""
    for nudge in (_nudged, None):
        try:
            return solve(nudge)
        except SolveError as error:
            failure = error
    if failure.reason == "step budget":
        failures.warn(f"The state is at rest, and its gradient could not be resolved. Beside it: {failure}")
    return None


def are_too_long(ends: np.ndarray, neighbours_ends: np.ndarray) -> bool:
    """Both are where steps end, rising from 0. A step that only reaches the end of a segment counts as a part of one."""
    lengths = np.diff(neighbours_ends, prepend=0)
    whole = np.maximum(lengths, np.where(neighbours_ends % 1 == 0, np.roll(lengths, 1), 0))
    passed = np.interp(
        ends, np.append(0, neighbours_ends), np.append(0, np.cumsum(lengths / np.where(whole, whole, 1)))
    )
    return bool(np.diff(passed, prepend=0).max() > LONGER_STEP or passed[-1] > MORE_STEPS * len(ends) + 1)


def _nudged(weight: Tensor) -> Tensor:
    weight = weight.detach()
    return weight + WEIGHT_NUDGE * weight.new_tensor(_uneven(weight.shape)) * weight.where(weight != 0, 1)


def _uneven(shape: tuple[int, ...]) -> np.ndarray:
    """Factors from a half to 1, so that no symmetry of the field keeps the neighbour at rest too."""
    return 1 - 0.5 * (np.arange(math.prod(shape)).reshape(shape) * math.sqrt(0.5) % 1)
