"""Which column stands for which name of the equations, and the records that follow."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from relode.data.files import Table
from relode.equations.expressions import PI
from relode.equations.system import TIME, System
from relode.errors import InputError, suggest
from relode.identification.options import RecordOptions
from relode.identification.records.reading import (
    Columns,
    Record,
    check_positive,
    choose_columns,
    read_records,
)

# A start that lies this many of the data's spans before them is on another clock, such as the year 0.
FARTHEST_START = 10


@dataclass(frozen=True)
class Experiment(Record):
    """`doses` has a column for each jump, and NaN where there is none. A row that no table has is row -1."""

    doses: np.ndarray
    label: str

    def started_at(self, time: float | None) -> "Experiment":
        """With a first row at the time of the start, if that is earlier."""
        if time is None or time >= self.times[0]:
            return self
        longer = self[np.r_[0, : len(self)]]
        longer.times[0], longer.outputs[0], longer.doses[0], longer.rows[0] = time, np.nan, np.nan, -1
        return longer


def bind(system: System, table: Table, data: RecordOptions, notes: list[str]) -> Columns:
    clock = next(map(table.find, data.time_columns), None)
    group = None if data.group is None else table.find(data.group)
    for name in (*system.inputs, *system.doses):
        if name not in (*table.names, clock):
            raise system.undefined(name, f"and {table.path.name} has no such column", table.names)
    quantities = [*system.states, *(name for name in system.definitions if not system.is_constant(name))]
    for name in (name for name in table.names if name in system.lines and name not in quantities):
        is_taken = name in system.definitions or name in system.unknowns
        if is_taken or name in PI or (name == TIME and name != clock):
            kind = "an unknown" if name in system.unknowns else "the time" if name == TIME else "a constant"
            raise system.lines[name].error(f"'{name}' is both a column and {kind}. Rename one of the two.")
    inputs = [name for name in system.inputs if name != clock]
    for name in (name for name in map(table.find, data.inputs or ()) if name not in (*inputs, *system.doses)):
        raise InputError(
            f"data.inputs names '{name}', which the equations do not use. They name their own inputs."
        )
    if data.hold and not inputs:
        raise InputError("data.hold says how inputs run between rows, but the equations use none.")
    outputs = _outputs(
        quantities, [name for name in table.names if name not in (clock, group)], table, data, notes
    )
    chosen = choose_columns(
        table, RecordOptions(**data.given("time", "dt", "group"), outputs=[*outputs]), notes
    )
    if chosen.dated:
        notes.append("The times are dates, so rates are per second, and t counts the seconds since 1970.")
    return replace(chosen, inputs=inputs)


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
            f"Nothing to fit: none of {', '.join(quantities[: len(quantities) // 2 + 6])} is named like a column "
            f"({', '.join(columns[:24])}). Rename one, or add a line such as: `COLUMN` = {quantities[0]}. "
            + " ".join(alike[:1])
        )
    return outputs


def experiments_in(
    system: System, table: Table, columns: Columns, hold: str, notes: list[str], optional: Sequence[str] = ()
) -> list[Experiment]:
    """A record's label is its group's value, else its file's stem, else empty."""
    doses = np.array([table.signal(name) for name in system.doses]).reshape(-1, len(table)).T
    found = []
    for record in read_records(table, columns, hold, notes, optional):
        stem = table.path.stem if table.path.is_file() else ""
        label = record.name[len(columns.group) + 1 :] if columns.group is not None else stem
        found.append(Experiment(**vars(record), doses=doses[record.rows], label=label))
    for index, name in enumerate(system.doses):
        given = [own.doses[:, index] for own in found if len(own) > 2]
        if given and all((own == own[0]).all() for own in given) and any(own[0] for own in given):
            notes.append(
                f"Warning: '{name}' repeats one dose in every row, and the state jumps at each of them. For a single "
                f"dose, write {system.jumps[index][0]}(0) = {name}, or empty the other cells."
            )
        if np.isnan(doses[:, index]).all():
            notes.append(f"'{name}' is empty in {table.path.name}, so nothing jumps.")
    for own in found:
        if system.start_time is not None and system.start_time > own.times[0]:
            raise next(iter(system.starts.values())).statement.error(
                f"that time is after the first row of {own.name}, at {own.times[0]:g}. Give the start at an earlier "
                "time, write x(start) for the first row, or remove the earlier rows."
            )
    return found


def read_experiments(
    system: System, tables: Iterable[tuple[str, Table]], data: RecordOptions, notes: list[str]
) -> tuple[Columns, list[Experiment]]:
    columns, found, sources = None, [], []
    for number, (source, table) in enumerate(tables):
        columns = columns or bind(system, table, data, notes)
        if data.residuals == "log":
            check_positive(table, columns)
        for own in experiments_in(system, table, columns, data.hold or "zoh", notes):
            name = f"{source}, {own.name}" if source and columns.group else source or own.name
            found.append(replace(own, name=name, label=own.label or str(number)))
            sources.append(source)
    assert columns is not None
    counts = Counter(own.label for own in found)
    found = [
        own
        if counts[own.label] == 1
        else replace(own, label=f"{source} {own.label}" if columns.group else source)
        for own, source in zip(found, sources, strict=True)
    ]
    _check_start(system, found)
    return columns, found


def _check_start(system: System, experiments: Sequence[Experiment]) -> None:
    first, last = min(own.times[0] for own in experiments), max(own.times[-1] for own in experiments)
    if system.start_time is not None and first - system.start_time > FARTHEST_START * (last - first) > 0:
        name, start = next(iter(system.starts.items()))
        raise start.statement.error(
            f"the time {system.start_time:g} lies far before the data, which run from {first:.10g} to {last:.10g}. "
            f"Write {name}(start) for the first row. If it is meant, add a row at that time with empty outputs."
        )
