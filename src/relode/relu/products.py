"""Squares from tents, products from squares, and powers from products."""

import numpy as np
import torch
from torch import nn

from relode.errors import InputError
from relode.relu.algebra import Net, affine, beside, carry
from relode.relu.checks import Interval, checked_count, checked_interval
from relode.relu.tents import MAX_DEPTH, UNIT, tent_sum

MAX_EXPONENT = 64


def square(depth: int, interval: Interval = UNIT) -> Net:
    """x² on [a, b] at width 3: its chord minus (b − a)²·Σₖ 4⁻ᵏ·tₖ(u), where u = (x − a)/(b − a).

    Each partial sum interpolates x² from above, so it passes through ReLU unchanged. After n terms the
    error lies between 0 and (b − a)²·4⁻⁽ⁿ⁺¹⁾.
    """
    depth = checked_count("depth", depth, MAX_DEPTH)
    lower, upper = checked_interval(interval)
    length, largest = upper - lower, max(-lower, upper)
    weights = [-(length**2) * 4.0**-k for k in range(1, depth + 1)]
    series = tent_sum(weights, [0.5] * depth, (lower**2, length * (lower + upper)), (0, largest**2))
    net = affine((lower, upper), 1 / length, -lower / length).knowing(range=UNIT).then(series)
    return net.knowing(error=length**2 * 4.0 ** -(depth + 1), slope=2 * largest)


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
