"""A table whose columns are parsed when they are asked for."""

from typing import Literal

import numpy as np

from relode.data.files.cells import MISSING, MOMENT, NUMERIC, Column, Places, matches
from relode.data.files.dates import fits_format, parse_compact, parse_moments, parse_with_format
from relode.data.files.labels import fold, parse_labels
from relode.data.files.numeric import file_decimal, parse_numbers, suspect_codes
from relode.data.files.options import ReadOptions
from relode.errors import InputError, suggest


def _loose(name: str) -> str:
    return fold(name).replace(" ", "").lstrip("#%")


class Table:
    """The data rows of a file. `notes` says what was skipped or assumed, and grows as columns are parsed."""

    def __init__(
        self, columns: list[Column], places: Places, has_header: bool, notes: list[str], options: ReadOptions
    ) -> None:
        self.path = places.path
        self.names = [column.name for column in columns]
        self.has_header = has_header
        self.notes = notes
        self._columns = {column.name: column for column in columns}
        self._places = places
        self._options = options

    def __len__(self) -> int:
        return len(self._places.lines)

    def where(self, index: int) -> str:
        """The place of a data row, as in "line 17 of pelts.csv"."""
        return self._places(index)

    def rename(self, names: list[str]) -> None:
        self.names, self._columns = names, dict(zip(names, self._columns.values(), strict=True))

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
        hint = "" if self.has_header else " No header was found; if there is one, set data.header=true."
        hint += "".join(f" {note}" for note in self.notes if note.startswith(("Skipped line", "Skipped row")))
        raise InputError(f"{self.path.name} has no column '{column}'. {suggest(column, self.names)}{hint}")

    def kind(self, column: str | int) -> Literal["number", "text", "date", "empty"]:
        """What most of the column's cells hold. Clock times count as dates."""
        cells = self._column(column).tidied()
        present = ~matches(cells, MISSING)
        if not present.any():
            return "empty"
        if "%d" in (pattern := self._options.date_format or "") and fits_format(
            cells.filter(present), pattern
        ):
            return "date"
        if 2 * matches(cells, NUMERIC).sum() > present.sum():
            return "number"
        return "date" if 2 * (matches(cells, MOMENT) & present).sum() > present.sum() else "text"

    def numbers(self, column: str | int) -> np.ndarray:
        """The column as float64, NaN where missing. Any other cell that is no finite number is refused."""
        values = parse_numbers(
            self._column(column),
            self._options.decimal,
            lambda: file_decimal(self._columns.values()),
            self._note,
        )
        if len(coded := suspect_codes(values)):
            self._note(
                f"{len(coded)} cell(s) of '{self.find(column)}', first in {self.where(coded[0])}, hold "
                f"{values[coded[0]]:g}, far from all others. If that stands for a missing value, empty them."
            )
        return values

    def signal(self, column: str | int) -> np.ndarray:
        """As `numbers`, but a column of true and false, on and off, or yes and no is 1 and 0."""
        cells = self._column(column).cells
        on, off, missing = (matches(cells, words) for words in ("true|on|yes", "false|off|no", MISSING))
        return np.where(missing, np.nan, on) if (on | off | missing).all() else self.numbers(column)

    def labels(self, column: str | int) -> list[str | None]:
        """The column as labels, None where missing; equal labels get their most frequent spelling."""
        return parse_labels(self._column(column), self._note)

    def times(self, column: str | int) -> tuple[np.ndarray, bool]:
        """Times, NaN where missing, and whether they are dates, which become seconds since 1970 UTC.

        Numbers stay as they are unless all spell dates (20240131), and clock times become seconds.
        """
        pattern = self._options.date_format
        if pattern and (parsed := parse_with_format(self._column(column), pattern)):
            return parsed
        if self.kind(column) in ("number", "empty"):
            return parse_compact(self._column(column), self._note) or (self.numbers(column), False)
        return parse_moments(self._column(column), self._note)

    def text(self, column: str | int) -> list[str]:
        """The cells as written, without surrounding space."""
        return self._column(column).cells.to_pylist()

    def blank(self) -> np.ndarray:
        """Which rows have nothing in any cell."""
        return np.logical_and.reduce([matches(column.cells, "") for column in self._columns.values()])

    def _column(self, column: str | int) -> Column:
        return self._columns[self.find(column)]

    def _named(self, name: str) -> list[str]:
        return [name] if name in self._columns else [n for n in self.names if _loose(n) == _loose(name)]

    def _note(self, sentence: str) -> None:
        if sentence not in self.notes:
            self.notes.append(sentence)
