"""How a solver tells a field which step an evaluation belongs to.

The time alone cannot say: the end of one step is the start of the next, where a piecewise control has
already jumped. So the tensor `t` carries its step with it. A field that computes with `t`, or ignores
it, notices nothing, and a wrapper that passes `t` on passes the step on too.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from relode.ode.controls import Control


class Moment(NamedTuple):
    """The step's ends and the time in it, each of shape (1,) or (trajectories,).

    `memo` lives as long as one pass over the steps, and holds what fields compute once for all of them.
    """

    start: np.ndarray
    end: np.ndarray
    time: np.ndarray
    memo: dict[Any, Any]

    def tensor(self, state: Tensor) -> Tensor:
        """`t` for a field: a scalar, or one time for each trajectory in a shape that broadcasts."""
        t = spread(self.time, state)
        t.moment = self  # type: ignore[attr-defined]
        return t

    def mix(self, control: Control) -> tuple[int, np.ndarray]:
        if len(self.time) == 1:
            return _shared_mix(control, self.start.item(), self.end.item(), self.time.item())
        first, shares = control.mix(self.start, self.end, self.time)
        return int(first), shares


def moment_of(t: Tensor | float, horizon: float | None = None) -> Moment:
    """The moment that `t` carries, or else the instant that it names, brought within a `horizon`: other
    libraries' solvers step past the end."""
    moment = getattr(t, "moment", None)
    if moment is None:
        time = torch.as_tensor(t, dtype=torch.float64).detach().cpu().numpy().reshape(-1)
        time = time if horizon is None else time.clip(0, horizon)
        moment = Moment(time, time, time, {})
    return moment


def spread(values: np.ndarray, state: Tensor) -> Tensor:
    """One number, or one for each trajectory, as a tensor that broadcasts against `state`."""
    if len(values) == 1:
        return torch.scalar_tensor(values.item(), dtype=state.dtype, device=state.device)
    return torch.tensor(values, dtype=state.dtype, device=state.device).reshape(-1, *[1] * (state.ndim - 1))


@lru_cache(maxsize=16384)
def _shared_mix(control: Control, start: float, end: float, time: float) -> tuple[int, np.ndarray]:
    first, shares = control.mix(np.array([start]), np.array([end]), np.array([time]))
    return int(first), shares
