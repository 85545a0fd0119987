"""Resuming runs of earlier formats, whose last.ckpt may hold other stages than today's."""

import json
from pathlib import Path
from typing import Any

from relode.cli.config.settings import Settings
from relode.folder import LAST, METRICS

AGAIN = (
    "The run was begun by an earlier release, whose stages cannot be carried on, so its training began again."
)
FINISHED = (
    "The run was finished by an earlier release, and stays as it is. Its stages cannot be carried on: to train "
    "more, start a new run."
)
LONGER = (
    "The run was begun by an earlier release, which by default took fewer steps with an adaptive solver or the "
    "adjoint. It went on to today's number."
)
SLOW_SPIRAL_RATE = 0.1  # Adam's default on data=cubic up to format 2, where that took fewer steps


def migrated(settings: Settings, saved: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """What can be carried on of a last.ckpt, and notes on the rest."""
    if not saved:
        return saved, []
    if _is_outdated(saved):
        return {key: saved[key] for key in ("kind", "spec", "data_hash")}, [AGAIN]
    if not _took_fewer_steps(settings, saved) or not saved.get("course"):
        return saved, []
    if settings.data.kind == "cubic" and settings.optimizer.kind in ("auto", "adam"):
        saved["course"]["descent"]["own"]["lr"] = settings.optimizer.lr or SLOW_SPIRAL_RATE
    is_full_batch = saved["kind"] in ("trajectory", "table") and not settings.data.batch_size
    return saved, [LONGER] if is_full_batch and not settings.trainer.given("max_steps", "max_epochs") else []


def finished_metrics(settings: Settings, folder: Path, trusts_folder: bool) -> dict[str, Any] | None:
    """Those of an outdated run that is finished, and so must not be trained again."""
    if settings.data.kind != "series" or not ((folder / METRICS).exists() and (folder / LAST).exists()):
        return None
    from relode.models.checkpoints import read_checkpoint

    try:
        metrics = json.loads((folder / METRICS).read_bytes())
    except ValueError:
        return None
    if metrics.get("status") != "finished":
        return None
    saved = read_checkpoint(folder / LAST, trust=settings.trust or trusts_folder)
    return metrics if _is_outdated(saved) else None


def _took_fewer_steps(settings: Settings, saved: dict[str, Any]) -> bool:
    return saved["format"] <= 2 and (settings.solver.adaptive or settings.gradient.kind == "adjoint")


def _is_outdated(saved: dict[str, Any]) -> bool:
    """Whether a series' stored stages follow from a search that is now made in another way."""
    if saved["kind"] not in ("series", "equations"):
        return False
    from relode.identification.facts import SEARCH_VERSION

    return bool(saved["spec"]["facts"]["search_version"] != SEARCH_VERSION)
