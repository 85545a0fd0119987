"""What varied against what came of it, with the mean and the spread over seeds."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from relode.cli.commands import command, key_of, shortened
from relode.cli.config.ranking import BESIDE, DECISIVE, Ranking, is_maximised
from relode.cli.reporting.rows import Row, as_rows, differing_keys, typed_keys
from relode.cli.reporting.runs import Run, is_number
from relode.cli.reporting.tasks import by_task
from relode.errors import InputError, enumerated, suggest
from relode.folder import SWEEP, read_plain


class Summary:
    """The `asked` metric picks the best row; without it the sweep's own does, or else the first of `DECISIVE`.

    Scores of different tasks do not compare. So runs are ranked and tabulated within `parts`: a summary for each
    task, whose `task` names it, or only this one.
    """

    def __init__(self, folder: Path, runs: list[Run], asked: Ranking | None = None, task: str = "") -> None:
        self.folder, self.runs, self.task, asked = folder, runs, task, asked or Ranking()
        sweep: dict[str, Any] = read_plain(folder / SWEEP, dict) or {}
        self.planned = max(len(runs), sweep["jobs"] if isinstance(sweep.get("jobs"), int) else 0)
        self.finished = [run for run in runs if run.status == "finished"]
        self.unfinished = [run for run in runs if run.status != "finished"]
        ranking = asked.after(sweep)
        named = [key for key in [ranking.metric, *(ranking.columns or ())] if key]
        for run in self.finished:
            run.add_last_values([key for key in named if not self._is_setting(key)])
        # A named verdict counts as the share of seeds for which it holds.
        verdicts = [
            key for key in named if any(isinstance(run.metrics.get(key), bool) for run in self.finished)
        ]
        self.numbers = list(
            {
                key: 0
                for run in self.finished
                for key, x in run.metrics.items()
                if is_number(x) or key in verdicts
            }
        )
        self.rows, self.typed = as_rows(runs), typed_keys(runs)
        if not task and self.finished:
            self._check(asked)
        self.metric = self._first([ranking.metric, *DECISIVE])
        # A mode is that of the metric beside which it was given.
        mode = ranking.metric_mode if ranking.metric in (None, self.metric) else None
        self.is_maximised = is_maximised(self.metric or "", mode)
        self.shown = self._shown(ranking.columns)
        settings = [key for key in ranking.columns or () if key not in self.numbers and self._is_setting(key)]
        self.varied = list(dict.fromkeys([*self.typed, *differing_keys(self.rows, self.typed), *settings]))
        self.notes = self._notes(ranking)
        # A search has ranked its trials already, whatever it varied.
        tasks = {} if task or sweep.get("direction") else by_task(runs)
        self.parts = [Summary(folder, members, asked, name) for name, members in tasks.items()] or [self]

    @property
    def ranked(self) -> list[Row]:
        """The rows that have the metric, from the best mean over seeds on."""
        metric = self.metric or ""
        scored = [row for row in self.rows if row.values(metric)]
        return sorted(scored, key=lambda row: row.mean(metric), reverse=self.is_maximised)

    @property
    def best(self) -> Row | None:
        return next(iter(self.ranked), None)

    def count(self) -> str:
        counts = Counter({"finished": 0}) | Counter(run.status for run in self.unfinished)
        counts["without a record"] = self.planned - len(self.runs)
        others = "".join(f", {count} {status}" for status, count in counts.items() if count)
        return f"{self.planned} run{'s' * (self.planned != 1)}: {len(self.finished)} finished{others}."

    def verdict(self) -> str:
        if (best := self.best) is None or self.metric is None or len(self.rows) == 1:
            return ""
        extreme, mean = "highest" if self.is_maximised else "lowest", best.mean(self.metric)
        if len(best.runs) == 1:
            return f"Run {best.runs[0].name} is the best, with the {extreme} {self.metric}: {mean:.6g}."
        seeds = len(best.values(self.metric))
        counted = f"{seeds} seeds" if seeds == len(best.runs) else f"{seeds} of its {len(best.runs)} seeds"
        return (
            f"The row {self.label(best)} ({_named(best.runs)}) is the best, with the {extreme} mean {self.metric} "
            f"over {counted}: {mean:.6g}."
        )

    def repetition(self) -> str:
        """The command that repeats the best row, or the only one, with all its seeds."""
        row = self.rows[0] if len(self.rows) == 1 else self.best
        if row is None or not row.runs[0].has_command:
            return ""
        overrides = row.runs[0].overrides
        seeds = list(dict.fromkeys(run.settings.get("seed", "0") for run in row.runs))
        if len(seeds) == 1:
            return command(overrides)
        return command(
            ["-m", *(word for word in overrides if key_of(word) != "seed"), f"seed={','.join(seeds)}"]
        )

    def table(self) -> tuple[list[str], list[list[str]]]:
        """The headings and rows that a reader sees."""
        cells = [
            [*map(row.shown, self.varied), f"{len(row.finished)} of {len(row.runs)}"]
            + [" ± ".join(mean_and_spread(row, key)) for key in self.shown]
            for row in self.rows
        ]
        return [*self.varied, "finished", *self.shown], cells

    def label(self, row: Row) -> str:
        """What tells the row from the others."""
        keys = [key for key in self.typed if key in row.runs[0].settings]
        is_ambiguous = not keys or len({tuple(map(other.setting, self.typed)) for other in self.rows}) < len(
            self.rows
        )
        return (
            " ".join(f"{key}={row.shown(key)}" for key in (self.varied if is_ambiguous else keys))
            or "all runs"
        )

    def describe(self, run: Run) -> str:
        typed = run.settings
        return " ".join(f"{key}={shortened(typed[key])}" for key in (*self.typed, "seed") if key in typed)

    def missing(self, key: str) -> str:
        return f"These runs have no metric '{key}'. {suggest(key, self.numbers)}"

    def _first(self, keys: Iterable[str | None]) -> str | None:
        return next((key for key in keys if key in self.numbers), None)

    def _is_setting(self, key: str) -> bool:
        return any(key in run.used for run in self.runs)

    def _check(self, asked: Ranking) -> None:
        for key in [asked.metric, *(key for key in asked.columns or () if not self._is_setting(key))]:
            if key and key not in self.numbers:
                raise InputError(self.missing(key))

    def _shown(self, columns: list[str] | None) -> list[str]:
        """The metrics of the table. The one that ranks is always among them."""
        if columns:
            keys: Sequence[str | None] = columns if self.metric in columns else [self.metric, *columns]
        else:
            # Runs of different models may have no score in common.
            lacking = [run for run in self.finished if self.metric not in run.metrics]
            others = [next(filter(run.metrics.__contains__, DECISIVE), None) for run in lacking]
            tested = (self.metric or "").replace("val", "test", 1)
            keys = [self.metric, *others, self._first([*BESIDE[0], tested]), *map(self._first, BESIDE[1:])]
        return [key for key in dict.fromkeys(keys) if key in self.numbers]

    def _notes(self, ranking: Ranking) -> list[str]:
        notes, named = [], ranking.metric
        for key in [named, *(ranking.columns or ())] if self.finished else []:
            if key and key not in self.numbers and not self._is_setting(key):
                notes.append(self.missing(key))
        if self.metric is None and len(self.finished) > 1:
            notes.append(
                "No row is called the best. Name what to go by with metric=KEY, and metric_mode=min or max."
            )
        if named and named == self.metric and "test" in named and len(self.rows) > 1:
            notes.append(f"The best row was chosen on {named}, so that score flatters it.")
        if warned := [run for run in self.finished if any(key.endswith("warning") for key in run.metrics)]:
            notes.append(f"There are warnings in the metrics.json of {_named(warned)}.")
        if failed := [run for run in self.finished if run.metrics.get("gradcheck/passed") is False]:
            notes.append(f"The gradient test was not passed in {_named(failed)}.")
        return notes


def mean_and_spread(row: Row, metric: str) -> list[str]:
    """As text: both, the mean alone for one run, or neither. Counts keep all their digits."""
    mean, spread = row.mean(metric), row.spread(metric)
    if math.isnan(mean):
        return []
    if all(isinstance(value, bool) for value in row.values(metric)):
        return [
            {0.0: "false", 1.0: "true"}.get(mean, f"{sum(row.values(metric))} of {len(row.values(metric))}")
        ]
    is_count = abs(mean) >= 1000 and all(isinstance(value, int) for value in row.values(metric))
    texts = [f"{mean:.0f}", f"{spread:.0f}"] if is_count else [f"{mean:.4g}", f"{spread:.2g}"]
    return texts[:1] if math.isnan(spread) else texts


def _named(runs: list[Run]) -> str:
    return f"run{'s' * (len(runs) > 1)} " + enumerated([run.name for run in runs], 12)
