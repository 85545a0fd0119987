"""A table's predictions: each record's state from its warm-up rows, and a free simulation of the rest."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from relode.data.files import Table
from relode.equations.spelling import column_of
from relode.errors import InputError
from relode.identification.doubts import Warn
from relode.identification.facts import Facts
from relode.identification.model import FittedModel
from relode.identification.records.columns import about_new_labels, widened
from relode.identification.records.holds import about_missing_inputs
from relode.identification.records.record import Record
from relode.identification.records.selection import names_in

MOST_LOST = 3  # readings in a row, at their usual spacing, that do not end the default warm-up


def predict(
    model: FittedModel, table: Table, warmup: int | None, wants_band: bool, notes: list[str], warn: Warn
) -> dict[str, Sequence[str] | np.ndarray]:
    """The columns: the group and the time as written, the values, their deviations, and any warnings."""
    facts = _as_far_as_present(model.facts, table, notes)
    records = model.read(widened(table, facts.long)[0], facts, notes, warn)
    for sentence in about_new_labels(table, facts.labels):
        warn(sentence)
    notes += about_missing_inputs(records, facts.inputs, facts.holds)
    warmups = [
        warmup_of(record, warmup, table)
        if len(record[: warmup if model.has_own_start else None].measured)
        else 0
        for record in records
    ]
    found = model.forecast(records, warmups, are_named=bool(facts.group), notes=notes, warn=warn)
    rows = np.concatenate([record.rows for record in records])
    result: dict[str, Sequence[str] | np.ndarray] = {name: table.text(name) for name in facts.keys}
    parts = {"": found.values}
    if model.has_band or wants_band:
        parts |= {"_std": found.deviations, "_curve_std": found.curve_deviations}
    for suffix, columns in parts.items():
        for name, values in columns.items():
            column = np.full(len(table), np.nan)
            column[rows] = values
            add_column(result, name + suffix, column)
    if any(found.marks):
        marks = np.full(len(table), "", object)
        marks[rows] = found.marks
        add_column(result, "warning", marks.tolist())
    return result


def _as_far_as_present(facts: Facts, table: Table, notes: list[str]) -> Facts:
    """A table to predict need not have the layout of the training's."""
    if absent := [name for name in facts.group if not table.has(name)]:
        if len(absent) < len(facts.group):
            raise InputError(
                f"{table.path.name} has no column '{absent[0]}'. Give all of {', '.join(facts.group)}, or none for "
                "a single record."
            )
        notes.append(f"{table.path.name} has no column '{absent[0]}', so it is taken as one record.")
        facts = dataclasses.replace(facts, group=[])
    if facts.long and not all(map(table.has, facts.long)):
        facts = dataclasses.replace(facts, long=None)
    if absent := [name for name in map(column_of, names_in(facts.where)) if not table.has(name)]:
        if facts.long or any(map(table.has, facts.outputs)):
            notes.append(
                f"{table.path.name} has no column '{absent[0]}', so all its outputs count as measurements."
            )
        facts = dataclasses.replace(facts, where=None)
    return facts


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
