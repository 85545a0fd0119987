"""The exact linear pieces of a plain ReLU net with one input and one output."""

from dataclasses import dataclass

import numpy as np
from torch import nn

from relode.errors import InputError
from relode.relu.algebra import layers_of
from relode.relu.checks import Interval, checked_interval

MAX_PIECES = 2**16
MAX_ENTRIES = 2**23


@dataclass(frozen=True, eq=False)
class Pieces:
    """A net is linear between neighbouring knots: the ends, and each point where some unit switches."""

    knots: np.ndarray  # (m + 1,), increasing
    values: np.ndarray  # (m + 1,)
    slopes: np.ndarray  # (m,)

    @property
    def count(self) -> int:
        """The number of linear pieces. Slivers left by round-off and knots without a kink do not count."""
        slopes = self.slopes[np.diff(self.knots) > 1e-11 * (self.knots[-1] - self.knots[0])]
        return 1 + int((np.abs(np.diff(slopes)) > 1e-10 * np.abs(slopes).max()).sum())


def linear_pieces(net: nn.Sequential, interval: Interval) -> Pieces | None:
    """The pieces on the interval, or None past MAX_PIECES of them, or past MAX_ENTRIES pieces × width.

    Between the knots found so far a layer's inputs are linear, so each unit switches at most once there,
    where its line crosses zero.
    """
    *hidden, (last_weight, last_bias) = layers = layers_of(net)
    if layers[0][0].shape[1] != 1 or len(last_bias) != 1:
        raise InputError("Linear pieces are found in one dimension only. Give a net from (n, 1) to (n, 1).")
    knots = np.array(checked_interval(interval))
    values, slopes = knots[:, None], np.ones((1, 1))
    for weight, bias in hidden:
        if len(knots) * len(bias) > MAX_ENTRIES:
            return None
        values, slopes = values @ weight.T + bias, slopes @ weight.T
        piece, unit = np.nonzero(np.sign(values[:-1]) * np.sign(values[1:]) < 0)
        left, right = values[piece, unit], values[piece + 1, unit]
        crossings = knots[piece] + np.diff(knots)[piece] * left / (left - right)
        refined = np.union1d(knots, np.minimum(crossings, knots[piece + 1]))
        if len(refined) > MAX_PIECES + 1 or len(refined) * len(bias) > MAX_ENTRIES:
            return None
        values = np.column_stack([np.interp(refined, knots, column) for column in values.T])
        slopes = slopes[np.searchsorted(knots, refined[:-1], side="right") - 1]
        knots, values, slopes = refined, np.maximum(values, 0), slopes * (values[:-1] + values[1:] > 0)
    return Pieces(knots, values @ last_weight[0] + last_bias[0], slopes @ last_weight[0])
