"""Numbers such as -999, which a logger writes where it has no reading."""

from collections.abc import Callable

import numpy as np

from relode.naming import setting

NINES = [10.0**digits - 1 for digits in range(2, 10)]
# All nines, also with decimals, the ends of a register, and the codes of well logs and of SCPI instruments.
# 99 alone is too usual a reading.
CODES = np.array(
    [
        *(-nines - decimals for nines in NINES for decimals in (0, 0.9, 0.99)),
        *(nines + decimals for nines in NINES[1:] for decimals in (0, 0.9, 0.99)),
        *(-32768, -32767, 32767, 65535, -999.25, 9.9e37),
    ]
)
DECIMALS = 4  # to which a value must agree with a code, which single precision may have changed
FAR = 3  # times the range of the other readings, by which a code lies outside it


def find_codes(values: np.ndarray) -> np.ndarray:
    """Which values are codes. A positive one beside a single other level is that of a switch, and is none."""
    is_code = (np.abs(values) >= np.abs(CODES).min()) & (np.abs(values) <= CODES.max())
    is_code[is_code] = np.isin(values[is_code].round(DECIMALS), CODES.round(DECIMALS))
    others = values[~is_code & ~np.isnan(values)]
    if not is_code.any() or not len(others):
        return np.zeros_like(is_code)
    low, high = others.min(), others.max()
    is_far = (values < low - FAR * (high - low)) | ((values > high + FAR * (high - low)) & (high > low))
    return is_code & is_far


def without_codes(values: np.ndarray, name: str, where: Callable[[int], str], notes: list[str]) -> np.ndarray:
    """With NaN in their place."""
    if (is_code := find_codes(values)).any():
        first = int(is_code.argmax())
        notes.append(
            f"Took {values[first]:g} in '{name}' for a code that means missing, in {is_code.sum():,} row(s), first in "
            f"{where(first)}. {setting('data.outliers', False)} keeps them."
        )
    return np.where(is_code, np.nan, values)
