"""Fields as plain descriptions, which options give and checkpoints keep."""

import copy
import inspect
import pickle
from typing import Any

from torch import nn

from relode.keys import Flat
from relode.models.options import FieldOptions
from relode.ode.fields import FIELDS
from relode.targets import build, resolve

SHAPING = ("hidden", "nodes", "activation", "control", "damping", "linear", "power")


def default_nodes(control: str | None, pieces: int) -> int:
    return {"polynomial": 4, "piecewise_linear": pieces + 1}.get(control or "", pieces)


def field_spec(options: FieldOptions, width: int, **defaults: Any) -> dict[str, Any]:
    """The chosen field on a state of `width`. The options win over `defaults`, which a user's field ignores."""
    if options.custom:
        return options.custom
    own = options.given("horizon", *SHAPING)
    spec = {"kind": options.kind, "state" if options.kind == "mlp" else "width": width, **defaults, **own}
    if spec.get("control") == "constant" and options.nodes is None:
        spec["nodes"] = 1
    return spec


def field_settings(spec: dict[str, Any]) -> Flat:
    """A built-in field's arguments, with its own defaults, but for the width and the horizon, which the data may fix."""
    if "_target_" in spec or spec["kind"] not in FIELDS:
        return {}
    parameters = inspect.signature(FIELDS[spec["kind"]]).parameters
    names = [name for name in SHAPING if name in parameters]
    return {f"field.{name}": spec.get(name, parameters[name].default) for name in names}


def build_field(spec: dict[str, Any]) -> nn.Module:
    """A module given from Python has no arguments: it is copied from `_module_`, or when stored from `_pickle_`."""
    if "_target_" not in spec:
        return FIELDS[spec["kind"]](**{key: value for key, value in spec.items() if key != "kind"})
    if "_module_" in spec:
        return copy.deepcopy(spec["_module_"])
    if "_pickle_" in spec:
        resolve("field", spec["_target_"])
        return pickle.loads(spec["_pickle_"])
    return build("field", spec, nn.Module, nested=False)
