"""How a solver tells a built-in field which step an evaluation belongs to.

The time alone cannot say: the end of one step is the start of the next, where a piecewise control has already
jumped. A user's module that wraps such a field passes on only (t, y), so while a solver calls a field, it leaves the
step in a context variable. A field that is called with any other tensor than that call's `t` reads the time itself.
"""

from collections.abc import Callable
from contextvars import ContextVar
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from relode.ode.controls import Control

_current: ContextVar[tuple[Tensor, "StepTime"] | None] = ContextVar("step_time", default=None)


class StepTime(NamedTuple):
    """The step's ends and the time in it, each of shape (1,) or (trajectories,).

    `memo` lives as long as one pass over the steps, and holds what fields compute once for all of them.
    """

    start: np.ndarray
    end: np.ndarray
    time: np.ndarray
    memo: dict[Any, Any]

    def call(self, field: Callable[..., Any], t: Tensor, *others: Any) -> Any:
        token = _current.set((t, self))
        try:
            return field(t, *others)
        finally:
            _current.reset(token)

    def mix(self, control: Control) -> tuple[int, np.ndarray]:
        if len(self.time) == 1:
            return _shared_mix(control, self.start.item(), self.end.item(), self.time.item())
        first, shares = control.mix(self.start, self.end, self.time)
        return int(first), shares


def outside_the_step(field: Callable[..., Any], *arguments: Any) -> Any:
    """Calls the field as another library's solver would, so that a built-in one reads the time itself."""
    token = _current.set(None)
    try:
        return field(*arguments)
    finally:
        _current.reset(token)


def step_time_of(t: Tensor | float, control: Control | None = None) -> StepTime:
    """The step that `t` belongs to, or else the instant that it names, brought within the `control`'s horizon:
    other libraries' solvers step past the end. A control with one node needs neither."""
    current = _current.get()
    if current is not None and current[0] is t:
        return current[1]
    if control is not None and control.nodes == 1:
        time = np.zeros(1)
    else:
        time = torch.as_tensor(t, dtype=torch.float64).detach().cpu().numpy().reshape(-1)
        time = time if control is None else time.clip(0, control.horizon)
    return StepTime(time, time, time, {})


def spread(values: np.ndarray, state: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """One number, or one for each trajectory, as a tensor that broadcasts against `state`."""
    dtype = dtype or state.dtype
    if len(values) == 1:
        return torch.scalar_tensor(values.item(), dtype=dtype, device=state.device)
    return torch.tensor(values.copy(), dtype=dtype, device=state.device).reshape(-1, *[1] * (state.ndim - 1))


@lru_cache(maxsize=16384)
def _shared_mix(control: Control, start: float, end: float, time: float) -> tuple[int, np.ndarray]:
    first, shares = control.mix(np.array([start]), np.array([end]), np.array([time]))
    return int(first), shares
