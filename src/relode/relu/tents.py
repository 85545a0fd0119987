"""The tent, its iterates, and their weighted sums: the Takagi family."""

from collections.abc import Sequence
from functools import reduce
from numbers import Real

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import nn

from relode.errors import InputError
from relode.relu.algebra import UNBOUNDED, Net, affine, beside, carry
from relode.relu.checks import Interval, checked_count, checked_interval

MAX_DEPTH = 256
UNIT = (0.0, 1.0)


def tent(interval: Interval = UNIT, peak: float = 0.5) -> Net:
    """The tent that maps [a, b] onto itself: a at both ends, and b at the fraction `peak` of the way.

    On [0, 1], t(x) = relu(x)/p − relu(x − p)/(p(1 − p)), which for p = ½ is 2·relu(x) − 4·relu(x − ½).
    """
    lower, upper = checked_interval(interval)
    if not 0 < peak < 1:
        raise InputError(f"A tent cannot peak at the fraction {peak} of its interval. Give one in (0, 1).")
    hinges = affine((lower, upper), [[1], [1]], [-lower, -lower - peak * (upper - lower)]).relu()
    net = hinges.map([1 / peak, -1 / (peak * (1 - peak))], lower)
    return net.knowing(range=(lower, upper), slope=1 / min(peak, 1 - peak))


def iterated_tent(depth: int, interval: Interval = UNIT) -> Net:
    """tₙ = t ∘ … ∘ t: a saw of 2ⁿ linear pieces, from n layers of two units."""
    return reduce(Net.then, [tent(interval)] * checked_count("depth", depth, MAX_DEPTH))


def tent_sum(
    weights: Sequence[float], peaks: Sequence[float], line: tuple[float, float], sums: Interval
) -> Net:
    """line[0] + line[1]·x + Σₖ weights[k]·uₖ₊₁ on [0, 1], where u₀ = x and uₖ₊₁ = tent(uₖ) with peaks[k].

    Each term takes one layer of width 3: two units for the tent, and one that carries the running sum,
    which must stay within `sums`.
    """
    net = affine(UNIT, [[1.0], [line[1]]], [0, line[0]])
    for weight, peak in zip(weights, peaks, strict=True):
        net = net.knowing(range=[UNIT, sums]).then(beside(tent(peak=peak), carry(sums)))
        net = net.map([[1.0, 0.0], [weight, 1.0]])
    return net.map([0, 1]).knowing(range=sums)


def takagi_series(x: ArrayLike, terms: int, denominator: float = 4.0) -> np.ndarray:
    """¼·Σₖ d⁻ᵏ·tₖ₊₁(x) over k < terms, for x in [0, 1], summed without a net.

    d = 4 tends to the parabola x(1 − x), and d = 2 to the nowhere differentiable blancmange curve.
    """
    iterate = np.asarray(x, float)
    total = np.zeros_like(iterate)
    for weight in _takagi_weights(terms, denominator):
        iterate = 2 * np.minimum(iterate, 1 - iterate)
        total = total + weight * iterate
    return total


def takagi(depth: int, denominator: float = 4.0) -> Net:
    """The width-3 net of the series' first `depth` terms. The rest add at most ¼·|d|⁻ⁿ/(1 − 1/|d|)."""
    weights = _takagi_weights(depth, denominator)
    ratio = 1 / abs(denominator)
    total = 0.25 / (1 - ratio)
    net = tent_sum(weights, [0.5] * depth, (0, 0), (0 if denominator > 0 else -total, total))
    slope = 0.5 / (1 - 2 * ratio) if ratio < 0.5 else UNBOUNDED
    return net.knowing(error=total * ratio**depth, slope=slope)


def _takagi_weights(terms: int, denominator: float) -> list[float]:
    if not (isinstance(denominator, Real) and 1 < abs(denominator) < np.inf):
        raise InputError(
            f"The series does not converge for the denominator {denominator!r}. Give one above 1."
        )
    return [0.25 * float(denominator) ** -k for k in range(checked_count("depth", terms, MAX_DEPTH))]


def takagi_net(depth: int, denominator: float = 4.0, dtype: torch.dtype = torch.float64) -> nn.Sequential:
    """`takagi_series` on [0, 1] as a plain net of width 3 with `depth` hidden layers, (n, 1) -> (n, 1)."""
    return takagi(depth, denominator).sequential(dtype)


def bump_net(depth: int, dtype: torch.dtype = torch.float64) -> nn.Sequential:
    """x(1 − x) on [0, 1] as a plain net of width 3 with `depth` hidden layers, (n, 1) -> (n, 1).

    It interpolates at the multiples of 2⁻ⁿ, so its largest error is 4⁻⁽ⁿ⁺¹⁾. Outside [0, 1] it is wrong.
    """
    return takagi_net(depth, 4.0, dtype)
