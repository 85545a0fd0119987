"""Finding out why a solve failed or is in doubt, and saying so."""

import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from relode import limits
from relode.compiler.internals import is_traced
from relode.errors import AccuracyWarning, InputError, SolveError
from relode.ode.methods.grid import Grid
from relode.ode.methods.step_control import SPENT, STALLED_AT_NAN, STIFF, time_at

LIBRARIES = (str(Path(torch.__file__).parent), str(Path(__file__).parents[1]))


def non_finite(time: float, remedy: str = "") -> SolveError:
    return SolveError(
        f"The state became non-finite (NaN or infinite) at t = {time:.6g}. {remedy}"
        "Check the field, its weights and its inputs for NaN, overflow or division by zero.",
        "non-finite",
        time,
    )


class Stiff(SolveError):
    """The step budget is known not to suffice."""


def stopped(
    status: int, segments: Grid, segment: int, place: float, state: Tensor, budget: float
) -> SolveError:
    """The error of an adaptive solve that ended with this `status`, at `place` of the way through a segment."""
    time = time_at(segments.points[segment, 0].item(), segments.points[segment + 1, 0].item(), place, False)
    if status == SPENT:
        return SolveError(
            f"The step budget ({budget:,.0f} steps between output times) was spent at t = {time:.6g}. The problem may "
            "be stiff: try radau5, looser tolerances, a shorter span, or a larger budget.",
            "step budget",
            time,
        )
    if status == STIFF:
        return Stiff(
            f"The problem is stiff at t = {time:.6g}: stability keeps the steps so short that the step budget "
            f"({budget:,.0f} steps between output times) is far from enough. Use radau5, or set a larger budget.",
            "step budget",
            time,
        )
    size = largest(state)
    if not np.isfinite(size) or (status == STALLED_AT_NAN and size <= torch.finfo(state.dtype).max ** 0.25):
        return non_finite(time)
    return SolveError(
        f"Blow-up at t = {time:.6g}: the step size fell to nothing with the state at {size:.3g}. The solution "
        "ends there, so stop earlier or bound the field; in training, lower the learning rate.",
        "blow-up",
        time,
    )


def stopped_in_row(
    row: int, status: int, segments: Grid, segment: int, place: float, state: Tensor, budget: float
) -> SolveError:
    """As `stopped`, for a sample that takes its own steps."""
    error = stopped(status, segments.trajectory(row), segment, place, state, budget)
    return SolveError(f"In row {row} of the batch: {error}", error.reason, error.time)


def check_own_steps(count: int) -> None:
    if count > limits.GRID:
        raise InputError(
            f"The samples' own steps are over {limits.GRID:,} in all. Solve fewer at a time, or loosen the tolerances."
        )


def warn(message: str) -> None:
    """An AccuracyWarning at the caller's own line."""
    frame, level = sys._getframe(), 1
    while frame.f_back is not None and frame.f_code.co_filename.startswith(LIBRARIES):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, AccuracyWarning, stacklevel=level)


def warn_of_random_adjoint() -> None:
    warn(
        "The field draws random numbers, as dropout does, and the adjoint's backward solve draws others, so its "
        "gradient is wrong. Backpropagate through the steps, or draw the numbers once before the solve."
    )


def adaptive_under_transform() -> InputError:
    return InputError(
        "torch.func cannot follow an adaptive solver, which looks at the values to choose its steps. Use fixed steps, "
        "or torch.autograd."
    )


def refuse_second_derivatives(mode: str) -> None:
    if torch.is_grad_enabled():
        raise InputError(
            f"gradient='{mode}' gives first derivatives only. Use gradient='direct' for higher ones."
        )


@contextmanager
def in_the_adjoint(kind: type[SolveError] = SolveError) -> Iterator[None]:
    try:
        yield
    except SolveError as error:
        message = f"In the adjoint's backward solve, which gradient='direct' does not need: {error}"
        raise kind(message, error.reason, error.time) from None


def as_array(values: Tensor) -> np.ndarray:
    return (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)


def largest(values: Tensor, row: int | None = None) -> float:
    """The largest magnitude, or NaN, of all values or of one row."""
    if row is not None and not values.is_cpu:  # Only that row need leave the device.
        values, row = values[row], None
    array = as_array(values)
    return float(np.abs(array if row is None else array[row]).max(initial=0))


def check_states(grid: Grid, states: Tensor, march: Callable[[Grid, Tensor], Tensor]) -> None:
    """Raise a SolveError with the time of the first non-finite state, which `march` finds again."""
    # A step adds to the state, so what is non-finite stays so, and the last state tells all.
    if is_traced() or np.isfinite(largest(states, -1)):
        return
    failed = _first_failure(states)[0]
    if not failed:
        raise non_finite(float(grid.points[0, 0]), "It is so already in y0. ")
    known = failed - 1 if grid.places is None else 0
    first, last = grid.outputs[known], grid.outputs[failed]
    with torch.no_grad():
        each_step = march(grid.section(first, last, np.arange(first, last + 1)), states[known])
    taken, trajectory = _first_failure(each_step)
    points = grid.points[first + taken]
    raise non_finite(
        float(points[trajectory if len(points) > 1 else 0]),
        "The steps may be too long, or the solution may blow up: try more steps. ",
    )


def _first_failure(states: Tensor) -> tuple[int, int]:
    """The first output and trajectory that are non-finite; the last output if a random field now behaves."""
    bad = ~states.isfinite().reshape(len(states), states.shape[1] if states.ndim > 1 else 1, -1).all(dim=2)
    found = bad.nonzero()
    return (int(found[0, 0]), int(found[0, 1])) if len(found) else (len(states) - 1, 0)
