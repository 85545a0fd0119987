"""action=predict for a series: each record's state from its warm-up rows, and a free simulation of the rest."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from relode.actions.predict import FAR, read_input
from relode.config.settings import Settings
from relode.data.files import Table, write_table
from relode.data.series import Columns, Record, read_records
from relode.errors import InputError
from relode.models.series import SeriesModel
from relode.models.series_state import Trials

MOST_LOST = 3  # readings in a row, at their usual spacing


def predict(model: SeriesModel, settings: Settings, stored: Settings) -> list[str]:
    table, notes = read_input(settings, stored, keep_empty=stored.data.dt is not None), list[str]()
    columns = Columns(**{field.name: model.facts[field.name] for field in dataclasses.fields(Columns)})
    if columns.group is not None and not table.has(columns.group):
        notes.append(f"{table.path.name} has no column '{columns.group}', so it is taken as one record.")
        columns = dataclasses.replace(columns, group=None)
    records = read_records(table, columns, model.hold, notes, outputs_optional=True)
    warmups = [_warmup(record, settings.warmup, table) for record in records]
    tracks = [model.units.track(own.times, own.outputs, own.inputs, model.hold) for own in records]
    outputs, stds = np.full((2, len(table), len(model.outputs)), np.nan)
    for record, simulation in zip(
        records, model.run(Trials(tracks, warmups, model.error), notes.append), strict=True
    ):
        outputs[record.rows], stds[record.rows] = simulation
    result: dict[str, Sequence[str] | np.ndarray] = {
        name: table.text(name) for name in (columns.group, columns.time) if name is not None
    }
    result |= dict(zip(model.outputs, outputs.T, strict=True))
    if max(len(model.members), stored.model.ensemble or 1) > 1:
        for name, std in zip(model.outputs, stds.T, strict=True):
            label = f"{name}_std"
            while label in result:
                label += "_"
            result[label] = std
    write_table(str(settings.output), result)
    if free := sum(map(len, records)) - sum(warmups):
        notes.append(
            f"{sum(warmups):,} row(s) are warm-up, with fitted values; {free:,} are simulated freely."
        )
    else:
        notes.append(
            "All rows were warm-up: these are fitted values, not a forecast. Set warmup=ROWS to fewer, or add rows "
            "with empty outputs."
        )
    known = np.concatenate([track.outputs[:rows] for track, rows in zip(tracks, warmups, strict=True)])
    notes += [
        f"In the warm-up, '{name}' lies over {FAR} deviations from its training mean. Check the units."
        for name, is_far in zip(model.outputs, (np.abs(known) > FAR).any(0), strict=True)
        if is_far
    ]
    return notes + _extrapolations(model, records)


def _warmup(record: Record, wanted: int | None, table: Table) -> int:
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


def _extrapolations(model: SeriesModel, records: Sequence[Record]) -> list[str]:
    inputs, notes = np.concatenate([record.inputs for record in records]), []
    for name, values, (low, high) in zip(model.inputs, inputs.T, model.facts["ranges"], strict=True):
        room = 0.1 * (high - low)
        if values.min() < low - room or values.max() > high + room:
            notes.append(
                f"The input '{name}' runs from {values.min():.4g} to {values.max():.4g}, but only from {low:.4g} to "
                f"{high:.4g} in training. Outside that range the model is untested."
            )
    return notes
