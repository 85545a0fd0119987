"""One sheet of an xlsx workbook."""

import re
import zipfile
import zlib
from datetime import date, datetime, time, timedelta
from itertools import chain
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import pandas as pd
from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from relode.data.files.cells import NUMBER, spells
from relode.data.files.grid import Grid
from relode.data.files.options import check_size
from relode.errors import InputError, suggest
from relode.naming import reading_remedy

Time = date | time | timedelta
LONGEST_CLOCK = 366  # days: a column that stays below holds elapsed times, and not dates that are all in 1900
NOISE = timedelta(microseconds=10)  # of a date that is stored as days, to 15 digits
_CELL = rb'\br="([A-Z]+)(\d+)"[^<>]*>(?:<f[^<>]*/>|<f[^<]*</f>)?<v>(#[^<]*|-?[\d.]+(?:[eE][-+]?\d+)?)<'


def cell_text(value: object) -> str:
    """A stored value as text that reads back as the same value."""
    if isinstance(value, float):
        return repr(float(value)).removesuffix(".0")
    if isinstance(value, timedelta):
        minutes, seconds = divmod((size := abs(value)).days * 86400 + size.seconds, 60)
        fraction = f".{size.microseconds:06}" + f"{getattr(size, 'nanoseconds', 0):03}".removesuffix("000")
        clock = f"{minutes // 60}:{minutes % 60:02}:{seconds:02}{fraction}".removesuffix(".000000")
        return "-" * (value.days < 0) + clock
    return "" if value is None else str(value)


def _position(letters: bytes, digits: bytes) -> tuple[int, int]:
    return int(digits) - 1, sum((letter - 64) * 26**power for power, letter in enumerate(letters[::-1])) - 1


def _exact(value: Time, days: float, is_clock: bool) -> object:
    """A time from its stored days. Calamine rounds to milliseconds, and makes a date of a clock past 24:00."""
    if is_clock:  # Past 11 digits come the errors of cells filled in by sums.
        text = cell_text(pd.Timedelta(round(float(f"{days * 86400e9:.11g}"))))
        return "0" * (text[1] == ":" and not isinstance(value, timedelta)) + text
    if not isinstance(value, date):
        return value
    shown = datetime.fromisoformat(value.isoformat())
    exact = datetime.combine((shown - timedelta(days % 1 - 0.5)).date(), time()) + timedelta(days % 1)
    return exact if abs(exact - shown) > NOISE else value


def _sheet_rows(path: Path, book: CalamineWorkbook, name: str) -> list[list[Any]]:
    """The sheet's values from A1. Error cells, which Calamine gives as empty, and times come from the XML."""
    with zipfile.ZipFile(path) as archive:
        sheets = ElementTree.fromstring(archive.read("xl/workbook.xml")).iterfind(".//{*}sheet")
        links = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
        attributes = {sheet.get("name"): sheet.attrib for sheet in sheets}[name]
        link = next(value for key, value in attributes.items() if key.endswith("}id"))
        target = {entry.get("Id"): entry.attrib["Target"] for entry in links}[link]
        xml = archive.read(target[1:] if target.startswith("/") else f"xl/{target}")
    if corner := re.search(rb'dimension ref="\w+:([A-Z]+)(\d+)"', xml):
        last_row, last_column = _position(*corner.groups())
        check_size(path, cells=(last_row + 1) * (last_column + 1))
    rows: list[list[Any]] = book.get_sheet_by_name(name).to_python(skip_empty_area=False)
    timed = {(r, c) for r, row in enumerate(rows) for c, x in enumerate(row) if isinstance(x, Time)}
    serials = {}
    for found in re.finditer(_CELL, xml) if timed or b't="e"' in xml else ():
        row, column = _position(found[1], found[2])
        if found[3].startswith(b"#"):
            rows[row][column] = found[3].decode()
        elif (row, column) in timed:
            serials[row, column] = float(found[3])
    dated = {column for (_, column), days in serials.items() if days >= LONGEST_CLOCK}
    for (row, column), days in serials.items():
        rows[row][column] = _exact(rows[row][column], days, column not in dated)
    return rows


def _choose(path: Path, sheet: str | int | None) -> tuple[list[list[Any]], list[str]]:
    """The rows of the sheet asked for, or of the only one that holds data; and notes."""
    with zipfile.ZipFile(path) as archive, path.open("rb") as file:
        check_size(path, size=sum(entry.file_size for entry in archive.infolist()))
        book = CalamineWorkbook.from_filelike(file)
    sheets = [entry for entry in book.sheets_metadata if entry.typ == SheetTypeEnum.WorkSheet]
    names = [entry.name for entry in sheets]
    if sheet is not None:
        if isinstance(sheet, int) and str(sheet) not in names and -len(names) <= sheet < len(names):
            sheet = names[sheet]
        if str(sheet) not in names:
            raise InputError(f"{path.name} has no sheet '{sheet}' (data.sheet). {suggest(sheet, names)}")
        return _sheet_rows(path, book, str(sheet)), []
    visible = [entry.name for entry in sheets if entry.visible == SheetVisibleEnum.Visible]
    filled = {name: rows for name in visible if (rows := _sheet_rows(path, book, name))}
    texts = {name: map(cell_text, chain(*rows[:200])) for name, rows in filled.items()}
    with_data = [name for name in filled if any(spells(NUMBER, text) for text in texts[name])] or list(filled)
    if len(with_data) > 1:
        remedy = reading_remedy(f"Set data.sheet. {suggest('', with_data)}")
        raise InputError(f"{path.name} has data on several sheets. {remedy}")
    notes = [f"Read sheet '{name}' of {path.name}, the only one with numbers." for name in with_data]
    return filled[with_data[0]] if filled else [], notes if len(filled) > 1 else []


def read_workbook(path: Path, sheet: str | int | None) -> Grid:
    try:
        rows, notes = _choose(path, sheet)
    except (CalamineError, zipfile.BadZipFile, zlib.error, ElementTree.ParseError, LookupError):
        raise InputError(
            f"{path.name} is not a readable xlsx workbook: it is damaged, has a password or is in another "
            "format. Save it again as xlsx or CSV."
        ) from None
    width = len(rows[0]) if rows else 0
    margin = next((column for column in range(width) if any(row[column] != "" for row in rows)), 0)
    texts = ([cell_text(cell) for cell in row[margin:]] for row in rows)
    grid = Grid(path, "row", texts, range(1, len(rows) + 1))
    grid.stored = np.fromiter((isinstance(cell, float) for row in rows for cell in row[margin:]), bool)
    grid.notes += notes
    return grid
