"""What the options ask of a series model, and the models that follow from it."""

import dataclasses
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor

from relode.errors import InputError
from relode.identification.blackbox.model import SeriesModel, estimating
from relode.identification.blackbox.scales import TimeScale
from relode.identification.blackbox.terms import term_count
from relode.identification.blackbox.units import Units
from relode.identification.facts import Facts
from relode.identification.options import EnsembleOptions, RecordOptions
from relode.models.fields import field_spec
from relode.models.integrators import chosen_integrator
from relode.models.options import FieldOptions, OdeOptions
from relode.naming import setting
from relode.ode.integrator import Integrator
from relode.ode.solvers import FixedStep

MOST_LATENT = 9  # hidden states that the search tries
# The longest window in rows: for a built-in field, and for a user's module.
LONGEST_WINDOW, LONGEST_OWN_WINDOW = 4096, 256
LONGEST_LOW_ORDER_STEP = 0.1  # in time units: with longer steps, a method below rk4 solves no ODE at all
MANY_UNITS = 24  # of a network that is widened, and of a member
MOST_TERMS = 300  # in all equations together: more are no quicker to fit than a network, and no safer


class Size(NamedTuple):
    """A linear ODE, unless it has units or a `degree`. That from which it starts may have a feedthrough."""

    latent: int
    units: int = 0  # of a network, unless field.hidden says otherwise
    degree: int = 0  # of a library of terms
    output_units: int | None = None  # of the output map, which with 0 is a feedthrough alone
    starts_with_feedthrough: bool = False
    starts_fitted: bool = True  # from the fitted linear ODE, or else from the subspace model

    @property
    def is_network(self) -> bool:
        return bool(self.units or self.output_units)

    @classmethod
    def linear(cls, latent: int, has_feedthrough: bool) -> "Size":
        return cls(
            latent, output_units=0 if has_feedthrough else None, starts_with_feedthrough=has_feedthrough
        )


def check_options(data: RecordOptions, model: EnsembleOptions, field: FieldOptions, is_limited: bool) -> None:
    if model.effort is not None and (is_limited or field.kind == "custom"):
        raise InputError(
            f"{setting('model.effort')} sets the work of the search for a model's form, but there is none with a field "
            "of your own, or with a limit on the steps. Leave it out."
        )
    if data.inputs and field.kind not in ("mlp", "custom"):
        raise InputError(
            f"field={field.kind} takes no inputs. With {setting('data.inputs')} use field=mlp, or your own field."
        )
    if data.hold and not data.inputs:
        raise InputError(
            f"{setting('data.hold')} says how inputs run between rows, but there are none. Name them in "
            f"{setting('data.inputs')}."
        )
    if model.neural_term is not None and field.kind != "custom":
        raise InputError(
            f"{setting('model.neural_term')} adds a network to a field of your own, but this field is one."
        )
    if field.kind == "custom" and not model.neural_term:
        if (model.ensemble or 1) > 1:
            raise InputError(
                f"{setting('model.ensemble')} needs a network: equations alone give every member the same fit. "
                f"Read the standard "
                f"errors instead, or add {setting('model.neural_term', True)}."
            )
        if model.decay:
            raise InputError(
                f"{setting('model.decay')} leaves a field of your own alone. It needs "
                f"{setting('model.neural_term', True)}."
            )


class ModelSpec:
    """Builds models of any size for one data set. They share `integrator`, and with it the count of evaluations."""

    def __init__(
        self,
        ensemble: EnsembleOptions,
        ode: OdeOptions,
        facts: Facts,
        units: Units,
        scale: TimeScale,
        like: Tensor,
    ) -> None:
        self.ensemble, self.ode, self.facts = ensemble, ode, facts
        self.units, self.scale, self.like = units, scale, like
        self.is_physical = ode.field.kind == "custom"
        self.is_neural = not self.is_physical or bool(ensemble.neural_term)
        # Whether nothing is said about the network, so that a simpler field may take its place.
        self.is_open = (
            ode.field.kind == "mlp"
            and ensemble.decay is None
            and not ode.field.given("hidden", "activation", "linear", "power")
        )
        self.longest_window = LONGEST_OWN_WINDOW if self.is_physical else LONGEST_WINDOW
        solver = ode.solver
        if solver.max_step is not None:
            solver = solver.model_copy(update={"max_step": solver.max_step / units.time})
        step = scale.step if solver.kind == "rk4" else min(scale.step, LONGEST_LOW_ORDER_STEP)
        self.integrator = chosen_integrator(replace(ode, solver=solver), 1, step)

    def latents(self) -> list[int]:
        """The numbers of hidden states to choose from, in order."""
        wanted, outputs = self.ensemble.latent, self.units.measured
        options = list(range(MOST_LATENT + 1)) if wanted is None else [wanted]
        if self.is_physical:
            return options[:1]
        if self.ode.field.kind == "hamiltonian":
            options = [latent for latent in options if (outputs + latent) % 2 == 0]
        if not options:
            raise InputError(
                f"field=hamiltonian needs an even number of states, not {outputs} outputs and "
                f"{setting('model.latent')}={wanted}. Add one hidden state."
            )
        return options

    def with_network(self, size: Size) -> Size:
        """In the field. Few units find the states' true coordinates soonest."""
        return size._replace(units=min(6 + 2 * self.units.measured, 32))

    def library(self, linear: Size) -> Size | None:
        """With the highest degree that is affordable."""
        width, inputs = self.units.measured + linear.latent, len(self.units.acting)
        degrees = [degree for degree in (3, 2) if width * term_count(width, inputs, degree) <= MOST_TERMS]
        return linear._replace(degree=degrees[0]) if degrees else None

    def wider(self, size: Size) -> Size | None:
        if not size.units:
            return size._replace(output_units=2 * (size.output_units or 0))
        is_open = self.ode.field.kind == "mlp" and self.ode.field.hidden is None
        return size._replace(units=max(2 * size.units, MANY_UNITS)) if is_open else None

    def final(self, size: Size) -> Size:
        """The search is quick with few units. More of them leave less to the luck of where they bend."""
        return size._replace(units=size.units and max(size.units, MANY_UNITS))

    def model(self, size: Size) -> SeriesModel:
        options, latent = self.ode.field, size.latent
        width, acting = self.units.measured + latent, len(self.units.acting)
        # Softplus bends once and then runs straight, so it extrapolates far better than tanh, which levels off.
        neural: dict[str, Any] = {"hidden": [size.units], "activation": "softplus", "inputs": acting}
        field, equations = field_spec(options, width, **neural | {"linear": True}), None
        if self.is_physical:
            field, equations = {"kind": "mlp", "state": width} | neural, field
        elif size.degree:
            field = {"kind": "terms", "state": width, "inputs": acting, "degree": size.degree}
        elif not size.units:
            field = {"kind": "mlp", "state": width, "hidden": [], "inputs": acting}
        elif options.kind != "mlp":
            field = field_spec(options, width)
        model = SeriesModel(
            facts=dataclasses.asdict(self.facts),
            latent=latent,
            units=dataclasses.asdict(self.units),
            field=field if self.is_neural else None,
            equations=equations,
            solver=self.integrator.spec,
            lengths=self.scale.memories,
            safe_step=self.scale.step,
            members=1,
            growth=[],
            output_units=size.output_units,
        )
        model.integrator = self.integrator
        return model.to(self.like)

    def estimating(self) -> Integrator:
        return estimating(self.integrator, self.scale.step)

    def thinned(self, stride: int) -> Integrator:
        """The integrator for every `stride`-th row."""
        solver = self.integrator.solver
        if isinstance(solver, FixedStep) and solver.max_step and self.ode.solver.max_step is None:
            solver = replace(solver, max_step=solver.max_step * stride)
        return replace(self.integrator, solver=solver)

    def plain(self, scale: TimeScale) -> Integrator:
        """The integrator of the linear ODE, which no choice of solver changes."""
        return Integrator(FixedStep("rk4", 1, scale.step), backend=self.ode.backend)
