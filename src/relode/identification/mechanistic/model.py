"""Equations with their estimates, as a run keeps them."""

import dataclasses
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from relode.data.files import Table
from relode.equations.compiled import Compiled, compiled
from relode.equations.lowering import unit_scales
from relode.equations.module import Equations, Observed
from relode.equations.parsing import parse
from relode.equations.system import System
from relode.errors import InputError
from relode.identification.doubts import (
    RANGE_MARGIN,
    Doubt,
    Warn,
    about_records,
    about_warmup,
    marked,
    misses_warmup,
)
from relode.identification.facts import Facts, checked_point
from relode.identification.mechanistic.binding import check_records, repeated_doses
from relode.identification.mechanistic.cells import cells_of
from relode.identification.mechanistic.forecast import Fitted, bands, fitted_to_warmups, wild_in_warmups
from relode.identification.mechanistic.likelihood import LeastSquares, Likelihood, NoiseLines
from relode.identification.mechanistic.operating import OperatingPoints
from relode.identification.mechanistic.parameters import Parameters, parameters_of
from relode.identification.mechanistic.problem import Problem
from relode.identification.mechanistic.simulator import KernelSimulator, method_of
from relode.identification.mechanistic.step import EquationStep
from relode.identification.mechanistic.timeline import timeline_of
from relode.identification.mechanistic.wild import describe
from relode.identification.model import FittedModel, Forecast
from relode.identification.records.holds import bridged
from relode.identification.records.reading import read_records
from relode.identification.records.record import Record, where_among
from relode.identification.rest import SteadyState
from relode.naming import python_names

Field = TypeVar("Field", bound=Equations)
# Of the smallest measurement over the largest. Where all count alike, a state must be right down to this share of that.
RELATIVE_DEPTH = 0.01


class EquationModel(FittedModel):
    """`text` is the user's, and `implied` are lines that the fit has added to it.

    `labels` name the training records, and `origins` are their first times. `weights` and `is_log` are those of the
    residuals, unless there are noise lines. `units` are those of the coordinates, and `dead_times` the inputs'.
    `visited` are some states of the fitted curves, each with its inputs. The tensors are those of `Fitted`.
    """

    kind = "equations"
    has_own_start = True
    covariance: Tensor
    noise: Tensor
    scales: Tensor

    def __init__(
        self,
        *,
        text: str,
        facts: dict[str, Any],
        labels: list[str],
        origins: list[float],
        weights: list[float],
        is_log: bool,
        units: list[float],
        solver: dict[str, Any],
        implied: str = "",
        dead_times: list[float] | None = None,
        visited: list[list[float]] | None = None,
    ) -> None:
        super().__init__(facts)
        self.text, self.implied, self.labels, self.origins = text, implied, labels, origins
        self.weights, self.is_log, self.units, self.solver = weights, is_log, units, solver
        self.dead_times, self.visited = dead_times or [0.0] * len(self.facts.inputs), visited or []
        code, records, double = self.compiled, len(labels), torch.float64
        count = len(code.names)
        self.coordinates = nn.Parameter(
            torch.zeros(code.shared + records * (count - code.shared), dtype=double)
        )
        self.register_buffer("covariance", torch.zeros(records, count, count, dtype=double))
        self.register_buffer("noise", torch.zeros(records, len(weights), dtype=double))
        scales = [scale for arguments in code.arguments for scale in unit_scales(arguments)]
        self.register_buffer("scales", torch.tensor(scales, dtype=double))

    def spec(self) -> dict[str, Any]:
        same = (
            "text",
            "implied",
            "labels",
            "origins",
            "weights",
            "is_log",
            "units",
            "solver",
            "dead_times",
            "visited",
        )
        return {name: getattr(self, name) for name in same} | {"facts": dataclasses.asdict(self.facts)}

    @property
    def whole_text(self) -> str:
        return f"{self.text}\n{self.implied}" if self.implied else self.text

    @property
    def system(self) -> System:
        return parse(self.whole_text)

    @property
    def compiled(self) -> Compiled:
        return compiled(self.system, tuple(self.outputs), tuple(self.facts.inputs), self.facts.time)

    @property
    def unknowns(self) -> Parameters:
        return parameters_of(self.compiled, self.units)

    @property
    def likelihood(self) -> Likelihood:
        if noises := self.system.noises:
            return NoiseLines([noises[name].family for name in self.outputs])
        return LeastSquares(np.array(self.weights), ["log" if self.is_log else "plain"] * len(self.outputs))

    @property
    def delays(self) -> dict[str, float]:
        return {name: delay for name, delay in zip(self.facts.inputs, self.dead_times, strict=True) if delay}

    def problem(
        self,
        records: Sequence[Record],
        more_times: Sequence[np.ndarray] | None = None,
        facts: Facts | None = None,
    ) -> Problem[KernelSimulator]:
        """On these records. Each may get rows at `more_times`, and other `facts` may be tried."""
        system, likelihood, cells, method = (
            self.system,
            self.likelihood,
            cells_of(records),
            method_of(self.solver),
        )
        timelines = [
            timeline_of(
                record,
                system,
                facts or self.facts,
                self.dead_times,
                more_times[index] if more_times else None,
            )
            for index, record in enumerate(records)
        ]
        sizes = np.abs(cells.values[cells.values != 0])
        if len(sizes) and (self.is_log or system.noises):
            method = method._replace(
                depth=min(method.depth, RELATIVE_DEPTH * float(sizes.min() / sizes.max()))
            )
        return Problem(
            simulator=KernelSimulator(self.compiled, timelines, method, constants=_array(self.scales)),
            parameters=self.unknowns,
            likelihood=likelihood,
            records=records,
            outputs=self.outputs,
            cells=cells,
        )

    def fitted(self) -> Fitted:
        points = self.unknowns.unflattened(_array(self.coordinates), len(self.labels))
        return Fitted(points=points, covariance=_array(self.covariance), noise=_array(self.noise))

    def field(self, record: str | None = None) -> Equations:
        """The equations at the estimates, for `relode.solve`. `record` says whose, if records have their own."""
        return self._at_estimates(Equations(self.whole_text), self._chosen(record))

    def shared_values(self) -> dict[str, float]:
        """The estimates of the unknowns, but for those that differ between records."""
        unknowns = self.unknowns
        values = unknowns.values(self.fitted().points[0])
        scopes = ("shared", "record") if len(self.labels) == 1 else ("shared",)
        return {
            x.name: float(y)
            for x, y in zip(unknowns.each, values, strict=True)
            if x.name and x.scope in scopes
        }

    def networks(self) -> list[list[list[float]]]:
        """The weights and the scales of each."""
        code, point = self.compiled, self.fitted().points[0]
        sizes = [len(unit_scales(arguments)) for arguments in code.arguments]
        scales = self.scales.split(sizes) if sizes else []
        return [
            [point[weights].tolist(), own.tolist()] for weights, own in zip(code.nets, scales, strict=True)
        ]

    def steady_state(self, u: Any = None, record: str | None = None) -> SteadyState:
        points = self._operating_points(self._chosen(record))
        rest = points.rest(inputs := points.inputs(u))
        return SteadyState(points.linearised(rest.state, inputs)[0], rest.is_stable)

    def linearize(self, u: Any = None, state: ArrayLike | None = None, record: str | None = None) -> Any:
        with python_names():
            points = self._operating_points(self._chosen(record))
            inputs = points.inputs(u)
            about = (
                points.rest(inputs).state
                if state is None
                else checked_point("state", state, points.field.states)
            )
        return self.with_dead_times(*points.linearised(about, inputs)[1])

    def undelayed_step(self) -> EquationStep:
        if self.facts.gap is None:
            raise InputError("The training's times span decades, so no step suits them. Use action=predict.")
        remarks = ["The step gives no dose: add it to the state."] if self.system.doses else []
        if len(self.labels) > 1 and (own := [x.name for x in self.unknowns.each if x.scope == "record"]):
            remarks.append(f"It has the training records' typical {', '.join(map(str, own))}.")
        return EquationStep(self._operating_points(None), self.facts.gap, remarks)

    def check_label(self, label: str) -> None:
        if label not in self.labels:
            raise InputError(
                f"There is no training record '{label}'. They are: {', '.join(self.labels[:24])}."
            )

    def read(self, table: Table, facts: Facts, notes: list[str], warn: Warn) -> list[Record]:
        system = self.system
        records = read_records(
            table, facts, notes, system.dose_columns, needs_outputs=False, defaults=facts.defaults
        )
        for sentence in repeated_doses(system, records):
            warn(sentence)
        return records

    def forecast(
        self, records: Sequence[Record], warmups: Sequence[int], are_named: bool, notes: list[str], warn: Warn
    ) -> Forecast:
        warm = [record.with_warmup(rows) for record, rows in zip(records, warmups, strict=True)]
        check_records(self.system, warm, self.facts, self.is_log, notes)
        labels = {label: index for index, label in enumerate(self.labels)}
        known = [labels.get(record.label, 0 if len(labels) == 1 else None) for record in warm]
        rests = {
            number: starts
            for number, (record, index) in enumerate(zip(warm, known, strict=True))
            if not (are_named and record.label in labels)
            and (starts := self._resting_starts(record, index, warn)) is not None
        }
        anchored = [x if i in rests else self._anchored(x, known[i], warn) for i, x in enumerate(warm)]
        problem, unknowns = self.problem(anchored, facts=self.facts_for(anchored, notes)), self.unknowns
        problem, fitted = self._fitted_to_warmups(problem, known, notes, warn)
        for number, starts in rests.items():
            values = np.pad(starts, (len(unknowns) - len(starts), 0))
            fitted.points[number, unknowns.is_start] = unknowns.coordinates(values)[unknowns.is_start]
            fitted.covariance[number] *= np.outer(~unknowns.is_start, ~unknowns.is_start)
        notes += self._about_warmups(sum(warmups), len(rests), has_new=None in known)

        values, deviations, of_curves = (part[problem.simulator.positions] for part in bands(problem, fitted))
        observed = self.compiled.observed
        for name, place in observed.items():
            for label, part in ((name, values), (f"{name}_std", deviations)):
                if not np.isfinite(part[:, place]).all():
                    warn(f"{label} is not finite in some rows.")
        return Forecast(
            values={name: values[:, place] for name, place in observed.items()},
            deviations={name: deviations[:, place] for name, place in observed.items()},
            curve_deviations={name: of_curves[:, observed[name]] for name in self.outputs},
            marks=marked(self._doubts(problem.records, values, deviations), where_among(warm), warn),
        )

    def _fitted_to_warmups(
        self, problem: Problem[KernelSimulator], known: Sequence[int | None], notes: list[str], warn: Warn
    ) -> tuple[Problem[KernelSimulator], Fitted]:
        """The problem comes back without its wild readings."""
        fitted = fitted_to_warmups(problem, self.fitted(), known, notes, warn)
        if not (
            self.facts.outliers
            and problem.cells.size
            and (is_wild := wild_in_warmups(problem, fitted.points)).any()
        ):
            return problem, fitted
        for readings in describe(problem, is_wild):
            warn(f"Left out {readings}.")
        return problem.without(is_wild), fitted_to_warmups(
            problem.without(is_wild), self.fitted(), known, [], warn
        )

    def _about_warmups(self, rows: int, resting: int, has_new: bool) -> list[str]:
        notes, scopes = [], {parameter.scope for parameter in self.unknowns.each}
        if resting:
            notes.append(
                f"{resting} record(s) hold no measurement, and start from the rest under their first inputs."
            )
        if rows and ("start" in scopes or (has_new and "record" in scopes)):
            notes.append(
                f"Each record's own unknowns were estimated from its warm-up: {rows:,} row(s) in all."
            )
        elif rows and "record" not in scopes:
            notes.append("The measurements were not needed: the fit's estimates determine the simulation.")
        return notes

    def _resting_starts(self, record: Record, index: int | None, warn: Warn) -> np.ndarray | None:
        """The starts that the equations leave open, at the rest under the first inputs of an unmeasured record."""
        system = self.system
        if len(record.measured) or not (self.inputs and system.estimated_starts):
            return None
        try:
            rest = self._operating_points(index).rest(bridged(record, self.facts.holds).inputs[0])
        except InputError:
            warn(
                f"The equations have no rest to start from, so {record.name} starts as the training data did."
            )
            return None
        if not rest.is_stable:
            warn("The simulation starts from a rest that is not stable, so the least disturbance changes it.")
        return rest.state[[system.states.index(name) for name in system.estimated_starts]]

    def _anchored(self, record: Record, index: int | None, warn: Warn) -> Record:
        """Without measurements, a training record's curve goes on from its own start, if nothing drives it."""
        system, first = self.system, record.times[0]
        if (
            index is None
            or system.start_time is not None
            or len(record.measured)
            or first == self.origins[index]
        ):
            return record
        if not system.starts and not self.inputs and first > self.origins[index]:
            return dataclasses.replace(record, origin=self.origins[index])
        warn(
            f"The simulation of {record.name} starts afresh at its first row, at {first:.10g}, and not at the "
            f"training record's {self.origins[index]:.10g}. To go on from there, include the rows from that time."
        )
        return record

    def _doubts(self, records: Sequence[Record], values: np.ndarray, deviations: np.ndarray) -> list[Doubt]:
        """Equations hold for any inputs and times. A network in them knows only those of its training."""
        acting, count = range(len(self.facts.inputs)) if self.system.nets else (), len(self.outputs)
        sizes = [len(record) for record in records]
        exact = [dataclasses.replace(x, outputs=np.where(x.sides, np.nan, x.outputs)) for x in records]
        parts = (np.split(x[:, :count], np.cumsum(sizes)[:-1]) for x in (values, deviations))
        is_misfit = np.repeat([*map(misses_warmup, exact, *parts)], sizes)
        filled = [bridged(record, self.facts.holds) for record in records]
        return [*about_records(self.facts, filled, RANGE_MARGIN, acting), about_warmup(is_misfit)]

    def _chosen(self, record: str | None) -> int | None:
        if record is not None:
            self.check_label(str(record))
            return self.labels.index(str(record))
        if len(self.labels) > 1 and any(parameter.scope == "record" for parameter in self.unknowns.each):
            raise InputError(
                f"Each record has unknowns of its own. Name one of: {', '.join(self.labels[:24])}."
            )
        return None

    def _operating_points(self, index: int | None) -> OperatingPoints:
        field = self._at_estimates(Observed(self.whole_text, self.outputs), index)
        return OperatingPoints(field, self.facts, self.visited)

    def _at_estimates(self, field: Field, index: int | None) -> Field:
        """Those of one record, or of a typical one."""
        code, points = self.compiled, self.fitted().points
        values = self.unknowns.values(points.mean(0) if index is None else points[index])
        ordered = np.r_[
            values[[code.names.index(name) for name in self.system.unknowns]], values[code.weights]
        ]
        nn.utils.vector_to_parameters(torch.from_numpy(ordered), field.parameters())
        field.get_buffer("_data").copy_(self.scales)
        return field


def _array(values: Tensor) -> np.ndarray:
    return values.numpy(force=True).astype(np.float64)
