"""What the settings ask of a series model, and the models that follow from it."""

import dataclasses
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor

from relode.config.settings import Settings
from relode.data.series import Columns
from relode.errors import InputError
from relode.models.fields import field_spec
from relode.models.numerics import Numerics
from relode.models.series import SeriesModel
from relode.models.series_fields import Units
from relode.ode.solvers import FixedStep
from relode.training.tasks.series.scales import Pace

MOST_LATENT = 6


class Size(NamedTuple):
    latent: int
    units: int  # of the network, unless field.hidden says otherwise


def check_settings(settings: Settings) -> None:
    field, model = settings.field, settings.model
    timeless = {
        "field.nodes": (field.nodes or 1) > 1,
        "field.control": field.control not in (None, "constant"),
        "model.smoothness": model.smoothness is not None,
    }
    for key in (key for key in timeless if timeless[key]):
        raise InputError(
            f"{key} does not apply to data=series: weights that change with time could not predict past the data. "
            "Put what changes in data.inputs."
        )
    if settings.data.inputs and field.kind not in ("mlp", "custom"):
        raise InputError(
            f"field={field.kind} takes no inputs. With data.inputs use field=mlp, or your own field."
        )
    if settings.data.hold and not settings.data.inputs:
        raise InputError(
            "data.hold says how inputs run between rows, but there are none. Name them in data.inputs."
        )
    if model.neural_term is not None and field.kind != "custom":
        raise InputError(
            f"model.neural_term adds a network to a field of your own, but field={field.kind} is one."
        )
    if field.kind == "custom" and not model.neural_term:
        if (model.ensemble or 1) > 1:
            raise InputError(
                "model.ensemble needs a network: equations alone give every member the same fit. Read the standard "
                "errors instead, or add model.neural_term=true."
            )
        if model.decay:
            raise InputError("model.decay leaves a field of your own alone. It needs model.neural_term=true.")


class Blueprint:
    """Builds models of any size for one data set. They share `numerics`, and with it the count of evaluations."""

    def __init__(self, settings: Settings, columns: Columns, units: Units, pace: Pace, like: Tensor) -> None:
        self.settings, self.columns, self.units, self.pace, self.like = settings, columns, units, pace, like
        self.hold = settings.data.hold or "zoh"
        self.is_physical = settings.field.kind == "custom"
        self.is_neural = not self.is_physical or bool(settings.model.neural_term)
        self.facts: dict[str, Any] = dataclasses.asdict(columns)
        self.is_slow = settings.solver.adaptive or settings.gradient.kind == "adjoint"
        # In rows. PyTorch takes a window's steps one by one, so without the kernels they are shorter.
        self.longest_window = 32 if self.is_slow else 256 if self.is_physical else 4096
        solver = settings.solver
        if solver.max_step is not None:
            solver = solver.model_copy(update={"max_step": solver.max_step / units.time})
        # Methods of a lower order need shorter steps to be an ODE's solution at all.
        step = pace.step if solver.kind == "rk4" else min(pace.step, 0.1)
        self.numerics = Numerics.chosen(settings.model_copy(update={"solver": solver}), 1, step)

    def latents(self) -> list[int]:
        """The numbers of hidden states to choose from, in order."""
        settings, outputs = self.settings, len(self.columns.outputs)
        options = list(range(MOST_LATENT + 1)) if settings.model.latent is None else [settings.model.latent]
        if self.is_physical:
            return options[:1]
        if settings.field.kind == "hamiltonian":
            options = [latent for latent in options if (outputs + latent) % 2 == 0]
        if not options:
            raise InputError(
                f"field=hamiltonian needs an even number of states, not {outputs} outputs and "
                f"model.latent={settings.model.latent}. Add one hidden state."
            )
        return options

    def size(self, latent: int) -> Size:
        return Size(latent, min(8 + 2 * (len(self.columns.outputs) + latent), 32))

    def wider(self, size: Size) -> Size | None:
        is_open = self.settings.field.kind == "mlp" and self.settings.field.hidden is None
        return size._replace(units=max(2 * size.units, 40)) if is_open else None

    def final(self, size: Size) -> Size:
        """The search is quick with few units. More of them leave less to the luck of where they bend."""
        return size._replace(units=max(size.units, 24))

    def model(self, size: Size) -> SeriesModel:
        settings, inputs, latent = self.settings.field, self.columns.inputs, size.latent
        width = len(self.columns.outputs) + latent
        # Softplus bends once and then runs straight, so it extrapolates far better than tanh, which levels off.
        neural: dict[str, Any] = {"hidden": [size.units], "activation": "softplus", "inputs": len(inputs)}
        field, equations = field_spec(settings, width, **neural | {"linear": True}), None
        if self.is_physical:
            field, equations = {"kind": "mlp", "state": width} | neural, field
        elif settings.kind != "mlp":
            field = field_spec(settings, width)
        model = SeriesModel(
            *(self.columns.outputs, inputs, latent, self.hold, dataclasses.asdict(self.units)),
            *(field if self.is_neural else None, equations, self.numerics.spec, self.pace.memories),
            *(self.pace.step, 1, self.facts),
        )
        model.numerics = self.numerics
        return model.to(self.like)

    def thinned(self, stride: int) -> Numerics:
        """The numerics for every `stride`-th row."""
        solver = self.numerics.solver
        if isinstance(solver, FixedStep) and solver.max_step and self.settings.solver.max_step is None:
            solver = replace(solver, max_step=solver.max_step * stride)
        return replace(self.numerics, solver=solver)

    def plain(self, pace: Pace) -> Numerics:
        """The numerics of the linear ODE, which no choice of solver changes."""
        return Numerics(FixedStep("rk4", 1, pace.step), backend=self.settings.backend)
