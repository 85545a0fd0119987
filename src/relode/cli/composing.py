"""Composes the config of a run, or those of a sweep and of its jobs."""

import copy
import itertools
import math
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any

from hydra.core.config_search_path import SearchPathQuery
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import IntervalSweep, Override, RangeSweep
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict

from relode.cli.commands import CONFIG_DIR, key_of
from relode.cli.config.groups import FOLDER
from relode.cli.config.pairs import BROUGHT_MODELS
from relode.cli.explaining import MISTAKES, explained, missing_key
from relode.cli.internals import BasicSweeper, ConfigLoaderImpl, create_config_search_path
from relode.data.paths import absolute
from relode.errors import InputError, UnusedSettingError

MOST_JOBS = 10_000
# If none of the first so many jobs can be composed, the command itself is taken to be wrong.
PROBES = 24
REFUSAL = "refusal"  # the key under which a job that cannot be composed is told why


class Composer(ConfigLoaderImpl):
    """Hydra's loader gives up a whole sweep over one job, and knows no key that only a swept option has."""

    def __init__(self, config_dir: str | None) -> None:
        path = create_config_search_path(str(FOLDER))
        self.flags, self.is_sweep = list[str](), False
        if config_dir is not None:
            if not (own := Path(config_dir).absolute()).is_dir():
                raise InputError(f"{CONFIG_DIR}={config_dir} is no folder.")
            path.prepend("command-line", f"file://{own}", SearchPathQuery(provider="schema"))
            self.flags.append(f"{CONFIG_DIR}={own}")
        super().__init__(path)

    def master(self, overrides: list[str]) -> DictConfig:
        """The first job's config that can be composed, with the ready settings of its launcher and sweeper."""
        parsed, self.is_sweep = self._parsed(overrides), True
        own = [override.input_line or "" for override in parsed if override.is_hydra_override()]
        task = [override for override in parsed if not override.is_hydra_override()]
        errors = []
        for job in itertools.islice(itertools.product(*(_values(x, PROBES) for x in task)), PROBES):
            try:
                config, first = self._without_missing_keys([*own, *job])
                break
            except HydraException as error:
                errors.append(InputError(explained(error, job)))
        else:
            raise errors[0]
        chosen = {group: config.hydra.runtime.choices[f"hydra/{group}"] for group in ("launcher", "sweeper")}
        if ready := [
            f"hydra/ready@hydra.{group}={option}"
            for group, option in chosen.items()
            if (FOLDER / "hydra" / "ready" / f"{option}.yaml").exists()
        ]:
            config = self.load_configuration("config", [*ready, *first], RunMode.MULTIRUN)
        config.hydra.overrides.task = [override.input_line for override in task]
        config.hydra.mode = RunMode.MULTIRUN
        config.hydra.sweep.dir = absolute(config.hydra.sweep.dir)
        return config

    def load_configuration(
        self, config_name: str | None, overrides: list[str], run_mode: RunMode, *more: Any, **named: Any
    ) -> DictConfig:
        config = super().load_configuration(config_name, _with_model(overrides), run_mode, *more, **named)
        if run_mode == RunMode.RUN and config.hydra.mode == RunMode.MULTIRUN and not self.is_sweep:
            raise InputError("These settings are those of a sweep. Put -m first.")
        unresolved: Any = OmegaConf.to_container(config.hydra.run)
        if str(unresolved["dir"]).startswith("~"):
            config.hydra.run.dir = absolute(unresolved["dir"])
        return config

    def size(self, overrides: list[str]) -> int:
        """The number of jobs in a grid."""
        last = {override.get_key_element(): override for override in self._parsed(overrides)}
        for override in last.values():
            if override.is_interval_sweep():
                raise InputError(f"{override.input_line} is no list of values. Add hydra/sweeper=optuna.")
        return math.prod(len(_values(override, MOST_JOBS + 1)) for override in last.values())

    def grid(self, overrides: list[str]) -> list[list[str]]:
        """Each job's overrides, as the sweeper writes them."""
        (jobs,) = BasicSweeper.split_arguments(self._parsed(overrides), None)
        return jobs

    def corners(self, overrides: list[str]) -> Iterator[list[str]]:
        """Jobs that stand for a search's: each combination of its choices and of the ends of its intervals."""
        return map(list, itertools.product(*map(_ends, self._parsed(overrides))))

    def job_config(self, overrides: list[str]) -> dict[str, Any]:
        try:
            config = self.load_configuration("config", overrides, RunMode.RUN)
        except HydraException as error:
            if key := missing_key(error):
                raise UnusedSettingError(explained(error, overrides), key) from None
            raise
        with open_dict(config):
            del config["hydra"]
        plain: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
        return plain

    def varies(self, override: str) -> bool:
        return self._parsed([override])[0].is_sweep_override()

    def range_notes(self, overrides: list[str], is_drawn: bool) -> list[str]:
        """Optuna's samplers draw the end of a range. Grids, and any shuffled range, leave it out."""
        notes = []
        for override in self._parsed(overrides):
            sweep = override.value()
            if not isinstance(sweep, RangeSweep) or sweep.shuffle:
                continue
            start, stop, step = (Decimal(str(x)) for x in (sweep.start, sweep.stop, sweep.step))
            if step and not (stop - start) % step:
                uses = (
                    ("includes", "a grid leaves it out")
                    if is_drawn
                    else ("leaves out", "a search includes it")
                )
                notes.append(f"{override.input_line} {uses[0]} {sweep.stop} here, whereas {uses[1]}.")
        return notes

    def load_sweep_config(self, master_config: DictConfig, sweep_overrides: list[str]) -> DictConfig:
        try:
            config = super().load_sweep_config(master_config, sweep_overrides)
        except MISTAKES as error:
            config = copy.deepcopy(master_config)
            OmegaConf.set_readonly(config.hydra, False)
            config.hydra.overrides.task = sweep_overrides
            with open_dict(config):
                config[REFUSAL] = explained(error, sweep_overrides).replace("${", r"\${")
        config.hydra.sweep.dir = master_config.hydra.sweep.dir
        config.hydra.mode = RunMode.MULTIRUN
        return config

    def _without_missing_keys(self, overrides: list[str]) -> tuple[DictConfig, list[str]]:
        """Another job may have them. The sweep's plan refuses those that none has."""
        try:
            return self.load_configuration("config", overrides, RunMode.MULTIRUN), overrides
        except HydraException as error:
            key = missing_key(error) or "hydra"
            if key.startswith("hydra") or key not in map(key_of, overrides):
                raise
        return self._without_missing_keys([override for override in overrides if key_of(override) != key])

    def _parsed(self, overrides: list[str]) -> list[Override]:
        return OverridesParser.create(config_loader=self).parse_overrides(overrides)


def _with_model(overrides: list[str]) -> list[str]:
    """With the model that the chosen data bring. In Hydra, an option can only bring those of earlier groups."""
    values = {key_of(override): override.partition("=")[2].strip("'\" ") for override in overrides}
    model = None if values.keys() & {"model", "experiment"} else BROUGHT_MODELS.get(values.get("data", ""))
    return [*overrides, f"model={model}"] if model else overrides


def swept(config: DictConfig) -> list[str]:
    """All that the sweeper goes through: the overrides in a config's hydra.sweeper.params, then the command's."""
    params = OmegaConf.select(config, "hydra.sweeper.params") or {}
    return [*(f"{key}={value}" for key, value in params.items()), *config.hydra.overrides.task]


def _values(override: Override, most: int) -> list[str]:
    if not override.is_sweep_override():
        return [override.input_line or ""]
    key, sweep = override.get_key_element(), override.value()
    if isinstance(sweep, IntervalSweep):
        return [f"{key}={sweep.start}"]
    if not (values := list(itertools.islice(override.sweep_string_iterator(), most))):
        raise InputError(f"{override.input_line} has no values, so there is no job to run.")
    return [f"{key}={value}" for value in values]


def _ends(override: Override) -> list[str]:
    key, sweep = override.get_key_element(), override.value()
    if isinstance(sweep, IntervalSweep):
        return [f"{key}={sweep.start}", f"{key}={sweep.end}"]
    if isinstance(sweep, RangeSweep):
        return [f"{key}={sweep.start}", f"{key}={sweep.stop}"]
    return _values(override, MOST_JOBS)
