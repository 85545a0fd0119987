"""Numbers with either decimal mark, and which mark a file uses."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from relode.data.files.cells import (
    INFINITY,
    MISSING,
    NUMBER,
    PLAIN,
    Column,
    NumberColumn,
    matches,
    number_pattern,
)
from relode.naming import for_caller, reading_remedy

SET_DECIMAL = """Set 'data.decimal=","' for decimal commas, or data.decimal=. for decimal points."""
_EITHER_WAY = r"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}"


def to_floats(cells: pa.Array, wanted: np.ndarray) -> np.ndarray:
    """The wanted cells, which are plain numbers, correctly rounded; NaN elsewhere."""
    return np.array(pc.if_else(wanted, cells, None).cast(pa.float64()))


def _votes(cells: pa.Array, stored: np.ndarray) -> tuple[int, int]:
    """How many cells are numbers only with a decimal point, and only with a decimal comma."""
    point, comma = (matches(cells, number_pattern(mark)) & ~stored for mark in ".,")
    return int((point & ~comma).sum()), int((comma & ~point).sum())


def _decimal(column: Column, cells: pa.Array, every: Iterable[Column]) -> str:
    """The column's own mark; for a column such as 1,234 and 5,678, that of the first rows of `every` column."""
    points, commas = _votes(cells, column.stored)
    if points or commas:
        return "." if points >= commas else ","
    unsure = matches(cells, _EITHER_WAY) & ~column.stored
    if not unsure.any():
        return "."
    with_comma = unsure & matches(cells, ".*,.*")
    points, commas = np.sum([_votes(other.cells[:1000], other.stored[:1000]) for other in every], axis=0)
    mark = None if bool(points) == bool(commas) else "." if points else ","
    if mark is None:
        column.refuse(
            with_comma, "may have a decimal comma or a thousands separator", reading_remedy(SET_DECIMAL)
        )
        column.note(
            f"Read the points in {column.title} as decimal. "
            + reading_remedy("If they group thousands, set data.decimal.")
        )
    elif mark == "," or with_comma.any():
        column.note(f"Read {column.title} with '{mark}' as its decimal mark, like the other columns.")
    return mark or "."


def parse_numbers(column: Column, decimal: str | None, every: Iterable[Column]) -> np.ndarray:
    """The column as float64, with NaN for missing cells."""
    if not isinstance(column, NumberColumn):
        return _from_text(column, decimal, every)
    values = column.numbers()
    column.refuse(np.isinf(values), "is infinite", "Correct the cell or leave it empty.")
    return values


def _from_text(column: Column, decimal: str | None, every: Iterable[Column]) -> np.ndarray:
    cells = column.tidied()
    mark = decimal or _decimal(column, cells, every)
    plain = matches(cells, PLAIN) & (column.stored | (mark == "."))
    values = to_floats(cells, plain)
    if not plain.all():
        written = matches(cells, number_pattern(mark)) & ~plain
        bad = ~(plain | written | matches(cells, MISSING))
        column.refuse(bad & matches(cells, INFINITY), "is infinite", "Correct the cell or leave it empty.")
        column.refuse(
            bad & matches(cells, number_pattern("," if mark == "." else ".")),
            f"is not a number with '{mark}' as the decimal mark",
            for_caller(
                command="Use one mark throughout, or set data.decimal.", python="Use one mark throughout."
            ),
        )
        column.refuse(bad, "is not a number", "Write a plain number, such as -12.5, or leave the cell empty.")
        cells = pc.replace_substring_regex(cells, "[, '’]" if mark == "." else "[. '’]", "")
        cells = pc.replace_substring_regex(pc.replace_substring(cells, ",", "."), "[dD]", "e")
        values = np.where(written, to_floats(cells, written), values)
    column.refuse(np.isinf(values), "is too large for a float", "Correct the cell or leave it empty.")
    return values


def split_limits(column: Column) -> tuple[Column, np.ndarray]:
    """The column without the signs of cells such as <0.5 and >100, and for each row -1 or 1 if it had one, else 0."""
    if isinstance(column, NumberColumn):
        return column, np.zeros(len(column), int)
    cells = column.tidied()
    below, above = (matches(cells, rf"{sign}=? ?(?:{NUMBER})") for sign in ("[<≤]", "[>≥]"))
    bare = pc.if_else(pa.array(below | above), pc.replace_substring_regex(cells, "^[<≤>≥]=? ?", ""), cells)
    return column.with_cells(bare), above.astype(int) - below
