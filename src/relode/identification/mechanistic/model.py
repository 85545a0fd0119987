"""Equations with their estimates, as a run keeps them."""

import dataclasses
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from relode.equations.compiled import compiled
from relode.equations.lowering import unit_scales
from relode.equations.module import Equations, Observed
from relode.equations.system import parse
from relode.errors import AccuracyWarning, InputError
from relode.identification.blackbox.forecasting import Simulation
from relode.identification.doubts import (
    RANGE_MARGIN,
    Doubt,
    about_records,
    about_warmup,
    marked,
    misses_warmup,
)
from relode.identification.facts import Facts, checked_point, checked_record
from relode.identification.mechanistic.coordinates import Coordinates
from relode.identification.mechanistic.experiments import Experiment
from relode.identification.mechanistic.forecast import Estimates, forecast
from relode.identification.mechanistic.objective import spread
from relode.identification.mechanistic.operating import OperatingPoints
from relode.identification.mechanistic.simulator import Residuals, Simulator, method_of
from relode.identification.rest import SteadyState
from relode.models.base import Model

Field = TypeVar("Field", bound=Equations)


class EquationModel(Model):
    """`quantities` are the outputs, the other states, and the derived quantities.

    `labels` name the training records, and `origins` are their first times. `weights` and `is_log` are those of the
    residuals. `noise` is each output's variance in their units, and `covariance` that of each record's coordinates.
    `visited` are some states of the fitted curves, each with its inputs.
    """

    kind = "equations"
    covariance: Tensor
    noise: Tensor
    scales: Tensor

    def __init__(
        self,
        text: str,
        facts: dict[str, Any],
        labels: list[str],
        origins: list[float],
        hold: str,
        weights: list[float],
        is_log: bool,
        units: list[float],
        solver: dict[str, Any],
        visited: list[list[float]] | None = None,
    ) -> None:
        super().__init__()
        self.text, self.facts, self.labels, self.hold, self.solver = (
            text,
            Facts(**facts),
            labels,
            hold,
            solver,
        )
        self.origins, self.weights, self.is_log, self.units = origins, weights, is_log, units
        self.visited = visited or []
        system, self.outputs = parse(text), self.facts.outputs
        self.inputs = list(dict.fromkeys([*self.facts.inputs, *system.doses]))
        self.quantities = system.quantities(self.outputs)
        code = compiled(system, tuple(self.quantities), self.facts.time)
        count, double = len(code.names), torch.float64
        self.coordinates = nn.Parameter(
            torch.zeros(code.shared + len(labels) * (count - code.shared), dtype=double)
        )
        self.register_buffer("covariance", torch.zeros(len(labels), count, count, dtype=double))
        self.register_buffer("noise", torch.zeros(len(weights), dtype=double))
        scales = [scale for arguments in code.arguments for scale in unit_scales(arguments)]
        self.register_buffer("scales", torch.tensor(scales, dtype=double))

    def spec(self) -> dict[str, Any]:
        same = ("text", "labels", "origins", "hold", "weights", "is_log", "units", "solver", "visited")
        return {name: getattr(self, name) for name in same} | {"facts": dataclasses.asdict(self.facts)}

    def simulator(self, experiments: list[Experiment]) -> Simulator:
        code = compiled(parse(self.text), tuple(self.quantities), self.facts.time)
        residuals, method = Residuals(np.array(self.weights), self.is_log), method_of(self.solver)
        coordinates = Coordinates(code, np.array(self.units))
        return Simulator(code, coordinates, experiments, self.hold, residuals, method, _array(self.scales))

    def estimates(self) -> Estimates:
        shared = compiled(parse(self.text), tuple(self.quantities), self.facts.time).shared
        points = spread(_array(self.coordinates), len(self.labels), shared)
        return Estimates(points, _array(self.covariance), _array(self.noise), self.outputs)

    def field(self, record: str | None = None) -> Equations:
        """The equations at the estimates, for `relode.solve`. `record` says whose, if records have their own."""
        return self._at_estimates(Equations(self.text), self._chosen(record))

    def shared_values(self) -> dict[str, float]:
        """The estimates of the unknowns, but for those that differ between records."""
        unknowns, weights = (
            parse(self.text).unknowns,
            self._at_estimates(Equations(self.text), None).parameters(),
        )
        return {
            name: weight.item()
            for (name, unknown), weight in zip(unknowns.items(), weights, strict=False)
            if not unknown.is_per_record or len(self.labels) == 1
        }

    def networks(self) -> list[list[list[float]]]:
        """The weights and the scales of each."""
        system, weights = parse(self.text), list(self._at_estimates(Equations(self.text), None).parameters())
        sizes = [len(unit_scales(len(call.args))) for call, _ in system.nets]
        scales = self.scales.split(sizes) if sizes else []
        return [
            [x.tolist(), y.tolist()] for x, y in zip(weights[len(system.unknowns) :], scales, strict=True)
        ]

    def steady_state(self, u: Any = None, record: str | None = None) -> SteadyState:
        """The outputs at the rest under the constant inputs `u` that is nearest the training data, and its stability."""
        points = self._operating_points(self._chosen(record))
        rest = points.rest(inputs := points.inputs(u))
        return SteadyState(points.linearised(rest.state, inputs)[0], rest.is_stable)

    def linearize(self, u: Any = None, state: ArrayLike | None = None, record: str | None = None) -> Any:
        """A `scipy.signal.StateSpace` for small changes about the inputs `u` and their rest, or about `state`."""
        from scipy.signal import StateSpace

        points = self._operating_points(self._chosen(record))
        inputs = points.inputs(u)
        own = (
            points.rest(inputs).state if state is None else checked_point("state", state, points.field.states)
        )
        return StateSpace(*points.linearised(own, inputs)[1])

    def resting_starts(
        self, experiment: Experiment, index: int | None, warn: Callable[[str], None]
    ) -> np.ndarray | None:
        """The starts that the equations leave open, at the rest under the first inputs of a new, unmeasured record."""
        system = parse(self.text)
        if len(experiment.measured) or not (self.inputs and system.estimated_starts):
            return None
        try:
            rest = self._operating_points(index).rest(experiment.inputs[0])
        except InputError:
            warn(
                f"The equations have no rest to start from, so {experiment.name} starts as the training data did."
            )
            return None
        if not rest.is_stable:
            warn("The simulation starts from a rest that is not stable, so the least disturbance changes it.")
        return rest.state[[system.states.index(name) for name in system.estimated_starts]]

    def _chosen(self, record: str | None) -> int | None:
        index = self.record_index(record)
        if index is None and any(x.is_per_record for x in parse(self.text).unknowns.values()):
            raise InputError(
                f"Each record has unknowns of its own. Name one of: {', '.join(self.labels[:24])}."
            )
        return index

    def _operating_points(self, index: int | None) -> OperatingPoints:
        return OperatingPoints(
            self._at_estimates(Observed(self.text, self.outputs), index), self.facts, self.visited
        )

    def _at_estimates(self, field: Field, index: int | None) -> Field:
        """Those of one record, or of a typical one."""
        system, points = parse(self.text), self.estimates().points
        code = compiled(system, tuple(self.quantities), self.facts.time)
        values = Coordinates(code, np.array(self.units)).values(
            points.mean(0) if index is None else points[index]
        )
        ordered = np.r_[values[[code.names.index(name) for name in system.unknowns]], values[code.weights]]
        nn.utils.vector_to_parameters(torch.from_numpy(ordered), field.parameters())
        field.get_buffer("_data").copy_(self.scales)
        return field

    def record_index(self, record: str | None) -> int | None:
        if record is not None and str(record) not in self.labels:
            raise InputError(
                f"There is no training record '{record}'. They are: {', '.join(self.labels[:24])}."
            )
        return self.labels.index(str(record)) if record is not None else 0 if len(self.labels) == 1 else None

    def anchored(self, experiment: Experiment, index: int | None, warn: Callable[[str], None]) -> Experiment:
        """Without measurements, a training record's curve goes on from its own start, if nothing drives it."""
        system, first = parse(self.text), experiment.times[0]
        if (
            index is None
            or system.start_time is not None
            or len(experiment.measured)
            or first == self.origins[index]
        ):
            return experiment
        if not system.starts and not self.inputs and first > self.origins[index]:
            return experiment.started_at(self.origins[index])
        warn(
            f"The simulation of {experiment.name} starts afresh at its first row, at {first:.10g}, and not at the "
            f"training record's {self.origins[index]:.10g}. To go on from there, include the rows from that time."
        )
        return experiment

    def doubts(self, experiments: list[Experiment], values: np.ndarray, std: np.ndarray) -> list[Doubt]:
        """About the forecast of these experiments' rows, whose measurements are their warm-up.

        Equations hold for any inputs and times. A network in them knows only those of its training.
        """
        acting, count = range(len(self.facts.inputs)) if parse(self.text).nets else (), len(self.outputs)
        sizes = [len(own) for own in experiments]
        parts = (np.split(x[:, :count], np.cumsum(sizes)[:-1]) for x in (values, std))
        is_misfit = np.repeat([*map(misses_warmup, experiments, *parts)], sizes)
        return [*about_records(self.facts, experiments, RANGE_MARGIN, acting), about_warmup(is_misfit)]

    def simulate(
        self,
        times: ArrayLike,
        outputs: ArrayLike | None = None,
        inputs: ArrayLike | None = None,
        warmup: int | None = None,
        record: str | None = None,
    ) -> Simulation:
        """The outputs of one record, and the standard deviation of a measurement's difference from them.

        Args:
            times: (rows,), never falling. Dates and durations count in seconds.
            outputs: (rows or fewer, outputs), if the record's own unknowns are to be estimated from measurements.
            inputs: (rows, inputs), with the doses last, and NaN where there is none. A DataFrame's go by name.
            warmup: how many rows of `outputs` to use; by default all.
            record: the training record whose own estimates to use; by default a new record.
        """
        outputs = np.empty((0, len(self.outputs))) if outputs is None else outputs
        moments, known, given = checked_record(self.facts, self.inputs, times, outputs, inputs, warmup)
        system = parse(self.text)
        if system.start_time is not None and moments[0] < system.start_time:
            raise InputError(f"times must not begin before the equations' start, at {system.start_time:g}.")
        doses, driving = (
            given[:, [self.inputs.index(x) for x in system.doses]],
            given[:, : len(self.facts.inputs)],
        )
        own = Experiment("the record", moments, known, driving, np.arange(len(moments)), doses, "")
        notes: list[str] = []
        index = self.record_index(record)
        starts = None if record is not None else self.resting_starts(own, index, notes.append)
        own = self.anchored(own, index, notes.append) if starts is None else own
        found = forecast(self.simulator([own]), self.estimates(), [index], notes, [starts])
        outputs, std = (part[-len(moments) :, : len(self.outputs)] for part in found)
        marks = marked(self.doubts([own[-len(moments) :]], outputs, std), own.where, notes.append)
        for note in notes:
            warnings.warn(note, AccuracyWarning, stacklevel=2)
        return Simulation(outputs, std, marks)

    def forward(self, times: Tensor, outputs: Tensor | None = None, inputs: Tensor | None = None) -> Tensor:
        """The outputs of `simulate`, as a tensor without a gradient."""
        return self.noise.new_tensor(self.simulate(times, outputs, inputs).outputs)


def _array(values: Tensor) -> np.ndarray:
    return values.numpy(force=True).astype(np.float64)
