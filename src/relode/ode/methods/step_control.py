"""Choosing the size of an adaptive step. PyTorch's stepper calls these functions, and the kernels compile them.

Sizes are fractions of a segment, whose `length` is in units of time. The rules are those of Hairer, Nørsett and
Wanner, Solving Ordinary Differential Equations I, section II.4, with torchdiffeq's constants.
"""

import math
from typing import Any, NamedTuple

import numpy as np

Tolerance = float | np.ndarray

SAFETY, MOST_GROWTH, MOST_SHRINKAGE = 0.9, 10.0, 0.2
# Without an estimate, the control needs only a step or two to correct this guess.
FIRST_GUESS = 1 / 20
# A sample's step is stretched by up to this share of itself, to reach the end of a segment.
SLIVER = 1e-6
# A step this small beside its start, or beside the second number if that is larger, makes no progress.
LEAST_STEP = (4 * 2.0**-52, 1e-12)
LEAST_TIME = 1e-20  # what a time of zero counts as, so that float32 holds a share of it
# Accuracy keeps the step times the field's fastest rate well below this. Above it, stability sets the step: the
# problem is stiff.
STABILITY_EDGE = 1.5
# How a solve ends. The last three are those of a record of typed equations alone.
DONE, PAUSED, STALLED, STALLED_AT_NAN, SPENT, STIFF, NO_START, NO_SLOPE, SLIDING = range(9)


class StepControl(NamedTuple):
    """`budget` counts the steps tried between two outputs. A `first_step` of zero means none is given.

    Error estimates cannot see a pulse that falls between the stages. So if the field `reads_time`, no step passes
    more than one output, which makes the outputs the scale on which the solver looks.

    Tolerances that differ between the entries of the flat state are the rows of `components`. `rtol` and `atol` are then
    the strictest.
    """

    rtol: float
    atol: float
    max_step: float = math.inf
    budget: float = math.inf
    first_step: float = 0.0
    estimates_first_step: bool = False
    reads_time: bool = False
    gives_up_early: bool = False  # on a stiff problem, in PyTorch, where spending the budget takes seconds
    per_sample: bool = False
    components: np.ndarray | None = None

    def tolerances(self, shape: tuple[int, ...]) -> tuple[Tolerance, Tolerance]:
        """rtol and atol, for a state of this shape."""
        if self.components is None:
            return self.rtol, self.atol
        return self.components[0].reshape(shape), self.components[1].reshape(shape)

    def is_resolved(self, epsilon: float) -> bool:
        """Whether numbers with this relative spacing can meet every entry's tolerance."""
        strictest = (
            max(self.rtol, self.atol) if self.components is None else self.components.max(axis=0).min()
        )
        return strictest >= epsilon / 4

    @classmethod
    def of(cls, rtol: Tolerance, atol: Tolerance, **others: Any) -> "StepControl":
        """Each tolerance is one number, or has the state's shape."""
        if isinstance(rtol, float) and isinstance(atol, float):
            return cls(float(rtol), float(atol), **others)
        components = np.array(np.broadcast_arrays(rtol, atol), float).reshape(2, -1)
        return cls(components[0].min().item(), components[1].min().item(), components=components, **others)

    def with_tolerances(self, rtol: Tolerance, atol: Tolerance) -> "StepControl":
        new = StepControl.of(rtol, atol)
        return self._replace(rtol=new.rtol, atol=new.atol, components=new.components)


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


def own_end(place: float, stride: float, length: float, max_step: float) -> float:
    """Where a sample's next try ends. Its `stride` is in units of time, and zero before its first step."""
    if length == 0:
        return 1.0
    end = place + min(stride or FIRST_GUESS * length, max_step) / length
    return 1.0 if end > 1 - SLIVER * (end - place) else end


def own_stride(stride: float, taken: float, is_last: bool, error: float, order: int) -> float:
    """After a try that was `taken` long. The last of a segment may have been cut short, which is no reason to slow."""
    proposed = next_size(taken, error, order)
    return max(proposed, stride) if is_last and error <= 1 else proposed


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


def clear_of_ends(time: float, start: float, end: float, margin: float) -> float:
    """At least that share of their sizes away from them."""
    low, high = min(start, end), max(start, end)
    low, high = low + margin * max(abs(low), LEAST_TIME), high - margin * max(abs(high), LEAST_TIME)
    return min(max(time, low), high) if low <= high else (start + end) / 2
