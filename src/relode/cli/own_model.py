"""What a user's model takes, which only its class can tell."""

from collections.abc import Collection
from typing import Any

from relode.cli.config.groups import options
from relode.cli.config.pairs import MODULES, check_numerics, check_staged, refuse_groups
from relode.cli.config.settings import DataSettings, Settings
from relode.cli.process import own_torch_state
from relode.errors import InputError, UnusedSettingError
from relode.models.options import SolverOptions
from relode.targets import resolve, takes


def settled(settings: Settings, typed_keys: Collection[str]) -> Settings:
    """The settings without the groups that a user's model has no use for, which are refused if they were chosen."""
    if settings.model.custom is None or settings.resume:
        return settings
    with own_torch_state(settings):  # Its module may make constants as it is imported.
        settings = _with_solver(settings)
        if settings.run:
            return settings
        hooks = lightning_hooks(settings)
    if "training_step" not in hooks:
        check_staged(settings)
        return settings
    if "configure_optimizers" in hooks:
        subject = "a model with a configure_optimizers of its own"
        refuse_groups(
            settings, {"optimizer": "auto"}, subject, "Remove that method, or give the model a key for this."
        )
    if settings.optimizer.kind == "gauss_newton":
        raise InputError(
            "optimizer=gauss_newton needs residuals, which a training_step does not give. Use adam or lbfgs."
        )
    is_data_chosen = settings.data.kind != "circle" or any(
        key.partition(".")[0] == "data" for key in typed_keys
    )
    if "train_dataloader" in hooks and not is_data_chosen:
        return settings.model_copy(update={"data": DataSettings(kind="none")})
    return settings


def trains_itself(settings: Settings) -> bool:
    if settings.model.custom is None:
        return settings.model.kind in MODULES
    return "training_step" in lightning_hooks(settings)


def lightning_hooks(settings: Settings) -> set[str]:
    """Those that the model defines, if it is a LightningModule."""
    from pytorch_lightning import LightningModule

    from relode.models.own import build_own
    from relode.ode.integrator import Integrator

    spec: Any = settings.model.custom
    kind = resolve("model", spec["_target_"])
    if not isinstance(kind, type):  # A function tells only by what it returns.
        kind = type(build_own(spec, None if settings.solver.kind == "none" else Integrator()))
    if not issubclass(kind, LightningModule):
        return set()
    names = ("training_step", "configure_optimizers", "train_dataloader")
    return {name for name in names if getattr(kind, name) is not getattr(LightningModule, name)}


def _with_solver(settings: Settings) -> Settings:
    from relode.models.own import INTEGRATOR

    spec: Any = settings.model.custom
    solver = settings.solver
    if (
        solver.kind == "none"
        or INTEGRATOR in spec
        or not takes(resolve("model", spec["_target_"]), INTEGRATOR)
    ):
        subject = "a model of your own that takes no integrator"
        remedy = "Give its constructor the parameter `integrator`, and call that as relode.solve."
        refuse_groups(settings, {"solver": "auto", "backend": "auto"}, subject, remedy)
        if (gradient := settings.gradient.kind) != "direct":
            raise UnusedSettingError(f"gradient={gradient} does not apply to {subject}. {remedy}", "gradient")
        return settings.model_copy(update={"solver": SolverOptions(kind="none")})
    if solver.kind == "auto" and solver.given("steps", "max_step"):
        solver = solver.model_copy(update={"kind": "rk4"})
    elif solver.kind == "auto":  # Nothing is known of its times, so only error control is safe.
        solver = SolverOptions(kind="dopri5", **options("solver")["dopri5"])
    check_numerics(settings := settings.model_copy(update={"solver": solver}))
    return settings
