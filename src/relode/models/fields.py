"""Fields as plain descriptions, which settings give and checkpoints keep."""

import pkgutil
from typing import Any

from torch import nn

from relode.config.settings import FieldSettings
from relode.errors import InputError, RelodeError
from relode.ode.fields import FIELDS


def field_spec(settings: FieldSettings, width: int, **defaults: Any) -> dict[str, Any]:
    """The chosen field on a state of `width`. The settings win over `defaults`, which a user's field ignores."""
    if settings.kind == "custom":
        return {"_target_": settings.target, **settings.arguments}
    own = settings.given("hidden", "nodes", "horizon", "activation", "control", "damping", "linear", "power")
    spec = {"kind": settings.kind, "state" if settings.kind == "mlp" else "width": width, **defaults, **own}
    if spec.get("control") == "constant" and settings.nodes is None:
        spec["nodes"] = 1
    return spec


def build_field(spec: dict[str, Any]) -> nn.Module:
    arguments = dict(spec)
    if "_target_" not in spec:
        return FIELDS[arguments.pop("kind")](**arguments)
    target = arguments.pop("_target_")
    try:
        field = pkgutil.resolve_name(target)(**arguments)
    except RelodeError:
        raise
    except (ImportError, AttributeError) as error:
        raise InputError(
            f"Cannot find the field {target}: {error}. Run from the folder of its module, or set PYTHONPATH."
        ) from None
    except Exception as error:
        raise InputError(f"Cannot build the field {target} from its config: {error!r}.") from None
    if not isinstance(field, nn.Module):
        raise InputError(f"The field {target} must be an nn.Module with forward(t, y).")
    return field
