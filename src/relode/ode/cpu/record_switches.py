"""Inequalities in the slopes: finding where one changes, and carrying the sensitivities across."""

from typing import NamedTuple

import numpy as np

from relode.ode.cpu.compiling import part
from relode.ode.cpu.record_slopes import Code, Work, live_index, place, run, slope

# A distance that bends by more than this share of its size within a step might change sign twice in it.
MOST_BEND = 0.25


class Switches(NamedTuple):
    """`before` and `after` hold each distance and its rate, at the two ends of a step."""

    value: np.ndarray
    jacobian: np.ndarray
    before: np.ndarray
    after: np.ndarray

    @classmethod
    def of(cls, code: Code) -> "Switches":
        count, columns = code.switches, code.states + code.parameters + code.inputs + 1
        return cls(
            np.zeros(2 * count), np.zeros((2 * count, columns)), np.zeros((count, 2)), np.zeros((count, 2))
        )


@part
def look(
    code: Code,
    work: Work,
    switches: Switches,
    state: np.ndarray,
    slopes: np.ndarray,
    elapsed: float,
    found: np.ndarray,
) -> None:
    place(code, work, state, elapsed)
    work.sources[live_index(code)] = 1.0
    run(code.switch, work, switches.value, switches.jacobian)
    work.sources[live_index(code)] = 0.0
    first, length = code.states + code.parameters, work.clock[1]
    for k in range(code.switches):
        rate = switches.jacobian[k, first + code.inputs]
        for i in range(code.states):
            rate += switches.jacobian[k, i] * slopes[i, 0]
        for i in range(code.inputs):
            factor = switches.jacobian[k, first + i] / length
            for degree in range(1, work.drive.shape[0]):
                rate += factor * degree * work.drive[degree, i]
                factor *= elapsed / length
        found[k, 0], found[k, 1] = switches.value[k], rate


@part
def settle(code: Code, work: Work, switches: Switches, elapsed: float) -> None:
    """Set the modes to what holds in the present state, and then the first slope."""
    if code.switches:
        look(code, work, switches, work.state, work.slopes[0], elapsed, switches.before)
        for k in range(code.switches):
            work.sources[live_index(code) + 1 + k] = switches.value[code.switches + k]
    work.sources[live_index(code)] = 0.0
    slope(code, work, work.state, elapsed, work.slopes[0])
    if code.switches:
        look(code, work, switches, work.state, work.slopes[0], elapsed, switches.before)


@part
def first_change(code: Code, work: Work, switches: Switches, size: float) -> tuple[int, float, bool]:
    """After `look` at a step's end: the first switch that changed or -1, how far into the step, and if any bends."""
    first, share, bends = -1, 1.0, False
    for k in range(code.switches):
        start, end = switches.before[k, 0], switches.after[k, 0]
        early, late = size * switches.before[k, 1], size * switches.after[k, 1]
        bend = abs(late - early) / 4 + abs(end - start - (early + late) / 2)
        bends |= bend > MOST_BEND * (abs(start) + abs(end))
        if switches.value[code.switches + k] != work.sources[live_index(code) + 1 + k]:
            own = abs(start) / (abs(start) + abs(end))
            if first < 0 or own < share:
                first, share = k, own if own <= 1 else 0.5
    return first, share, bends


@part
def cross(code: Code, work: Work, switches: Switches, which: int, elapsed: float) -> None:
    """A switch at the time τ adds (slope before − slope after)·∂τ to the sensitivities."""
    count, width = work.state.shape
    rate, delays, old = switches.after[which, 1], work.point[0], work.slopes[len(work.slopes) - 1]
    for column in range(1, width):
        change = 0.0
        if column <= code.parameters:
            change = switches.jacobian[which, count + column - 1] * work.scales[column - 1]
        for i in range(count):
            change += switches.jacobian[which, i] * work.state[i, column]
        delays[column] = -change / rate if rate else 0.0
    settle(code, work, switches, elapsed)
    for i in range(count):
        for column in range(1, width):
            work.state[i, column] += (old[i, 0] - work.slopes[0, i, 0]) * delays[column]
    slope(code, work, work.state, elapsed, work.slopes[0])
