"""Chebyshev coefficients: f(x) = Σₖ cₖ·Tₖ(t), where t runs over [−1, 1] as x runs over the interval."""

from fractions import Fraction

import numpy as np
from numpy.polynomial.chebyshev import chebval

from relode.errors import InputError
from relode.relu.checks import Interval
from relode.relu.targets import Target, evaluate

NODES = 2048


def from_monomials(coefficients: np.ndarray, interval: Interval) -> np.ndarray:
    """The coefficients of Σₖ aₖ·xᵏ, each rounded once.

    The change of basis is ill-conditioned, so Horner's rule runs on integers over a common denominator,
    with x = centre + radius·t and t·Tₖ = (Tₖ₊₁ + T|ₖ₋₁|)/2.
    """
    lower, upper = map(Fraction, interval)
    numbers = [(lower + upper) / 2, (upper - lower) / 4, *map(Fraction, coefficients.tolist())]
    unit = max(number.denominator for number in numbers)
    centre, half_radius, *terms = (int(number * unit) for number in numbers)
    series, denominator = np.zeros(len(terms) + 1, object), 1
    for term in reversed(terms):
        neighbours, series = half_radius * series, centre * series
        series[1:] += neighbours[:-1]
        series[:-1] += neighbours[1:]
        series[1] += neighbours[0]
        series[0] += term * denominator
        denominator *= unit
    try:
        return np.array([numerator / denominator for numerator in series[:-1]])
    except OverflowError:
        raise InputError("The polynomial overflows on this interval. Choose a smaller one.") from None


def from_function(function: Target, interval: Interval) -> tuple[np.ndarray, float]:
    """The interpolant at the points t = cos(πj/NODES), and its largest error at points between them.

    An analytic function's coefficients fall geometrically. A kink, a jump or a pole leaves the upper half
    of them far above round-off, and is refused.
    """
    lower, upper = interval

    def at(t: np.ndarray) -> np.ndarray:
        return evaluate(function, np.clip((lower + upper) / 2 + (upper - lower) / 2 * t, lower, upper))

    values = at(np.sin(np.pi * np.linspace(0.5, -0.5, NODES + 1)))
    series = np.fft.rfft(np.concatenate([values, values[-2:0:-1]]) / NODES).real
    series[[0, -1]] /= 2
    if not np.abs(series[NODES // 2 :]).max() <= 1e-8 * np.abs(values).max():
        raise InputError(
            f"The function is not smooth on [{lower:g}, {upper:g}]: its Chebyshev coefficients do not decay. "
            "Choose an interval without a kink, jump, pole or very fast oscillation."
        )
    between = np.linspace(-1, 1, 2 * NODES)
    return series, float(np.abs(chebval(between, series) - at(between)).max())
