"""From a composed config to checked settings, before any work is done."""

from pathlib import Path
from typing import Any

from pydantic import ValidationError

from relode.config.options import GROUPS, options, unknown_key
from relode.config.pairs import TRAJECTORIES, check_pairs
from relode.config.settings import Settings
from relode.errors import InputError, suggest


def read_settings(config: dict[str, Any]) -> Settings:
    """Settings from a config that Hydra composed, or that a run stored."""
    config = {key: dict(value) if isinstance(value, dict) else value for key, value in config.items()}
    if isinstance(config.get("field"), dict) and "_target_" in config["field"]:
        config["field"] = _own_field(config["field"])
    for group in GROUPS:
        _check_keys(group, config.get(group), config.get("model"))
    try:
        settings = Settings.model_validate(config)
    except ValidationError as error:
        raise _explained(error.errors()[0]) from None
    if settings.data.path:
        settings.data.path = [str(Path(path).expanduser().absolute()) for path in settings.data.path]
    if settings.model.start:
        settings.model.start = str(Path(settings.model.start).expanduser().absolute())
    if settings.solver.kind == "auto":
        settings.solver.kind = _usual_solver(settings)
    check_pairs(settings)
    return settings


def _usual_solver(settings: Settings) -> str:
    if settings.field.kind == "hamiltonian":
        return "leapfrog"
    # Exact values are fitted to many more digits than Euler's steps have.
    data = settings.data
    is_exact = data.kind == "function" or (data.kind, data.task) == ("peaks", "regression")
    return "rk4" if data.kind in TRAJECTORIES or (is_exact and settings.model.skip is not False) else "euler"


def _own_field(keys: dict[str, Any]) -> dict[str, Any]:
    """Every key goes to the user's class. A ResNet also reads the state's width and the horizon there."""
    arguments = {key: value for key, value in keys.items() if key not in ("_target_", "kind")}
    if "kind" in keys:
        arguments = {key: value for key, value in arguments.items() if value is not None}
    sizes: dict[str, Any] = {key: keys[key] for key in ("width", "horizon") if key in keys}
    return {"kind": "custom", "target": keys["_target_"], "arguments": arguments, **sizes}


def _check_keys(group: str, keys: Any, model: Any) -> None:
    if keys is None or (group == "field" and isinstance(keys, dict) and keys.get("kind") == "custom"):
        return
    known = options(group)
    if not isinstance(keys, dict) or "kind" not in keys:
        if (
            keys
            and isinstance(keys, dict)
            and isinstance(model, dict)
            and model.get("kind", "resnet") != "resnet"
        ):
            raise InputError(
                f"{group}.{next(iter(keys))}, from the command or its experiment, "
                f"does not apply to model={model['kind']}."
            )
        remedy = "a class in `_target_`" if group == "field" else f"one of {', '.join(known)} in `kind`"
        raise InputError(f"The {group} config does not say what it is: name {remedy}.")
    if keys["kind"] not in known:
        raise InputError(f"'{keys['kind']}' is no kind of {group}. {suggest(keys['kind'], known)}")
    for key in keys:
        if key != "kind" and key not in known[keys["kind"]]:
            raise unknown_key(f"{group}.{key}", keys["kind"])
    if group == "solver" and "rtol" in known[keys["kind"]] and None in (keys.get("rtol"), keys.get("atol")):
        raise InputError(f"solver={keys['kind']} needs numbers for solver.rtol and solver.atol.")


def _explained(error: Any) -> InputError:
    key = ".".join(str(part) for part in error["loc"][:2] if isinstance(part, str))
    if error["type"] == "extra_forbidden":
        return unknown_key(key)
    if error["type"] == "missing":
        return InputError(f"A run needs a {key}. Choose one with {key}=OPTION.")
    reason = error["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    if error["type"] == "less_than_equal":
        reason = f"the limit is {error['ctx']['le']:,}"
    if key == "trainer.max_time":
        reason = "write it as DD:HH:MM:SS"
    return InputError(f"{key}={error['input']} cannot be used: {reason[0].lower()}{reason[1:]}.")
