"""Builds the networks of a supervised task: a ResNet at any of its levels, or a user's module."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from relode import limits
from relode.errors import InputError, RelodeError
from relode.keys import Flat
from relode.models.checkpoints import read_model
from relode.models.fields import default_nodes, field_settings, field_spec
from relode.models.integrators import chosen_integrator, integrator_settings
from relode.models.options import NetworkOptions, OdeOptions
from relode.models.predictors import ImagePredictor, ModulePredictor, Predictor, as_columns
from relode.models.resnet import prolong
from relode.ode.controls import Control
from relode.ode.integrator import Integrator, uncounted
from relode.ode.solvers import FixedStep, Stats
from relode.optim.options import OWN_RATE, TrainingOptions

# The default number of full-batch steps, and the relative progress in ten of them below which training stops.
EFFORT = {"gauss_newton": (150, 1e-2), "lbfgs": (2000, 1e-4)}
FIRST_ORDER_EFFORT = (2000, 0.0)
# Without P = I, a deeper net hardly trains.
CLASSICAL_LAYERS = 4
INHERITED = ("hidden", "control", "damping", "linear", "power")


@dataclass(frozen=True)
class Preset:
    """A task's defaults."""

    widths: tuple[int, ...]
    steps: int = 8
    horizon: float = 4.0
    activation: str = "tanh"
    decay: float = 0.0
    smoothness: float = 0.0
    # Past this many multiplications in one of its factorisations, Gauss-Newton yields to L-BFGS.
    most_work: float = 4e9
    lr: float = 0.03
    batch_size: int | None = None
    is_minibatch: bool = False  # whether training is by `epochs` of Adam, even if one batch holds all samples
    epochs: int = 50
    pieces: int = 8  # the most in a control; fewer steps have one each
    effort: tuple[int, float] = EFFORT["gauss_newton"]  # in place of that


class Networks:
    """`begin` takes the data, and gives the first model. `trust` is for a run named in `options.start`."""

    def __init__(
        self, options: NetworkOptions, ode: OdeOptions, training: TrainingOptions, trust: bool
    ) -> None:
        self.options, self.ode, self.training, self.trust = options, ode, training, trust
        self.levels, self.is_own, self.stats = options.levels or 1, options.custom is not None, Stats()
        self.is_ode = ode.solver.kind != "none" and options.skip is not False
        self.start_field: dict[str, Any] | None = None  # of the model in `options.start`

    def begin(
        self,
        kind: type[Predictor],
        spec: dict[str, Any],
        train: list[Tensor],
        preset: Preset,
        batch_size: int | None,
        is_split: bool,
    ) -> Predictor:
        """`spec` is the predictor's, without its network and solver. If `is_split`, the seed chose the test rows."""
        self.kind, self.spec, self.train, self.preset = kind, spec, train, preset
        if self.is_own:
            self.preset = replace(preset, decay=0.0, lr=OWN_RATE)
            return self._first_own()
        if self.options.skip is False:
            self.preset = replace(preset, steps=min(preset.steps, CLASSICAL_LAYERS))
        start = self._saved_start(is_split)
        self._check_size(self.build(), batch_size)
        model = self.build(level=0)
        model.learn_scaling(*train)
        if start is not None:
            prolong(start, model)
        return model

    def check_field(self, is_pictures: bool) -> None:
        kind = self.ode.field.kind
        if kind != "custom" and is_pictures != (kind == "conv"):
            wanted = (
                "pictures, which need field=conv" if is_pictures else "rows, which take field=layer or mlp"
            )
            raise InputError(f"The data are {wanted} or your own, not field={kind}.")

    def build(self, level: int | None = None, layout: dict[str, Any] | None = None) -> Predictor:
        """The model of a `level`, counted from the coarsest and by default the finest; or that of a saved `layout`."""
        ode, preset, (inputs, targets) = self.ode, self.preset, self.train
        if self.is_own:
            size: dict[str, Any] = {"size": list(inputs.shape[2:])} if self.kind is ImagePredictor else {}
            integrator = chosen_integrator(ode, steps=1) if self.is_ode else None
            return self._predictor(self.options.custom or {}, integrator, **size)
        coarsening = 1 if level is None else 2 ** (self.levels - 1 - level)
        horizon = ode.field.horizon or preset.horizon
        # Every node gets a step of its own.
        integrator = chosen_integrator(ode, max(preset.steps, ode.field.nodes or 1))
        steps = integrator.solver.steps if isinstance(integrator.solver, FixedStep) else preset.steps
        if isinstance(integrator.solver, FixedStep) and integrator.solver.max_step and not ode.solver.steps:
            steps = preset.steps
        widths = self.options.blocks or ([ode.field.width] if ode.field.width else self._widths())
        shared = {"horizon": horizon, "activation": preset.activation, **self._field_defaults(steps)}
        fields = [field_spec(ode.field, width, **shared) for width in widths]
        if coarsening > 1:
            integrator.solver = _coarser(integrator.solver, coarsening)
            for field in fields:
                control = Control(field.get("control", "piecewise_constant"), field["nodes"], horizon)
                field["nodes"] = control.coarsened(coarsening).nodes
        network: dict[str, Any] = {"widths": widths, "fields": fields, "horizon": horizon}
        if inputs.ndim == 4:
            network |= {"size": list(inputs.shape[2:]), "per_pixel": targets.ndim == 3}
        if self.options.skip is False:
            network["classical"] = limits.check_count(
                "solver.steps of a classical network", steps, limits.NODES
            )
        if layout and layout.get("classical") != network.get("classical"):
            raise InputError("solver.steps is a classical network's number of layers, and cannot change.")
        return self._predictor(layout or network, integrator)

    def settings(self, model: Predictor) -> Flat:
        """Those of the finest level's `model`."""
        used = integrator_settings(model.integrator) if model.integrator else {}
        if self.is_own:
            return used
        widths, is_classical = model.layout["widths"], self.options.skip is False
        used |= {"model.blocks": widths} if len(widths) > 1 else {"field.width": widths[0]}
        used |= {"model.levels": self.levels, "model.skip": not is_classical}
        field = field_settings(model.layout["fields"][0]) | {"field.horizon": model.layout["horizon"]}
        return used | ({"field.activation": field["field.activation"]} if is_classical else field)

    def _predictor(self, network: dict[str, Any], integrator: Integrator | None, **more: Any) -> Predictor:
        model = self.kind(
            network=network, solver=integrator.spec if integrator else None, **self.spec, **more
        )
        if model.integrator and integrator:
            vars(model.integrator).update(vars(integrator), stats=self.stats)
        return model.to(self.train[0].device)

    def _first_own(self) -> Predictor:
        """A first call, which also shapes lazy layers, shows whether the module suits the data."""
        model, (inputs, targets) = self.build(), (values[:2] for values in self.train)
        model.learn_scaling(*self.train)
        name, shape = model.layout["_target_"], tuple(model.scaled(inputs).shape)
        try:
            with torch.no_grad(), uncounted(model.integrator):
                outputs = as_columns(model.network.eval()(model.scaled(inputs)))
        except RelodeError:
            raise
        except Exception as error:
            raise InputError(f"The model {name} fails on a batch of the shape {shape}: {error!r}.") from None
        if model.classes and self.kind is ModulePredictor:  # One batch may lack some classes.
            count = max(outputs.shape[1], len(model.classes))
            model.classes = self.spec["classes"] = [str(label) for label in range(count)]
            model.target_mean, model.target_deviation = outputs.new_zeros(count), outputs.new_ones(count)
        wanted = (
            (len(inputs), len(model.classes), *targets.shape[1:]) if model.classes else tuple(targets.shape)
        )
        if outputs.shape != wanted:
            what = "a logit for each class" if model.classes else "a value for each target"
            raise InputError(
                f"The model {name} maps the shape {shape} to {tuple(outputs.shape)}, but the data need {wanted}: {what}."
            )
        return model.train()

    def _field_defaults(self, steps: int) -> dict[str, Any]:
        """The task's, or those of `model.start` with a grid that holds its controls."""
        field, saved = self.ode.field, self.start_field or {}
        defaults: dict[str, Any] = {"hidden": [16]} if field.kind == "mlp" else {}
        if saved.get("kind") == field.kind:
            defaults |= {key: saved[key] for key in INHERITED if key in saved}
        control, pieces = field.control or defaults.get("control"), min(steps, self.preset.pieces)
        if field.kind == "mlp" and control is None:
            pieces = 1
        earlier = saved.get("nodes", 1)
        if control == "polynomial":
            return defaults | {"nodes": max(default_nodes(control, pieces), earlier)}
        earlier = max(earlier - (control == "piecewise_linear"), 1)
        return defaults | {"nodes": default_nodes(control, max(pieces // earlier, 1) * earlier)}

    def _widths(self) -> list[int]:
        field = self.ode.field.kind
        if field == "custom" and self.train[0].ndim == 2:
            # Nothing tells another width, so the field is taken to act on the features themselves.
            sizes = (len(levels or "x") for levels in self.spec["categories"])
            return [sum(sizes) + len(self.spec["gaps"])]
        widths = self.preset.widths[:1] if field == "custom" else self.preset.widths
        return [width + width % 2 * (field == "hamiltonian") for width in widths]

    def _saved_start(self, is_split: bool) -> Predictor | None:
        """The model in `model.start`. Its sizes become the defaults."""
        if (run := self.options.start) is None:
            return None
        saved, config = read_model(run, self.trust)
        if not isinstance(saved, self.kind) or any(saved.spec()[key] != self.spec[key] for key in self.spec):
            raise InputError(f"The run {run} was trained on other columns or classes. Give it the same data.")
        if is_split and config.get("seed") != self.training.seed:
            raise InputError(
                f"The run {run} had seed={config.get('seed')}, and so trained on rows that would now be "
                "the test's. Use the same seed."
            )
        if saved.is_own or saved.integrator is None:
            raise InputError(f"The run {run} holds a model of your own, from which no ResNet can start.")
        layout, solver = saved.layout, saved.integrator.solver
        self.start_field = layout["fields"][0]
        self.preset = replace(
            self.preset,
            widths=tuple(layout["widths"]),
            horizon=layout["horizon"],
            activation=layout["fields"][0].get("activation", self.preset.activation),
            steps=solver.steps if isinstance(solver, FixedStep) else self.preset.steps,
        )
        return saved.to(self.train[0])

    def _check_size(self, model: Predictor, batch_size: int | None) -> None:
        assert model.integrator is not None
        solver, inputs = model.integrator.solver, self.train[0]
        if not isinstance(solver, FixedStep):
            return
        steps = max(solver.steps, model.layout["horizon"] / (solver.max_step or torch.inf))
        if solver.max_step is None and steps >> (self.levels - 1) < 1:
            raise InputError(
                f"{steps} steps cannot be halved into {self.levels} levels. Raise solver.steps, or lower model.levels."
            )
        kept = {"direct": steps, "checkpoint": 2 * steps**0.5, "adjoint": 1}[model.integrator.gradient]
        samples = min(batch_size or len(inputs), len(inputs)) * inputs.shape[2:].numel()
        if (
            numbers := 2 * kept * solver.tableau.stages * samples * model.layout["widths"][0]
        ) > limits.ACTIVATIONS:
            raise InputError(
                f"One batch would keep {numbers:.2g} numbers for its gradient, past the limit of "
                f"{limits.ACTIVATIONS:.2g}. Use a smaller data.batch_size, fewer steps, or gradient=checkpoint."
            )


def _coarser(solver: Any, factor: int) -> Any:
    if not isinstance(solver, FixedStep):
        return solver
    return FixedStep(
        solver.method, max(solver.steps // factor, 1), solver.max_step and solver.max_step * factor
    )
