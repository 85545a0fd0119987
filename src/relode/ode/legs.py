"""A solve cut into legs, on each of which the field is smooth."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from relode.ode.controls import SLACK
from relode.ode.drive import Drive
from relode.ode.fields.base import ControlledField
from relode.ode.moment import Moment, spread
from relode.ode.stepping import Field, evaluate


class Leg(NamedTuple):
    """The times from `start` to `end`, each (1,) or (trajectories,), as s runs from 0 to 1.

    The leg lies in one `interval` between output times, from the fraction `offset` over `share` of it,
    or, if the field has no inputs, may pass several. `outputs` are the s of those in (0, 1].
    """

    start: np.ndarray
    end: np.ndarray
    outputs: tuple[float, ...]
    interval: int = 0
    offset: float = 0.0
    share: float = 1.0

    @property
    def length(self) -> float:
        return float(np.abs(self.end - self.start).max())

    def time(self, s: float) -> np.ndarray:
        """Measured from the nearer end, so that no rounding error leads out of the leg."""
        if not 0 < s < 1:
            return self.start if s <= 0 else self.end
        span = self.end - self.start
        return self.start + s * span if s < 0.5 else self.end - (1 - s) * span

    def slope(
        self,
        field: Field,
        drive: Drive | None,
        s: float,
        state: Tensor,
        step: tuple[float, float],
        memo: dict[Any, Any],
    ) -> Tensor:
        """dy/ds within the `step` between two values of s."""
        moment = Moment(self.time(step[0]), self.time(step[1]), self.time(s), memo)
        fraction = np.array([self.offset + min(max(s, 0), 1) * self.share])
        slope, span = evaluate(field, drive, moment, self.interval, fraction, state), self.end - self.start
        return slope * (span.item() if len(span) == 1 else spread(span, state))


def breakpoints(field: Field) -> np.ndarray:
    """The times at which the weights of any built-in field within `field` jump or bend."""
    modules = field.modules() if isinstance(field, nn.Module) else []
    found = [module.control.breakpoints() for module in modules if isinstance(module, ControlledField)]
    return np.unique(np.concatenate([[], *found]))


def cut(times: np.ndarray, breaks: np.ndarray, at_outputs: bool) -> list[Leg]:
    """Legs that end at `breaks`, and `at_outputs` also at `times` (outputs, 1 or trajectories)."""
    if times.shape[1] > 1:
        return [Leg(start, end, (1.0,), index) for index, (start, end) in enumerate(pairwise(times))]
    if at_outputs or (np.diff(times, axis=0) == 0).any():
        return [leg for i in range(len(times) - 1) for leg in _legs(times[i : i + 2, 0], breaks, i)]
    return list(_legs(times[:, 0], breaks, 0)) if len(times) > 1 else []


def _legs(times: np.ndarray, breaks: np.ndarray, interval: int) -> Iterator[Leg]:
    span = times[-1] - times[0]
    if span == 0:
        yield Leg(times[:1], times[1:], (1.0,), interval)
        return
    slack = SLACK * np.abs(breaks).max(initial=0)
    inner = breaks[(breaks > times.min() + slack) & (breaks < times.max() - slack)]
    for start, end in pairwise([times[0], *inner[:: int(np.sign(span))], times[-1]]):
        places = (times - start) / (end - start)
        outputs = tuple(places[((times - start) * span > 0) & ((end - times) * span >= 0)].tolist())
        yield Leg(
            np.array([start]),
            np.array([end]),
            outputs,
            interval,
            (start - times[0]) / span,
            (end - start) / span,
        )
