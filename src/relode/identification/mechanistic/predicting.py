"""A table's predictions by fitted equations."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

from relode.data.files import Table
from relode.equations.system import parse
from relode.identification.blackbox.predicting import add_column, warmup_of
from relode.identification.doubts import marked
from relode.identification.mechanistic.experiments import Experiment, experiments_in
from relode.identification.mechanistic.forecast import forecast
from relode.identification.mechanistic.model import EquationModel
from relode.identification.records.reading import check_positive


def warmed(experiment: Experiment, rows: int) -> Experiment:
    """Without the measurements after its first rows."""
    is_early = np.arange(len(experiment))[:, None] < rows
    return dataclasses.replace(experiment, outputs=np.where(is_early, experiment.outputs, np.nan))


def predict_equations(
    model: EquationModel, table: Table, warmup: int | None, notes: list[str], warn: Callable[[str], None]
) -> dict[str, Sequence[str] | np.ndarray]:
    """The columns: the group and the time as written, each quantity, and then the deviation of each."""
    facts, system = model.facts, parse(model.text)
    if facts.group is not None and not table.has(facts.group):
        notes.append(f"{table.path.name} has no column '{facts.group}', so it is taken as one record.")
        facts = dataclasses.replace(facts, group=None)
    if model.is_log:
        check_positive(table, dataclasses.replace(facts, outputs=list(filter(table.has, facts.outputs))))
    experiments = experiments_in(system, table, facts, model.hold, notes, optional=facts.outputs)
    warmups = [warmup_of(own, warmup, table) if len(own[:warmup].measured) else 0 for own in experiments]
    labels = {label: index for index, label in enumerate(model.labels)}
    known = [labels.get(own.label, model.record_index(None)) for own in experiments]
    warm, records, starts = list(map(warmed, experiments, warmups)), [], []
    for own, index in zip(warm, known, strict=True):
        starts.append(None if own.label in labels and facts.group else model.resting_starts(own, index, warn))
        records.append(model.anchored(own, index, warn) if starts[-1] is None else own)
    simulator = model.simulator(records)
    found = forecast(simulator, model.estimates(), known, notes, starts)
    if count := sum(own is not None for own in starts):
        notes.append(
            f"{count} record(s) hold no measurement, and start from the rest under their first inputs."
        )
    rows = np.concatenate([own.rows for own in simulator.experiments])
    result: dict[str, Sequence[str] | np.ndarray] = {name: table.text(name) for name in facts.keys}
    for part, suffix in zip(found, ("", "_std"), strict=True):
        for name, values in zip(model.quantities, part.T, strict=False):
            label, column = name + suffix, np.full(len(table), np.nan)
            column[rows[rows >= 0]] = values[rows >= 0]
            add_column(result, label, column)
            if not np.isfinite(values).all():
                warn(f"{label} is not finite in some rows.")
    if sum(warmups) and (
        system.estimated_starts or (None in known and len(model.units) > simulator.compiled.shared)
    ):
        notes.append(
            f"Each record's own unknowns were estimated from its warm-up: {sum(warmups):,} row(s) in all."
        )
    elif sum(warmups):
        notes.append("The measurements were not needed: the fit's estimates determine the simulation.")
    places, marks = np.concatenate([own.rows for own in experiments]), np.full(len(table), "", object)
    doubts = model.doubts(warm, *(part[rows >= 0] for part in found))
    marks[places] = marked(doubts, lambda row: table.where(places[row]), warn)
    if any(marks):
        add_column(result, "warning", marks.tolist())
    return result
