"""From a path or a DataFrame to a table."""

from itertools import count, zip_longest
from pathlib import Path
from typing import TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from relode.data.files.cells import Column, NumberColumn, Places
from relode.data.files.grid import Cells, stripped
from relode.data.files.layout import arrange, is_saved_index
from relode.data.files.options import ReadOptions, check_size
from relode.data.files.table import Table, loose
from relode.data.files.text import read_text
from relode.data.files.workbook import cell_text, read_workbook
from relode.data.files.writing import OTHER_FORMATS, PARQUET, restore_formulas
from relode.errors import InputError, suggest

# Of a column: its text, or an array of numbers.
Contents: TypeAlias = "Cells | pa.Array"


def _arrow_cells(values: pa.ChunkedArray) -> Contents:
    """A shorter float goes by its digits, so that 0.1 stays 0.1 in float64."""
    kind = values.type
    if pa.types.is_float64(kind) or pa.types.is_integer(kind):
        return values.combine_chunks()
    is_number = pa.types.is_floating(kind) or pa.types.is_decimal(kind)
    if pa.types.is_timestamp(kind):
        cells = values.cast(pa.timestamp(kind.unit)).cast(pa.large_string()).combine_chunks()
        cells = pc.replace_substring_regex(cells, r"(\.0+)?$", "Z" if kind.tz else "", max_replacements=1)
    elif is_number or pa.types.is_date(kind) or pa.types.is_time(kind):
        cells = values.cast(pa.large_string()).combine_chunks()
    else:
        cells = stripped(pa.array(map(cell_text, values.to_pylist()), pa.large_string()))
    return cells.fill_null(""), np.full(len(cells), is_number)


def _frame_cells(values: pd.Series) -> Contents:
    if values.dtype in (np.float64, np.int64):
        return pa.array(values.to_numpy(), from_pandas=True)
    if isinstance(values.dtype, pd.PeriodDtype):
        values = values.dt.to_timestamp()
    elif values.dtype.kind == "m":
        values = values / pd.Timedelta(seconds=1)
    elif values.dtype == object:  # Its cells may be of several types, which Arrow's cannot.
        cells = values.mask(values.isna(), None).tolist()
        is_stored = np.array([isinstance(cell, float) for cell in cells], bool)
        return stripped(pa.array(map(cell_text, cells), pa.large_string())), is_stored
    return _arrow_cells(pa.Table.from_pandas(values.to_frame("cells"), preserve_index=False)[0])


def frame_table(frame: pd.DataFrame, name: str, timezone: str | None = None) -> Table:
    """A DataFrame's columns, read by the same rules as a file's. Its rows count from 0, as in `iloc`."""
    if frame.empty:
        raise InputError(f"There are no rows or no columns in {name}.")
    check_size(path := Path(name), cells=frame.size)
    try:
        cells = [_frame_cells(values) for _, values in frame.items()]
    except (pa.ArrowException, TypeError) as error:
        raise InputError(f"Cannot read {name}: {error.args[0]}. Keep only the columns needed.") from None
    table = _table(list(map(str, frame.columns)), cells, Places(path, "row", np.arange(len(frame))), None)
    table.options = ReadOptions(timezone=timezone)
    return table


def _read_parquet(path: Path, options: ReadOptions) -> Table:
    """Only pandas' own entry in the file tells of periods, and of an index that is a range."""
    try:
        with path.open("rb") as source:
            file = pq.ParquetFile(source)
            check_size(path, cells=file.metadata.num_rows * file.metadata.num_columns)
            stored = file.read()
        columns, index = [_arrow_cells(x) for x in stored.columns], stored.select([]).to_pandas().index
    except pa.ArrowException:
        raise InputError(f"{path.name} is not a readable Parquet file. Export it again.") from None
    if not stored.num_rows or not columns:
        raise InputError(f"{path.name} has no data rows.")
    described = (stored.schema.pandas_metadata or {}).get("columns", ())
    periods = {x["field_name"]: x["numpy_type"] for x in described if "period[" in str(x["numpy_type"])}
    names, places = stored.column_names, Places(path, "row", np.arange(1, stored.num_rows + 1))
    for position, name in enumerate(names):
        if name in periods and loose(name) in map(loose, options.counted):
            places.notes.append(f"Read '{name}' as a count of periods, since the model takes numbers there.")
        elif name in periods:
            counts = stored[position].cast(pa.int64()).fill_null(pd.NaT.value).to_numpy()
            columns[position] = _frame_cells(pd.Series(pd.arrays.PeriodArray(counts, periods[name])))
    table = _table(names, columns, places, options)
    if (index.name is not None or index.step != 1) and not table.has(name := str(index.name or "index")):
        table.columns[name] = _column(name, _frame_cells(index.to_series()), places)
    return table


def _column(name: str, contents: Contents, places: Places) -> Column:
    if isinstance(contents, tuple):
        cells, stored = contents
        return Column(name, cells, stored, places)
    return NumberColumn(name, contents, places)


def _table(written: list[str], cells: list[Contents], places: Places, options: ReadOptions | None) -> Table:
    """A column without a name is called by its position, and a second `x` is `x.1`. Only a file has `options`."""
    source, columns, seen = places.path.name, dict[str, Column](), set[str]()
    for position in {0, len(written) - 1} if options and len(written) > 1 else ():
        if is_saved_index(written[position], _column("", cells[position], places).cells):
            places.notes.append(f"Skipped the unnamed column of row numbers in {source}.")
            del written[position], cells[position]
            break
    taken = set(names := [" ".join(name.split()) for name in written])
    for position, (given, contents) in enumerate(zip_longest(names, cells)):
        name = stem = given or str(position)
        if stem in seen or (not given and stem in taken):
            name = next(free for number in count(1) if (free := f"{stem}.{number}") not in taken)
            places.notes.append(f"{source} has several columns '{stem}'; column {position} is '{name}'.")
        taken.add(name)
        seen.add(stem)
        columns[name] = _column(name, contents, places)
    return Table(columns, bool(written), options or ReadOptions())


def _check_path(path: Path) -> None:
    if path.is_dir():
        raise InputError(f"{path} is a folder. Name a table file in it.")
    if not path.exists():
        nearby = sorted(entry.name for entry in path.parent.glob("*") if entry.suffix == path.suffix)
        remedy = suggest(path.name, nearby) if nearby else "Check the path."
        raise InputError(f"There is no file {path}. {remedy}")
    if path.suffix.lower() in OTHER_FORMATS - {".xlsx", ".xlsm"}:
        raise InputError(f"Cannot read {path.suffix} files such as {path.name}. Use CSV, xlsx or Parquet.")
    check_size(path, size=path.stat().st_size)


def read_table(path: str | Path, options: ReadOptions = ReadOptions()) -> Table:  # noqa: B008 (frozen)
    """Read a workbook or Parquet file, by its suffix, or else delimited or space-aligned text."""
    path = Path(path).expanduser()
    is_text = path.suffix.lower() not in OTHER_FORMATS
    try:
        _check_path(path)
        if path.suffix.lower() in PARQUET:
            return _read_parquet(path, options)
        grid = read_text(path, options) if is_text else read_workbook(path, options.sheet)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from None
    written, columns, places = arrange(grid, options.header, options.keep_empty)
    if is_text:
        written = restore_formulas(pa.array(written, pa.string())).to_pylist()
        columns = [(restore_formulas(cells), stored) for cells, stored in columns]
    return _table(written, columns, places, options)
