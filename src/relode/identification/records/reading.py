"""Records of measurements over time, read from tables."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import numpy as np

from relode.data.files import ReadOptions, Table, read_table
from relode.data.table import is_row_names
from relode.errors import InputError, enumerated
from relode.identification.options import RecordOptions
from relode.identification.records import clock


@dataclass(frozen=True)
class Columns:
    """What each column is for. Without `time`, rows are `dt` apart. With `time_of_day`, it holds the day."""

    outputs: list[str]
    inputs: list[str]
    time: str | None
    dt: float | None
    group: str | None
    dated: bool
    time_of_day: str | None = field(default=None, kw_only=True)

    @property
    def keys(self) -> list[str]:
        """The columns that say where a row belongs: its record and its time."""
        return [name for name in (self.group, self.time, self.time_of_day) if name is not None]


@dataclass(frozen=True)
class Record:
    """One experiment in order of time. `outputs` are NaN where missing, and `rows` are those of its table."""

    name: str
    times: np.ndarray
    outputs: np.ndarray
    inputs: np.ndarray
    rows: np.ndarray
    places: Callable[[int], str] = field(default="row {}".format, kw_only=True)

    def __len__(self) -> int:
        return len(self.times)

    def __getitem__(self, rows: slice | np.ndarray) -> Self:
        arrays = {key: value[rows] for key, value in vars(self).items() if isinstance(value, np.ndarray)}
        return replace(self, **arrays)  # type: ignore[arg-type]

    def where(self, index: int) -> str:
        """As in "line 17 of pelts.csv"."""
        return self.places(int(self.rows[index]))

    @property
    def measured(self) -> np.ndarray:
        return np.flatnonzero(~np.isnan(self.outputs).all(1))


def choose_columns(table: Table, data: RecordOptions, notes: list[str]) -> Columns:
    """The columns that the options name. By default the outputs are all other columns of numbers."""
    if not data.time_columns and data.dt is None:
        raise InputError(
            "A series needs times. Name their column with data.time=COLUMN, or give the time between rows as "
            f"data.dt=NUMBER. The columns are {', '.join([*table.columns][:24])}."
        )
    if data.time is not None and data.dt is not None:
        raise InputError("Give either data.time or data.dt, not both.")
    if len(data.time_columns) > 2:
        raise InputError("data.time takes one column, or two: the date and the time of day.")
    time, time_of_day = [*map(table.find, data.time_columns), None, None][:2]
    group = None if data.group is None else table.find(data.group)
    inputs, outputs = (
        [table.find(column) for column in given or ()] for given in (data.inputs, data.outputs)
    )
    if data.outputs is None:
        others = [name for name in table.names if name not in (time, time_of_day, group, *inputs)]
        numeric = [name for name in others if table.kind(name) == "number"]
        outputs = [name for name in numeric if not is_row_names(table, name)]
        notes += [
            f"Left out the column '{x}', which only numbers the rows." for x in numeric if x not in outputs
        ]
        notes.append(f"Took {enumerated(outputs, 12)} as the outputs; data.outputs chooses others.")
    if not outputs:
        raise InputError("There is no column to fit. Name one or more with 'data.outputs=[A,B]'.")
    used = [name for name in (time, time_of_day, group, *inputs, *outputs) if name is not None]
    if twice := [name for name in used if used.count(name) > 1]:
        raise InputError(
            f"The column '{twice[0]}' is named twice in data.time, group, inputs and outputs. Give it one role."
        )
    dated = time is not None and clock.read_times(table, time, time_of_day)[1]
    return Columns(outputs, inputs, time, data.dt, group, dated, time_of_day=time_of_day)


def read_files(paths: Sequence[str | os.PathLike[str]], options: ReadOptions) -> Iterator[tuple[str, Table]]:
    """Each file's table, under the end of its path that tells it from the others."""
    resolved = [Path(path).expanduser().resolve() for path in paths]
    if twice := [path for path in resolved if resolved.count(path) > 1]:
        raise InputError(f"The file {twice[0]} is named twice. Name each file once.")
    for given, path in zip(paths, resolved, strict=True):
        name = os.path.relpath(path, os.path.commonpath(resolved)) if len(paths) > 1 else ""
        yield name, read_table(Path(given), options)


def read_series(
    tables: Iterable[tuple[str, Table]], data: RecordOptions, notes: list[str]
) -> tuple[Columns, list[Record]]:
    """The records of all tables. The first chooses the columns, and a lone one needs no name."""
    columns, records = None, []
    for source, table in tables:
        columns = columns or choose_columns(table, data, notes)
        if data.residuals == "log":
            check_positive(table, columns)
        for record in read_records(table, columns, data.hold or "zoh", notes):
            name = f"{source}, {record.name}" if source and columns.group else source or record.name
            records.append(replace(record, name=name))
    assert columns is not None
    return columns, records


def read_records(
    table: Table, columns: Columns, hold: str, notes: list[str], optional: Sequence[str] = ()
) -> list[Record]:
    """The table's records, in order of appearance. A row without a time is in none. `optional` outputs may be absent."""
    absent = np.full(len(table), np.nan)
    outputs = np.column_stack(
        [
            absent if name in optional and not table.has(name) else table.numbers(name)
            for name in columns.outputs
        ]
    )
    inputs = np.array([table.signal(name) for name in columns.inputs]).reshape(-1, len(table)).T
    times = _times(table, columns, notes)
    is_clock = columns.time is not None and not columns.dated and table.kind(columns.time) == "date"
    is_local, records = _is_local(table, columns, notes), []
    usable = ~np.isnan(times) & ~(table.blank() & (columns.group is not None))
    for name, rows in _groups(table, columns.group, usable):
        if is_clock:
            clock.pass_midnight(table, rows, times, notes)
        if is_local:
            clock.settle_summer_time(table, rows, times, notes)
        if columns.dt is None:
            rows = _ordered(table, rows, times, notes)
            clock.check_resolution(times[rows], name)
        own = times[rows] if columns.dt is None else columns.dt * np.arange(len(rows))
        driving = inputs[rows]
        for column, values in zip(columns.inputs, driving.T, strict=True):
            if np.isnan(values).all():
                raise InputError(f"The input '{column}' has no value in {name}. Fill it in, or leave it out.")
            _bridge(own, values, hold)
        records.append(Record(name, own, outputs[rows], driving, rows, places=table.where))
    for column, values in zip(columns.inputs, inputs.T, strict=True):
        if len(missing := np.flatnonzero(np.isnan(values))):
            how = "keeps its last value" if hold == "zoh" else "runs straight between its neighbours"
            notes.append(
                f"The input '{column}' is missing in {len(missing)} rows, first in {table.where(missing[0])}. "
                f"There it {how}; before its first value it is taken to be that."
            )
    if columns.group is None and 2 * len(np.unique(records[0].times)) < len(records[0]):
        notes.append(
            f"Most times in {table.path.name} repeat, and their rows are taken to measure one state. If they "
            "belong to several records, train with data.group=COLUMN."
        )
    notes += table.notes
    return records


def _times(table: Table, columns: Columns, notes: list[str]) -> np.ndarray:
    if columns.time is None:
        return np.zeros(len(table))
    times, dated = clock.read_times(table, columns.time, columns.time_of_day)
    missing = np.flatnonzero(np.isnan(times))
    if len(missing) == len(table):
        raise InputError(f"The time column '{columns.time}' of {table.path.name} is empty. Name another.")
    if dated != columns.dated:
        kinds = ("dates", "numbers") if dated else ("numbers", "dates")
        raise InputError(
            f"The times in {table.path.name} are {kinds[0]}, but those of the training data are {kinds[1]}. "
            "Write them alike."
        )
    if len(missing):
        notes.append(f"Left out {len(missing)} rows without a time, the first in {table.where(missing[0])}.")
    return times


def _is_local(table: Table, columns: Columns, notes: list[str]) -> bool:
    """Whether the times are dates by some wall clock, to which data.timezone applies."""
    is_local = columns.dated and clock.is_local(table, columns.keys[-1])
    if table.options.timezone is not None and not columns.dated:
        raise InputError("data.timezone applies to dates, but the times are none. Leave it out.")
    if table.options.timezone is not None and not is_local:
        notes.append(
            f"The times in {table.path.name} have UTC offsets, which count instead of data.timezone."
        )
    return is_local


def _groups(table: Table, group: str | None, usable: np.ndarray) -> list[tuple[str, np.ndarray]]:
    rows = np.flatnonzero(usable)
    if group is None:
        return [(table.path.name, rows)]
    labels, members = table.labels(group), dict[str, list[int]]()
    for row in rows.tolist():
        if (label := labels[row]) is None:
            raise InputError(f"'{group}' is empty in {table.where(row)}. Name the record in every row.")
        members.setdefault(label, []).append(row)
    return [(f"{group} {label}", np.array(own)) for label, own in members.items()]


def _ordered(table: Table, rows: np.ndarray, times: np.ndarray, notes: list[str]) -> np.ndarray:
    """Rows out of order are sorted, unless they look like several records one after the other."""
    gaps = np.diff(times[rows])
    falls = np.flatnonzero(gaps < 0)
    if not len(falls):
        return rows
    where, span = table.where(rows[falls[0] + 1]), np.ptp(times[rows])
    if (gaps <= 0).all():
        rows = rows[::-1]
    elif len(falls) <= len(rows) / 4:
        starts = np.r_[0, falls + 1]
        begins, ends = times[rows[starts]], times[rows[np.r_[falls, -1]]]
        if (ends - begins > span / 4).sum() > 1 and (ends - begins).sum() > 1.2 * span:
            raise InputError(
                f"The time starts again in {where}. If the file holds several records, train with the column that "
                "tells them apart as data.group=COLUMN; otherwise sort the rows by time."
            )
    if not any(note.startswith("Sorted") for note in notes):
        notes.append(f"Sorted the rows by time, which first falls in {where}.")
    return rows[np.argsort(times[rows], kind="stable")]


def _bridge(times: np.ndarray, values: np.ndarray, hold: str) -> None:
    """An input is a signal held between its own samples, so a row without one lies between two of them."""
    known = ~np.isnan(values)
    if hold == "zoh":
        values[:] = values[known][np.maximum(known.cumsum() - 1, 0)]
    else:
        values[~known] = np.interp(times[~known], times[known], values[known])


def check_fittable(records: Sequence[Record], columns: Columns, least: int, what: str) -> None:
    """Refuse outputs from which nothing can be learnt. `what` names the rows, as in "the training rows"."""
    outputs = np.concatenate([record.outputs for record in records])
    for name, values in zip(columns.outputs, outputs.T, strict=True):
        if np.isnan(values).all():
            raise InputError(f"The output '{name}' is empty in {what}. Leave it out of data.outputs.")
    distinct = [len(np.unique(record.times[record.measured])) for record in records]
    if sum(distinct) < least or max(distinct) < 2:
        raise InputError(
            f"Too few rows: {what} have outputs at {sum(distinct)} times, and at most {max(distinct)} in one "
            f"record. A fit needs {least}, and 2 in a record. Check data.time and data.group, or give more rows."
        )
    if (np.nanmax(outputs, 0) == np.nanmin(outputs, 0)).all():
        names = ", ".join(f"'{name}'" for name in columns.outputs)
        raise InputError(f"{names} is constant in {what}, so there is nothing to fit. Name another output.")


def check_positive(table: Table, columns: Columns) -> None:
    for name in columns.outputs:
        if len(rows := np.flatnonzero(table.numbers(name) <= 0)):
            raise InputError(
                f"data.residuals=log needs positive outputs, but '{name}' is {table.text(name)[rows[0]]} in "
                f"{table.where(rows[0])}. Empty such cells, or use data.residuals=scaled."
            )
