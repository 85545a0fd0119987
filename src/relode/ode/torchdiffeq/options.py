"""torchdiffeq's methods and options as steppers, where relode has them."""

import math
from dataclasses import replace
from functools import lru_cache
from itertools import pairwise
from numbers import Real
from types import NoneType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from relode import limits
from relode.errors import InputError
from relode.ode.methods.engine import Stepper
from relode.ode.methods.grid import Grid, make_segments
from relode.ode.methods.pairs import PAIRS
from relode.ode.methods.step_control import MOST_GROWTH, MOST_SHRINKAGE, SAFETY, StepControl, Tolerance
from relode.ode.methods.steppers import AdaptiveStepper, FixedStepper
from relode.ode.methods.tableaus import TABLEAUS, Tableau
from relode.ode.tolerances import StateShape, read_tolerances, strictest
from relode.ode.torchdiffeq.call import Method

FIXED = {name: TABLEAUS[name] for name in ("euler", "midpoint", "heun2", "rk4")}
FIXED["heun3"] = Tableau(3, (0, 1 / 3, 2 / 3), ((1 / 3,), (0, 2 / 3), (1 / 4, 0, 3 / 4)))
# The options that the kernels take only at these values.
FIXED_DEFAULTS = {"interp": "linear", "perturb": False, "grid_constructor": None}
ADAPTIVE_DEFAULTS: dict[str, Any] = {"min_step": 0, "dtype": torch.float64}
ADAPTIVE_DEFAULTS |= {"safety": SAFETY, "ifactor": MOST_GROWTH, "dfactor": MOST_SHRINKAGE}
NO_BREAKS = np.empty(0)
JUMP_MARGIN = 2  # units in the last place of t, by which the field is evaluated clear of a jump
# Steps between two outputs, unless `max_num_steps` is given. torchdiffeq's own 2³¹ would spend weeks on a stiff problem.
MOST_STEPS = 10 * limits.STEPS


class Unsupported(Exception):
    """Why torchdiffeq is to take a call, or to refuse it in its own words."""


class Setting(NamedTuple):
    """What a method is to solve. `times` are the bytes of `t`, in whose dtype torchdiffeq makes its grids."""

    times: bytes
    time_dtype: np.dtype
    dtype: torch.dtype
    state: StateShape
    times_move: bool  # and then no step may pass one


def read_output_times(t: Any) -> np.ndarray:
    if not isinstance(t, Tensor) or t.ndim != 1 or t.dtype not in (torch.float32, torch.float64):
        raise Unsupported("t is not a vector of float32 or float64")
    return t.numpy(force=True)


def read_method(setting: Setting, given: Method, is_adjoint: bool = False) -> Stepper:
    """For the adjoint, each interval is a solve from its end."""
    if not isinstance(given.options, dict | None):
        raise Unsupported("the options are not a dict")
    options = given.options or {}
    is_plain = {type(each) for each in (*given[:3], *options.values())} <= {str, float, int, bool, NoneType}
    read = _remembered_stepper if is_plain else _stepper
    return read(setting, given._replace(options=tuple(options.items())), is_adjoint)


def _stepper(setting: Setting, given: Method, is_adjoint: bool) -> Stepper:
    times, dtype = np.frombuffer(setting.times, setting.time_dtype), setting.dtype
    if len(times) < 2:
        raise Unsupported("there is nothing to solve")
    gaps = times[1:] - times[:-1]
    if not (0 < gaps.min() <= gaps.max() < math.inf or -math.inf < gaps.min() <= gaps.max() < 0):
        raise Unsupported("t is not strictly monotonic")
    method = "dopri5" if given.method is None else given.method
    if not isinstance(method, str) or (method not in FIXED and method not in PAIRS):
        raise Unsupported(f"the kernels do not have the method {method}")
    options = dict(given.options)
    if is_adjoint and isinstance(options.get("norm"), str) and options["norm"] == "seminorm":
        del options["norm"]
    if method in FIXED:
        step_size = _number(options, "step_size", 0.0)
        _check_rest(options, FIXED_DEFAULTS)
        if setting.times_move and step_size:
            raise Unsupported("the kernels give no gradient for times that lie between fixed steps")
        grid = _fixed_grid(times, step_size, is_adjoint)
        return FixedStepper(grid, FIXED[method], returns_nan=True)
    control = StepControl.of(
        *_tolerances(given, setting.state, is_adjoint),
        max_step=_number(options, "max_step", math.inf),
        gives_up_early="max_num_steps" not in options,
        budget=_number(options, "max_num_steps", float(MOST_STEPS)),
        first_step=_number(options, "first_step", 0.0),
        estimates_first_step=True,
    )
    if not control.is_resolved(torch.finfo(dtype).eps):
        raise Unsupported(f"the tolerances are below what {dtype} resolves")
    stops, jumps = (_times_within(options, name, times) for name in ("step_t", "jump_t"))
    _check_rest(options, ADAPTIVE_DEFAULTS)
    breaks = np.concatenate([stops, jumps])
    if len(breaks) and len(np.unique(breaks)) < len(breaks):
        raise Unsupported("step_t and jump_t repeat a time")
    if setting.times_move and len(jumps):
        raise Unsupported("the kernels give no gradient for the times across jump_t")
    segments = make_segments(
        times.astype(np.float64)[:, None], breaks, at_outputs=is_adjoint or setting.times_move
    )
    if len(jumps):
        segments = replace(segments, margin=JUMP_MARGIN * torch.finfo(dtype).eps)
    return AdaptiveStepper(segments, PAIRS[method], control)


_remembered_stepper = lru_cache(maxsize=32)(_stepper)


def _tolerances(given: Method, state: StateShape, is_adjoint: bool) -> list[Tolerance]:
    """The adjoint's unknowns are not the state's alone, and so take the strictest."""
    try:
        read = {name: read_tolerances(name, getattr(given, name)) for name in ("rtol", "atol")}
        return [strictest(each) if is_adjoint else state.spread(name, each) for name, each in read.items()]
    except InputError as error:
        raise Unsupported(str(error)) from None


def _times_within(options: dict[str, Any], name: str, times: np.ndarray) -> np.ndarray:
    """Takes the option out."""
    given = options.pop(name, None)
    if given is None:
        return NO_BREAKS
    if isinstance(given, Tensor) and not given.requires_grad:
        given = given.tolist()
    if not isinstance(given, list | tuple | np.ndarray) or not all(isinstance(each, Real) for each in given):
        raise Unsupported(f"{name} is not a vector of plain numbers")
    listed = np.array(given, np.float64)
    return listed[(times.min() <= listed) & (listed <= times.max())]


def _number(options: dict[str, Any], name: str, default: float) -> float:
    """Takes the option out."""
    value = options.pop(name, None)
    if value is None:
        return default
    if isinstance(value, np.generic) or (
        isinstance(value, Tensor) and value.ndim == 0 and not value.requires_grad
    ):
        value = value.item()
    if not isinstance(value, int | float) or not value > 0:
        raise Unsupported(f"{name} is not one positive number")
    return float(value)


def _check_rest(options: dict[str, Any], defaults: dict[str, Any]) -> None:
    for name, value in options.items():
        if name not in defaults or isinstance(value, Tensor | np.ndarray) or value != defaults[name]:
            raise Unsupported(f"the kernels do not have the option {name}")


def _fixed_grid(times: np.ndarray, step_size: float, is_adjoint: bool) -> Grid:
    points = times
    if step_size and abs(times[-1] - times[0]) / step_size > limits.STEPS * 10:
        raise Unsupported("step_size asks for too many steps")
    if step_size and is_adjoint:
        points = np.concatenate(
            [times[:1], *(_points(end, start, step_size)[-2::-1] for start, end in pairwise(times))]
        )
    elif step_size:
        points = _points(times[0], times[-1], step_size)
    steps, sizes = len(points) - 1, np.diff(points).astype(np.float64)[:, None]
    intervals = np.zeros(steps, np.int64) if step_size else np.arange(steps)
    where = intervals, np.zeros((steps, 1)), np.ones((steps, 1))
    grid = Grid(points.astype(np.float64)[:, None], sizes, np.empty(0), *where)
    return grid.with_outputs_at(times.astype(np.float64))


def _points(start: Any, end: Any, step_size: float) -> np.ndarray:
    """Steps of `step_size` and a shorter last one, rounded in the dtype of the ends."""
    sign = np.sign(end - start)
    count = math.ceil(abs(end - start) / step_size + 1)
    points = sign * (np.arange(count - 1, dtype=start.dtype) * step_size + sign * start)
    return np.concatenate([[start], points[1:][sign * points[1:] < sign * end], [end]])
