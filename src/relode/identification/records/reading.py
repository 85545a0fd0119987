"""Records of measurements over time, read from tables."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from relode.data.files import Table
from relode.data.files.codes import without_codes
from relode.equations.spelling import column_of
from relode.errors import InputError
from relode.identification.records import clock, nonmem
from relode.identification.records.columns import compared_labels, signal, widened
from relode.identification.records.record import Columns, Record
from relode.identification.records.selection import names_in, selected
from relode.naming import setting

# From a table and its columns that can be outputs: the part of each column, and which of the events are doses.
Choosing = Callable[[Table, list[str]], tuple[Columns, Collection[str]]]


def read_series(
    tables: Iterable[tuple[str, Table]], long: Sequence[str | int] | None, choose: Choosing, notes: list[str]
) -> tuple[Columns, list[Record]]:
    """The records of all training tables, each under its source's name. A lone table needs none.

    A record's label is its group's, else its file's stem, else its table's position.
    """
    named = [(source, *widened(table, long)) for source, table in tables]
    candidates = list(dict.fromkeys(name for *_, names in named for name in names)) if long else named[0][2]
    columns, doses = choose(_with_outputs(named[0][1], candidates), candidates)
    every = [table for _, table, _ in named]
    compared_labels(every, names_in(columns.where))
    columns = replace(columns, labels=compared_labels(every, [*columns.inputs, *columns.events]))
    records, sources = [], []
    for number, (source, table, _) in enumerate(named):
        for record in read_records(table, columns, notes, doses=doses, needs_outputs=not long):
            name = f"{source}, {record.name}" if source and columns.group else source or record.name
            records.append(replace(record, name=name, label=record.label or str(number)))
            sources.append(source)
    if columns.where is not None and not any(len(record.measured) for record in records):
        raise InputError(f"No row with an output meets {setting('data.where', columns.where)}.")
    counts = Counter(record.label for record in records)
    for index, (record, source) in enumerate(zip(records, sources, strict=True)):
        if counts[record.label] > 1:
            records[index] = replace(record, label=f"{source} {record.label}" if columns.group else source)
    return columns, records


def _with_outputs(table: Table, names: Sequence[str]) -> Table:
    """The first of several long tables may lack some of the labels."""
    nothing = np.zeros(len(table), bool)
    return table.with_columns(
        [table.column(0).only(nothing, name) for name in names if name not in table.columns]
    )


def read_records(
    table: Table,
    columns: Columns,
    notes: list[str],
    doses: Collection[str] = (),
    needs_outputs: bool = True,
    defaults: Mapping[str, float] | None = None,
) -> list[Record]:
    """The table's records, in order of appearance. A row without a time is in none.

    `doses` are among the events. `defaults` are values for inputs that the table may lack.
    """
    layout = nonmem.Layout(table, columns)
    events = layout.events({name: signal(table, name) for name in columns.events}, doses, notes)
    is_dose = nonmem.dose_rows(events, doses, len(table))
    outputs, sides, is_selective = _measurements(table, columns, layout, is_dose, needs_outputs, notes)
    inputs = _inputs(table, columns, defaults or {}, notes)
    times = _times(table, columns, notes)
    is_clock = columns.time is not None and not columns.dated and table.kind(columns.time) == "date"
    is_local, records = _is_local(table, columns, notes), []
    usable = ~np.isnan(times) & ~(table.blank() if columns.group else np.zeros(len(table), bool))
    for name, label, rows in _groups(table, columns.group, usable):
        if is_clock:
            clock.pass_midnight(table, rows, times, notes)
        if is_local:
            clock.settle_summer_time(table, rows, times)
        if empty := [x for x, y in zip(columns.inputs, np.isnan(inputs[rows]).all(0), strict=True) if y]:
            raise InputError(f"The input '{empty[0]}' has no value in {name}. Fill it in, or leave it out.")
        if columns.dt is None:
            # The rows of each output, or the doses and the measurements, may be listed one after the other.
            may_be_stacked = bool(columns.long) or (
                (is_selective or bool(doses)) and _are_constant(inputs[rows])
            )
            rows = _ordered(table, rows, times, outputs if may_be_stacked else None, notes)
            clock.check_resolution(times[rows], name)
        record = Record(
            name=name,
            label=label,
            times=times[rows] if columns.dt is None else columns.dt * np.arange(len(rows)),
            outputs=outputs[rows],
            sides=sides[rows],
            inputs=inputs[rows],
            events={event: cells[rows] for event, cells in events.items()},
            rows=rows,
            places=table.where,
        )
        records.append(record)
    if not (columns.group or columns.long) and 2 * len(np.unique(records[0].times)) < len(records[0]):
        notes.append(
            f"Most times in {table.path.name} repeat, and their rows are taken to measure one state. If they "
            f"belong to several records, train with {setting('data.group', 'COLUMN')}."
        )
    notes += table.notes
    return records


def _measurements(
    table: Table,
    columns: Columns,
    layout: nonmem.Layout,
    is_dose: np.ndarray,
    needs_outputs: bool,
    notes: list[str],
) -> tuple[np.ndarray, np.ndarray, bool]:
    """The outputs, their sides, and whether some rows were passed over. The cells of those rows are not even read."""
    shape = len(table), len(columns.outputs)
    outputs, sides = np.full(shape, np.nan), np.zeros(shape, int)
    present = [name for name in columns.outputs if needs_outputs or table.has(name)]
    if not present:
        return outputs, sides, False
    marked = layout.measured(notes)
    is_wanted = selected(table, columns.where) & (True if marked is None else marked)
    if not is_wanted.all():
        table = table.with_columns([table.column(x).only(is_wanted, table.find(x)) for x in present])
    for name in present:
        values, own_sides = table.measurements(name)
        values = without_codes(values, name, table.where, notes) if columns.codes else values
        on_doses = values[is_dose & ~np.isnan(values)]
        if marked is None and len(on_doses) and not on_doses.any():
            values[is_dose] = np.nan
            notes.append(
                f"'{name}' is 0 in all rows with a dose, which is taken to mean that it was not measured."
            )
        layout.check_one_kind(~np.isnan(values))
        column = columns.outputs.index(name)
        outputs[:, column] = values
        sides[:, column] = np.where(own_sides, own_sides, layout.sides()) * ~np.isnan(values)
    return outputs, sides, not is_wanted.all()


def _inputs(table: Table, columns: Columns, defaults: Mapping[str, float], notes: list[str]) -> np.ndarray:
    inputs = np.empty((len(table), len(columns.inputs)))
    for name, values in zip(columns.inputs, inputs.T, strict=True):
        values[:] = np.nan if name in defaults and not table.has(column_of(name)) else signal(table, name)
        values[:] = without_codes(values, name, table.where, notes) if columns.codes else values
        if name in defaults and np.isnan(values).any():
            values[np.isnan(values)] = defaults[name]
            notes.append(
                f"Where '{name}' has no value, the noise is that of its median in training, {defaults[name]:g}."
            )
    return inputs


def _are_constant(inputs: np.ndarray) -> bool:
    return bool((np.nanmin(inputs, 0) == np.nanmax(inputs, 0)).all())


def _times(table: Table, columns: Columns, notes: list[str]) -> np.ndarray:
    if columns.time is None:
        return np.zeros(len(table))
    times, dated = clock.read_times(table, columns.time, columns.time_of_day, expects_dates=columns.dated)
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
    """Whether the times are dates by some wall clock, to which a time zone applies."""
    is_local = columns.dated and clock.is_local(table, columns.keys[-1])
    if table.options.timezone is not None and not columns.dated:
        raise InputError(
            f"{setting('data.timezone')} applies to dates, but the times are none. Leave it out."
        )
    if table.options.timezone is not None and not is_local:
        notes.append(
            f"The times in {table.path.name} have UTC offsets, which count instead of {setting('data.timezone')}."
        )
    return is_local


def _groups(table: Table, group: Sequence[str], usable: np.ndarray) -> list[tuple[str, str, np.ndarray]]:
    """Each record's name, label and rows."""
    rows = np.flatnonzero(usable)
    if not group:
        return [(table.path.name, table.path.stem if table.path.is_file() else "", rows)]
    keys, members = list(zip(*map(table.labels, group), strict=True)), dict[tuple[str, ...], list[int]]()
    for row in rows.tolist():
        if None in keys[row]:
            raise InputError(
                f"'{group[keys[row].index(None)]}' is empty in {table.where(row)}. Name the record in every row."
            )
        members.setdefault(keys[row], []).append(row)
    if same := [label for label, count in Counter(map("/".join, members)).items() if count > 1]:
        raise InputError(
            f"Two records would both be called '{same[0]}'. Replace the / in the cells of {', '.join(group)}."
        )
    return [
        (", ".join(map(" ".join, zip(group, key, strict=True))), "/".join(key), np.array(own_rows))
        for key, own_rows in members.items()
    ]


def _ordered(
    table: Table, rows: np.ndarray, times: np.ndarray, stacked: np.ndarray | None, notes: list[str]
) -> np.ndarray:
    """Rows out of order are sorted, unless they look like several records one after the other.

    With the `stacked` outputs, that goes by the rows of each.
    """
    gaps = np.diff(times[rows])
    if not (gaps < 0).any():
        return rows
    for series in [rows] if stacked is None else (rows[~np.isnan(values)] for values in stacked[rows].T):
        _check_one_run(table, series, times)
    if not any(note.startswith("Sorted") for note in notes):
        notes.append(
            f"Sorted the rows by time, which first falls in {table.where(rows[(gaps < 0).argmax() + 1])}."
        )
    rows = rows[::-1] if (gaps <= 0).all() else rows
    return rows[np.argsort(times[rows], kind="stable")]


def _check_one_run(table: Table, rows: np.ndarray, times: np.ndarray) -> None:
    gaps = np.diff(times[rows])
    falls = np.flatnonzero(gaps < 0)
    if not len(falls) or (gaps <= 0).all() or len(falls) > len(rows) / 4:
        return
    span = np.ptp(times[rows])
    lengths = times[rows[np.r_[falls, -1]]] - times[rows[np.r_[0, falls + 1]]]
    if (lengths > span / 4).sum() > 1 and lengths.sum() > 1.2 * span:
        raise InputError(
            f"The time starts again in {table.where(rows[falls[0] + 1])}. If the file holds several records, train with "
            f"the column that tells them apart as {setting('data.group', 'COLUMN')}; otherwise sort the rows by time."
        )
