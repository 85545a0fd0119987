"""A table's predictions: each record's state from its warm-up rows, and a free simulation of the rest."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

from relode.data.files import Table
from relode.errors import InputError
from relode.identification.blackbox.forecasting import forecast
from relode.identification.blackbox.model import SeriesModel
from relode.identification.records.reading import Record, read_records

MOST_LOST = 3  # readings in a row, at their usual spacing, that do not end the default warm-up


def predict_series(
    model: SeriesModel,
    table: Table,
    warmup: int | None,
    has_std: bool,
    notes: list[str],
    warn: Callable[[str], None],
) -> dict[str, Sequence[str] | np.ndarray]:
    """The columns: the group and the time as written, the outputs, if `has_std` their deviations, and any warnings."""
    columns = model.facts
    if columns.group is not None and not table.has(columns.group):
        notes.append(f"{table.path.name} has no column '{columns.group}', so it is taken as one record.")
        columns = dataclasses.replace(columns, group=None)
    records = read_records(table, columns, model.hold, notes, optional=columns.outputs)
    warmups = [warmup_of(record, warmup, table) if len(record.measured) else 0 for record in records]
    outputs, stds = np.full((2, len(table), len(model.outputs)), np.nan)
    marks = np.full(len(table), "", object)
    simulations = forecast(model.ensemble(), columns, model.hold, records, warmups, warn)
    for record, simulation in zip(records, simulations, strict=True):
        (outputs[record.rows], stds[record.rows]), marks[record.rows] = simulation, simulation.warnings
    result: dict[str, Sequence[str] | np.ndarray] = {name: table.text(name) for name in columns.keys}
    result |= dict(zip(model.outputs, outputs.T, strict=True))
    if has_std or len(model.members) > 1:
        for name, std in zip(model.outputs, stds.T, strict=True):
            add_column(result, f"{name}_std", std)
    if any(marks):
        add_column(result, "warning", marks.tolist())
    if 0 in warmups:
        notes.append(
            f"{warmups.count(0)} record(s), first {records[warmups.index(0)].name}, hold no value of "
            f"{', '.join(columns.outputs[:5])}, and start from the rest under their first inputs."
        )
    if (free := sum(map(len, records)) - sum(warmups)) and sum(warmups):
        notes.append(
            f"{sum(warmups):,} row(s) are warm-up, with fitted values; {free:,} are simulated freely."
        )
    elif not free:
        notes.append(
            "All rows were warm-up: these are fitted values, not a forecast. Set warmup=ROWS to fewer, or add rows "
            "with empty outputs."
        )
    return result


def add_column(
    columns: dict[str, Sequence[str] | np.ndarray], name: str, values: Sequence[str] | np.ndarray
) -> None:
    """Under `name`, with underscores added if the user has a column of that name."""
    while name in columns:
        name += "_"
    columns[name] = values


def warmup_of(record: Record, wanted: int | None, table: Table) -> int:
    """By default the leading rows that have outputs. A few lost readings do not end them."""
    measured = record[:wanted].measured
    if wanted is None and len(gaps := np.diff(measured)):
        ends = np.flatnonzero(gaps > (MOST_LOST + 1) * np.quantile(gaps, 0.5, method="lower"))
        measured = measured[: ends[0] + 1] if len(ends) else measured
    if not len(measured):
        raise InputError(
            f"The warm-up of {record.name}, from {table.where(record.rows[0])}, holds no output, so the state is "
            "unknown. Give the outputs in its first rows, or a longer warmup."
        )
    return int(measured[-1]) + 1
