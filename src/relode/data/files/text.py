"""Delimited and space-aligned text."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path

from relode.data.files.cells import ERROR, NUMBER, is_value, spells
from relode.data.files.grid import Grid
from relode.data.files.numeric import SET_DECIMAL
from relode.data.files.options import ReadOptions
from relode.errors import InputError
from relode.naming import reading_remedy

_ALIGNED = " "
_ONE_COLUMN = "\x1f"
_COMMENT = ("#", "%", "```")


def _split(line: str, separator: str) -> list[str]:
    line = line.strip().replace("\t", " ") if separator == _ALIGNED else line
    cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    return [cell.strip() for cell in cells] or [""]


def _fit(lines: list[str], separator: str) -> tuple[int, float, float]:
    """The usual number of cells, the share of lines that have it, and the share of values among those."""
    rows = [_split(line, separator) for line in lines]
    width, count = max(Counter(map(len, rows)).items(), key=lambda pair: pair[::-1])
    cells = [cell for row in rows if len(row) == width for cell in row[:50] if cell]
    return width, count / len(rows), sum(map(is_value, cells)) / max(len(cells), 1)


def _separator(path: Path, lines: list[str], decimal: str | None) -> str:
    """The separator that cuts the lines most evenly, and into the most numbers and dates."""
    fits = {separator: _fit(lines, separator) for separator in ("\t", ";", "|", ",", _ALIGNED, _ONE_COLUMN)}
    body = [line.strip() for line in lines[1:]]
    if body and "," not in lines[0] and all(spells(NUMBER, line) for line in body):
        # Below one name, "1,5" is one number or, if the name is a title, two.
        if decimal is None and all("," in line for line in body):
            raise InputError(
                f"{path.name} has one name above rows like {body[0]}, which may be one number or several. "
                + reading_remedy(SET_DECIMAL)
            )
        if decimal == "," or fits[","][0] == 1:
            fits.pop(",")
    elif decimal == "," and all(spells(NUMBER, line.strip()) for line in lines):
        fits.pop(",")
    whole, aligned = fits.pop(_ONE_COLUMN), fits.pop(_ALIGNED)
    fits = {separator: fit for separator, fit in fits.items() if fit[0] > 1}
    best = max(fits, key=lambda separator: sum(fits[separator][1:]), default=_ONE_COLUMN)
    rival = fits.get(best, whole)
    is_even = best == _ONE_COLUMN or aligned[1] >= rival[1]
    return _ALIGNED if aligned[0] > 1 and aligned[2] > rival[2] and is_even else best


def _comment_names(comment: str, separator: str, width: int) -> list[str]:
    """Column names from the comment above the data. In aligned text, too few name the last columns."""
    text = comment.strip().lstrip("#%").strip()
    names = _split(text, separator)
    while len(names) > width and not names[-1]:
        names.pop()
    if len(names) != width:
        names = text.split()
        if not all(name.isidentifier() for name in names) or (separator != _ALIGNED and len(names) != width):
            return []
    if not 0 < len(names) <= width or any(map(is_value, names)) or comment.startswith("```"):
        return []
    return [""] * (width - len(names)) + names


class _Rows:
    """The rows of a text without its comments. `lines` records where each began."""

    def __init__(self, path: Path, separator: str, sample: list[str]) -> None:
        self.path, self.separator = path, separator
        self.width = _fit(sample, separator)[0]
        firsts = [_split(line, separator)[0] for line in sample]
        self.starts_with_text = 2 * sum(map(is_value, firsts)) < len(firsts) - 1 or len(firsts) == 1
        self.lines: list[int] = []
        self.comment = ""
        self.marked_row = 0

    def _is_comment(self, line: str, number: int) -> bool:
        """`#DIV/0!,1` is data, and so is `#12,1` further down a column of words."""
        cells = _split(line, self.separator)
        is_rule = not cells[0].strip("#") and not any(map(is_value, cells[1:]))
        if spells(f"{ERROR}|#n/a", cells[0]) and not is_rule and cells[0] not in ("##", "###"):
            return False
        if not self.lines:
            self.comment = line
            return True
        if self.starts_with_text and len(cells) == self.width and re.match(r"\s*[#%]\w", line):
            self.marked_row = self.marked_row or number
            return False
        return True

    def _quote_names(self, line: str) -> str:
        """An aligned header such as `time (s)  x (m)`, with quotes around its names."""
        names = re.split(r"\s{2,}|\t", line)
        if len(names) != self.width or '"' in line or any(map(is_value, line.split())):
            return line
        return " ".join(f'"{name}"' for name in names)

    def read(self, source: Iterable[tuple[int, str]]) -> Iterator[list[str]]:
        between_rows = True

        def uncommented() -> Iterator[str]:
            nonlocal between_rows
            for number, line in source:
                if between_rows:
                    bare = line.strip()
                    if bare.startswith(_COMMENT) and self._is_comment(line, number):
                        continue
                    if not bare and not self.lines:
                        continue
                    self.lines.append(number)
                    between_rows = False
                    if self.separator == _ALIGNED:
                        line = (self._quote_names(bare) if len(self.lines) < 10 else bare).replace("\t", " ")
                yield line

        try:
            for row in csv.reader(
                uncommented(), delimiter=self.separator, skipinitialspace=True, strict=True
            ):
                between_rows = True
                yield row
        except csv.Error as error:
            raise InputError(
                f"The quotes in line {self.lines[-1]} of {self.path.name} do not enclose a cell ({error}). "
                "Close the quote, or remove it."
            ) from None


def _parse(path: Path, source: Iterator[tuple[int, str]], decimal: str | None) -> Grid:
    head = list(islice(source, 2000))
    declared = re.fullmatch(r'"?sep=([^\w"\r\n])"?[,;]*\s*', head[0][1], re.IGNORECASE) if head else None
    head = head[1:] if declared else head
    sample = [line for _, line in head if line.strip(" \t\r\n,;|") and not line.lstrip().startswith(_COMMENT)]
    sample = sample[:200]
    if not sample:
        raise InputError(f"{path.name} has no data: it is empty, or holds only comments.")
    if sample[0].count("\0") > len(sample[0]) // 3:
        raise UnicodeError
    if re.match(r'\s*(<[?!]|<html|\[?\s*\{\s*("|$)|\[\s*$)', sample[0], re.IGNORECASE):
        raise InputError(f"{path.name} holds JSON or markup, not a table. Save it as CSV, xlsx or Parquet.")
    separator = declared[1] if declared else _separator(path, sample, decimal)
    rows = _Rows(path, separator, sample)
    grid = Grid(path, "line", rows.read(chain(head, source)), rows.lines)
    grid.comment_names = _comment_names(rows.comment, separator, rows.width)
    grid.has_row_names = all(line.startswith('"') for line in sample)
    if rows.marked_row:
        grid.notes.append(f"Read line {rows.marked_row} of {path.name} and its like as data, not comments.")
    return grid


def read_text(path: Path, options: ReadOptions) -> Grid:
    try:
        with path.open(encoding=options.encoding, newline="") as file:
            return _parse(path, enumerate(file, 1), options.decimal)
    except UnicodeError:
        remedy = reading_remedy(
            "Name its encoding, as in data.encoding=cp1252 or data.encoding=utf-16, or save it as CSV in UTF-8."
        )
        raise InputError(
            f"{path.name} is not {options.encoding.removesuffix('-sig')} text. {remedy}"
        ) from None
    except csv.Error as error:
        raise InputError(f"{path.name} is not a table ({error}). Save it as CSV, xlsx or Parquet.") from None
    except LookupError as error:
        if type(error) is not LookupError:
            raise
        raise InputError(f"data.encoding={options.encoding} is unknown. Try utf-8 or cp1252.") from None
