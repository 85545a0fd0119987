"""The `relode` command. Hydra composes each job's config; nothing heavy is imported before it is checked."""

import os
import secrets
import sys
import time
from argparse import Namespace
from contextlib import suppress
from pathlib import Path
from typing import Any

import hydra
from hydra import version
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from relode.cli.commands import CONFIG_DIR, REPORTING, key_of
from relode.cli.composing import Composer
from relode.cli.config.groups import FOLDER, check_own_folder
from relode.cli.explaining import MISTAKES, explained
from relode.cli.implied import implied
from relode.cli.internals import Hydra, get_args_parser, unchecked_help
from relode.cli.quoting import as_typed
from relode.cli.terminal import escape_unencodable, printable, show_results
from relode.errors import InputError
from relode.training.signals import Interrupted


def run(config: DictConfig) -> None:
    from relode.cli.dispatch import dispatch
    from relode.cli.recording import RunRecord

    runtime = HydraConfig.get()
    proposed = Path(runtime.runtime.output_dir)
    is_own = os.environ["RELODE_RUN"] in proposed.as_posix()
    try:
        plugins = {runtime.runtime.choices[f"hydra/{group}"] for group in ("launcher", "sweeper")}
        if runtime.mode == RunMode.MULTIRUN or plugins != {"basic"}:
            raise InputError("These settings are those of a sweep. Put -m first.")
        own = [source.path for source in runtime.runtime.config_sources if source.provider == "command-line"]
        plain: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
        for key in map(key_of, runtime.overrides.task):
            if key in REPORTING and plain["action"] != "report" and not plain["resume"]:
                raise InputError(f"{key} compares several runs. It is for a sweep (-m) or action=report.")
        folder = Path(str(plain["resume"])).expanduser() if plain["resume"] and is_own else proposed
        record = RunRecord(folder, [*(f"{CONFIG_DIR}={path}" for path in own), *runtime.overrides.task])
        dispatch(plain, record)
        if record.metrics:
            show_results(record.metrics, record.notes, folder)
    finally:
        if is_own:
            with suppress(OSError):  # Hydra has made the folder, whether or not the action needed one.
                for empty in (proposed, *proposed.parents[:2]):
                    empty.rmdir()


def _run_with_hydra(flags: Namespace, only_shows: bool) -> None:
    errors: list[Exception] = []

    def job(config: DictConfig) -> None:
        try:
            run(config)
        except MISTAKES as error:  # Hydra would print a line of its own before ours.
            errors.append(error)

    if only_shows or flags.config_name or flags.config_path or flags.resolve or flags.experimental_rerun:
        with unchecked_help():
            hydra.main(config_path=str(FOLDER), config_name="config", version_base="1.3")(job)()
    else:
        # hydra.main would compose the config twice, the first time only to learn that this is no sweep.
        version.setbase("1.3")
        GlobalHydra.instance().initialize(runner := Hydra("relode", Composer(flags.config_dir)))
        try:
            runner.run("config", job, flags.overrides)
        finally:
            GlobalHydra.instance().clear()
    if errors:
        raise errors[0]


def main(arguments: list[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    os.environ["RELODE_RUN"] = f"{time.strftime('%Y-%m-%d/%H-%M-%S')}_{secrets.token_hex(3)}"
    os.environ["HYDRA_FULL_ERROR"] = "1"  # so that errors reach the handlers below
    escape_unencodable()
    before, sys.argv = sys.argv, as_typed(sys.argv if arguments is None else ["relode", *arguments])
    try:
        with unchecked_help():
            flags = get_args_parser().parse_args()
        if flags.config_dir:
            check_own_folder(Path(flags.config_dir))
        if brought := implied(flags.overrides):
            first = sys.argv.index(flags.overrides[0], 1)
            sys.argv, flags.overrides = (
                [*sys.argv[:first], *brought, *sys.argv[first:]],
                brought + flags.overrides,
            )
        only_shows = flags.help or flags.hydra_help or flags.cfg or flags.info or flags.shell_completion
        if (flags.multirun or "hydra.mode=MULTIRUN" in flags.overrides) and not only_shows:
            from relode.cli.sweeps import sweep

            return sweep(flags)
        _run_with_hydra(flags, bool(only_shows))
    except Interrupted as interruption:
        print(f"Interrupted. {interruption.remedy}".strip(), file=sys.stderr)
        return 128 + interruption.number
    except KeyboardInterrupt:
        return 130
    except MISTAKES as error:
        print("Error:", *map(printable, explained(error, sys.argv).splitlines()), file=sys.stderr)
        return 1
    finally:
        sys.argv = before
    return 0
