"""External inputs as a polynomial on each interval between output times."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from relode.errors import InputError, suggest
from relode.ode.step_time import spread

DEGREES = {"zoh": 0, "linear": 1, "cubic": 3}
HOLDS = tuple(DEGREES)


class Drive:
    """u = Σₖ coefficients[interval, k]·sᵏ, where s runs from 0 to 1 over the interval.

    `coefficients` has shape (intervals, degree + 1, [trajectories,] inputs). A step never crosses an
    output time, and reads its own interval even at its end, so jumps cost no accuracy.
    """

    def __init__(self, coefficients: Tensor) -> None:
        self.coefficients = coefficients
        self.tables: dict[Any, np.ndarray] = {}

    @classmethod
    def through(cls, times: np.ndarray, values: Tensor, hold: str) -> "Drive":
        """The inputs that take `values` (T, ..., inputs) at `times` (T, 1 or trajectories)."""
        if hold not in HOLDS:
            raise InputError(f"'{hold}' is not a way to hold inputs. {suggest(hold, HOLDS)}")
        if hold == "zoh" or len(times) == 1:
            return cls(values[:-1, None])
        if hold == "linear":
            return cls(torch.stack([values[:-1], values.diff(dim=0)], 1))
        if values.requires_grad or (np.diff(times, axis=0) == 0).any():
            raise InputError("hold='cubic' takes neither repeated times nor inputs that need a gradient.")
        samples = values.cpu().numpy()
        if times.shape[1] == 1:
            return cls(values.new_tensor(_spline(times[:, 0], samples)))
        if samples.ndim == 2:
            samples = np.broadcast_to(samples[:, None], (*times.shape, samples.shape[-1]))
        each = [_spline(own, samples[:, index]) for index, own in enumerate(times.T)]
        return cls(values.new_tensor(np.stack(each, axis=2)))

    @property
    def trainable(self) -> list[Tensor]:
        return [self.coefficients] if self.coefficients.requires_grad else []

    def joined(self) -> Tensor:
        """The coefficients of all `signals`, side by side."""
        return self.coefficients

    def signals(self, interval: int, fraction: np.ndarray, state: Tensor) -> list[Tensor]:
        """What the field is called with, after t and y."""
        return [self.at(interval, fraction, state)]

    def at(self, interval: int, fraction: np.ndarray, state: Tensor) -> Any:
        *lower, value = self.coefficients[interval].unbind()
        for coefficient in reversed(lower):
            value = value * spread(fraction, state) + coefficient
        return value.expand(*state.shape[:-1], -1)


def row_coefficients(times: np.ndarray, inputs: np.ndarray, holds: Sequence[str]) -> np.ndarray:
    """(rows, degree + 1, inputs): a `Drive`'s coefficients from each row to the next, with a hold for each input.

    A repeated time with another value is a jump: the signal ends at one value and goes on at the other.
    """
    coefficients = np.zeros((len(times), 1 + max(map(DEGREES.__getitem__, holds), default=0), len(holds)))
    coefficients[:, 0] = inputs
    for column, (hold, values) in enumerate(zip(holds, inputs.T, strict=True)):
        if hold == "zoh":
            continue
        jumps = np.flatnonzero((np.diff(times) == 0) & (np.diff(values) != 0)) + 1
        for rows in np.split(np.arange(len(times)), jumps):
            knots = rows[np.diff(times[rows], append=np.inf) > 0]
            if hold == "linear":
                coefficients[knots[:-1], 1, column] = np.diff(values[knots])
            elif len(knots) > 1:
                coefficients[knots[:-1], :, column] = _spline(times[knots], values[knots])
    return coefficients


def _spline(times: np.ndarray, values: np.ndarray) -> np.ndarray:
    from scipy.interpolate import CubicSpline

    elapsed = np.abs(times - times[0])
    powers = np.diff(elapsed)[:, None] ** np.arange(4)
    coefficients = CubicSpline(elapsed, values).c[::-1].swapaxes(0, 1)
    return coefficients * powers.reshape(*powers.shape, *[1] * (values.ndim - 1))
