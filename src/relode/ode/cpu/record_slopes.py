"""Evaluating compiled equations for a state together with its sensitivities, and the memory that this takes.

Such an array has a row for each state. Its first column is the state, and the others are its derivatives.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from relode.compiler.llvm.loops import VECTOR
from relode.ode.cpu.compiling import inlined, part
from relode.ode.cpu.newton import Newton
from relode.ode.cpu.simd import call

OVERSHOOT = 1e-7  # of a state's largest size: so far below zero it is zero, but for the solver's error


class Code(NamedTuple):
    """The addresses of five `Differentiated` routines, and their sizes.

    They read the states, parameters, inputs, the time, the doses, whether inequalities are live, their modes, and
    then any constants. `switch` gives each inequality's distance from changing, and then whether each holds.
    """

    start: int
    slope: int
    jump: int
    observe: int
    switch: int
    states: int
    parameters: int
    inputs: int
    doses: int
    switches: int
    observed: int


def _padded(shape: Any) -> np.ndarray:
    """Zeros, with room after them for the rest of a vector."""
    count = int(np.prod(shape))
    return np.zeros(count + VECTOR)[:count].reshape(shape)


class Work(NamedTuple):
    """Memory. `clock` holds the present interval's first time and its length, and `drive` its inputs."""

    sources: np.ndarray
    scales: np.ndarray  # each parameter's derivative by its coordinate
    clock: np.ndarray
    drive: np.ndarray
    value: np.ndarray
    jacobian: np.ndarray
    state: np.ndarray
    new: np.ndarray
    point: np.ndarray
    slopes: np.ndarray  # of the stages, and last at the step's end
    errors: np.ndarray
    peaks: np.ndarray
    tolerances: np.ndarray
    newton: Newton

    @classmethod
    def of(cls, code: Code, constants: np.ndarray, stages: int, degrees: int, width: int) -> "Work":
        count, columns = code.states, code.states + code.parameters
        return cls(
            sources=np.concatenate(
                [np.zeros(columns + code.inputs + code.doses + code.switches + 2), constants]
            ),
            scales=_padded(code.parameters),
            clock=_padded(2),
            drive=_padded((degrees, code.inputs)),
            value=_padded(count),
            jacobian=_padded((count, columns)),
            state=_padded((count, width)),
            new=_padded((count, width)),
            point=_padded((count, width)),
            slopes=_padded((stages + 1, count, width)),
            errors=_padded((count, width)),
            peaks=_padded(count),
            tolerances=_padded(count),
            newton=Newton.of(count, width),
        )


@inlined
def live_index(code: Code) -> int:
    return code.states + code.parameters + code.inputs + 1 + code.doses


@inlined
def place(code: Code, work: Work, state: np.ndarray, elapsed: float) -> None:
    """Let the routines read this state, `elapsed` into the present interval."""
    sources, first = work.sources, code.states + code.parameters
    for i in range(code.states):
        sources[i] = state[i, 0]
    share = elapsed / work.clock[1] if elapsed else 0.0
    for i in range(code.inputs):
        value = 0.0
        for degree in range(work.drive.shape[0] - 1, -1, -1):
            value = value * share + work.drive[degree, i]
        sources[first + i] = value
    sources[first + code.inputs] = work.clock[0] + elapsed


@inlined
def run(address: int, work: Work, value: np.ndarray, jacobian: np.ndarray) -> None:
    call(address, (work.sources.ctypes.data, value.ctypes.data, jacobian.ctypes.data))


@inlined
def chain(work: Work, value: np.ndarray, jacobian: np.ndarray, state: np.ndarray, result: np.ndarray) -> None:
    """A routine's values, and their sensitivities from those of the state."""
    count, width = state.shape
    for i in range(result.shape[0]):
        result[i, 0] = value[i]
        for column in range(1, width):
            result[i, column] = 0.0
        for column in range(len(work.scales)):
            result[i, 1 + column] = jacobian[i, count + column] * work.scales[column]
        for k in range(count):
            entry = jacobian[i, k]
            if entry != 0:
                for column in range(1, width):
                    result[i, column] += entry * state[k, column]


@inlined
def _is_finite(values: np.ndarray) -> bool:
    total = 0.0
    for i in range(len(values)):
        total += values[i]
    return math.isfinite(total)


@inlined
def evaluate(code: Code, work: Work, jacobian: np.ndarray) -> None:
    """The slopes can be undefined just past a switch that is not yet found, and for a root of a state that has
    just overshot zero. They are then taken from the new branch, and at zero."""
    run(code.slope, work, work.value, jacobian)
    if not _is_finite(work.value):
        for i in range(code.states):
            if -OVERSHOOT * work.peaks[i] < work.sources[i] < 0:
                work.sources[i] = 0.0
        work.sources[live_index(code)] = 1.0
        run(code.slope, work, work.value, jacobian)
        work.sources[live_index(code)] = 0.0


@inlined
def inlined_slope(code: Code, work: Work, state: np.ndarray, elapsed: float, result: np.ndarray) -> None:
    place(code, work, state, elapsed)
    evaluate(code, work, work.jacobian)
    chain(work, work.value, work.jacobian, state, result)


@part
def slope(code: Code, work: Work, state: np.ndarray, elapsed: float, result: np.ndarray) -> None:
    inlined_slope(code, work, state, elapsed, result)
