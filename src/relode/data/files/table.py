"""A table whose columns are parsed when they are asked for."""

import copy
from collections.abc import Sequence
from typing import Literal

import numpy as np
import pyarrow as pa

from relode.data.files.cells import MISSING, MOMENT, NUMERIC, Column, NumberColumn, matches
from relode.data.files.codes import find_codes
from relode.data.files.dates import parse_compact, parse_moments, parse_with_format, read_format
from relode.data.files.labels import fold, parse_labels
from relode.data.files.numeric import parse_numbers, split_limits
from relode.data.files.options import ReadOptions
from relode.errors import InputError, suggest
from relode.naming import reading_remedy


def loose(name: str) -> str:
    return fold(name).replace(" ", "").lstrip("#%")


class Table:
    """The data rows of a file. `notes` says what was skipped or assumed, and grows as columns are parsed."""

    def __init__(self, columns: dict[str, Column], has_header: bool, options: ReadOptions) -> None:
        self.columns, self.has_header, self.options = columns, has_header, options
        self.names = list(columns)  # An index joins `columns` alone: it has no position, and must be named.
        self.where = columns[self.names[0]].places  # a data row's place, as in "line 17 of pelts.csv"
        self.path, self.notes = self.where.path, self.where.notes

    def __len__(self) -> int:
        return len(self.where.lines)

    def rename(self, names: list[str]) -> None:
        self.names, self.columns = names, dict(zip(names, self.columns.values(), strict=False))

    def with_columns(self, columns: Sequence[Column]) -> "Table":
        """A copy that has these too, each in the place of any column of its name."""
        other = copy.copy(self)
        other.columns = self.columns | {column.name: column for column in columns}
        other.names = list(dict.fromkeys([*self.names, *(column.name for column in columns)]))
        return other

    def has(self, column: str) -> bool:
        """Whether a column has this name."""
        return bool(self._named(column))

    def find(self, column: str | int) -> str:
        """The entry of `names` for a name, or for a position from 0 (negative from the end).

        An integer is a position even if a column is called by that number, unless it is out of range.
        """
        count = len(self.names)
        if not isinstance(column, str) and -count <= column < count:
            return self.names[column]
        found = self._named(str(column))
        if len(found) == 1:
            return found[0]
        if found:
            raise InputError(f"'{column}' fits several columns of {self.path.name}. {suggest(column, found)}")
        if not isinstance(column, str):
            raise InputError(f"{self.path.name} has no column {column}: positions run from 0 to {count - 1}.")
        remedy = reading_remedy("If there is one, set data.header=true.")
        hint = "" if self.has_header else f" No header was found. {remedy}"
        hint += "".join(f" {note}" for note in self.notes if note.startswith(("Skipped line", "Skipped row")))
        raise InputError(f"{self.path.name} has no column '{column}'. {suggest(column, self.columns)}{hint}")

    def kind(self, column: str | int) -> Literal["number", "text", "date", "empty"]:
        """What most of the column's cells hold. Clock times count as dates."""
        found = self.column(column)
        if isinstance(found, NumberColumn) and not self.options.date_format:
            return "empty" if np.isnan(found.numbers()).all() else "number"
        cells = found.tidied()
        present = ~matches(cells, MISSING)
        if not present.any():
            return "empty"
        pattern, first = self.options.date_format or "", cells.filter(pa.array(present))[:100]
        if "%d" in pattern and not np.isnan(read_format(first.to_pylist(), pattern)).any():
            return "date"
        if 2 * matches(cells, NUMERIC).sum() > present.sum():
            return "number"
        return "date" if 2 * (matches(cells, MOMENT) & present).sum() > present.sum() else "text"

    def numbers(self, column: str | int) -> np.ndarray:
        """The column as float64, NaN where missing. Any other cell that is no finite number is refused."""
        found = self.column(column)
        values = self._parse(found)
        if len(coded := np.flatnonzero(find_codes(values))):
            found.note(
                f"{len(coded)} cell(s) of '{found.name}', first in {found.places(coded[0])}, hold "
                f"{values[coded[0]]:g}, far from all others. If that stands for a missing value, empty them."
            )
        return values

    def _parse(self, column: Column) -> np.ndarray:
        return parse_numbers(column, self.options.decimal, self.columns.values())

    def measurements(self, column: str | int) -> tuple[np.ndarray, np.ndarray]:
        """Numbers that may be limits, such as <0.5, and their sides: -1 below, 1 above, else 0.

        Here and in `signal`, codes for a missing value are left to the caller.
        """
        bare, sides = split_limits(self.column(column))
        return self._parse(bare), sides

    def signal(self, column: str | int) -> np.ndarray:
        """Numbers, or 1 and 0 for a column of true and false, on and off, or yes and no."""
        found = self.column(column)
        if isinstance(found, NumberColumn):
            return self._parse(found)
        on, off, missing = (matches(found.cells, words) for words in ("true|on|yes", "false|off|no", MISSING))
        return np.where(missing, np.nan, on) if (on | off | missing).all() else self._parse(found)

    def labels(self, column: str | int) -> list[str | None]:
        """The column as labels, None where missing; equal labels get their most frequent spelling."""
        return parse_labels(self.column(column))

    def times(
        self, column: str | int, pattern: str | None = None, expects_dates: bool = False
    ) -> tuple[np.ndarray, bool]:
        """Times, NaN where missing, and whether they are dates, which become seconds since 1970 UTC.

        Numbers stay as they are unless all spell dates (20240131), and clock times become seconds.
        A `pattern` takes the place of the options' date format.
        """
        pattern = self.options.date_format if pattern is None else pattern
        if pattern and (parsed := parse_with_format(self.column(column), pattern)):
            return parsed
        if self.kind(column) in ("number", "empty"):
            return parse_compact(self.column(column), expects_dates) or (self.numbers(column), False)
        return parse_moments(self.column(column))

    def text(self, column: str | int) -> list[str]:
        """The cells as written, without surrounding space."""
        return self.column(column).cells.to_pylist()

    def blank(self) -> np.ndarray:
        """Which rows have nothing in any cell."""
        return np.logical_and.reduce([self.columns[name].empty() for name in self.names])

    def column(self, column: str | int) -> Column:
        return self.columns[self.find(column)]

    def _named(self, name: str) -> list[str]:
        return [name] if name in self.columns else [n for n in self.columns if loose(n) == loose(name)]
