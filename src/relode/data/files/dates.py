"""Dates, timestamps and clock times as seconds."""

import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from relode.data.files.cells import MISSING, MOMENT, Column, NumberColumn, matches
from relode.data.files.numeric import to_floats
from relode.errors import InputError
from relode.naming import for_caller, reading_remedy

_SET_FORMAT = """Correct the cell, or give the format, as in 'data.date_format="%d/%m/%Y %H:%M"'."""
# Tried on dates whose separators have become spaces and whose months have three letters.
_ORDERS = (
    *("%Y %m %d", "%d %m %Y", "%m %d %Y", "%d %m %y", "%m %d %y", "%y %m %d", "%Y %m", "%m %Y"),
    *("%d %b %Y", "%d %b %y", "%b %d %Y", "%b %Y", "%b %y"),
)

EARLIEST_MONTH = 190001
_MONTH, _DAY = r"(?:19|20)\d\d(?:0[1-9]|1[0-2])", r"(?:0[1-9]|[12]\d|3[01])"
_COMPACT = {"%Y%m": _MONTH, "%Y%m%d": _MONTH + _DAY, "%Y%m%d%H%M": _MONTH + _DAY + r"[0-2]\d[0-5]\d"}
_COMPACT["%Y%m%d%H%M%S"] = _COMPACT["%Y%m%d%H%M"] + r"[0-5]\d"


def read_format(texts: list[str], pattern: str) -> np.ndarray:
    """Seconds since 1970 UTC, and NaN where a text does not fit the strptime format."""
    try:
        moments = pd.to_datetime(texts, format=pattern, errors="coerce", utc=True).tz_localize(None)
    except (ValueError, re.error) as error:
        raise InputError(f"data.date_format={pattern} is no strptime format: {error}.") from None
    return (moments.to_numpy() - np.datetime64(0, "s")) / np.timedelta64(1, "s")


def _midnights(column: Column, days: pa.Array) -> np.ndarray:
    """The start of each day, in the one order of day, month and year that fits the whole column."""
    encoded = days.dictionary_encode()
    written, codes = encoded.dictionary.to_pylist(), encoded.indices.to_numpy()
    texts = [" ".join(re.findall(r"\d+|(?<![a-zA-Z])[a-zA-Z]{3}", day)) for day in written]
    present = np.array([bool(text) for text in texts])
    # A two-digit year comes first only between dashes.
    orders = [order for order in _ORDERS if order != "%y %m %d" or "-" in max(written)]
    readings = {order: read_format(texts, order) for order in orders}
    failures = {order: np.isnan(seconds) & present for order, seconds in readings.items()}
    best = min(orders, key=lambda order: failures[order].sum())
    column.refuse(
        failures[best][codes], "is no date, or is not written like the others", reading_remedy(_SET_FORMAT)
    )
    for order in orders:
        if not failures[order].any():
            column.refuse(
                ((readings[order] != readings[best]) & present)[codes],
                "does not show which part is the day and which the month",
                reading_remedy("""Give the format, as in 'data.date_format="%d/%m/%Y"' or "%m/%d/%Y"."""),
            )
    if "%y" in best:
        remedy = for_caller(command="set data.date_format", python="convert them with pandas")
        column.note(f"Read the dates in {column.title} as '{best}'; {remedy} if that is wrong.")
    return readings[best][codes]


def parse_with_format(column: Column, pattern: str) -> tuple[np.ndarray, bool] | None:
    """Seconds by the user's format; None for ISO dates that need none, as a workbook's do."""
    cells = column.tidied()
    missing, seconds = matches(cells, MISSING), read_format(cells.to_pylist(), pattern)
    if np.isnan(seconds).all() and (missing | matches(cells, r"\d{4}-\d\d-\d\d.*")).all():
        return None
    column.refuse(
        np.isnan(seconds) & ~missing,
        f"does not fit {for_caller(command='data.date_format=', python='the format ')}{pattern}",
        reading_remedy(_SET_FORMAT),
    )
    if re.search("%[YyGmbBdjcx]", pattern) or "%" not in pattern:
        return seconds, True
    return seconds - read_format(["1900"], "%Y")[0], False


def parse_compact(column: Column, expects_dates: bool) -> tuple[np.ndarray, bool] | None:
    """Seconds if every number spells a date, such as 20240131: as numbers, they would jump at each month.

    Months within one year, such as 200001 to 200012, may as well be a count, and as numbers they make no jump. So
    they stay numbers, unless the reader `expects_dates`.
    """
    if isinstance(column, NumberColumn) and (column.numbers() < EARLIEST_MONTH).any():
        return None
    missing = matches(column.cells, MISSING)
    for pattern, digits in _COMPACT.items():
        if not missing.all() and (missing | matches(column.cells, digits + r"(?:\.0)?")).all():
            years = pc.utf8_slice_codeunits(column.cells.filter(pa.array(~missing)), 0, 4).unique()
            if digits == _MONTH and len(years) == 1 and not expects_dates:
                return None
            column.note(f"Read the numbers in {column.title} as dates, {pattern}.")
            whole = pc.replace_substring_regex(column.cells, r"\.0$", "")
            return parse_with_format(column.with_cells(whole), pattern)
    return None


def parse_moments(column: Column) -> tuple[np.ndarray, bool]:
    """Seconds since 1970 UTC and True for dates; seconds and False for clock times and durations."""
    cells = column.tidied()
    present = ~matches(cells, MISSING)
    column.refuse(
        present & ~matches(cells, MOMENT), "is not a number, date or time", reading_remedy(_SET_FORMAT)
    )
    parts = pc.extract_regex(pc.if_else(pa.array(present), cells, ""), f"(?i)^(?:{MOMENT})$")

    def has(name: str) -> np.ndarray:
        return pc.binary_length(parts.field(name)).to_numpy() > 0

    def number(name: str) -> np.ndarray:
        return np.nan_to_num(to_floats(parts.field(name), has(name)))

    hours, dated = number("first"), has("day")
    column.refuse(
        dated & (hours > 24) | has("half") & (hours > 12), "has no such hour", reading_remedy(_SET_FORMAT)
    )
    hours = np.where(has("half"), hours % 12 + 12 * matches(parts.field("half"), "pm"), hours)
    seconds = 3600 * hours + 60 * number("second") + number("third")
    short = has("first") & ~has("third")
    if (short & has("fraction")).any():
        seconds = np.where(short, seconds / 60, seconds)
    elif short.any() and not dated.any():
        remedy = for_caller(command="set data.date_format=%M:%S", python="convert it with pandas")
        column.note(f"Read {column.title} as hours:minutes; for minutes:seconds {remedy}.")
    zone = np.copysign(60 * number("zone_minutes"), number("zone_hours")) + 3600 * number("zone_hours")
    seconds += 86400 * number("days") - zone
    if has("zone").any():
        column.refuse(present & ~has("zone"), "has no UTC offset, unlike other rows", "Give all or none one.")
    if dated.any():
        column.refuse(present & ~dated, "has no date, unlike other rows", "Write the date in every row.")
        seconds += _midnights(column, parts.field("day"))
    seconds += number("fraction") / 10.0 ** pc.binary_length(parts.field("fraction")).to_numpy()
    return np.where(present, np.where(has("minus"), -seconds, seconds), np.nan), bool(dated.any())
