"""Overrides and command lines, as text."""

import re
import shlex
from collections.abc import Iterable
from pathlib import PurePath

CONFIG_DIR = "--config-dir"
# These say how to compare runs, and change none.
REPORTING = ("metric", "metric_mode", "columns")


def key_of(override: str) -> str:
    return override.lstrip("+~").partition("=")[0]


def decisive(overrides: Iterable[str]) -> list[str]:
    """Those that a run's results depend on."""
    return [override for override in overrides if key_of(override) not in (*REPORTING, "trust")]


def shortened(value: str) -> str:
    """A setting as a reader sees it. A search draws numbers of seventeen digits."""
    return f"{float(value):.5g}" if re.fullmatch(r"-?\d+\.\d{7,}(e[-+]?\d+)?", value) else value


def merged(*lists: Iterable[str]) -> list[str]:
    """One override for each key: the last. Flags come first."""
    last = {key_of(override): override for overrides in lists for override in overrides}
    return sorted(last.values(), key=lambda override: not override.startswith("-"))


def quoted(value: object) -> str:
    """A value as Hydra's command line takes it."""
    text = value.as_posix() if isinstance(value, PurePath) else str(value)
    is_plain = text.isascii() and all(letter.isalnum() or letter in "/_-.+:" for letter in text)
    return text if is_plain else '"' + text.replace('"', r"\"") + '"'


def command(*lists: Iterable[str]) -> str:
    """A line to paste into a shell."""
    return shlex.join(["relode", *merged(*lists)])
