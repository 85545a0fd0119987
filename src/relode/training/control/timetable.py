"""The times at which a plan's controls are tabulated, and its controls between them."""

import numpy as np
import torch
from torch import Tensor

from relode.ode.controls import Control

POLYNOMIAL_PIECES = 128  # a polynomial is followed along so many straight lines
SAME_TIME = 1e-9  # of the horizon


def merged(times: np.ndarray, others: np.ndarray) -> np.ndarray:
    """The `times`, which span the horizon, and those `others` that are not among them already."""
    is_new = np.abs(others[:, None] - times).min(1) > SAME_TIME * times[-1]
    return np.union1d(times, others[is_new])


class Timetable:
    """The `times` are the ends of the control's pieces, and the `switch_times`. `basis` is the control's there."""

    def __init__(self, control: Control, switch_times: np.ndarray) -> None:
        is_stepped = control.kind in ("constant", "piecewise_constant")
        pieces = POLYNOMIAL_PIECES if control.kind == "polynomial" else control.pieces
        self.control, self.hold = control, "zoh" if is_stepped else "linear"
        self.times = merged(np.linspace(0, control.horizon, pieces + 1), switch_times)
        middles = (self.times[:-1] + self.times[1:]) / 2
        self.basis = torch.from_numpy(
            control.basis(np.r_[middles, middles[-1]] if is_stepped else self.times)
        )

    def directions(self, coarsening: int, controls: int) -> Tensor:
        """The changes of the flat values (nodes, controls) that a coarser grid can make, as columns."""
        carry = self.control.coarsened(coarsening).prolongation(self.control)
        return torch.from_numpy(np.kron(carry, np.eye(controls)))

    def at(self, table: Tensor, times: np.ndarray, hold: str | None = None) -> Tensor:
        """A `table` with a row for each of its own times, at other ones. Outside the horizon, it is held."""
        # A time on a node belongs to the piece after it.
        piece = np.searchsorted(self.times[1:-1], times + SAME_TIME * self.times[-1])
        before, after = table[piece], table[piece + 1]
        if (hold or self.hold) == "zoh":
            return before
        shares = ((times - self.times[piece]) / np.diff(self.times)[piece]).clip(0, 1)
        between = before.lerp(after, table.new_tensor(shares).view(-1, *[1] * (table.ndim - 1)))
        return between.clamp(torch.minimum(before, after), torch.maximum(before, after))  # for the last digit
