"""Checks of the arguments that the constructions share."""

import math
from numbers import Integral
from typing import Any

from relode.errors import InputError

Interval = tuple[float, float]


def checked_interval(interval: Any) -> Interval:
    """The two ends as floats, if they are finite and in order."""
    try:
        lower, upper = (float(end) for end in interval)
    except (TypeError, ValueError, OverflowError):
        lower = upper = math.nan
    if isinstance(interval, str) or not (-1e100 <= lower < upper <= 1e100 and upper - lower >= 1e-100):
        raise InputError(
            f"The interval {interval!r} cannot be used. "
            "Give two numbers of size at most 1e100, the lower first, such as [-1, 2]."
        )
    return lower, upper


def checked_count(name: str, count: Any, most: int) -> int:
    """`count` as an int, if it is a whole number from 1 to `most`."""
    if isinstance(count, bool) or not isinstance(count, Integral) or not 1 <= int(count) <= most:
        raise InputError(f"The {name} is {count!r}. Give a whole number from 1 to {most}.")
    return int(count)
