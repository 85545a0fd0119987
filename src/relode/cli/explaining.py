"""Errors as a user should read them."""

import re
from collections.abc import Iterable

from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from relode.cli.config.groups import unknown_key
from relode.errors import RelodeError, suggest

# Anything else is a bug, ours or in a user's own field, and keeps its traceback.
MISTAKES = (RelodeError, HydraException, OmegaConfBaseException, YAMLError, OSError)
EXTRAS = {
    "hydra/launcher/joblib": "joblib",
    "hydra/launcher/submitit_local": "slurm",
    "hydra/launcher/submitit_slurm": "slurm",
    "hydra/sweeper/optuna": "optuna",
}


def explained(error: BaseException, overrides: Iterable[str] = ()) -> str:
    text = " ".join(str(error).split())
    if isinstance(error, RelodeError):
        return str(error)
    if not isinstance(error, MISTAKES):
        return f"{type(error).__name__}: {text}"
    if isinstance(error, OSError) and not isinstance(error, HydraException):
        return f"{error.filename or 'A file cannot be used'}: {error.strerror or text}."
    if isinstance(error, OverrideParseException):
        return (
            f"Cannot read '{error.override}'. Write KEY=VALUE, and put a value with spaces, accents or any of "
            """, = ( [ in inner quotes: 'data.target="weight (kg)"'."""
        )
    if isinstance(error, MissingConfigException) and error.options and error.missing_cfg_file:
        group, _, option = error.missing_cfg_file.rpartition("/")
        if extra := EXTRAS.get(error.missing_cfg_file):
            return f"{group}={option} needs the extra '{extra}': pip install 'relode[{extra}]'"
        return f"'{option}' is not an option of {group}. {suggest(option, error.options)}"
    if key := missing_key(error):
        if key.startswith("hydra."):
            return f"'{key}' is not a setting of this launcher or sweeper. --cfg hydra lists theirs."
        chosen = dict(word.partition("=")[::2] for word in overrides)
        if chosen.get("action") in ("predict", "export", "report") and "." in key:
            return f"action={chosen['action']} does not take '{key}': the saved run's settings decide."
        return str(unknown_key(key, chosen.get(key.partition(".")[0])))
    if text.startswith("Error merging override") and error.__cause__:
        return f"{text.removeprefix('Error merging override ')} cannot be used. {explained(error.__cause__)}."
    if text.startswith("Ambiguous value"):
        return f"{text.partition(' 1.')[0]}. Put -m first for a sweep, or write a list as 'KEY=[A,B]'."
    return text.partition(" Config search path")[0].partition(" full_key:")[0]


def missing_key(error: BaseException) -> str | None:
    """The key of an override that the chosen options lack, if that is Hydra's complaint."""
    found = re.match(r"Could not override '([^']+)'\.\s+To append", str(error))
    return found[1] if found else None
