"""A run's record: whatever happens, metrics.json says how it ended."""

import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from relode.cli.commands import command, quoted
from relode.cli.config.settings import Settings
from relode.cli.earlier import EarlierRun
from relode.cli.explaining import explained
from relode.cli.migration import FINISHED, finished_metrics
from relode.cli.process import own_torch_state
from relode.cli.terminal import printable
from relode.errors import RelodeError
from relode.folder import CONFIG, OVERRIDES, locked, write_metrics, write_yaml
from relode.targets import risk
from relode.training.signals import Interrupted, Signals

# Fills in the record's metrics as it goes, and returns notes for the user.
Work = Callable[[Settings, "RunRecord"], list[str]]


@dataclass
class RunRecord:
    """`overrides` repeat the run. One that `continues` may find its own earlier files in the folder."""

    folder: Path
    overrides: list[str]
    continues: bool = False
    title: str | None = None  # of a sweep's job: its swept values
    trusts_folder: bool = False  # whether this very command has made all that the folder holds
    signals: Signals = field(default_factory=Signals)
    metrics: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def keep(self, work: Work, settings: Settings) -> None:
        """Do `work` in the folder. Until it ends, the status on disk is that of a killed run."""
        folder, metrics, signals = self.folder, self.metrics, self.signals
        with locked(folder, self.continues), signals.caught():
            if self.continues and (finished := finished_metrics(settings, folder, self.trusts_folder)):
                metrics |= finished
                self.notes = [FINISHED]
                return
            earlier = EarlierRun(folder)
            try:
                metrics["status"] = "interrupted"
                write_yaml(folder / OVERRIDES, self.overrides)
                write_yaml(folder / CONFIG, settings.stored())
                write_metrics(folder, metrics)
                with own_torch_state(settings):
                    self.notes = work(settings, self)
                signals.waiting = True
                write_metrics(folder, metrics | {"status": "finished"})
                metrics["status"] = "finished"
                earlier.drop_copy()
            except BaseException as error:
                signals.waiting = True
                if signals.received is not None or isinstance(error, KeyboardInterrupt):
                    write_metrics(folder, metrics)
                    raise Interrupted(signals.received or 2, _remedy(settings, folder)) from None
                metrics |= {"status": "failed", "error": explained(error), "steps": metrics.get("steps", 0)}
                with suppress(RelodeError):  # the first error is the one to report
                    if not earlier.restore(error):
                        self._write_failure(earlier)
                raise

    def _write_failure(self, earlier: EarlierRun) -> None:
        if earlier.has_copy:
            note = f"The run as it had finished before is in {earlier.copy}."
            self.metrics["error"] += f" {note}"
            print(printable(note), file=sys.stderr)
        write_metrics(self.folder, self.metrics)


def _remedy(settings: Settings, folder: Path) -> str:
    if settings.action != "train":
        return ""
    runs_code = risk(settings.stored()) or ":" in (settings.data.function or "")
    trust = ["trust=true"] if runs_code or settings.trust else trust_for_checkpoints()
    return f"Go on with: {command([f'resume={quoted(folder)}'], trust)}"


def trust_for_checkpoints() -> list[str]:
    """The override that opening any checkpoint needs with the PyTorch that is installed."""
    from relode.models.checkpoints import reads_safely

    return [] if reads_safely() else ["trust=true"]
