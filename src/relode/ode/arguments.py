"""Checking the arguments of a solve."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from relode.compiler.internals import is_traced
from relode.errors import InputError
from relode.ode.controls import Control
from relode.ode.drive import Drive
from relode.ode.fields.base import ControlledField
from relode.ode.methods.grid import make_grid
from relode.ode.methods.tableaus import Tableau
from relode.ode.problem import Field, Problem, Scheme
from relode.ode.solvers import FixedStep

Times = Tensor | np.ndarray | Sequence[float]
# The share of the gap between two outputs by which `t` may be rounded.
MOST_TIME_ROUNDING = 1e-3


def check_state(y0: Tensor) -> None:
    if not isinstance(y0, Tensor) or not y0.is_floating_point():
        found = y0.dtype if isinstance(y0, Tensor) else type(y0).__name__
        raise InputError(f"y0 must be a floating-point tensor, not {found}.")


def read_times(times: Times, y0: Tensor) -> np.ndarray:
    """`times` as float64 of shape (outputs, 1 or trajectories)."""
    check_state(y0)
    if isinstance(times, Tensor):
        times = times.tolist() if is_traced() or times.dtype == torch.bfloat16 else times.numpy(force=True)
    try:
        array = np.array(times, dtype=np.float64)
    except (TypeError, ValueError):
        raise InputError("times must be numbers, in an array of shape (T,) or (T, batch).") from None
    if array.ndim == 1 and len(array):
        return array[:, None]
    if array.ndim != 2 or not len(array) or y0.ndim < 1 or array.shape[1] != len(y0):
        raise InputError(
            f"times must have shape (T,) or (T, batch), with batch = len(y0); got {array.shape} for y0 of "
            f"shape {tuple(y0.shape)}."
        )
    return array


def read_inputs(
    inputs: Tensor | Drive | None, hold: str | None, times: np.ndarray, y0: Tensor
) -> Drive | None:
    if inputs is None and hold is not None:
        raise InputError("hold says how inputs behave between times, but no inputs were given.")
    if inputs is None or isinstance(inputs, Drive):
        return inputs
    inputs = torch.as_tensor(inputs, dtype=y0.dtype, device=y0.device)
    if inputs.ndim < 2 or len(inputs) != len(times) or inputs.shape[1:-1] not in ((), y0.shape[:-1]):
        raise InputError(
            f"inputs must have shape (T, m) or (T, batch, m), with T = {len(times)} and the batch of y0 "
            f"{tuple(y0.shape[:-1])}; got {tuple(inputs.shape)}."
        )
    if not inputs.isfinite().all():
        raise InputError("inputs hold a NaN or an infinity.")
    if inputs.ndim == 2 and y0.ndim > 2 and times.shape[1] > 1:
        inputs = inputs.expand(*y0.shape[:-1], -1, -1).movedim(-2, 0)
    return Drive.through(times, inputs, hold or "zoh")


def check_precision(field: Field, y0: Tensor) -> None:
    if isinstance(field, ControlledField):
        weight = getattr(field, field.names[0])
        if weight.dtype != y0.dtype or weight.device != y0.device:
            raise InputError(
                f"The field is {weight.dtype} on {weight.device}, but y0 is {y0.dtype} on {y0.device}. "
                "Call field.to(y0)."
            )


def check_method(field: Field, tableau: Tableau) -> None:
    if tableau.second_half and not (isinstance(field, nn.Module) and getattr(field, "separable", False)):
        raise InputError(
            "leapfrog serves only a Hamiltonian field, in which each half of the state drives the other."
        )


def controls_in(field: Field) -> list[Control]:
    """Those with several nodes, of any built-in field within `field`."""
    modules = field.modules() if isinstance(field, nn.Module) else []
    return [
        module.control
        for module in modules
        if isinstance(module, ControlledField) and module.control.nodes > 1
    ]


def breakpoints(field: Field) -> np.ndarray:
    """The times at which the weights of any built-in field within `field` jump or bend."""
    found = [control.breakpoints() for control in controls_in(field)]
    return np.unique(np.concatenate(found)) if found else np.empty(0)


def time_dtype(times: np.ndarray, y0: Tensor) -> torch.dtype | None:
    """float64, if the state's dtype cannot tell the times apart, as float32 cannot the seconds since 1970."""
    if y0.dtype == torch.float64:
        return None
    gap = np.abs(times[-1] - times[0]).max() / max(len(times) - 1, 1)
    rounding = torch.finfo(y0.dtype).eps * np.abs(times[0]).max()
    return torch.float64 if rounding > MOST_TIME_ROUNDING * gap > 0 else None


def make_scheme(
    field: Field, y0: Tensor, times: np.ndarray, solver: FixedStep, drive: Drive | None
) -> Scheme:
    check_method(field, solver.tableau)
    return Scheme(Problem(field, y0, drive), make_grid(times, solver.steps, solver.max_step), solver.tableau)
