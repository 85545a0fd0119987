"""A config as nested groups, and under the keys of the command line, such as "solver" and "solver.steps"."""

import copy
from typing import Any

# Settings under the keys of the command line.
Flat = dict[str, Any]


def flattened(config: dict[str, Any]) -> Flat:
    flat: Flat = {}

    def add(key: str, value: Any) -> None:
        if not isinstance(value, dict):
            flat[key] = value
            return
        for name, member in value.items():
            is_option = name == "kind" and "_target_" not in value
            add(key if is_option else f"{key}.{name}", member)

    for key, value in config.items():
        add(str(key), value)
    return flat


def resolved(config: dict[str, Any], used: Flat) -> dict[str, Any]:
    """`config` with the values that were `used` wherever it has none, or "auto". A user's class keeps its own keys."""
    config = copy.deepcopy(config)
    for key, value in used.items():
        group, _, name = key.partition(".")
        if name or isinstance(config.get(group), dict):
            keys, name = config.setdefault(group, {}), name or "kind"
        else:
            keys, name = config, group
        if value is not None and keys.get(name) in (None, "auto") and "_target_" not in keys:
            keys[name] = value
    return config
