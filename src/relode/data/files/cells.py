"""What a cell's text can spell, and a column of such cells."""

import re
import unicodedata
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from relode.errors import InputError

# Every pattern here means the same to `re` and to Arrow's RE2, and is matched whole, ignoring case.
MISSING = r"|na|n/a|n\.a\.|#n/a|<na>|[+-]?nan|nat|null|none|missing|\?|\.|-+|–|—"
ERROR = r"#(?:div/0!|value!|ref!|name\?|num!|null!|spill!|calc!|#+)"
INFINITY = r"[+-]?(?:inf|infinity|∞)"
PLAIN = r"[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[+-]?[0-9]+)?"

_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
DAY = (
    r"\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.](?:\d{4}|\d\d)|\d{4}[-/]\d\d|\d\d?/\d{4}"
    rf"|(?:\d\d?\.?[ -]?)?{_MONTH}(?:[ -]?\d{{4}}|[ -]\d\d)|{_MONTH} \d\d?,? \d{{4}}"
)
CLOCK = r"(?P<first>\d+):(?P<second>[0-5]\d)(?::(?P<third>[0-5]\d))?(?:[.,](?P<fraction>\d+))?"
MOMENT = (
    rf"(?:(?P<day>{DAY})|(?P<days>-?\d+) days?)?(?:(?:t|,? +\+?|^(?P<minus>-)?){CLOCK} ?(?P<half>[ap]m)?"
    r" ?(?P<zone>z|utc|gmt|(?P<zone_hours>[+-]\d\d):?(?P<zone_minutes>\d\d)?)?)?"
)


def number_pattern(decimal: str) -> str:
    """A number with this decimal mark, and the other mark, a space or an apostrophe between thousands."""
    mark, other = (r"\.", ",") if decimal == "." else (",", r"\.")
    whole = rf"(?:[0-9]+|[1-9][0-9]{{0,2}}(?:[{other} '’][0-9]{{3}})+)"
    return rf"[+-]?(?:{whole}(?:{mark}[0-9]*)?|{mark}[0-9]+)(?:[ed][+-]?[0-9]+)?"


NUMBER = f"{number_pattern('.')}|{number_pattern(',')}"
# A number that is dressed up or spoilt is still no name and no category.
NUMERIC = rf"[($€£<>]? ?(?:{NUMBER}) ?[-)%€]?|{INFINITY}|{ERROR}"


def tidy(cell: str) -> str:
    """The cell with plain digits, spaces and minus signs."""
    return re.sub("^[–‐]", "-", unicodedata.normalize("NFKC", cell).replace("−", "-"))


def spells(pattern: str, cell: str) -> bool:
    return re.fullmatch(pattern, cell, re.IGNORECASE) is not None


def is_value(cell: str) -> bool:
    """Whether the cell is a number, a date or a time."""
    return bool(cell) and (spells(NUMERIC, tidy(cell)) or spells(MOMENT, tidy(cell)))


def is_word(cell: str) -> bool:
    return not spells(MISSING, cell) and not is_value(cell)


def matches(cells: pa.Array, pattern: str) -> np.ndarray:
    found = pc.match_substring_regex(cells, f"^(?:{pattern})$", ignore_case=True)
    return found.to_numpy(zero_copy_only=False)


def shown(*cells: str) -> str:
    """Cells quoted for a message, on one short line."""
    text = ", ".join(filter(None, cells))
    return repr(text if len(text) <= 50 else text[:49] + "…")


@dataclass(frozen=True)
class Places:
    """Where each data row lies in its file: `lines` counts in `unit`s. `notes` say what was skipped or assumed."""

    path: Path
    unit: str
    lines: np.ndarray
    notes: list[str] = field(default_factory=list)

    def __call__(self, index: int) -> str:
        return f"{self.unit} {self.lines[index]} of {self.path.name}"


class Column:
    """Stripped cells. `stored` marks those the file holds as numbers, which always print with a point."""

    def __init__(self, name: str, cells: pa.Array, stored: np.ndarray, places: Places) -> None:
        self.name, self._cells, self.stored, self.places = name, cells, stored, places

    def __len__(self) -> int:
        return len(self.stored)

    @property
    def cells(self) -> pa.Array:
        return self._cells

    def empty(self) -> np.ndarray:
        return matches(self.cells, "")

    def missing(self) -> np.ndarray:
        return matches(self.cells, MISSING)

    def with_cells(self, cells: pa.Array) -> "Column":
        return Column(self.name, cells, self.stored, self.places)

    def only(self, rows: np.ndarray, name: str) -> "Column":
        """Under this name, and empty but where `rows` is true."""
        return Column(name, pc.if_else(pa.array(rows), self.cells, ""), self.stored & rows, self.places)

    @property
    def title(self) -> str:
        return f"column '{self.name}' of {self.places.path.name}"

    def note(self, sentence: str) -> None:
        if sentence not in self.places.notes:
            self.places.notes.append(sentence)

    def tidied(self) -> pa.Array:
        if pc.all(pc.string_is_ascii(self.cells), min_count=0).as_py():
            return self.cells
        return pa.array([tidy(cell) for cell in self.cells.to_pylist()], pa.large_string())

    def refuse(self, bad: np.ndarray, problem: str, remedy: str) -> None:
        """Name the first bad cell, if there is one."""
        if count := int(bad.sum()):
            index = int(bad.argmax())
            more = f" (and {count - 1} more)" if count > 1 else ""
            raise InputError(
                f"{shown(self.cells[index].as_py())} in column '{self.name}', {self.places(index)}, "
                f"{problem}{more}. {remedy}"
            )


class NumberColumn(Column):
    """Whole numbers or doubles, as a DataFrame or a Parquet file holds them. They get text only if that is asked for."""

    def __init__(self, name: str, values: pa.Array, places: Places) -> None:
        self.name, self.values, self.stored, self.places = name, values, np.ones(len(values), bool), places

    @cached_property
    def cells(self) -> pa.Array:
        return self.values.cast(pa.large_string()).fill_null("")

    def numbers(self) -> np.ndarray:
        return np.array(self.values.to_numpy(zero_copy_only=False), dtype=np.float64)

    def empty(self) -> np.ndarray:
        return self.values.is_null().to_numpy(zero_copy_only=False)

    def missing(self) -> np.ndarray:
        return np.isnan(self.numbers())

    def only(self, rows: np.ndarray, name: str) -> "NumberColumn":
        return NumberColumn(name, pc.if_else(pa.array(rows), self.values, None), self.places)
