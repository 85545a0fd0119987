"""From a composed config to checked settings, before any work is done."""

from typing import Any

from pydantic import ValidationError

from relode.cli.config.groups import GROUPS, options, unknown_key
from relode.cli.config.pairs import MODULES, TRAJECTORIES, check_pairs
from relode.cli.config.settings import PLUGGABLE, READING, Settings, classes_in
from relode.data.paths import absolute, matching
from relode.errors import InputError, UnusedSettingError, suggest
from relode.identification.options import usual_test_fraction
from relode.options import invalid
from relode.training.options import FIXED


def read_settings(config: dict[str, Any]) -> Settings:
    """Settings from a config that Hydra composed, or that a run stored, for the job that it describes."""
    check_pairs(settings := parse_settings(config, has_globs=True))
    return settings


def parse_settings(config: dict[str, Any], has_globs: bool = False) -> Settings:
    """Each setting is checked, but not whether they make a job together."""
    config = {key: dict(value) if isinstance(value, dict) else value for key, value in config.items()}
    for group in PLUGGABLE:
        if isinstance(config.get(group), dict) and "_target_" in config[group]:
            config[group] = _custom(group, config[group])
    if isinstance(config.get("trainer"), dict):
        arguments = config["trainer"].items()
        config["trainer"] = {
            key: x for key, x in arguments if key not in FIXED or x not in (None, *FIXED[key][0])
        }
    if isinstance(config.get("model"), dict) and config["model"].get("kind") == "custom":
        _drop_field(config)
    for group in GROUPS:
        _check_keys(group, config.get(group), config.get("model"))
    try:
        settings = Settings.model_validate(config)
    except ValidationError as error:
        raise _explained(error.errors()[0]) from None
    if settings.data.path:
        paths = settings.data.path
        settings.data.path = [
            x for path in paths for x in (matching(path) if has_globs else [absolute(path)])
        ]
    if settings.field.path:
        settings.field.path = absolute(settings.field.path)
    if settings.data.fitted:
        settings.data.fitted = absolute(settings.data.fitted)
    if settings.model.start:
        settings.model.start = absolute(settings.model.start)
    if settings.solver.kind == "auto" and settings.model.kind != "custom":
        settings.solver.kind = _usual_solver(settings)
    if settings.data.kind == "series" and settings.data.test_fraction is None:
        settings.data.test_fraction = usual_test_fraction(is_typed=settings.field.kind == "equations")
    _check_classes(settings)
    return settings


def _usual_solver(settings: Settings) -> str:
    if settings.model.kind == "flow":
        return "rk4"
    if settings.model.kind in MODULES:
        return "rk4" if settings.solver.given("steps", "max_step") else "auto"
    if settings.field.kind == "equations":
        return "auto" if settings.solver.steps is None else "rk4"
    if settings.field.kind == "hamiltonian":
        return "leapfrog"
    # Exact values are fitted to many more digits than Euler's steps have.
    data = settings.data
    is_exact = data.kind == "function" or (data.kind, data.task) == ("peaks", "regression")
    return "rk4" if data.kind in TRAJECTORIES or (is_exact and settings.model.skip is not False) else "euler"


def _custom(group: str, keys: dict[str, Any]) -> dict[str, Any]:
    """A user's class gets every key, except the defaults of a built-in option that it was merged into."""
    defaults = options(group).get(str(keys.get("kind")))
    unset = dict.fromkeys(READING if group == "data" else ())
    if defaults is not None:
        unset |= defaults | {"kind": keys["kind"]}
    custom = {key: value for key, value in keys.items() if key not in unset or value != unset[key]}
    # A ResNet reads its state's width and the horizon among its field's arguments.
    read: dict[str, Any] = {
        key: keys[key] for key in ("width", "horizon") if group == "field" and key in keys
    }
    if group == "optimizer":
        read = {"scheduler": custom.pop("scheduler", None)}
    return {"kind": "custom", "custom": custom, **read}


def _drop_field(config: dict[str, Any]) -> None:
    """A user's model has no field of ours, so only one that comes by default may be there."""
    keys = dict(config.pop("field", None) or {"kind": "layer"})
    chosen = [f"field={kind}"] if (kind := keys.pop("kind", None)) not in ("layer", "conv") else []
    for label in chosen + [f"field.{name}" for name, value in keys.items() if value is not None]:
        raise UnusedSettingError(
            f"{label} does not apply to a model of your own, which builds its own fields.",
            label.partition("=")[0],
        )


def _check_classes(settings: Settings) -> None:
    for group in ("logger", "callbacks"):
        for spec in classes_in(group, getattr(settings, group)):
            if not isinstance(spec, dict) or "_target_" not in spec:
                raise InputError(
                    f"{spec!r} in {group} names no class. Add one, as in +{group}.NAME._target_=CLASS."
                )
    if (kind := settings.logger.get("kind", "csv")) not in options("logger"):
        raise InputError(f"'{kind}' is no kind of logger. {suggest(kind, options('logger'))}")
    if (scheduler := settings.optimizer.scheduler) is not None and "_target_" not in scheduler:
        raise InputError(
            "optimizer.scheduler names no class. Add one, as in +optimizer.scheduler._target_=CLASS."
        )


def _check_keys(group: str, keys: Any, model: Any) -> None:
    if keys is None or (
        group in PLUGGABLE and isinstance(keys, dict) and keys.get("kind") == "custom" and "custom" in keys
    ):
        return
    known = options(group)
    if not isinstance(keys, dict) or "kind" not in keys:
        if (
            keys
            and isinstance(keys, dict)
            and isinstance(model, dict)
            and model.get("kind", "resnet") != "resnet"
        ):
            key = f"{group}.{next(iter(keys))}"
            raise UnusedSettingError(
                f"{key}, from the command or its experiment, does not apply to model={model['kind']}.", key
            )
        remedy = "a class in `_target_`" if group in PLUGGABLE else f"one of {', '.join(known)} in `kind`"
        raise InputError(f"The {group} config does not say what it is: name {remedy}.")
    if keys["kind"] not in known:
        raise InputError(f"'{keys['kind']}' is no kind of {group}. {suggest(keys['kind'], known)}")
    for key in keys:
        if key != "kind" and (group, key) != ("optimizer", "scheduler") and key not in known[keys["kind"]]:
            raise UnusedSettingError(str(unknown_key(f"{group}.{key}", keys["kind"])), f"{group}.{key}")
    if group == "solver" and "rtol" in known[keys["kind"]] and None in (keys.get("rtol"), keys.get("atol")):
        raise InputError(f"solver={keys['kind']} needs numbers for solver.rtol and solver.atol.")


def _explained(error: Any) -> InputError:
    key = ".".join(str(part) for part in error["loc"][:2] if isinstance(part, str))
    if error["type"] == "extra_forbidden":
        return unknown_key(key)
    if error["type"] == "missing":
        return InputError(f"A run needs a {key}. Choose one with {key}=OPTION.")
    reasons = {
        "trainer.max_time": "write it as DD:HH:MM:SS",
        "trainer.logger": "choose one with logger=OPTION",
    }
    reasons["trainer.precision"] = (
        "write 64-true or 32-true, or for a LightningModule also bf16-mixed or 16-mixed"
    )
    if key.endswith("_batches") and key != "trainer.accumulate_grad_batches":
        reasons[key] = "write a whole number of batches, or a share from 0.0 to 1.0"
    return InputError(invalid(key, error | {"msg": reasons.get(key, error["msg"])}))
