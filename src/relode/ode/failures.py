"""Finding out why a solve failed, and saying so."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from relode.errors import SolveError
from relode.ode.stepping import Scheme


def non_finite(time: float, remedy: str = "") -> SolveError:
    return SolveError(
        f"The state became non-finite (NaN or infinite) at t = {time:.6g}. {remedy}"
        "Check the field, its weights and its inputs for NaN, overflow or division by zero.",
        "non-finite",
        time,
    )


def blow_up(time: float, size: float) -> SolveError:
    return SolveError(
        f"Blow-up at t = {time:.6g}: the step size fell to nothing with the state at {size:.3g}. The solution "
        "ends there, so stop earlier or bound the field; in training, lower the learning rate.",
        "blow-up",
        time,
    )


def spent_budget(time: float, budget: int) -> SolveError:
    return SolveError(
        f"The step budget ({budget:,} steps between output times) was spent at t = {time:.6g}. The problem may "
        "be stiff: try looser tolerances, a higher-order method, a shorter span, or a larger budget.",
        "step budget",
        time,
    )


def is_traced() -> bool:
    """Whether tensors are stand-ins (under vmap, jvp or export), whose values cannot be looked at."""
    return (
        torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
        or torch.compiler.is_compiling()
    )


def check_states(scheme: Scheme, states: Tensor, integrate: Callable[[Scheme, Tensor], Tensor]) -> None:
    """Raise a SolveError with the time of the first non-finite state, which `integrate` finds again."""
    # A step adds to the state, so what is non-finite stays so, and the last state tells all.
    if is_traced() or bool(states[-1].isfinite().all()):
        return
    grid, failed = scheme.grid, _first_failure(states)[0]
    if not failed:
        raise non_finite(float(grid.points[0, 0]), "It is so already in y0. ")
    first, last = grid.outputs[failed - 1], grid.outputs[failed]
    with torch.no_grad():
        each_step = integrate(scheme.section(first, last, np.arange(first, last + 1)), states[failed - 1])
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
