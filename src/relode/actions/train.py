"""action=train: fit the model, score it, and draw it."""

import math
import time
from contextlib import nullcontext
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from relode.config.settings import Settings
from relode.errors import InputError, RelodeError
from relode.ode.fields.base import ControlledField
from relode.training.board import Board
from relode.training.checkpoints import read_checkpoint, versions, write_checkpoint
from relode.training.course import Course
from relode.training.descent import DivergenceError
from relode.training.folder import CONFIG, LAST, MODEL
from relode.training.signals import Signals
from relode.training.task import Task
from relode.training.tasks import make_task


def train(settings: Settings, folder: Path, signals: Signals, metrics: dict[str, Any]) -> list[str]:
    metrics |= {f"versions/{name}": version for name, version in versions().items()}
    saved = _saved(settings, folder)
    notes = _choose_threads(settings, saved.get("threads"))
    task, board = make_task(settings), Board(folder)
    if saved and saved.get("data_hash") != task.data_hash:
        raise InputError(f"The data have changed since {LAST} was written. Restore them, or start a new run.")
    metrics["data/hash"] = task.data_hash
    board.hyperparameters(settings.flat())
    try:
        metrics |= _fit(task, saved, board, signals, folder)
        write_checkpoint(folder / MODEL, task.model, settings.stored())
        task.model.eval()
        with torch.no_grad():
            scores = task.score()
            metrics |= {
                key: value.item() if hasattr(value, "item") else value for key, value in scores.items()
            }
            board.results(metrics)
            for name, figure in task.figures().items():
                board.figure(name, figure)
        for name, columns in task.tables().items():
            from relode.data.files import write_table

            write_table(folder / name, columns)
    finally:
        board.flush()
    if lost := [
        key for key, value in metrics.items() if isinstance(value, float) and not math.isfinite(value)
    ]:
        raise RelodeError(
            f"The model is saved, but its {lost[0]} is {metrics[lost[0]]}. Check the data's range."
        )
    if task.model.numerics and task.model.numerics.stats.backend:
        metrics.setdefault("backend", task.model.numerics.stats.backend)
    metrics.setdefault("backend", "torch")
    return task.notes + notes + _without_effect(task)


def _without_effect(task: Task) -> list[str]:
    """These are not refused, so that a sweep over the controls or their nodes can hold them fixed."""
    settings = task.settings
    if any(isinstance(part, ControlledField) and part.control.nodes > 1 for part in task.model.modules()):
        return []
    given = {
        "model.smoothness": settings.model.smoothness,
        "field.control": settings.field.control not in (None, "constant"),
    }
    cause = "the weights have one node, and so do not vary over time"
    return [f"{key} has no effect: {cause}. Raise field.nodes." for key, value in given.items() if value]


def _fit(task: Task, saved: dict[str, Any], board: Board, signals: Signals, folder: Path) -> dict[str, Any]:
    config = task.settings.stored()

    def save() -> None:
        more = {"course": course.state(), "data_hash": task.data_hash, "threads": torch.get_num_threads()}
        write_checkpoint(folder / LAST, task.model, config, **more)

    if task.settings.optimizer.kind != "none":
        # Seconds that a hand-set net does not need, and that are no part of fit_seconds.
        import_module("relode.training.loop")
    began = time.perf_counter()
    try:
        course = Course(task, saved.get("course"))
    except (KeyError, TypeError, ValueError, RuntimeError, AssertionError) as error:
        if not saved or isinstance(error, RelodeError):
            raise
        raise InputError(
            f"The run's {LAST} does not fit its {CONFIG}. Restore both, or start a new run."
        ) from None
    course.seconds += 0 if saved else time.perf_counter() - began
    board.begin(course.step)
    if saved.get("course") and course.descent is None:
        if (most := task.settings.trainer.max_steps) is not None and most < course.step:
            raise InputError(f"The run has taken {course.step} steps already. Raise trainer.max_steps.")
        task.notes.append(
            f"The run's training had ended already. To train on, give a trainer.max_steps above {course.step}."
        )
    try:
        if course.descent is not None:
            from relode.training.loop import run_course
            from relode.training.ranks import followed

            is_alone = (task.settings.trainer.devices or 1) == 1
            with nullcontext() if is_alone else followed(task, saved.get("course")) as ranks:
                run_course(course, board, signals, save, ranks)
    except DivergenceError as error:
        write_checkpoint(folder / MODEL, task.model, config)
        raise DivergenceError(f"{error} The last good model is kept in {folder}.") from None
    save()
    metrics: dict[str, Any] = {"fit_seconds": course.seconds}
    if course.finished:
        metrics |= {"optimizer": course.optimizer, "steps": course.step}
    if numerics := task.model.numerics:
        stats = numerics.stats
        metrics |= {
            "evaluations/forward": stats.forward_evaluations,
            "evaluations/backward": stats.backward_evaluations,
        }
        metrics |= {"backend": stats.backend} if stats.backend else {}
    return metrics


def _saved(settings: Settings, folder: Path) -> dict[str, Any]:
    """What last.ckpt holds. Nothing if the run is new, or was stopped before its first step."""
    path = folder / LAST
    if not path.exists() and settings.resume is not None:
        path = Path(settings.resume).expanduser() / LAST
    # Only numbers are taken from it: the model is built from the settings.
    return read_checkpoint(path, trust=True) if path.exists() else {}


def _choose_threads(settings: Settings, earlier: object) -> list[str]:
    """The order of a sum depends on the number of threads, so a resumed run keeps to its own if it can."""
    if (settings.trainer.devices or 1) > 1:
        from relode.training.ranks import share_machine

        share_machine(settings)
    if not isinstance(earlier, int) or earlier == (now := torch.get_num_threads()):
        return []
    if 0 < earlier < now:
        torch.set_num_threads(earlier)
        return []
    return [f"The run began on {earlier} threads and went on with {now}, which changes its rounding."]
