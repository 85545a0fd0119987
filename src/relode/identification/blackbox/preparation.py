"""From tables to the scaled rows that train and test, with a note on all that was assumed on the way."""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from torch import Tensor

from relode.data.files import Table
from relode.data.samples import digest
from relode.identification.blackbox.folds import tested_in_stretches, training_rows
from relode.identification.blackbox.reduction import MOST_OUTPUTS
from relode.identification.blackbox.scales import TimeScale, find_units, reduced, usual_gap
from relode.identification.collinearity import collinear, relations
from relode.identification.facts import Facts
from relode.identification.options import RecordOptions
from relode.identification.records.checks import (
    check_fittable,
    check_positive,
    check_uncensored,
    with_outputs,
)
from relode.identification.records.columns import choose_columns
from relode.identification.records.holds import (
    about_interpolated,
    about_missing_inputs,
    bridged,
    given_delays,
    given_holds,
    likely_holds,
)
from relode.identification.records.outliers import without_outliers
from relode.identification.records.reading import read_series
from relode.identification.records.splits import hold_out
from relode.naming import setting
from relode.optim.least_squares.shooting import Tracks

LEAST_ROWS = 5  # a fold needs some rows to train on, one to start from and one to score


class Timing(NamedTuple):
    """Of each input: how it runs between rows, and its dead time in the data's time unit."""

    holds: tuple[str, ...]
    delays: tuple[float, ...]


class Preparation:
    """`tracks` are the training rows in `units`, and `records` the same rows as they were read.

    A user's module sees all columns as they are. A model `is_open` if its state is left to the search. A run that is
    carried on keeps to the choices with which it has `begun`. `doubtful_holds` has, by its position, the holds of
    each input whose column leaves the choice to the search.
    """

    def __init__(
        self,
        tables: Iterable[tuple[str, Table]],
        data: RecordOptions,
        is_physical: bool,
        is_open: bool,
        like: Tensor,
        notes: list[str],
        begun: Facts | None = None,
    ) -> None:
        self.like, self.notes = like, notes
        columns, records = read_series(
            tables, data.long, lambda table, names: (choose_columns(table, names, data, notes), ()), notes
        )
        check_uncensored(records, columns.outputs)
        if data.residuals == "log":
            check_positive(records, columns.outputs)
        given = given_holds(data.hold, columns.inputs)
        holds = given or ["zoh"] * len(columns.inputs)
        self.hash = digest(x for own in records for x in (own.times, own.outputs, bridged(own, holds).inputs))
        check_fittable(records, columns, LEAST_ROWS, "the data")
        records = with_outputs(records, notes)
        finds_holds, split = (
            begun.finds_holds if begun else not given,
            hold_out(records, data.test_fraction or 0.0),
        )
        likely = [likely_holds(split.train, column) for column in range(len(holds))] if finds_holds else []
        holds = [own[0] for own in likely] if finds_holds else begun.holds if begun else holds
        notes += about_missing_inputs(records, columns.inputs, holds)
        records = [bridged(record, holds) for record in records]
        if outliers := (begun.outliers if begun else data.outliers is not False):
            remedy = f" {setting('data.outliers', False)} keeps them."
            records = without_outliers(records, columns.outputs, notes, remedy)
        split = hold_out(records, data.test_fraction or 0.0)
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
            holds=holds,
            gap=gap,
            outliers=outliers,
            finds_delays=begun.finds_delays if begun else data.delay is None and not is_physical,
            finds_holds=finds_holds,
            relations=[] if is_physical else relations(inputs, units.acting),
        )
        is_searched = finds_holds and not is_physical
        self.doubtful_holds = {
            x: [*dict.fromkeys([*likely[x], "cubic"])]
            for x in units.acting
            if is_searched and len(likely[x]) > 1
        }
        self.timing = Timing(tuple(holds), tuple(given_delays(data.delay, columns.inputs, split.train)))
        self.lay_out(self.timing)
        self._note_surprises()
        if len(self.records) > len(split.train) or [*map(len, split.test)] != [*map(len, self.split.test)]:
            notes.append(
                "The data have gaps too long to simulate across; the state is fitted afresh after each."
            )

    def lay_out(self, timing: Timing) -> None:
        """The training rows, for such inputs."""
        self.facts, delays = replace(self.facts, holds=list(timing.holds)), timing.delays
        self.units = units = replace(self.units, delays=[*map(float, delays)] if any(delays) else None)
        self.records, tracks = [], []
        for record in self.split.train:
            track = units.track(record.times, record.outputs, record.inputs, self.facts.holds)
            for rows in training_rows(track, self.scale, max(delays, default=0) / units.time):
                self.records.append(record[rows])
                tracks.append(track[rows])
        self.tracks = Tracks(tracks, self.like)

    def note_timing(self) -> None:
        """What was found of that which is laid out."""
        facts = self.facts
        if facts.finds_holds:
            self.notes += about_interpolated(facts.inputs, facts.holds)
        if facts.finds_delays and (delays := self.units.delays):
            late = ", ".join(
                f"'{name}' by {x:.4g}" for name, x in zip(facts.inputs, delays, strict=True) if x
            )
            self.notes.append(
                f"The inputs act with a delay (dead time): {late}. {setting('data.delay')} sets another, or 0 none."
            )

    def _note_surprises(self) -> None:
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
                f"pass that value. {setting('data.saturation', False)} fits it as it is."
                for limit in limits
                if np.isfinite(limit)
            ]
        if units.basis:
            is_wide = len(columns.outputs) > MOST_OUTPUTS
            reason = "are too many" if is_wide else "repeat each other"
            remedy = "" if is_wide else f" With {setting('model.latent')} given, each output is a state."
            self.notes.append(
                f"The {len(columns.outputs)} outputs {reason}, so the ODE is fitted to {units.measured} principal "
                f"component(s), which leave {100 * np.mean(np.square(units.rest or 0)):.2g} % of their variance.{remedy}"
            )
        if units.used is not None:
            self.notes.append(
                f"The {len(columns.inputs)} inputs are too many for one ODE, so only those that explain the most are "
                f"used: {', '.join(columns.inputs[index] for index in units.used)}. {setting('data.inputs')} "
                f"chooses others."
            )
