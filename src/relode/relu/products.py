"""Squares from tents, products from squares, and powers from products."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import nn

from relode.errors import InputError
from relode.relu.algebra import Net, affine, beside, carry
from relode.relu.checks import Interval, checked_count, checked_interval
from relode.relu.tents import MAX_DEPTH, UNIT, tent_sum

MAX_EXPONENT = 64


def parabola(depth: int, coefficients: Sequence[float], interval: Interval = UNIT) -> Net:
    """c₀ + c₁x + c₂x² on [a, b] at width 3: its chord minus c₂(b − a)²·Σₖ 4⁻ᵏ·tₖ(u), u = (x − a)/(b − a).

    Each partial sum interpolates the parabola, and so stays within its range. After n terms the error
    lies between 0 and c₂(b − a)²·4⁻⁽ⁿ⁺¹⁾.
    """
    depth = checked_count("depth", depth, MAX_DEPTH)
    (lower, upper), (constant, linear, quadratic) = checked_interval(interval), coefficients
    length, vertex = upper - lower, -linear / (2 * quadratic) if quadratic else lower
    values = [constant + x * (linear + quadratic * x) for x in (lower, upper, min(max(vertex, lower), upper))]
    weights = [-quadratic * length**2 * 4.0**-k for k in range(1, depth + 1)]
    if not np.abs([*values, weights[0]]).max() < 1e300:
        raise InputError("The parabola overflows on this interval. Choose a smaller one.")
    chord = (values[0], length * (linear + quadratic * (lower + upper)))
    series = tent_sum(weights, [0.5] * depth, chord, (min(0, *values), max(values)))
    net = affine((lower, upper), 1 / length, -lower / length).knowing(range=UNIT).then(series)
    slope = max(abs(linear + 2 * quadratic * x) for x in (lower, upper))
    return net.knowing(error=abs(weights[-1]) / 4, slope=slope)


def square(depth: int, interval: Interval = UNIT) -> Net:
    """x² on [a, b]. The running sum is never negative, so it passes through ReLU as it is."""
    return parabola(depth, (0, 0, 1), interval)


def product(depth: int, first: Interval = UNIT, second: Interval = UNIT) -> Net:
    """(x, y) ↦ xy = ((x + y)/2)² − ((x − y)/2)² on first × second, at width 6.

    Both squares err upwards, so their difference errs by no more than one of them.
    """
    box = np.array([checked_interval(first), checked_interval(second)])
    halves = affine(box, [[0.5, 0.5], [0.5, -0.5]])
    squares = beside(*(square(depth, interval) for interval in halves.range))
    error, corners = squares.error.max(), np.outer(*box)
    net = halves.then(squares).map([1, -1])
    return net.knowing(
        range=(corners.min() - error, corners.max() + error), error=error, slope=np.abs(box[::-1]).max(axis=1)
    )


def power(exponent: int, depth: int, interval: Interval = UNIT) -> Net:
    """xⁿ by xᵏ⁺¹ = x·xᵏ: n − 1 products of `depth` layers each, with x carried beside them at width 7."""
    interval = checked_interval(interval)
    net = affine(interval, [[1], [1]])
    for _ in range(checked_count("exponent", exponent, MAX_EXPONENT) - 1):
        if np.abs(net.range).max() > 1e50:
            raise InputError(
                f"The power {exponent} or its error grows past 1e50. Raise the depth or lower the exponent."
            )
        step = beside(carry(interval), product(depth, interval, tuple(net.range[1])))
        net = net.map([[1, 0], [1, 0], [0, 1]]).then(step)
    return net.map([0, 1])


def square_net(depth: int, interval: Interval = UNIT, dtype: torch.dtype = torch.float64) -> nn.Sequential:
    """x² on [a, b] as a plain net of width 3 with `depth` hidden layers, (n, 1) -> (n, 1).

    Its largest error is (b − a)²·4⁻⁽ⁿ⁺¹⁾. Outside the interval it is wrong.
    """
    return square(depth, interval).sequential(dtype)
