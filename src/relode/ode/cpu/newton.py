"""The equations of one Radau step, for `solve` and for the fitter of equations (Hairer and Wanner, IV.8).

The stages' increments Z solve A⁻¹Z = h·F(Z). Newton's iteration takes one Jacobian J for all stages. In the eigenvectors
of A⁻¹ its 3n × 3n system then falls into two of n × n: γ − hJ, which is real, and μ − hJ, which is complex. Their factors
serve from step to step, for as long as that is cheaper than new ones. The caller has the field, and so runs the loop:

    begin(newton, size, FORWARD)
    while True:
        ...  # write `slopes` at `start` + `increments`, and the `jacobian` if `needs_jacobian(newton)`
        if correct(newton, size, precision):
            break

A step's transpose has the same form with Aᵀ and Jᵀ. Further columns are sensitivities, which converge with the state.
"""

import math
from typing import NamedTuple

import numpy as np

from relode.ode.cpu.compiling import inlined, part
from relode.ode.cpu.lu import factorise, substitute
from relode.ode.methods import radau
from relode.ode.methods.radau import ERROR, SLOW, SMALLEST_SIZE

FORWARD, TRANSPOSED = range(2)
_INVERSE = np.linalg.inv(radau.MATRIX)
_values, _vectors = np.linalg.eig(_INVERSE)
_order = np.argsort(_values.imag)[[1, 2, 0]]  # γ, μ and its conjugate
_vectors = _vectors[:, _order]
_duals = np.linalg.inv(_vectors)
GAMMA, MU = radau.EIGENVALUE, complex(_values[_order[1]])
# For each direction: A⁻¹, the rows that take a residual into the eigenvectors, and those that bring it back.
INVERSES = np.array([_INVERSE, _INVERSE.T])
INWARD, OUTWARD = np.array([_duals[:2], _vectors.T[:2]]), np.array([_vectors.T[:2], _duals[:2]])

MOST_ITERATIONS = 30
# Sensitivities only steer a fit and give standard errors, so their tolerance is this many times the state's.
SENSITIVITY_SLACK = 100.0
# Old factors are dropped if the step has changed by this share, or a correction is that share of the one before it.
MOST_DRIFT, SLOW_WITH_OLD = 0.2, 0.3
# New factors cost about as much as this many iterations for each row, if there is one column.
ITERATIONS_FOR_A_ROW = 0.5
USUAL_ITERATIONS = 2  # that even new factors need
# The entries of `progress`. The factors are for the step FACTORED, or missing if that is zero, and have since cost DEBT
# further iterations. The last correction had the relative size CHANGE, and was RATE times the one before it.
FACTORED, DEBT, IS_OLD, ITERATION, CHANGE, RATE, EVALUATIONS, DIRECTION = range(8)


class Newton(NamedTuple):
    """The memory for one sample, or with a first axis for each. States are (n, columns)."""

    start: np.ndarray
    increments: np.ndarray
    slopes: np.ndarray
    left: np.ndarray  # each entry's largest correction in the last iteration
    jacobian: np.ndarray
    real_factors: np.ndarray
    complex_factors: np.ndarray
    pivots: np.ndarray
    real_right: np.ndarray
    complex_right: np.ndarray
    progress: np.ndarray

    @classmethod
    def of(cls, count: int, columns: int, samples: tuple[int, ...] = ()) -> "Newton":
        state, stages, square = (
            (*samples, count, columns),
            (*samples, 3, count, columns),
            (*samples, count, count),
        )
        return cls(
            start=np.zeros(state),
            increments=np.zeros(stages),
            slopes=np.zeros(stages),
            left=np.zeros(state),
            jacobian=np.zeros(square),
            real_factors=np.zeros(square),
            complex_factors=np.zeros(square, complex),
            pivots=np.zeros((*samples, 2, count), np.int64),
            real_right=np.zeros(state),
            complex_right=np.zeros(state, complex),
            progress=np.zeros((*samples, DIRECTION + 1)),
        )


@inlined
def of_sample(every: Newton, sample: int) -> Newton:
    return Newton(
        start=every.start[sample],
        increments=every.increments[sample],
        slopes=every.slopes[sample],
        left=every.left[sample],
        jacobian=every.jacobian[sample],
        real_factors=every.real_factors[sample],
        complex_factors=every.complex_factors[sample],
        pivots=every.pivots[sample],
        real_right=every.real_right[sample],
        complex_right=every.complex_right[sample],
        progress=every.progress[sample],
    )


@inlined
def forget(newton: Newton) -> None:
    """The next step makes new factors."""
    newton.progress[FACTORED] = 0.0


@inlined
def needs_jacobian(newton: Newton) -> bool:
    return newton.progress[FACTORED] == 0


@part
def begin(newton: Newton, size: float, direction: int) -> None:
    """For a step whose `size` is not zero."""
    progress, (count, columns) = newton.progress, newton.start.shape
    has_drifted = abs(size - progress[FACTORED]) > MOST_DRIFT * abs(size)
    if (
        direction != progress[DIRECTION]
        or has_drifted
        or progress[DEBT] * columns > ITERATIONS_FOR_A_ROW * count
    ):
        forget(newton)
    progress[IS_OLD], progress[DIRECTION] = not needs_jacobian(newton), direction
    progress[ITERATION], progress[CHANGE] = 0, math.inf
    for stage in range(3):
        for i in range(count):
            for column in range(columns):
                newton.increments[stage, i, column] = 0.0


@part
def correct(newton: Newton, size: float, precision: float) -> bool:
    """One iteration. It says whether that was the last: what is left is then under the relative `precision`, or else
    too large to be mended, which `estimate_error` shows."""
    progress, direction = newton.progress, int(newton.progress[DIRECTION])
    if needs_jacobian(newton):
        _factorise(newton, size)
    change = _apply_correction(newton, size, direction)
    rate = min(change / progress[CHANGE], 1.0) if 0 < change < math.inf else 0.0
    progress[ITERATION] += 1
    progress[EVALUATIONS] += 3
    progress[CHANGE], progress[RATE] = change, rate
    if progress[ITERATION] > USUAL_ITERATIONS:
        progress[DEBT] += 1
    if change < precision or (progress[ITERATION] > 2 and change * rate < precision):
        return True
    if progress[IS_OLD] and (not change < math.inf or (progress[ITERATION] > 2 and rate > SLOW_WITH_OLD)):
        forget(newton)
        begin(newton, size, direction)
        return False
    is_slow = progress[ITERATION] > 3 and rate > SLOW
    return is_slow or not change < math.inf or progress[ITERATION] == MOST_ITERATIONS


@part
def estimate_error(newton: Newton, size: float, errors: np.ndarray) -> None:
    """`errors` holds the slope at the step's start, and then its error with what Newton's iteration has left."""
    count, columns = errors.shape
    for i in range(count):
        for column in range(columns):
            errors[i, column] *= size
            for stage in range(3):
                errors[i, column] += ERROR[stage] * newton.increments[stage, i, column]
    substitute(newton.real_factors, newton.pivots[0], errors)
    for i in range(count):
        for column in range(columns):
            errors[i, column] = abs(errors[i, column]) + newton.progress[RATE] * newton.left[i, column]


@part
def _factorise(newton: Newton, size: float) -> None:
    count = len(newton.jacobian)
    for i in range(count):
        for k in range(count):
            # An infinite entry, as of a root at zero, would end the step. Without it the iteration may still converge.
            entry = -size * newton.jacobian[i, k] if math.isfinite(newton.jacobian[i, k]) else 0.0
            newton.real_factors[i, k] = newton.complex_factors[i, k] = entry
        newton.real_factors[i, i] += GAMMA
        newton.complex_factors[i, i] += MU
    factorise(newton.real_factors, newton.pivots[0])
    factorise(newton.complex_factors, newton.pivots[1])
    newton.progress[FACTORED], newton.progress[DEBT] = size, 0


@part
def _apply_correction(newton: Newton, size: float, direction: int) -> float:
    """Returns its relative size, or infinity if it is not finite."""
    increments, (count, columns) = newton.increments, newton.start.shape
    inverse, inward, outward = INVERSES[direction], INWARD[direction], OUTWARD[direction]
    for i in range(count):
        for column in range(columns):
            first, second = 0.0, 0j
            for stage in range(3):
                residual = size * newton.slopes[stage, i, column]
                for other in range(3):
                    residual -= inverse[stage, other] * increments[other, i, column]
                first, second = first + inward[0, stage].real * residual, second + inward[1, stage] * residual
            newton.real_right[i, column], newton.complex_right[i, column] = first, second
    substitute(newton.real_factors, newton.pivots[0], newton.real_right)
    substitute(newton.complex_factors, newton.pivots[1], newton.complex_right)
    change = total = 0.0
    for column in range(columns):
        largest = 1e-290
        for i in range(count):
            first_part, second_part = newton.real_right[i, column], newton.complex_right[i, column]
            left, reach = 0.0, 0.0
            for stage in range(3):
                correction = outward[0, stage].real * first_part + 2 * (outward[1, stage] * second_part).real
                increments[stage, i, column] += correction
                left, reach = max(left, abs(correction)), max(reach, abs(increments[stage, i, column]))
                total += abs(correction)
            newton.left[i, column] = left
            newton.real_right[i, column] = reach + abs(newton.start[i, column])
            largest = max(largest, newton.real_right[i, column])
        slack = SENSITIVITY_SLACK if column else 1.0
        for i in range(count):
            scale = slack * (newton.real_right[i, column] + SMALLEST_SIZE * largest)
            change = max(change, newton.left[i, column] / scale)
    return change if total < math.inf else math.inf
