"""Numbers such as -999, which a logger writes where it has no reading."""

from collections.abc import Callable

import numpy as np

NINES = [10.0**digits - 1 for digits in range(2, 10)]
# All nines, also with decimals, and the ends of a register. 99 alone is too usual a reading.
CODES = np.array(
    [
        *(-nines - decimals for nines in NINES for decimals in (0, 0.9, 0.99)),
        *(nines + decimals for nines in NINES[1:] for decimals in (0, 0.9, 0.99)),
        *(-32768, -32767, 32767, 65535),
    ]
)
FAR = 3  # times the range of the other readings, by which a code lies outside it


def without_codes(values: np.ndarray, name: str, where: Callable[[int], str], notes: list[str]) -> np.ndarray:
    """With NaN in their place. A positive one beside a single other level is that of a switch, and stays."""
    is_code = np.isin(values.round(4), CODES.round(4))
    others = values[~is_code & ~np.isnan(values)]
    if not is_code.any() or not len(others):
        return values
    low, high = others.min(), others.max()
    is_code &= (values < low - FAR * (high - low)) | ((values > high + FAR * (high - low)) & (high > low))
    if is_code.any():
        first = int(is_code.argmax())
        notes.append(
            f"Took {values[first]:g} in '{name}' for a code that means missing, in {is_code.sum():,} row(s), first in "
            f"{where(first)}."
        )
    return np.where(is_code, np.nan, values)
