"""How far a plain ReLU net of one variable is from its target, and how much of it is alive."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from relode.relu.checks import Interval, checked_interval
from relode.relu.pieces import Pieces, linear_pieces
from relode.relu.targets import Target, evaluate

SAMPLES = 2**14
GOLDEN = np.uint64(0x9E3779B97F4A7C15)  # (√5 − 1)/2 in units of 2⁻⁶⁴, so that its multiples keep every digit


@dataclass(frozen=True)
class Measurement:
    """Errors over a whole interval, in the target's own units."""

    max_error: float
    mse: float
    lowest: float  # the least and the greatest of net − target
    highest: float
    pieces: int | None  # None if there are too many to list


def sample(interval: Interval, count: int = SAMPLES) -> np.ndarray:
    """Both ends and the multiples of the golden ratio modulo 1, scaled to the interval and sorted.

    A regular grid can fall on a net's knots, where the error vanishes. These points spread evenly over the
    interval and over the position within dyadic pieces, even pieces much finer than their spacing.
    """
    lower, upper = checked_interval(interval)
    fractions = np.sort(np.arange(count - 1, dtype=np.uint64) * GOLDEN / 2.0**64)
    return np.append(lower + (upper - lower) * fractions, upper)


def measure(net: nn.Sequential, target: Target, interval: Interval, smooth: bool = True) -> Measurement:
    """The net's errors as it computes in its own dtype.

    They are located by its pieces if it has few enough and the target is `smooth`, and otherwise sampled.
    """
    pieces, points = linear_pieces(net, interval), sample(interval)
    if pieces is None or not smooth:
        errors = errors_at(net, target, points, interval)
        mse = np.mean(errors[1:-1] ** 2)
    else:
        edges = np.union1d(pieces.knots, np.linspace(*interval, 1025))
        nodes, weights = np.polynomial.legendre.leggauss(4)
        inside = errors_at(
            net, target, edges[:-1, None] + np.diff(edges)[:, None] * (nodes + 1) / 2, interval
        )
        mse = np.average(inside**2 @ weights / 2, weights=np.diff(edges))
        peaks = [_extremes(pieces, target, edges, sign) for sign in (1, -1)]
        errors = errors_at(net, target, np.concatenate([points, *peaks]), interval)
    return Measurement(
        float(np.abs(errors).max()),
        float(mse),
        float(errors.min()),
        float(errors.max()),
        None if pieces is None else pieces.count,
    )


def _extremes(pieces: Pieces, target: Target, edges: np.ndarray, sign: int) -> np.ndarray:
    """Points where sign·(net − target) is greatest. It is smooth between edges, so zooming in finds them."""
    left, right = edges[:-1], edges[1:]
    for _ in range(10):
        grid = np.linspace(left, right, 9, axis=1)
        errors = sign * (np.interp(grid, pieces.knots, pieces.values) - evaluate(target, grid))
        cells = np.argsort(errors.max(axis=1))[-1024:]
        best = errors[cells].argmax(axis=1)
        left, right = grid[cells, np.maximum(best - 1, 0)], grid[cells, np.minimum(best + 1, 8)]
    return grid[cells, best]


@torch.no_grad()
def errors_at(net: nn.Sequential, target: Target, points: np.ndarray, interval: Interval) -> np.ndarray:
    """net − target at the points, each first rounded to the net's dtype without leaving the interval."""
    inputs = _column(net, points)
    lower, upper = _column(net, np.array(interval, float))
    if lower.item() < interval[0]:
        lower = torch.nextafter(lower, upper)
    if upper.item() > interval[1]:
        upper = torch.nextafter(upper, lower)
    inputs = inputs.clamp(lower, upper)
    outputs = torch.cat([net(batch) for batch in inputs.split(4096)]).cpu().double().numpy()
    return (outputs - evaluate(target, inputs.cpu().double().numpy())).reshape(points.shape)


def _column(net: nn.Sequential, points: np.ndarray) -> torch.Tensor:
    return torch.tensor(points.reshape(-1, 1)).to(next(net.parameters()))


@torch.no_grad()
def dead_units(net: nn.Sequential, points: np.ndarray) -> int:
    """The number of hidden units that are zero at every one of the points. No gradient reaches them."""
    # A thinned sample usually shows every unit alive, and spares a deep net the full one.
    for subset in (points[::16], points):
        state, dead = _column(net, subset), 0
        for module in net:
            state = module(state)
            if isinstance(module, nn.ReLU):
                dead += int((state.amax(dim=0) <= 0).sum())
        if not dead:
            break
    return dead
