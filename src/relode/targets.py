"""Classes that a config names in `_target_`: building them, and refusing those in a stranger's run."""

import inspect
import pkgutil
import re
import sys
from functools import partial
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from relode.errors import InputError, RelodeError

# Building these runs no code of the run's author, and reaches no file or host of their choice.
HARMLESS = re.compile(
    r"relode\.(Layer|MLP|Antisymmetric|Hamiltonian|Conv)Field"
    r"|relode\.(NormalisingFlow|ControlPlan|ControlPolicy|studies\.flows\.FlowStudy)"
    r"|torch\.optim\.(lr_scheduler\.)?[A-Z]\w*"
    r"|pytorch_lightning\.callbacks\.(EarlyStopping|LearningRateMonitor|ModelCheckpoint)"
)
# Keys that make any class unsafe: places to write to, and a pickled object.
UNSAFE_KEYS = ("dirpath", "filename", "_pickle_")


def resolve(role: str, target: Any) -> Any:
    """The object of a name that the user typed or trusted, or that is `HARMLESS`."""
    try:
        return import_name(str(target))
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(
            f"Cannot find the {role} {target}: {error}. Run from the folder of its module, or set PYTHONPATH."
        ) from None
    except RelodeError:
        raise
    except Exception as error:
        raise InputError(f"Cannot import the {role} {target}: {error!r}.") from None


def import_name(name: str) -> Any:
    """The working folder joins the path only if the name's module lies there, and then stays for that module's imports.

    Otherwise a library that looks for an optional package could import a file of a stranger's run.
    """
    package, here = re.split("[.:]", name)[0], str(Path.cwd())
    is_elsewhere = package in sys.modules or not package.isidentifier() or find_spec(package) is not None
    if not is_elsewhere and PathFinder.find_spec(package, [here]) is not None:
        sys.path.append(here)
    return pkgutil.resolve_name(name)


def takes(target: Any, parameter: str) -> bool:
    """Whether a class or function has a parameter of that name."""
    try:
        return parameter in inspect.signature(target).parameters
    except (TypeError, ValueError):  # It cannot be called, which building it will say.
        return False


def build(role: str, spec: dict[str, Any], base: type, *first: Any, nested: bool = True) -> Any:
    """The `base` that `spec` describes, called with `first` and then its keys. `role` names it in errors.

    If `nested`, arguments with a `_target_` are built too, as by Hydra's `instantiate`.
    """

    def call(keys: dict[str, Any], *given: Any) -> Any:
        arguments = {key: value(x) for key, x in keys.items() if not re.fullmatch("_[a-z]+_", key)}
        return partial(resolve(role, keys["_target_"]), *given, *value(keys.get("_args_", [])), **arguments)

    def value(x: Any) -> Any:
        if nested and isinstance(x, dict) and "_target_" in x:
            return call(x) if x.get("_partial_") else call(x)()
        if nested and isinstance(x, dict):
            return {key: value(member) for key, member in x.items()}
        return [value(member) for member in x] if isinstance(x, list) else x

    try:
        built = call(spec, *first)()
    except RelodeError:
        raise
    except Exception as error:
        raise InputError(f"Cannot build the {role} {spec['_target_']} from its config: {error!r}.") from None
    if not isinstance(built, base):
        package = base.__module__.partition(".")[0]
        raise InputError(f"The {role} {spec['_target_']} must be a {base.__name__} of {package}.")
    return built


def risk(stored: Any, interpolations: bool = True) -> str | None:
    """Why `stored` needs trust: it holds a class to import or, if those count, an interpolation."""
    pending, seen = [stored], set()
    while pending:
        value = pending.pop()
        if isinstance(value, str) and interpolations and "${" in value:
            return f"holds the config interpolation {value[:60]!r}"
        if isinstance(value, dict | list | tuple) and id(value) not in seen:
            seen.add(id(value))
            pending += value.values() if isinstance(value, dict) else value
            if isinstance(value, dict) and "_target_" in value:
                target = str(value["_target_"])
                if not HARMLESS.fullmatch(target) or any(key in value for key in (*UNSAFE_KEYS, "_args_")):
                    return f"would run the code {target[:60]!r}"
    return None


def check_trusted(stored: Any, source: object, trust: bool, interpolations: bool = True) -> None:
    if not trust and (reason := risk(stored, interpolations)):
        raise InputError(f"{source} {reason}. If you trust it, add trust=true (trust=True in Python).")
