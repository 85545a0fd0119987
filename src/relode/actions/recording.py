"""A run's record: whatever happens, metrics.json says how it ended."""

import shlex
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from relode.actions.terminal import show_results
from relode.config.settings import Settings
from relode.errors import RelodeError
from relode.training.folder import claimed, write_config, write_metrics
from relode.training.signals import Interrupted, Signals

# Fills in the metrics as it goes, and returns notes for the user.
Work = Callable[[Settings, Path, Signals, dict[str, Any]], list[str]]


def recorded(work: Work, settings: Settings, folder: Path, resuming: bool = False) -> dict[str, Any]:
    """Do `work` in a folder of its own. Until it ends, the status on disk is that of a killed run."""
    metrics: dict[str, Any] = {"status": "interrupted"}
    with claimed(folder, resuming), Signals().caught() as signals:
        try:
            write_config(folder, settings.stored())
            write_metrics(folder, metrics)
            with _precision(settings):
                notes = work(settings, folder, signals, metrics)
            metrics["status"] = "finished"
            write_metrics(folder, metrics)
        except BaseException as error:
            if signals.received is None and isinstance(error, Exception):
                cause = str(error) if isinstance(error, RelodeError) else f"{type(error).__name__}: {error}"
                with suppress(RelodeError):  # the first error is the one to report
                    write_metrics(folder, metrics | {"status": "failed", "error": cause})
                raise
            write_metrics(folder, metrics | {"status": "interrupted"})
            trust = " trust=true" if settings.field.kind == "custom" else ""
            resume = f" Go on with: relode {shlex.quote(f'resume={quoted(folder)}')}{trust}"
            print(f"Interrupted.{resume if settings.action == 'train' else ''}", file=sys.stderr)
            raise Interrupted(signals.received or 2) from None
    show_results(metrics, notes, folder)
    return metrics


def quoted(value: object) -> str:
    """A value as Hydra's command line takes it."""
    text = str(value)
    is_plain = text.isascii() and all(letter.isalnum() or letter in "/_-.+" for letter in text)
    return text if is_plain else '"' + text.replace('"', r"\"") + '"'


@contextmanager
def _precision(settings: Settings) -> Iterator[None]:
    """Constants that a model builds get all their digits only if the default dtype is set first."""
    import torch

    before = torch.get_default_dtype()
    torch.set_default_dtype(
        torch.float32 if str(settings.trainer.precision).startswith("32") else torch.float64
    )
    try:
        yield
    finally:
        torch.set_default_dtype(before)
