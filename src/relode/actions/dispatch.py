"""From one job's config to its action."""

import copy
import sys
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from relode.actions.recording import recorded
from relode.config.reading import read_settings
from relode.config.settings import Settings
from relode.errors import InputError
from relode.training.folder import read_config
from relode.training.trust import check_trusted

READING = ("data.header", "data.decimal", "data.date_format", "data.sheet", "data.encoding")
# What may be set beside a stored run, whose own config decides the rest. A name covers the keys within it.
ACCEPTED = {
    "predict": ("run", "input", "output", "warmup", *READING),
    "export": ("run", "output"),
    "report": ("run", "output", "metric"),
    "gradcheck": ("run", "seed", "backend", "solver", "gradient", "data.path"),
    "resume": ("resume", "data.path", "trainer.max_steps", "trainer.max_epochs", "trainer.max_time",
               "trainer.enable_progress_bar", "trainer.log_every_n_steps"),
}  # fmt: skip


def dispatch(config: dict[str, Any], given: list[str], folder: Path) -> dict[str, Any]:
    """Run one job. `given` are the keys set on the command line, and `folder` is where a run would go."""
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))  # for a field of the user's own
    settings = read_settings(config)
    if settings.action in ("predict", "export", "report"):
        _check_accepted(given, settings.action)
        if settings.run is None:
            raise InputError(f"action={settings.action} needs a run. Name its folder with run=RUN_DIR.")
        resolve_name(f"relode.actions.{settings.action}:{settings.action}")(settings)
        return {}
    for key in ("input", "output", "warmup", "run" if settings.action == "train" else "resume"):
        if getattr(settings, key) is not None:
            remedy = "resume=RUN_DIR goes on with a run, and action=predict applies one."
            raise InputError(f"{key} does not apply to action={settings.action}. {remedy}")
    if source := settings.resume or settings.run:
        settings = _stored_settings(settings, config, given, Path(source).expanduser())
    resuming = (
        settings.resume is not None and Path(settings.resume).expanduser().resolve() == folder.resolve()
    )

    def work(*arguments: Any) -> list[str]:
        # PyTorch is loaded only once the run is on record.
        return resolve_name(f"relode.actions.{settings.action}:{settings.action}")(*arguments)

    return recorded(work, settings, folder, resuming)


def _is_within(key: str, names: tuple[str, ...]) -> bool:
    return any(key == name or key.startswith(f"{name}.") for name in names)


def _check_accepted(given: list[str], use: str) -> None:
    subject = "a resumed run" if use == "resume" else f"action={use} on a saved run"
    for key in given:
        if not _is_within(key, ("action", "trust", *ACCEPTED[use])):
            raise InputError(f"{key} does not apply to {subject}, which takes: {', '.join(ACCEPTED[use])}.")


def _stored_settings(settings: Settings, config: dict[str, Any], given: list[str], source: Path) -> Settings:
    """The run's own settings, with the few that may change taken from the command line."""
    use = "resume" if settings.resume else "gradcheck"
    stored = read_config(source.parent if source.is_file() and use == "gradcheck" else source)
    check_trusted(stored, source, settings.trust)
    if stored.get("action", "train") != "train":
        raise InputError(f"{source} holds the results of action={stored['action']}, not a trained model.")
    before = read_settings(stored).flat()
    # Repeating the original command with resume= added is no change.
    _check_accepted([key for key in given if settings.flat().get(key, key) != before.get(key)], use)
    merged = copy.deepcopy(stored)
    for key in (key for key in given if _is_within(key, ACCEPTED[use])):
        group, _, name = key.partition(".")
        if name:
            merged.setdefault(group, {})[name] = config[group][name]
        else:
            merged[group] = config[group]
    if use == "gradcheck":
        merged["optimizer"] = {"kind": "auto"}
    checked = read_settings(merged | {"run": None, "resume": None})
    own = {"action": settings.action, "run": settings.run, "resume": settings.resume, "trust": settings.trust}
    return checked.model_copy(update=own)
