"""From one job's config to its action."""

import copy
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from relode.cli.commands import REPORTING, key_of, merged
from relode.cli.config.groups import GROUPS
from relode.cli.config.reading import read_settings
from relode.cli.config.settings import READING, Settings
from relode.cli.own_model import settled
from relode.cli.placing import check_ranks, own_rank
from relode.cli.recording import RunRecord
from relode.errors import InputError
from relode.folder import LAST, read_config, read_overrides
from relode.targets import check_trusted

# What may be set beside a stored run, whose own config decides the rest. A name covers the keys within it.
ACCEPTED = {
    "predict": ("run", "input", "output", "warmup", *(f"data.{key}" for key in READING)),
    "export": ("run", "output"),
    "report": ("run", "output", *REPORTING),
    "gradcheck": ("run", "seed", "backend", "solver", "gradient", "data.path", "data.fitted", "field.path"),
    "resume": ("resume", "data.path", "data.fitted", "field.path", "trainer.max_steps", "trainer.max_epochs",
               "trainer.max_time", "trainer.enable_progress_bar", "trainer.log_every_n_steps"),
}  # fmt: skip


def dispatch(config: dict[str, Any], record: RunRecord) -> None:
    """Run one job. An action that makes a run fills in `record`."""
    settings = read_settings(config)
    given = [key_of(override) for override in record.overrides if not override.startswith("-")]
    action = f"relode.cli.actions.{settings.action}:{settings.action}"
    if settings.action in ("predict", "export", "report"):
        _check_accepted(given, settings.action)
        if settings.run is None:
            raise InputError(f"action={settings.action} needs a run. Name its folder with run=RUN_DIR.")
        resolve_name(action)(settings)
        return
    for key in ("input", "output", "warmup", "run" if settings.action == "train" else "resume"):
        if getattr(settings, key) is not None:
            remedy = "resume=RUN_DIR goes on with a run, and action=predict applies one."
            raise InputError(f"{key} does not apply to action={settings.action}. {remedy}")
    if source := settings.resume or settings.run:
        settings = _stored_settings(settings, config, given, Path(source).expanduser())
    settings = settled(settings, given)
    check_ranks(settings, is_swept=record.title is not None)
    if own_rank(settings).index:  # Rank 0 alone keeps the run.
        resolve_name("relode.cli.actions.train_module:assist")(settings, record.signals)
        return
    if record.continues:
        _check_unchanged(settings, record.folder)
    elif settings.resume is not None:
        resumed = Path(settings.resume).expanduser()
        record.continues = resumed.resolve() == record.folder.resolve()
        own = [override for override in record.overrides if key_of(override) not in ("resume", "trust")]
        earlier = [word for word in read_overrides(resumed) or [] if key_of(word) not in _lifted(given)]
        record.overrides = merged(earlier, own)
    # PyTorch is loaded only once the run is on record.
    record.keep(lambda *arguments: resolve_name(action)(*arguments), settings)


def _check_unchanged(settings: Settings, folder: Path) -> None:
    """A job of a sweep goes on from its own last.ckpt only with the settings that wrote it."""
    if (folder / LAST).exists():
        before, now = read_settings(read_config(folder)).flat(), settings.flat()
        for key in before.keys() | now.keys():
            if before.get(key) != now.get(key) and key not in ("trainer.enable_progress_bar", *REPORTING):
                raise InputError(f"{key} has changed since {folder} was begun. Restore it, or sweep anew.")


def _lifted(given: list[str]) -> set[str]:
    """A new limit on a resumed run's length replaces the old one, which has been reached."""
    lengths = {"trainer.max_steps", "trainer.max_epochs"}
    return lengths.difference(given) if lengths.intersection(given) else set()


def _is_within(key: str, names: tuple[str, ...]) -> bool:
    return any(key == name or key.startswith(f"{name}.") for name in names)


def _part(flat: dict[str, Any], key: str) -> dict[str, Any]:
    """What an override of `key` decides: that setting, or for a user's class all of its keys."""
    return (
        {key: flat[key]} if key in flat else {name: x for name, x in flat.items() if _is_within(name, (key,))}
    )


def _check_accepted(given: list[str], use: str) -> None:
    subject = "a resumed run" if use == "resume" else f"action={use} on a saved run"
    for key in given:
        if not _is_within(key, ("action", "trust", *ACCEPTED[use])):
            raise InputError(f"{key} does not apply to {subject}, which takes: {', '.join(ACCEPTED[use])}.")


def _stored_settings(settings: Settings, config: dict[str, Any], given: list[str], source: Path) -> Settings:
    """The run's own settings, with the few that may change taken from the command line."""
    use = "resume" if settings.resume else "gradcheck"
    stored = read_config(source.parent if source.is_file() and use == "gradcheck" else source)
    if use == "gradcheck":  # It does not train, so it needs nothing that serves training alone.
        stored = {key: x for key, x in stored.items() if key not in ("logger", "callbacks")} | {
            "optimizer": {"kind": "auto"}
        }
    check_trusted(stored, source, settings.trust)
    if stored.get("action", "train") != "train":
        raise InputError(f"{source} holds the results of action={stored['action']}, not a trained model.")
    before = read_settings(stored).flat()
    # Repeating the original command with resume= added is no change.
    now = settings.flat()
    _check_accepted(
        [key for key in given if _part(now, key) != _part(before, key) or not _part(now, key)], use
    )
    changed = copy.deepcopy(stored)
    for key in _lifted(given):
        changed.get("trainer", {}).pop(key.removeprefix("trainer."), None)
    for key in sorted(key for key in given if _is_within(key, ACCEPTED[use])):
        group, _, name = key.partition(".")
        if name:
            changed.setdefault(group, {})[name] = config[group][name]
        elif group not in GROUPS:
            changed[group] = config[group]
        elif config[group]["kind"] != before.get(group):
            # Another method takes the same steps.
            steps = {name: before.get(f"{group}.{name}") for name in ("steps", "max_step")}
            changed[group] = {name: steps.get(name) or value for name, value in config[group].items()}
    if use == "gradcheck":
        changed["trainer"] = changed.get("trainer", {}) | {"devices": None, "strategy": None}
    checked = read_settings(changed | {"run": None, "resume": None})
    own = {"action": settings.action, "run": settings.run, "resume": settings.resume, "trust": settings.trust}
    return checked.model_copy(update=own)
