"""Single steps for a state together with its sensitivities, by an explicit method or by Radau's."""

import math
from typing import NamedTuple

import numpy as np

from relode.compiler.llvm.loops import VECTOR
from relode.ode.cpu import newton as equations
from relode.ode.cpu.compiling import inlined, part
from relode.ode.cpu.newton import SENSITIVITY_SLACK
from relode.ode.cpu.record_slopes import Code, Work, inlined_slope, slope
from relode.ode.cpu.simd import vectors
from relode.ode.methods import radau

# A state that has not yet left zero has no size of its own. It borrows this share of the largest state's.
BORROWED = 1e-16
ROUNDING = 100 * 2.0**-52  # of a sum whose terms cancel, as a share of their sizes
NEWTON_SHARE = 0.1  # of rtol: what the iteration may leave, since that adds up over the steps
NODES = radau.NODES


class Method(NamedTuple):
    """An explicit tableau, which has no `error` if it takes `steps` fixed steps between two rows.

    A state's error is held below rtol·|y| plus the smaller of `atol` and rtol·`depth`·(its largest size so far).
    """

    rows: np.ndarray
    fractions: np.ndarray
    error: np.ndarray
    order: int
    is_fsal: bool
    is_implicit: bool  # Radau's method from the start
    may_turn_implicit: bool
    rtol: float
    atol: float
    depth: float
    max_step: float
    steps: int
    budget: float  # the steps that may be tried between two rows
    record_budget: float  # and in a record, beyond some for each row


@inlined
def copy(source: np.ndarray, target: np.ndarray) -> None:
    for i in range(source.shape[0]):
        for column in range(source.shape[1]):
            target[i, column] = source[i, column]


@inlined
def _combine(
    work: Work, weights: np.ndarray, stages: int, size: float, keeps: bool, result: np.ndarray
) -> None:
    """size·Σ weights·slopes, added to the state if it `keeps` that."""
    count = result.size
    for first in range(0, count, VECTOR):
        total = vectors(work.slopes, first)[0] * (size * weights[0])
        for stage in range(1, stages):
            total += vectors(work.slopes, stage * count + first)[0] * (size * weights[stage])
        vectors(result, first)[0] = vectors(work.state, first)[0] + total if keeps else total


@inlined
def _set_tolerances(method: Method, work: Work, rtol: float, size: float) -> None:
    count, largest = len(work.peaks), 1e-70
    for i in range(count):
        largest = max(largest, work.peaks[i])
    for i in range(count):
        own, terms = max(abs(work.state[i, 0]), abs(work.new[i, 0])), 0.0
        for k in range(count):
            terms += abs(work.jacobian[i, k] * work.state[k, 0])
        rounding = ROUNDING * terms * size / (1 + size * abs(work.jacobian[i, i]))
        floor = method.depth * (rtol * work.peaks[i] + BORROWED * largest)
        work.tolerances[i] = rtol * own + min(method.atol, floor) + min(rtol * largest, rounding)


@inlined
def _error(work: Work, errors: np.ndarray, rtol: float) -> float:
    """The largest, in tolerances. NaN if the step met one."""
    worst = total = 0.0
    for i in range(work.new.shape[0]):
        worst = max(worst, abs(errors[i, 0]) / work.tolerances[i])
        for column in range(work.new.shape[1]):
            error, new = abs(errors[i, column]), abs(work.new[i, column])
            total += error + new + abs(work.slopes[-1, i, column])
            allowed = SENSITIVITY_SLACK * (work.tolerances[i] + rtol * (new + abs(work.state[i, column])))
            if error > worst * allowed:
                worst = error / allowed
    return worst if total < math.inf else math.nan


@part
def explicit_step(code: Code, method: Method, work: Work, elapsed: float, size: float) -> float:
    """From `state` and the first slope to `new` and the last slope. Returns the error."""
    stages, last = len(method.fractions), len(work.slopes) - 1
    inner = stages - 1 if method.is_fsal else stages
    for stage in range(1, inner):
        _combine(work, method.rows[stage], stage, size, True, work.point)
        inlined_slope(code, work, work.point, elapsed + method.fractions[stage] * size, work.slopes[stage])
    _combine(work, method.rows[stages], inner, size, True, work.new)
    slope(code, work, work.new, elapsed + size, work.slopes[last])
    if method.is_fsal:
        copy(work.slopes[last], work.slopes[inner])
    if len(method.error):
        _combine(work, method.error, stages, size, False, work.errors)
    _set_tolerances(method, work, method.rtol, size)
    return _error(work, work.errors, method.rtol)


@part
def stiffness(work: Work, stages: int, size: float) -> float:
    """The step times the fastest rate, from the last two stages, which are both at its end."""
    slopes = states = 0.0
    for i in range(len(work.peaks)):
        slopes += ((work.slopes[stages - 1, i, 0] - work.slopes[stages - 2, i, 0]) / work.tolerances[i]) ** 2
        states += ((work.new[i, 0] - work.point[i, 0]) / work.tolerances[i]) ** 2
    return size * math.sqrt(slopes / states) if states > 0 else 0.0


@part
def implicit_step(code: Code, method: Method, work: Work, elapsed: float, size: float) -> float:
    """As `explicit_step`."""
    newton, (count, width) = work.newton, work.state.shape
    copy(work.state, newton.start)
    equations.begin(newton, size, equations.FORWARD)
    while True:
        for stage in range(3):
            for i in range(count):
                for column in range(width):
                    work.point[i, column] = work.state[i, column] + newton.increments[stage, i, column]
            slope(code, work, work.point, elapsed + NODES[stage] * size, newton.slopes[stage])
            if stage == 0 and equations.needs_jacobian(newton):
                copy(work.jacobian[:, :count], newton.jacobian)
        if equations.correct(newton, size, max(NEWTON_SHARE * method.rtol, ROUNDING)):
            break
    for i in range(count):
        for column in range(width):
            work.new[i, column] = work.state[i, column] + newton.increments[2, i, column]
    copy(work.slopes[0], work.errors)
    equations.estimate_error(newton, size, work.errors)
    slope(code, work, work.new, elapsed + size, work.slopes[len(work.slopes) - 1])
    # The estimate has a lower order than the method. Hairer and Wanner's rule makes up for that.
    rtol = max(0.1 * method.rtol ** (2 / 3), method.rtol)
    _set_tolerances(method, work, rtol, size)
    return _error(work, work.errors, rtol)
