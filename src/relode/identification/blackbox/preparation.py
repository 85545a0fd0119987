"""From tables to the scaled rows that train and test, with a note on all that was assumed on the way."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
from torch import Tensor

from relode.data.files import Table
from relode.data.samples import digest
from relode.errors import InputError
from relode.identification.blackbox.reduction import MOST_OUTPUTS
from relode.identification.blackbox.scales import TimeScale, find_units, reduced, usual_gap
from relode.identification.collinearity import collinear, relations
from relode.identification.facts import Facts
from relode.identification.options import RecordOptions
from relode.identification.records.outliers import without_outliers
from relode.identification.records.reading import check_fittable, read_series
from relode.identification.records.splits import hold_out, tested_in_stretches, training_rows
from relode.optim.least_squares.shooting import Tracks

LEAST_ROWS = 5  # a fold needs some rows to train on, one to start from and one to score
FAST_INPUT = 0.1  # deviations from row to row: holding such an input is visibly wrong for a smooth signal


class Preparation:
    """`tracks` are the training rows in `units`, and `records` the same rows as they were read.

    A user's module sees all columns as they are, so for it nothing is left out unless that is asked for.
    A model `is_open` if its state is left to the search.
    """

    def __init__(
        self,
        tables: Iterable[tuple[str, Table]],
        data: RecordOptions,
        is_physical: bool,
        is_open: bool,
        like: Tensor,
        notes: list[str],
    ) -> None:
        self.hold, self.like, self.notes = data.hold or "zoh", like, notes
        columns, records = read_series(tables, data, notes)
        self.hash = digest(x for own in records for x in (own.times, own.outputs, own.inputs))
        check_fittable(records, columns, LEAST_ROWS, "the data")
        if empty := [record.name for record in records if not len(record.measured)]:
            notes.append(f"Left out {len(empty)} records without any output, the first being {empty[0]}.")
        if outliers := (not is_physical if data.outliers is None else data.outliers):
            records = without_outliers(records, columns.outputs, notes, " data.outliers=false keeps them.")
        split = hold_out([record for record in records if len(record.measured)], data.test_fraction or 0.0)
        check_fittable(split.train, columns, LEAST_ROWS, "the training rows")
        units = find_units(split.train, data.residuals or "scaled", data.saturation is not False)
        self.units = units = units if is_physical else reduced(units, split.train, is_open)
        self.has_many = len(split.train) > 2  # records, so that whole ones can validate
        self.scale = TimeScale.of(split.train, units)
        self.split = tested_in_stretches(split, self.scale, units.time)
        inputs = np.concatenate([record.inputs for record in split.train])
        ranges, gap = np.column_stack([inputs.min(0), inputs.max(0)]).tolist(), usual_gap(split.train)
        self.facts = Facts(
            **vars(columns),
            ranges=ranges,
            gap=gap,
            outliers=outliers,
            finds_delays=data.delay is None and not is_physical,
            relations=[] if is_physical else relations(inputs, units.acting),
        )
        self.delay(_given_delays(data.delay, columns.inputs, max(np.ptp(own.times) for own in split.train)))
        self._note_surprises(is_hold_chosen=data.hold is not None)
        if len(self.records) > len(split.train) or [*map(len, split.test)] != [*map(len, self.split.test)]:
            notes.append(
                "The data have gaps too long to simulate across; the state is fitted afresh after each."
            )

    def delay(self, delays: Sequence[float]) -> None:
        """Lay the training rows out for inputs with these dead times."""
        self.units = units = replace(self.units, delays=[*map(float, delays)] if any(delays) else None)
        self.records, tracks = [], []
        for record in self.split.train:
            track = units.track(record.times, record.outputs, record.inputs, self.hold)
            for rows in training_rows(track, self.scale, max(delays, default=0) / units.time):
                self.records.append(record[rows])
                tracks.append(track[rows])
        self.tracks = Tracks(tracks, self.like)

    def _note_surprises(self, is_hold_chosen: bool) -> None:
        columns, units = self.facts, self.units
        inputs, outputs = (
            np.concatenate([getattr(own, name) for own in self.split.train]) for name in ("inputs", "outputs")
        )
        for name, values in zip((*columns.outputs, *columns.inputs), (*outputs.T, *inputs.T), strict=True):
            if np.nanmin(values) == np.nanmax(values):
                self.notes.append(
                    f"'{name}' is constant in the training rows, so nothing is learnt about its changes."
                )
        if columns.relations:
            self.notes.append(
                f"The inputs {collinear(columns.relations, columns.inputs, columns.ranges)} move together in the "
                "training rows, so the data cannot tell which of them acts. The model holds only while they do."
            )
        for name, limits in zip(columns.outputs, units.limits, strict=True):
            self.notes += [
                f"'{name}' runs into {limit + 0:g} and stays there, so it is taken to saturate: simulations do not "
                "pass that value. data.saturation=false fits it as it is."
                for limit in limits
                if np.isfinite(limit)
            ]
        if units.basis:
            is_wide = len(columns.outputs) > MOST_OUTPUTS
            reason = "are too many" if is_wide else "repeat each other"
            remedy = "" if is_wide else " With model.latent given, each output is a state."
            self.notes.append(
                f"The {len(columns.outputs)} outputs {reason}, so the ODE is fitted to {units.measured} principal "
                f"component(s), which leave {100 * np.mean(np.square(units.rest or 0)):.2g} % of their variance.{remedy}"
            )
        if units.used is not None:
            self.notes.append(
                f"The {len(columns.inputs)} inputs are too many for one ODE, so only those that explain the most are "
                f"used: {', '.join(columns.inputs[index] for index in units.used)}. data.inputs chooses others."
            )
        changes = np.abs(np.diff(self.tracks.inputs, axis=0))
        if not is_hold_chosen and changes.size and np.median(changes, axis=0).max() > FAST_INPUT:
            self.notes.append(
                "The inputs change fast and were held between rows (data.hold=zoh). If they are samples of a smooth "
                "signal, data.hold=cubic fits better."
            )


def _given_delays(delay: float | list[float] | None, inputs: Sequence[str], span: float) -> list[float]:
    delays = delay if isinstance(delay, list) else [delay or 0.0] * len(inputs)
    if len(delays) != len(inputs) or (delay and not inputs):
        raise InputError(f"data.delay needs one dead time for all inputs, or one for each of {list(inputs)}.")
    if max(delays, default=0) >= span:
        raise InputError(
            f"data.delay must be shorter than the longest training record, which lasts {span:g}."
        )
    return delays
