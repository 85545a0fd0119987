"""From the settings to the loggers and callbacks that they name, and to a task under Lightning."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from pytorch_lightning import Callback
from pytorch_lightning.loggers import CSVLogger, Logger

from relode.cli.config.settings import Settings, classes_in
from relode.cli.tasks import device_of
from relode.errors import InputError, RelodeError
from relode.folder import CONFIG, LAST
from relode.keys import Flat, resolved
from relode.optim.stages.sequence import StageSequence
from relode.targets import build, resolve, takes
from relode.training.callbacks.adjoint import AdjointMonitor, Losses, stage_losses
from relode.training.logbook import Logbook, Spent
from relode.training.loggers import TensorBoardLogger
from relode.training.module import TaskModule
from relode.training.task import Task
from relode.training.trainer import Training


def make_logbook(
    settings: Settings,
    folder: Path,
    *,
    used: Callable[[], Flat],
    spent: Callable[[], Spent] = lambda: Spent(seconds=0.0, evaluations=0),
    saved: dict[str, Any] | None = None,
    step: int = 0,
    title: str | None = None,
    is_first_rank: bool = True,
) -> Logbook:
    """`used` gives the values of the settings that follow the task. The loggers go on from `step`."""
    hardware = {
        "trainer.accelerator": device_of(settings),
        "trainer.devices": settings.trainer.per_node,
        "trainer.precision": settings.trainer.precision_name,
    }
    return Logbook(
        folder=folder if is_first_rank else None,
        loggers=_loggers(settings, folder, step, title or ""),
        settings=lambda: resolved(settings.stored(), used() | hardware),
        spent=spent,
        logs_settings=settings.trainer.enable_autolog_hparams is not False,
        saved=saved,
    )


def make_callbacks(settings: Settings, losses: Losses) -> list[Callback]:
    callbacks = [build("callback", spec, Callback) for spec in classes_in("callbacks", settings.callbacks)]
    if settings.gradient.monitor:
        callbacks.append(AdjointMonitor(settings.gradient.monitor, losses))
    return callbacks


def make_training(
    settings: Settings,
    task: Task,
    saved: dict[str, Any],
    folder: Path,
    title: str | None = None,
    is_first_rank: bool = True,
) -> Training:
    """`saved` is what last.ckpt holds, or empty."""
    try:
        sequence = StageSequence(task, saved.get("course"))
    except (KeyError, TypeError, ValueError, RuntimeError, AssertionError) as error:
        if not saved or isinstance(error, RelodeError):
            raise
        raise InputError(
            f"The run's {LAST} does not fit its {CONFIG}. Restore both, or start a new run."
        ) from None
    module = TaskModule(task, sequence, settings.stored())

    def used() -> Flat:
        scored = {key: module.results[key] for key in ("backend", "solver") if key in module.results}
        return task.settings() | sequence.settings() | scored

    logbook = make_logbook(
        settings,
        folder,
        used=used,
        spent=lambda: Spent(seconds=sequence.seconds, evaluations=sum(module.evaluations())),
        saved=saved.get("logbook"),
        step=sequence.step,
        title=title,
        is_first_rank=is_first_rank,
    )
    return Training(module, settings.trainer, folder, make_callbacks(settings, stage_losses), logbook)


def _loggers(settings: Settings, folder: Path, step: int, title: str) -> list[Logger]:
    """A user's logger that takes a `save_dir` gets the run's folder, unless its config names another."""
    if settings.trainer.logger is False:
        return []
    loggers: list[Logger] = []
    if (kind := settings.logger.get("kind")) and "_target_" not in settings.logger:
        loggers.append(CSVLogger(folder, "csv") if kind == "csv" else TensorBoardLogger(folder, step, title))
    for spec in classes_in("logger", settings.logger):
        place = {"save_dir": str(folder)} if takes(resolve("logger", spec["_target_"]), "save_dir") else {}
        loggers.append(build("logger", place | spec, Logger))
    return loggers
