"""An ensemble of ODEs for measured series, in the data's own units."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from relode import limits
from relode.errors import InputError
from relode.identification.blackbox.ensemble import Ensemble
from relode.identification.blackbox.forecasting import about_warmups, forecast
from relode.identification.blackbox.member import Member
from relode.identification.blackbox.step import EnsembleStep
from relode.identification.blackbox.units import Units, series_field
from relode.identification.doubts import Warn, about_relations
from relode.identification.facts import checked_point
from relode.identification.linear_algebra import jacobians
from relode.identification.model import FittedModel, Forecast, called_from_python
from relode.identification.records.checks import check_uncensored
from relode.identification.records.holds import bridged
from relode.identification.records.record import Record
from relode.identification.rest import SteadyState, check_autonomous
from relode.ode.integrator import Integrator
from relode.ode.solvers import FixedStep
from relode.optim.least_squares.shooting import OutputMap


class SeriesModel(FittedModel):
    """x′ = f(x, u), where the state x holds the outputs and then `latent` hidden states.

    Unless `output_units` is None, the outputs are those states plus a linear map of u and a network of (x, u).

    `solver` works in scaled time. `lengths` are the windows, in rows, that estimate a state, and `safe_step` is one
    for rk4. `error` is each output's scaled error on validation data, and `growth` that error at each of
    `band.HORIZONS`. Unless it `knows_ranges`, its members' points only stand in for the training states: then nothing
    is confined to them or counts as outside them, and the band is that error and the members' spread alone.
    """

    kind = "series"
    integrator: Integrator
    error: Tensor

    def __init__(
        self,
        *,
        facts: dict[str, Any],
        latent: int,
        units: dict[str, Any],
        field: dict[str, Any] | None,
        equations: dict[str, Any] | None,
        solver: dict[str, Any],
        lengths: list[int],
        safe_step: float,
        members: int,
        growth: list[list[float]],
        is_bootstrap: bool = False,
        knows_ranges: bool = True,
        output_units: int | None = None,
    ) -> None:
        super().__init__(facts)
        self.latent, self.units, self.field, self.equations = latent, Units(**units), field, equations
        self.integrator, self.lengths, self.safe_step = Integrator.from_spec(solver), lengths, safe_step
        self.growth, self.is_bootstrap, self.knows_ranges = growth, is_bootstrap, knows_ranges
        self.output_units = output_units and limits.check_count("output_units", output_units, limits.WIDTH)
        self.members = nn.ModuleList(
            self.new_member() for _ in range(limits.check_count("members", members, limits.MEMBERS))
        )
        self.register_buffer("error", torch.zeros(self.units.measured))

    def spec(self) -> dict[str, Any]:
        same = (
            "latent",
            "field",
            "equations",
            "lengths",
            "safe_step",
            "growth",
            "is_bootstrap",
            "knows_ranges",
            "output_units",
        )
        return {name: getattr(self, name) for name in same} | {
            "units": dataclasses.asdict(self.units),
            "facts": dataclasses.asdict(self.facts),
            "solver": self.integrator.spec,
            "members": len(self.members),
        }

    @property
    def form(self) -> str:
        """One of linear, terms, network, and module for a user's own."""
        field: Any = self.members[0].field
        if self.field is None or self.equations:
            return "module"
        if self.output_units:
            return "network"
        if self.field["kind"] == "terms":
            return "linear" if field.is_linear else "terms"
        return "linear" if self.field.get("hidden") == [] and self.field.get("power", 1) == 1 else "network"

    @property
    def delays(self) -> dict[str, float]:
        return {name: x for name, x in zip(self.inputs, self.units.delays or (), strict=False) if x}

    @property
    def has_band(self) -> bool:
        return len(self.members) > 1

    def new_member(self) -> Member:
        outputs, inputs, units = self.units.measured, len(self.units.acting), self.output_units
        return Member(
            field=series_field(self.field, self.equations, self.units),
            width=outputs + self.latent,
            inputs=inputs,
            output_map=None if units is None else OutputMap(outputs + self.latent, inputs, outputs, units),
            is_learnt=self.field is not None and not self.equations and self.field.get("hidden") != [],
            knows_ranges=self.knows_ranges,
        )

    def ensemble(self) -> Ensemble:
        return Ensemble(
            members=[member for member in self.members if isinstance(member, Member)],
            units=self.units,
            integrator=self.integrator,
            fixed=self.estimating(),
            lengths=self.lengths,
            step=self.safe_step,
            form=self.form,
            is_bootstrap=self.is_bootstrap,
            growth=np.array(self.growth),
        )

    def forecast(
        self, records: Sequence[Record], warmups: Sequence[int], are_named: bool, notes: list[str], warn: Warn
    ) -> Forecast:
        check_uncensored(records, self.outputs)
        facts = self.facts_for(records, notes)
        records = [bridged(record, facts.holds) for record in records]
        simulations = forecast(self.ensemble(), facts, records, warmups, warn)
        notes += about_warmups(records, warmups, self.outputs)
        values, deviations = (np.concatenate(part).T for part in zip(*simulations, strict=True))
        return Forecast(
            values=dict(zip(self.outputs, values, strict=True)),
            deviations=dict(zip(self.outputs, deviations, strict=True)),
            curve_deviations={},
            marks=np.concatenate([simulation.warnings for simulation in simulations]),
        )

    def check_label(self, label: str) -> None:
        raise InputError("record applies to typed equations alone. Give the record's first outputs instead.")

    def undelayed_step(self) -> EnsembleStep:
        return EnsembleStep(self.ensemble(), self.facts)

    def steady_state(self, u: Any = None) -> SteadyState:
        ensemble = self.ensemble()
        with called_from_python() as doubts:
            found = ensemble.rests(self._constant(u, doubts), doubts.append)
        outputs = ensemble.centre(np.array([rest.outputs for rest in found.values()]))
        return SteadyState(self.units.outputs(outputs), found[ensemble.central(found)].is_stable)

    def linearize(self, u: Any = None, state: ArrayLike | None = None) -> Any:
        """The state holds the outputs in the data's units, and then the hidden states."""
        ensemble, units = self.ensemble(), self.units
        with called_from_python() as doubts:
            inputs, member = self._constant(u, doubts), ensemble.members[0]
            if state is None:
                member = ensemble.central(found := ensemble.rests(inputs, doubts.append))
                scaled = found[member].state
            else:
                check_autonomous(member.field, member.points, member.width)
                given = checked_point(
                    "state", state, [*self.outputs, *(f"hidden{i + 1}" for i in range(self.latent))]
                )
                hidden = given[len(self.outputs) :] / units.state_scaling(member.width)[1][units.measured :]
                scaled = np.append(units.states(given[None, : len(self.outputs)]), hidden)
                ensemble.check_near(member, scaled, inputs, doubts.append)
        point, measured = self.error.new_tensor(np.append(scaled, inputs))[None], units.measured
        (slope,), (matrix,) = jacobians(member.confined().field, point, member.width)
        (values,), (seen,) = jacobians(
            lambda _, x, u=point[:, :0]: member.outputs(x, u, measured), point, member.width
        )

        def slopes_of(scaled: np.ndarray) -> np.ndarray:
            """Of each output in the data's units by its scaled value."""
            outputs = units.outputs(scaled)
            return np.array(units.output_scales[: len(outputs)]) * (outputs if units.logarithmic else 1)

        seen = slopes_of(values)[:, None] * (np.array(units.basis).T @ seen if units.basis else seen)
        sizes = np.append(
            np.ones(measured) if units.basis else slopes_of(scaled[:measured]),
            units.state_scaling(member.width)[1][measured:],
        )
        if units.logarithmic and not units.basis:
            matrix[:measured, :measured] += np.diag(slope[:measured] * units.output_scales[:measured])
        rows = np.vstack([sizes[:, None] * matrix / units.time, seen])
        by_inputs = np.zeros((len(rows), len(self.inputs)))
        by_inputs[:, units.acting] = rows[:, member.width :]
        (a, c), (b, d) = (
            np.vsplit(x, [member.width])
            for x in (rows[:, : member.width] / sizes, by_inputs / units.input_scales)
        )
        return self.with_dead_times(a, b, c, d)

    def estimating(self) -> Integrator:
        return estimating(self.integrator, self.safe_step)

    def _constant(self, u: Any, doubts: list[str]) -> np.ndarray:
        """The user's constant inputs, scaled."""
        given = checked_point("u", u, self.inputs)
        doubts += [doubt.sentence for doubt in about_relations(self.facts, given[None])]
        return self.units.inputs(given)


def estimating(integrator: Integrator, step: float) -> Integrator:
    """Estimating a state takes Gauss-Newton, and so fixed steps."""
    fixed = integrator.solver if isinstance(integrator.solver, FixedStep) else FixedStep("rk4", 1, step)
    return Integrator(fixed, backend=integrator.backend)
