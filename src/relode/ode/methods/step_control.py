"""Choosing the size of an adaptive step. PyTorch's stepper calls these functions, and the kernels compile them.

Sizes are fractions of a segment, whose `length` is in units of time. The rules are those of Hairer, Nørsett and
Wanner, Solving Ordinary Differential Equations I, section II.4, with torchdiffeq's constants.
"""

import math
from typing import NamedTuple

SAFETY, MOST_GROWTH, MOST_SHRINKAGE = 0.9, 10.0, 0.2
# Without an estimate, the control needs only a step or two to correct this guess.
FIRST_GUESS = 1 / 20
# A step this small beside its start, or beside the second number if that is larger, makes no progress.
LEAST_STEP = (4 * 2.0**-52, 1e-12)
# Accuracy keeps the step times the field's fastest rate well below this. Above it, stability sets the step: the
# problem is stiff.
STABILITY_EDGE = 1.5
# How a solve ends. The last four are those of a record of typed equations alone.
DONE, PAUSED, STALLED, STALLED_AT_NAN, SPENT, STIFF, NO_START, NO_SLOPE, NO_OUTPUT, SLIDING = range(10)


class StepControl(NamedTuple):
    """`budget` counts the steps tried between two outputs. A `first_step` of zero means none is given.

    Error estimates cannot see a pulse that falls between the stages. So if the field `reads_time`, no step passes
    more than one output, which makes the outputs the scale on which the solver looks.
    """

    rtol: float
    atol: float
    max_step: float = math.inf
    budget: float = math.inf
    first_step: float = 0.0
    estimates_first_step: bool = False
    reads_time: bool = False
    gives_up_early: bool = False  # on a stiff problem, in PyTorch, where spending the budget takes seconds


def size_factor(error: float, order: int) -> float:
    """For the step after one whose `error` is that multiple of the tolerance. A step that met a NaN was too long."""
    if error == 0:
        return MOST_GROWTH
    if not error < math.inf:
        return MOST_SHRINKAGE
    return min(MOST_GROWTH, max(SAFETY / error ** (1 / order), MOST_SHRINKAGE))


def next_size(size: float, error: float, order: int) -> float:
    """A step that was accepted is not followed by a shorter one."""
    return size * max(size_factor(error, order), 1.0 if error < 1 else 0.0)


def trial_size(state: float, slope: float, length: float) -> float:
    """An Euler step that changes the state by a hundredth. Its arguments are norms, in tolerances."""
    is_usable = 1e-5 <= state < math.inf and 1e-5 * length <= slope < math.inf
    return min(0.01 * state / slope if is_usable else 1e-6 / length, 1.0)


def first_size(trial: float, slope: float, change: float, length: float, order: int) -> float:
    """From the norms of the slope and of its `change` over the `trial` step."""
    largest = max(slope / length, change / trial / length / length)
    if not 1e-15 < largest < math.inf:
        return min(100 * trial, max(1e-6 / length, 1e-3 * trial))
    return min(100 * trial, (0.01 / largest) ** (1 / order) / length)


def is_too_small(size: float, place: float) -> bool:
    return size <= LEAST_STEP[0] * max(place, LEAST_STEP[1])


def time_at(start: float, end: float, place: float, inside: bool) -> float:
    """Never outside the span, even by a rounding error. `inside` it, the end is taken from the side it is reached."""
    time = start + place * (end - start)
    if place >= 1:
        time = end - math.copysign(end * 2.0**-52, end - start) if inside else end
    return min(max(time, min(start, end)), max(start, end))
