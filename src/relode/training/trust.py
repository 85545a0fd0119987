"""A stored run may come from a stranger, so nothing in it is executed unless the user says so."""

from typing import Any

from relode.errors import InputError

HARMLESS = {f"relode.{name}Field" for name in ("Layer", "MLP", "Antisymmetric", "Hamiltonian", "Conv")}


def check_trusted(stored: Any, source: object, trust: bool, interpolations: bool = True) -> None:
    """Refuse, anywhere in `stored`, a class to import and, if asked to, an interpolation."""
    pending, seen = [] if trust else [stored], set()
    while pending:
        value = pending.pop()
        if isinstance(value, str) and interpolations and "${" in value:
            raise _refusal(source, f"holds the config interpolation {value[:60]!r}")
        if isinstance(value, dict | list | tuple) and id(value) not in seen:
            seen.add(id(value))
            pending += value.values() if isinstance(value, dict) else value
            if isinstance(value, dict) and "_target_" in value and str(value["_target_"]) not in HARMLESS:
                raise _refusal(source, f"would run the code {str(value['_target_'])[:60]!r}")


def _refusal(source: object, reason: str) -> InputError:
    return InputError(f"{source} {reason}. If you trust it, add trust=true (trust=True in Python).")
