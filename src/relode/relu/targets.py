"""The functions of one variable that nets are built or trained for."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from relode.errors import InputError, suggest

# A name, polynomial coefficients with the constant term first, or a NumPy, PyTorch or scalar function.
Target = str | Sequence[float] | np.ndarray | Callable[[Any], Any]

TARGETS: dict[str, Target] = {
    "square": (0, 0, 1),
    "bump": (0, 1, -1),
    "cube": (0, 0, 0, 1),
    "exp": np.exp,
    "sin": np.sin,
    "cos": np.cos,
    "log1p": np.log1p,
    "tanh": np.tanh,
    "runge": lambda x: 1 / (1 + 25 * x**2),
}


def resolve(target: Target) -> np.ndarray | Callable[[Any], Any]:
    """The target as a function, or as coefficients without trailing zeros if it is a polynomial."""
    if isinstance(target, str):
        if target not in TARGETS:
            raise InputError(f"Unknown function '{target}'. {suggest(target, TARGETS)}")
        target = TARGETS[target]
    if callable(target):
        return target
    try:
        coefficients = np.array([] if np.iscomplexobj(np.asarray(target)) else list(target), float)
    except (TypeError, ValueError, OverflowError):
        coefficients = np.array([])
    if coefficients.ndim != 1 or not coefficients.size or not np.isfinite(coefficients).all():
        raise InputError(
            "The coefficients are not a list of finite real numbers. "
            "Give the constant term first, such as [1, 0, -2] for 1 − 2x²."
        )
    return coefficients[: np.flatnonzero(coefficients).max(initial=0) + 1]


def evaluate(target: Target, x: np.ndarray) -> np.ndarray:
    """The target at the points x, in float64 and in the shape of x. Values must be finite and real."""
    function, points = resolve(target), np.asarray(x, float).ravel()
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"), torch.no_grad():
        values = _call(function, points) if callable(function) else _horner(function, points)
    bad = ~np.isfinite(values) | (values.imag != 0)
    if bad.any():
        raise InputError(
            f"The function is not finite and real at x = {points[bad][0]:.6g}. "
            "Choose an interval on which it is."
        )
    return values.real.astype(float).reshape(np.shape(x))


def _horner(coefficients: np.ndarray, x: np.ndarray) -> np.ndarray:
    """Horner's rule with each rounding error recovered and summed, as if in twice the precision.

    The plain rule would lose more to cancellation than the error of the net that it is to judge.
    """
    value, lost = np.full_like(x, coefficients[-1]), np.zeros_like(x)
    x_high, x_low = _halves(x)
    for coefficient in coefficients[-2::-1]:
        (high, low), product = _halves(value), value * x
        lost = lost * x + (high * x_high - product + high * x_low + low * x_high + low * x_low)
        value = product + coefficient
        added = value - product
        lost += (product - (value - added)) + (coefficient - added)
    return value + lost


def _halves(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Dekker's split into two terms of 26 bits, whose products are exact."""
    spread = (2**27 + 1) * values
    high = spread - (spread - values)
    return high, values - high


def _call(function: Callable[[Any], Any], points: np.ndarray) -> np.ndarray:
    """Offer the function an array, then a tensor, then one float at a time."""
    for convert in (np.array, torch.tensor):
        try:
            values = np.asarray(function(convert(points)), complex)
        except Exception:
            continue
        if values.shape == points.shape:
            return values
    values = np.full(len(points), np.nan, complex)
    for index, point in enumerate(points.tolist()):
        try:
            values[index] = complex(function(point))
        except (ValueError, ArithmeticError):
            break
        except Exception as error:
            raise InputError(
                f"The function failed at x = {point:.6g}: {error}. Give one that maps a number to a number."
            ) from error
    return values
