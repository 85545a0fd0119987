"""Numbers with either decimal mark, and which mark a file uses."""

from collections.abc import Callable, Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from relode.data.files.cells import INFINITY, MISSING, PLAIN, Column, matches, number_pattern

SET_DECIMAL = """Set 'data.decimal=","' for decimal commas, or data.decimal=. for decimal points."""
_EITHER_WAY = r"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}"
# What loggers and archives write in place of a reading.
_CODES = (-99, -99.9, -99.99, -999, -999.9, -999.25, -9999, -99999, -32768, 999, 999.9, 9999, 99999, 9.9e37)


def to_floats(cells: pa.Array, wanted: np.ndarray) -> np.ndarray:
    """The wanted cells, which are plain numbers, correctly rounded; NaN elsewhere."""
    values = np.full(len(cells), np.nan)
    values[wanted] = cells.filter(pa.array(wanted)).cast(pa.float64()).to_numpy()
    return values


def suspect_codes(values: np.ndarray) -> np.ndarray:
    """The rows that hold a usual code for a missing value, further from the other values than those spread."""
    is_code = np.isin(values, _CODES)
    others = values[~is_code & ~np.isnan(values)]
    if not is_code.any() or len(others) < 5:
        return np.zeros(0, int)
    return np.flatnonzero(is_code & (np.abs(values - others.mean()) > 2 * np.ptp(others)))


def _votes(cells: pa.Array, stored: np.ndarray) -> tuple[int, int]:
    """How many cells are numbers only with a decimal point, and only with a decimal comma."""
    point, comma = (matches(cells, number_pattern(mark)) & ~stored for mark in ".,")
    return int((point & ~comma).sum()), int((comma & ~point).sum())


def file_decimal(columns: Iterable[Column]) -> str | None:
    """The decimal mark on which the first rows of these columns agree, if any."""
    votes = [_votes(column.cells[:1000], column.stored[:1000]) for column in columns]
    points, commas = np.sum(votes, axis=0)
    return None if bool(points) == bool(commas) else "." if points else ","


def _decimal(
    column: Column, cells: pa.Array, elsewhere: Callable[[], str | None], note: Callable[[str], None]
) -> str:
    """The column's own mark; for a column such as 1,234 and 5,678, that of the rest of the file."""
    points, commas = _votes(cells, column.stored)
    if points or commas:
        return "." if points >= commas else ","
    unsure = matches(cells, _EITHER_WAY) & ~column.stored
    if not unsure.any():
        return "."
    with_comma = unsure & matches(cells, ".*,.*")
    mark = elsewhere()
    if mark is None:
        column.refuse(with_comma, "may have a decimal comma or a thousands separator", SET_DECIMAL)
        note(f"Read the points in {column.title} as decimal; if they group thousands, set data.decimal.")
    elif mark == "," or with_comma.any():
        note(f"Read {column.title} with '{mark}' as its decimal mark, like the other columns.")
    return mark or "."


def parse_numbers(
    column: Column, decimal: str | None, elsewhere: Callable[[], str | None], note: Callable[[str], None]
) -> np.ndarray:
    """The column as float64, with NaN for missing cells."""
    cells = column.tidied()
    mark = decimal or _decimal(column, cells, elsewhere, note)
    plain = matches(cells, PLAIN) & (column.stored | (mark == "."))
    values = to_floats(cells, plain)
    if not plain.all():
        written = matches(cells, number_pattern(mark)) & ~plain
        bad = ~(plain | written | matches(cells, MISSING))
        column.refuse(bad & matches(cells, INFINITY), "is infinite", "Correct the cell or leave it empty.")
        column.refuse(
            bad & matches(cells, number_pattern("," if mark == "." else ".")),
            f"is not a number with '{mark}' as the decimal mark",
            "Use one mark throughout, or set data.decimal.",
        )
        column.refuse(bad, "is not a number", "Write a plain number, such as -12.5, or leave the cell empty.")
        cells = pc.replace_substring_regex(cells, "[, '’]" if mark == "." else "[. '’]", "")
        cells = pc.replace_substring_regex(pc.replace_substring(cells, ",", "."), "[dD]", "e")
        values = np.where(written, to_floats(cells, written), values)
    column.refuse(np.isinf(values), "is too large for a float", "Correct the cell or leave it empty.")
    return values
