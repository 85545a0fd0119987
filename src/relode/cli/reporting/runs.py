"""The runs in a folder, from their text files alone. Nothing in them is executed, so they need no trust."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from relode import limits
from relode.cli.commands import REPORTING, key_of
from relode.errors import InputError
from relode.folder import CONFIG, CURVES, EQUATIONS, METRICS, RESOLVED, read_overrides, read_plain
from relode.keys import flattened

# These change no result, or tell the runs of one row apart.
IMMATERIAL = ("seed", "trainer.enable_progress_bar", *REPORTING)
FOLLOWING = {"gradient.solver": "solver"} | {
    f"gradient.{key}": f"solver.{key}" for key in ("steps", "rtol", "atol")
}
LARGEST_CURVES = 2**26  # bytes, which a thousand keys with a thousand points each stay under


@dataclass
class Run:
    name: str
    folder: Path
    metrics: dict[str, Any]
    overrides: list[str] = field(default_factory=list)
    has_command: bool = True  # unlike a run that was saved from Python
    config: dict[str, Any] | None = None  # which a job with a bad setting lacks
    resolved: dict[str, Any] | None = None  # which a run of an earlier release lacks

    @property
    def status(self) -> str:
        return str(self.metrics.get("status"))

    @property
    def cause(self) -> str:
        """Why it did not finish."""
        stopped = "It was stopped, or is still running." if self.status == "interrupted" else ""
        return str(self.metrics.get("error", stopped))

    @property
    def settings(self) -> dict[str, str]:
        """As the command line gave them."""
        pairs = ((key_of(override), override.partition("=")[2]) for override in self.overrides)
        return {key: re.sub(r"""^(["'])(.*)\1$""", r"\2", x) for key, x in pairs if not key.startswith("-")}

    @cached_property
    def configured(self) -> dict[str, str]:
        """The settings that its config holds, from whichever file or override they came."""
        return _decisive(self.config or {})

    @cached_property
    def used(self) -> dict[str, str]:
        """The same with the values that followed the task. The adjoint's are left out where they are the solver's."""
        used = _decisive(self.resolved or self.config or {})
        if used.get("optimizer", "auto") == "auto" and "optimizer" in self.metrics:
            used["optimizer"] = str(self.metrics["optimizer"])
        for key, forward in FOLLOWING.items():
            if key in used and key not in self.configured and used[key] == used.get(forward):
                del used[key]
        return used

    @cached_property
    def equations(self) -> str:
        """Those that it fitted, if its folder has them."""
        path = self.folder / EQUATIONS
        if path.is_symlink() or not path.is_file():  # A link might draw any file into the page.
            return ""
        with suppress(OSError), path.open(encoding="utf-8-sig", errors="replace") as file:
            return file.read(limits.EQUATION_TEXT)
        return ""

    def curves(self) -> dict[str, Any]:
        """Unchecked, and none if the file is damaged: its scores stand without it."""
        with suppress(InputError, OSError):
            return read_plain(self.folder / CURVES, dict, LARGEST_CURVES) or {}
        return {}

    def add_last_values(self, keys: list[str]) -> None:
        """To its metrics, of the `keys` that it has only as curves."""
        if lacking := [key for key in keys if key not in self.metrics]:
            curves = self.curves()
            for key in lacking:
                with suppress(LookupError, TypeError):
                    if is_number(last := curves[key]["values"][-1]):
                        self.metrics[key] = last


def is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 1e300


def as_text(value: object) -> str:
    """A setting as the command line writes it."""
    if isinstance(value, bool):
        return str(value).lower()
    if not isinstance(value, list):
        return str(value)
    return as_text(value[0]) if len(value) == 1 else f"[{','.join(map(as_text, value))}]"


def _decisive(config: dict[str, Any]) -> dict[str, str]:
    return {
        key: as_text(x) for key, x in flattened(config).items() if key not in IMMATERIAL and x is not None
    }


def find_runs(folder: Path) -> list[Run]:
    """The folder's own run, or those at any depth below it."""
    runs = []
    for parent, children, files in os.walk(folder):
        children[:] = [] if METRICS in files else [name for name in children if not name.startswith(".")]
        if METRICS in files:
            path = Path(parent)
            runs.append(_read(path, path.relative_to(folder).as_posix() if path != folder else folder.name))
    return sorted(runs, key=lambda run: re.sub(r"\d+", lambda digits: digits[0].zfill(12), run.name))


def _read(folder: Path, name: str) -> Run:
    run = Run(name, folder, {})
    try:
        run.has_command = (overrides := read_overrides(folder)) is not None
        run.overrides = [word for word in overrides or [] if key_of(word) not in REPORTING]
        metrics = read_plain(folder / METRICS, dict) or {}
        run.metrics = {key: x for key, x in metrics.items() if isinstance(x, str | int | float)}
    except (InputError, OSError) as error:
        run.metrics = {"status": "failed", "error": str(error)}
    with suppress(InputError, OSError):  # Its results still stand, and its command tells its task.
        run.config = read_plain(folder / CONFIG, dict)
        run.resolved = read_plain(folder / RESOLVED, dict)
    return run
