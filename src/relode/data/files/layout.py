"""From a file's rows to named columns: the data rows, and what lies around and between them."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from relode.data.files.cells import Places, is_value, is_word, matches, shown, spells
from relode.data.files.grid import Cells, Grid
from relode.data.files.header import find_header
from relode.errors import InputError
from relode.naming import reading_remedy

_TOTAL = r"(?:(?:grand |sub)?totals?|totale|totaal|sum|summe|gesamt|mean|average|avg|合计|合計|итого) ?:?"


def _without_footer(grid: Grid, rows: np.ndarray) -> np.ndarray:
    """The rows above any totals and closing remarks."""
    for _ in range(10):
        if len(rows) < 2:
            break
        cells = grid.row(rows[-1])
        position, first = next((position, cell) for position, cell in enumerate(cells) if cell)
        above = grid.column(position, rows[:-1])[0]
        is_remark = len(cells) == 1 and is_word(first) and grid.reach[rows[0]] > 1
        is_remark = is_remark and (grid.length[rows[-1]] == 1 or is_value(above[0].as_py()))
        is_total = spells(_TOTAL, first) and any(map(is_value, cells)) and first not in above.to_pylist()
        if not is_remark and not is_total:
            break
        role = "totals" if is_total else "a remark"
        grid.notes.append(f"Skipped {grid.places(rows[-1])}, {shown(*cells)}, as {role}.")
        rows = rows[:-1]
    return rows


def _with_gaps(grid: Grid, rows: np.ndarray, first: int) -> np.ndarray:
    """In a single column, an empty line between values is a missing value, and so is `""` anywhere."""
    if len(rows) > 2 and (np.diff(rows) == 2).all() and not grid.length[rows[0] + 1]:
        grid.notes.append(f"Every other line of {grid.places.path.name} is empty; skipped those.")
        return rows
    every = np.arange(first, len(grid.length))
    between = (every > rows[0]) & (every < rows[-1])
    gaps = every[(grid.reach[every] == 0) & (between | (grid.length[every] == 1))]
    if len(gaps):
        grid.notes.append(
            f"Read {len(gaps)} empty {grid.places.unit}(s), from {grid.places(gaps[0])}, as missing values. "
            "Delete them if they are not."
        )
    return np.union1d(rows, gaps)


def _width(grid: Grid, rows: np.ndarray, header: int | None, shift: int) -> int:
    """The number of columns. A row with more or fewer cells is refused: it may be cut or shifted anywhere."""
    length, reach = grid.length[rows], grid.reach[rows]
    if header is None:
        most = int(np.bincount(length).argmax())
        least = min(most, int(reach.max()))
    else:
        most, least = int(grid.length[header]) + shift, int(grid.reach[header]) + shift
    ragged = (length < least) | ((reach > least) & (length > most))
    if ragged.any():
        row = rows[ragged.argmax()]
        remedy = (
            "Keep the separators of empty cells, or write NA in them."
            if grid.length[row] < least
            else "Put quotes around cells that hold the separator, such as numbers with decimal commas."
        )
        model = "other rows have" if header is None else f"the header, {shown(*grid.row(header))}, has"
        may_be_title = header is not None and ragged.all()
        title = " " + reading_remedy("If that is a title, set data.header=false.") if may_be_title else ""
        raise InputError(
            f"Found {grid.length[row]} cell(s) in {grid.places(row)}, but {model} {least}. {remedy}{title}"
        )
    return max(least, int(reach.max()))


def is_saved_index(name: str, cells: pa.Array) -> bool:
    """Whether a column is row numbers saved by pandas or R. An even run such as years is data."""
    if name not in ("", "Unnamed: 0", "__index_level_0__") or not matches(cells, r"\d{1,8}").all():
        return False
    numbers = cells.cast(pa.int64()).to_numpy()
    is_uneven = len(np.unique(np.diff(numbers))) > 1 and numbers.min() < 1000
    return len(np.unique(numbers)) == len(numbers) and bool(numbers.min() <= 1 or is_uneven)


def arrange(grid: Grid, wanted: bool | None, keep_empty: bool) -> tuple[list[str], list[Cells], Places]:
    """The names as written (none without a header), the columns, and the places of their rows."""
    path = grid.places.path
    indices = np.flatnonzero(grid.reach)
    if not len(indices):
        raise InputError(f"{path.name} has no data: it is empty.")
    found, start = find_header(grid, indices, wanted)
    header = None if found is None else int(indices[found])
    rows = _without_footer(grid, indices[start:])
    if not len(rows):
        remedy = reading_remedy("If it is data, set data.header=false.")
        raise InputError(f"{path.name} has a header but no data rows. {remedy}")
    names = [] if header is None else grid.row(header)
    # R's write.table gives its quoted row names no heading.
    shift = int(header is not None and grid.has_row_names and (grid.length[rows] == len(names) + 1).all())
    shift = int(shift and grid.length[header] == len(names))
    names = [""] * shift + names
    width = _width(grid, rows, header, shift)
    if header is None and wanted is not False and grid.comment_names:
        names = grid.comment_names
        width = max(width, len(names))
        last = f"last {sum(map(bool, names))} " if not names[0] else ""
        grid.notes.append(f"Named the {last}columns of {path.name} {shown(*names)}, after its comment.")
    first = int(indices[start - 1]) + 1 if start else 0
    every = np.arange(first, len(grid.length)) if keep_empty else np.arange(rows[0], rows[-1])
    if width == 1:
        rows = _with_gaps(grid, rows, first)
    elif len(empty := every[(grid.reach[every] == 0) & (grid.length[every] > 1)]):
        done, rows = ("Kept", np.union1d(rows, empty)) if keep_empty else ("Skipped", rows)
        grid.notes.append(f"{done} {len(empty)} row(s) of empty cells, from {grid.places(empty[0])}.")
    columns = [grid.column(position, rows) for position in range(width)]
    return names, columns, replace(grid.places, lines=grid.places.lines[rows])
