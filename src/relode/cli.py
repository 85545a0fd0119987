"""The `relode` command. Hydra composes each job's config; nothing heavy is imported before it is checked."""

import os
import re
import secrets
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from relode.config.options import FOLDER, check_own_folder, unknown_key
from relode.errors import InputError, RelodeError, suggest
from relode.training.signals import Interrupted


def job(config: DictConfig) -> Any:
    from relode.actions.dispatch import dispatch

    runtime = HydraConfig.get()
    proposed = folder = Path(runtime.runtime.output_dir)
    for source in runtime.runtime.config_sources:
        if source.provider == "command-line":
            check_own_folder(Path(source.path))
    plain: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    is_own = os.environ["RELODE_RUN"] in proposed.as_posix()
    if plain["resume"] is not None and is_own:
        folder = Path(str(plain["resume"])).expanduser()
    given = [override.lstrip("+~").partition("=")[0] for override in runtime.overrides.task]
    try:
        return dispatch(plain, given, folder)
    finally:
        if is_own:
            with suppress(OSError):  # Hydra has made the folder, whether or not the action needed one.
                for empty in (proposed, *proposed.parents[:2]):
                    empty.rmdir()


def main(arguments: list[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    os.environ["RELODE_RUN"] = f"{time.strftime('%Y-%m-%d/%H-%M-%S')}_{secrets.token_hex(3)}"
    os.environ["HYDRA_FULL_ERROR"] = "1"  # so that errors reach the handlers below
    before, sys.argv = sys.argv, sys.argv if arguments is None else ["relode", *arguments]
    try:
        hydra.main(config_path=str(FOLDER), config_name="config", version_base="1.3")(job)()
    except Interrupted as interruption:
        return 128 + interruption.number
    except KeyboardInterrupt:
        return 130
    except (RelodeError, HydraException, OmegaConfBaseException, YAMLError, OSError) as error:
        print(f"Error: {_explained(error)}", file=sys.stderr)
        return 1
    finally:
        sys.argv = before
    return 0


def _explained(error: Exception) -> object:
    text = " ".join(str(error).split())
    if isinstance(error, RelodeError):
        return error
    if isinstance(error, OSError):
        return f"{error.filename or 'A file cannot be used'}: {error.strerror or text}."
    if isinstance(error, OverrideParseException):
        return InputError(
            f"Cannot read '{error.override}'. Write KEY=VALUE, and put a value with spaces, accents or any of "
            """, = ( [ in inner quotes: 'data.target="weight (kg)"'."""
        )
    if isinstance(error, MissingConfigException) and error.options and error.missing_cfg_file:
        group, _, option = error.missing_cfg_file.rpartition("/")
        return f"'{option}' is not an option of {group}. {suggest(option, error.options)}"
    if found := re.match(r"Could not override '([^']+)'\. To append", text):
        chosen = dict(word.partition("=")[::2] for word in sys.argv)
        return unknown_key(found[1], chosen.get(found[1].partition(".")[0]))
    if text.startswith("Ambiguous value"):
        return f"{text.partition(' 1.')[0]}. Put -m first for a sweep, or write a list as 'KEY=[A,B]'."
    return text.partition(" Config search path")[0].partition(" full_key:")[0]
