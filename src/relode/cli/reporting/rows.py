"""The rows of a report: runs that differ only in their seed, and the settings that tell the rows apart."""

import math
import statistics
from dataclasses import dataclass
from typing import Any

from relode.cli.commands import shortened
from relode.cli.reporting.runs import Run, is_number

UNSET, INAPPLICABLE = "(default)", "–"


@dataclass
class Row:
    """`typed` are the keys whose values on the command line differ between the rows."""

    runs: list[Run]
    typed: list[str]

    @property
    def finished(self) -> list[Run]:
        return [run for run in self.runs if run.status == "finished"]

    def values(self, metric: str) -> list[float]:
        found: list[Any] = [run.metrics.get(metric) for run in self.finished]
        return [value for value in found if is_number(value) or isinstance(value, bool)]

    def mean(self, metric: str) -> float:
        return float(statistics.mean(self.values(metric) or [math.nan]))

    def spread(self, metric: str) -> float:
        """The sample's standard deviation, which one run does not have."""
        values = self.values(metric)
        return statistics.stdev(values) if len(values) > 1 else math.nan

    def used(self, key: str) -> tuple[str, ...]:
        """There are several values where training chose the setting, and its seeds chose differently."""
        return tuple(sorted({run.used[key] for run in self.finished or self.runs if key in run.used}))

    def setting(self, key: str) -> tuple[str, ...]:
        """As it was typed, or else as it was used."""
        if key in self.runs[0].settings:
            return (self.runs[0].settings[key],)
        if any(run.resolved for run in self.runs):
            return self.used(key) or (INAPPLICABLE,)
        return (UNSET,) if key in self.typed else self.used(key) or (UNSET,)

    def shown(self, key: str) -> str:
        return " / ".join(map(shortened, self.setting(key)))


def typed_keys(runs: list[Run]) -> list[str]:
    """Those whose values on the command line are not the same for all runs."""
    settings = [run.settings for run in runs]
    keys = dict.fromkeys(key for typed in settings for key in typed if key not in ("seed", "trust"))
    return [key for key in keys if len({typed.get(key) for typed in settings}) > 1]


def as_rows(runs: list[Run]) -> list[Row]:
    """The same command gives two rows if a config file was edited in between."""
    keys, commands = typed_keys(runs), dict[tuple[str | None, ...], list[Run]]()
    for run in runs:
        commands.setdefault(tuple(map(run.settings.get, keys)), []).append(run)
    rows: list[Row] = []
    for same_command in commands.values():
        # A job that was refused has no config, and goes with the others of its command.
        usual = next((run.configured for run in same_command if run.configured), {})
        configs: dict[frozenset[tuple[str, str]], list[Run]] = {}
        for run in same_command:
            config = _without_seeded(run.configured or usual, same_command)
            configs.setdefault(frozenset(config.items()), []).append(run)
        rows += [Row(members, keys) for members in configs.values()]
    return rows


def _without_seeded(config: dict[str, str], runs: list[Run]) -> dict[str, str]:
    """A key such as `data.seed: ${seed}` is the seed under another name."""
    seeds = [(run.configured, str((run.config or {}).get("seed"))) for run in runs if run.configured]
    return {key: x for key, x in config.items() if not all(other.get(key) == seed for other, seed in seeds)}


def differing_keys(rows: list[Row], typed: list[str]) -> list[str]:
    """The settings that were not `typed` differently, and yet differ between the rows that have them."""
    keys = dict.fromkeys(key for row in rows for run in row.runs for key in run.used if key not in typed)
    differing = [key for key in keys if len({row.used(key) for row in rows} - {()}) > 1]
    # That one option is another is shown by its name.
    return [key for key in differing if not (key.endswith("._target_") and key.partition(".")[0] in typed)]
