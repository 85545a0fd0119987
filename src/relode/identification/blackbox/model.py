"""An ensemble of ODEs for measured series, in the data's own units."""

import dataclasses
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from relode import limits
from relode.errors import AccuracyWarning, InputError
from relode.identification.blackbox.ensemble import Ensemble
from relode.identification.blackbox.forecasting import Simulation, forecast
from relode.identification.blackbox.member import Member
from relode.identification.blackbox.units import Units, series_field
from relode.identification.doubts import about_relations
from relode.identification.facts import Facts, checked_point, checked_record
from relode.identification.linear_algebra import jacobians
from relode.identification.records.reading import Record
from relode.identification.rest import SteadyState, check_autonomous
from relode.models.base import Model
from relode.ode.integrator import Integrator
from relode.ode.solvers import FixedStep


class SeriesModel(Model):
    """x′ = f(x, u), where the state x holds the outputs and then `latent` hidden states.

    `solver` works in scaled time. `lengths` are the windows, in rows, that estimate a state, and `step` is a
    safe step for rk4. `error` is each output's scaled error on validation data, and `growth` that error at each of
    `band.HORIZONS`. A model of format 1 has no growth, and its members know no training states.
    """

    kind = "series"
    integrator: Integrator
    error: Tensor

    def __init__(
        self,
        outputs: list[str],
        inputs: list[str],
        latent: int,
        hold: str,
        units: dict[str, Any],
        field: dict[str, Any] | None,
        equations: dict[str, Any] | None,
        solver: dict[str, Any],
        lengths: list[int],
        step: float,
        members: int,
        facts: dict[str, Any],
        growth: list[list[float]] | None = None,
        is_bootstrap: bool = False,
    ) -> None:
        super().__init__()
        self.outputs, self.inputs, self.latent, self.hold = outputs, inputs, latent, hold
        self.units, self.field, self.equations = Units(**units), field, equations
        self.integrator, self.lengths, self.step = Integrator.from_spec(solver), lengths, step
        self.facts, self.growth, self.is_bootstrap = Facts(**facts), growth, is_bootstrap
        self.members = nn.ModuleList(
            self.new_member() for _ in range(limits.check_count("members", members, limits.MEMBERS))
        )
        self.register_buffer("error", torch.zeros(self.units.measured))

    def spec(self) -> dict[str, Any]:
        same = (
            "outputs",
            "inputs",
            "latent",
            "hold",
            "field",
            "equations",
            "lengths",
            "step",
            "growth",
            "is_bootstrap",
        )
        own = {
            "units": dataclasses.asdict(self.units),
            "facts": dataclasses.asdict(self.facts),
            "solver": self.integrator.spec,
            "members": len(self.members),
        }
        return {name: getattr(self, name) for name in same} | own

    @property
    def form(self) -> str:
        """One of linear, terms, network, and module for a user's own."""
        field: Any = self.members[0].field
        if self.field is None or self.equations:
            return "module"
        if self.field["kind"] == "terms":
            return "linear" if field.is_linear else "terms"
        return "linear" if self.field.get("hidden") == [] and self.field.get("power", 1) == 1 else "network"

    @property
    def delays(self) -> dict[str, float]:
        """The dead time of each input that has one, in the data's time unit."""
        return {name: x for name, x in zip(self.inputs, self.units.delays or (), strict=False) if x}

    def new_member(self) -> Member:
        field, has_points = series_field(self.field, self.equations, self.units), self.growth is not None
        is_learnt = self.field is not None and not self.equations and self.field.get("hidden") != []
        return Member(
            field,
            self.units.measured + self.latent,
            len(self.units.acting),
            has_points,
            is_learnt,
        )

    def ensemble(self) -> Ensemble:
        members = [member for member in self.members if isinstance(member, Member)]
        growth = np.array(self.growth) if self.growth else None
        integrator = self.integrator, self.estimating(), self.lengths, self.step
        return Ensemble(
            members, self.units, *integrator, self.form, self.is_bootstrap, self.error.cpu().numpy(), growth
        )

    def simulate(
        self,
        times: ArrayLike,
        outputs: ArrayLike | None = None,
        inputs: ArrayLike | None = None,
        warmup: int | None = None,
    ) -> Simulation:
        """Estimate the state from the first rows of one record, and simulate the others freely.

        Rows that are not to be trusted give an `AccuracyWarning`, and a simulation that runs away a `SolveError`.

        Args:
            times: (rows,), never falling. Dates and durations count in seconds.
            outputs: (rows or fewer, outputs), measured at the first times; NaN where missing. None starts from the
                rest under the first inputs. A DataFrame's columns go by name, here and in `inputs`.
            inputs: (rows, inputs), if the model has any.
            warmup: how many rows of `outputs` to use; by default all.
        """
        moments, padded, driving = checked_record(self.facts, self.inputs, times, outputs, inputs, warmup)
        record = Record("the record", moments, padded, driving, np.arange(len(moments)))
        if outputs is not None and not len(record.measured):
            raise InputError(
                "The warm-up rows hold no output, so the state is unknown. Give at least one, or None."
            )
        doubts, rows = list[str](), int(record.measured[-1]) + 1 if len(record.measured) else 0
        with torch.no_grad():
            (simulation,) = forecast(self.ensemble(), self.facts, self.hold, [record], [rows], doubts.append)
        _warn(doubts)
        return simulation

    def forward(self, times: Tensor, outputs: Tensor | None = None, inputs: Tensor | None = None) -> Tensor:
        """The outputs of `simulate`, as a tensor without a gradient."""
        return self.error.new_tensor(self.simulate(times, outputs, inputs).outputs)

    def steady_state(self, u: Any = None) -> SteadyState:
        """The outputs at the rest under the constant inputs `u` that is nearest the training data, and its stability."""
        ensemble, doubts = self.ensemble(), list[str]()
        found = ensemble.rests(self._constant(u, doubts), doubts.append)
        _warn(doubts)
        outputs = ensemble.centre(np.array([rest.state[: self.units.measured] for rest in found.values()]))
        return SteadyState(self.units.outputs(outputs), found[ensemble.central(found)].is_stable)

    def linearize(self, u: Any = None, state: ArrayLike | None = None) -> Any:
        """A `scipy.signal.StateSpace` for small changes about the inputs `u` and their rest, or about `state`.

        The state holds the outputs in the data's units, and then the hidden states.
        """
        from scipy.signal import StateSpace

        ensemble, units, doubts = self.ensemble(), self.units, list[str]()
        inputs, member = self._constant(u, doubts), ensemble.members[0]
        if state is None:
            member = ensemble.central(found := ensemble.rests(inputs, doubts.append))
            scaled = found[member].state
        else:
            check_autonomous(member.field, member.training_points(), member.width)
            given = checked_point(
                "state", state, [*self.outputs, *(f"hidden{i + 1}" for i in range(self.latent))]
            )
            hidden = given[len(self.outputs) :] / units.state_scaling(member.width)[1][units.measured :]
            scaled = np.append(units.states(given[None, : len(self.outputs)]), hidden)
            ensemble.check_near(member, scaled, inputs, doubts.append)
        if self.delays:
            doubts.append(f"A StateSpace has no dead time, so these delays are left out: {self.delays}.")
        _warn(doubts)
        point, measured = self.error.new_tensor(np.append(scaled, inputs))[None], units.measured
        (slope,), (matrix,) = jacobians(member.confined().field, point, member.width)
        outputs = units.outputs(scaled[:measured])
        shown = np.array(units.output_scales[: len(outputs)]) * (outputs if units.logarithmic else 1)
        observation = shown[:, None] * (np.array(units.basis).T if units.basis else np.eye(measured))
        sizes = np.append(
            np.ones(measured) if units.basis else shown, units.state_scaling(member.width)[1][measured:]
        )
        if units.logarithmic and not units.basis:
            matrix[:measured, :measured] += np.diag(slope[:measured] * units.output_scales[:measured])
        driving = np.zeros((member.width, len(self.inputs)))
        driving[:, units.acting] = matrix[:, member.width :]
        return StateSpace(
            sizes[:, None] * matrix[:, : member.width] / sizes / units.time,
            sizes[:, None] * driving / units.input_scales / units.time,
            np.pad(observation / sizes[:measured], ((0, 0), (0, self.latent))),
            np.zeros((len(outputs), len(self.inputs))),
        )

    def estimating(self) -> Integrator:
        return estimating(self.integrator, self.step)

    def _constant(self, u: Any, doubts: list[str]) -> np.ndarray:
        """The user's constant inputs, scaled."""
        given = checked_point("u", u, self.inputs)
        doubts += [doubt.sentence for doubt in about_relations(self.facts, given[None])]
        return self.units.inputs(given)


def estimating(integrator: Integrator, step: float) -> Integrator:
    """Estimating a state takes Gauss-Newton, and so fixed steps."""
    fixed = integrator.solver if isinstance(integrator.solver, FixedStep) else FixedStep("rk4", 1, step)
    return Integrator(fixed, backend=integrator.backend)


def _warn(doubts: Sequence[str]) -> None:
    for doubt in dict.fromkeys(doubts):
        warnings.warn(doubt, AccuracyWarning, stacklevel=3)
