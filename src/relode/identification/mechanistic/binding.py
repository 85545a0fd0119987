"""Which column stands for which name of the equations, and the checks of the records that follow."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from relode.data.files import Table
from relode.equations.expressions import PI, TIME
from relode.equations.spelling import column_of
from relode.equations.system import System
from relode.errors import InputError, suggest
from relode.identification.mechanistic.families import FAMILIES
from relode.identification.options import RecordOptions
from relode.identification.records.checks import check_positive, refuse_cells
from relode.identification.records.columns import choose_columns
from relode.identification.records.nonmem import dose_rows
from relode.identification.records.reading import read_series
from relode.identification.records.record import Columns, Record
from relode.naming import setting

# A start that lies this many of the data's spans before them is on another clock, such as the year 0.
FARTHEST_START = 10
LARGEST = 1e100  # of a measurement, whose square must be a number with room to spare
FIRST_NOISE = 0.1  # of an output's deviation: the guess for a noise that the user has not written down


def read_training(
    system: System, tables: Iterable[tuple[str, Table]], data: RecordOptions, notes: list[str]
) -> tuple[Columns, list[Record]]:
    def choose(table: Table, candidates: list[str]) -> tuple[Columns, list[str]]:
        return _bind(system, table, candidates, data, notes), system.dose_columns

    columns, records = read_series(tables, data.long, choose, notes)
    check_records(system, records, columns, is_log=data.residuals == "log", notes=notes)
    if repeated := repeated_doses(system, records):
        raise InputError(repeated[0])
    _check_start(system, records)
    _check_noise_columns(system, records, columns)
    return columns, records


def _bind(
    system: System, table: Table, candidates: list[str], data: RecordOptions, notes: list[str]
) -> Columns:
    clock = next(map(table.find, data.time_columns), None)
    keys, read = [clock, *map(table.find, data.group_columns)], [*system.inputs, *system.event_columns]
    for name in read:
        if column_of(name) not in (*table.names, clock):
            raise system.undefined(name, f"and {table.path.name} has no such column", table.names)
    quantities = [*system.states, *(name for name in system.definitions if not system.is_constant(name))]
    for name in (name for name in candidates if name in system.lines and name not in quantities):
        is_taken = name in system.definitions or name in system.unknowns
        if is_taken or name in PI or (name == TIME and name != clock):
            kind = "an unknown" if name in system.unknowns else "the time" if name == TIME else "a constant"
            raise system.lines[name].error(f"'{name}' is both a column and {kind}. Rename one of the two.")
    inputs = [name for name in system.inputs if name != clock]
    named = [table.find(name) for name in data.inputs or ()]
    inputs.sort(key=lambda name: named.index(column_of(name)) if column_of(name) in named else len(named))
    if len(inputs) > len(named) + 1 and (isinstance(data.hold, list) or isinstance(data.delay, list)):
        notes.append(
            f"The lists of holds and dead times are for {', '.join(inputs)}, in that order. "
            f"{setting('data.inputs')} sets another."
        )
    for name in named:
        if name == clock or name not in map(column_of, read):
            raise InputError(
                f"{setting('data.inputs')} names '{name}', which the equations do not use. They name their own inputs."
            )
    if data.hold and not inputs:
        raise InputError(
            f"{setting('data.hold')} says how inputs run between rows, but the equations use none."
        )
    outputs = _outputs(
        quantities, [name for name in candidates if name not in (*keys, *read)], table, data, notes
    )
    _check_noise_lines(system, outputs, data)
    chosen = choose_columns(
        table, candidates, data.model_copy(update={"outputs": outputs, "inputs": None}), notes
    )
    if chosen.dated:
        notes.append("The times are dates, so rates are per second, and t counts the seconds since 1970.")
    return replace(chosen, inputs=inputs, events=system.event_columns)


def _outputs(
    quantities: list[str], columns: list[str], table: Table, data: RecordOptions, notes: list[str]
) -> list[str]:
    if data.outputs is not None:
        outputs = [table.find(column) for column in data.outputs]
        for name in (name for name in outputs if name not in quantities):
            raise InputError(
                f"The output '{name}' is no state or derived quantity. Add a line such as: `{name}` = "
                f"{quantities[0]}. {suggest(name, quantities)}"
            )
        return outputs
    alike = [
        f"'{name}' and the column '{column}' differ in case, so they are not matched."
        for name in quantities
        for column in columns
        if name.casefold() == column.casefold() and name not in columns and column not in quantities
    ]
    notes += alike
    if not (outputs := [name for name in columns if name in quantities]):
        raise InputError(
            f"Nothing to fit: none of {', '.join(quantities[: len(quantities) // 2 + 6])} is named like a "
            f"{'label' if data.long else 'column'} ({', '.join(columns[:24])}). Rename one, or add a line such as: "
            f"`{'LABEL' if data.long else 'COLUMN'}` = {quantities[0]}. " + " ".join(alike[:1])
        )
    if data.long and (unused := [name for name in columns if name not in outputs]):
        notes.append(
            f"The equations have no quantity named {', '.join(unused[:12])}, so those rows are not fitted."
        )
    return outputs


def _check_noise_lines(system: System, outputs: Sequence[str], data: RecordOptions) -> None:
    if not system.noises:
        return
    if data.residuals is not None:
        raise InputError(
            f"{setting('data.residuals')} does not apply to equations with noise lines. Leave it out."
        )
    for name, noise in system.noises.items():
        if name not in outputs and data.outputs is None:
            raise noise.statement.error(
                f"'{name}' is not measured. The outputs are: {', '.join(outputs[:24])}."
            )
    for name in (name for name in outputs if name not in system.noises):
        raise InputError(
            f"The output '{name}' has no noise line, while others have. Add one, such as {name} ~ normal(sd), or "
            f"leave it out of {setting('data.outputs')}."
        )


def check_records(
    system: System, records: Sequence[Record], columns: Columns, is_log: bool, notes: list[str]
) -> None:
    """For training and for predicting alike."""
    names = columns.outputs
    if is_log:
        check_positive(records, names)
    if system.noises:
        families = [FAMILIES[system.noises[name].family] for name in names]
        is_positive = np.array([family.scale == "log" for family in families])
        is_count = np.array([family.takes_counts for family in families])
        refuse_cells(
            records,
            names,
            is_bad=lambda record: is_positive & (record.outputs <= 0),
            need="Lognormal noise needs positive measurements",
            remedy="Write a reading below the limit of detection as that limit, as in <0.5, or empty it.",
        )
        refuse_cells(
            records,
            names,
            is_bad=lambda record: is_count & _is_no_count(record),
            need="The noise of counts needs whole numbers from 0",
            remedy="Give the counts themselves, or use normal noise.",
        )
    need = f"A measurement must be smaller than {LARGEST:g}"
    refuse_cells(
        records, names, lambda record: np.abs(record.outputs) > LARGEST, need, "Give it in another unit."
    )
    for name in dict.fromkeys(system.dose_columns):
        if all(np.isnan(record.events[name]).all() for record in records):
            notes.append(f"'{name}' is empty, so nothing jumps.")
    for record in records:
        if system.start_time is not None and system.start_time > record.times[0]:
            raise next(iter(system.starts.values())).statement.error(
                f"that time is after the first row of {record.name}, at {record.times[0]:g}. Give the start at an "
                "earlier time, write x(start) for the first row, or remove the earlier rows."
            )


def _is_no_count(record: Record) -> np.ndarray:
    values, sides = record.outputs, record.sides
    return (values < 0) | np.where(sides == 0, values % 1 != 0, (sides < 0) & (values == 0))


def repeated_doses(system: System, records: Sequence[Record]) -> list[str]:
    """A sentence for each column that has one dose in all rows of every record, as a table of subjects often has,
    and for a dose that stands beside each of the measurements at its time."""
    sentences = []
    for dosing in (dosing for dosing in system.dosings if dosing.condition is None):
        given = [record.events[dosing.column] for record in records if len(record) > 2]
        if all((cells == cells[0]).all() for cells in given) and any(cells[0] for cells in given):
            sentences.append(
                f"'{dosing.column}' repeats one dose in every row, and the state would jump at each. For a single dose, "
                f"write {dosing.state}(0) = {dosing.column}, or empty the other cells. If it is given at every row, "
                "empty a record's last cell, which has no effect."
            )
    for record in records if system.dosings else ():
        cells = np.nan_to_num(np.column_stack([record.times, record.inputs, *record.events.values()]))
        rows = np.flatnonzero(dose_rows(record.events, system.dose_columns, len(record)))
        firsts = np.unique(cells[rows], axis=0, return_index=True)[1]
        if len(again := np.delete(rows, firsts)):
            sentences.append(
                f"The dose in {record.where(again[0])} repeats one at the same time, and the state would jump twice. "
                "Keep it in one row, with the sum if both were given."
            )
            break
    return sentences


def _check_start(system: System, records: Sequence[Record]) -> None:
    first, last = min(record.times[0] for record in records), max(record.times[-1] for record in records)
    if system.start_time is not None and first - system.start_time > FARTHEST_START * (last - first) > 0:
        name, start = next(iter(system.starts.items()))
        raise start.statement.error(
            f"the time {system.start_time:g} lies far before the data, which run from {first:.10g} to {last:.10g}. "
            f"Write {name}(start) for the first row. If it is meant, add a row at that time with empty outputs."
        )


def _check_noise_columns(system: System, records: Sequence[Record], columns: Columns) -> None:
    """A measurement's deviation is its own, and is not carried over from another row."""
    of_noise = system.of_noise_alone(columns.outputs)
    for index, name in enumerate(columns.inputs):
        arguments = [system.noises[output].argument for output in columns.outputs] if name in of_noise else []
        is_reader = np.array([x is not None and name in system.sources(x.names) for x in arguments], bool)
        if is_reader.any():
            refuse_cells(
                records,
                columns.outputs,
                is_bad=lambda record: is_reader & np.isnan(record.inputs[:, [index]]),  # noqa: B023 (called at once)
                need=f"The noise needs '{name}' beside every measurement",
                remedy=f"Fill in its '{name}', or empty the measurement.",
            )


def implied_noise(system: System, records: Sequence[Record], outputs: Sequence[str], is_log: bool) -> str:
    """Lines for equations that have none, if a cell is censored: how likely that is depends on the size of the noise."""
    if system.noises or not any(record.sides.any() for record in records):
        return ""
    values, lines = np.concatenate([record.outputs for record in records]), []
    for name, column in zip(outputs, (np.log(values) if is_log else values).T, strict=True):
        unknown = f"{name}_sd"
        while unknown in system.lines:
            unknown += "_"
        guess = FIRST_NOISE * float(np.nanstd(column) or np.nanmax(np.abs(column)) or 1)
        lines += [
            f"`{name}` ~ {'lognormal' if is_log else 'normal'}(`{unknown}`)",
            f"`{unknown}` ~ {guess:.3g} in [0, inf]",
        ]
    return "\n".join(lines)
