"""action=train: fit the model, score it, and draw it."""

import math
import time
from pathlib import Path
from typing import Any

import torch

from relode.config.settings import Settings
from relode.errors import InputError, RelodeError
from relode.training.board import Board
from relode.training.checkpoints import read_checkpoint, versions, write_checkpoint
from relode.training.course import Course
from relode.training.descent import DivergenceError
from relode.training.folder import LAST, MODEL
from relode.training.signals import Signals
from relode.training.task import Task
from relode.training.tasks import make_task


def train(settings: Settings, folder: Path, signals: Signals, metrics: dict[str, Any]) -> list[str]:
    metrics |= {f"versions/{name}": version for name, version in versions().items()}
    task, board = make_task(settings), Board(folder)
    metrics["data/hash"] = task.data_hash
    board.hyperparameters(settings.flat())
    try:
        metrics |= _fit(task, board, signals, folder)
        write_checkpoint(folder / MODEL, task.model, settings.stored())
        task.model.eval()
        with torch.no_grad():
            scores = task.score()
            metrics |= {
                key: value.item() if hasattr(value, "item") else value for key, value in scores.items()
            }
            board.scalars(metrics)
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
    return task.notes


def _fit(task: Task, board: Board, signals: Signals, folder: Path) -> dict[str, Any]:
    config = task.settings.stored()

    def save() -> None:
        write_checkpoint(folder / LAST, task.model, config, course=course.state(), data_hash=task.data_hash)

    began = time.perf_counter()
    course = Course(task, _saved_course(task, folder))
    course.seconds += 0 if task.settings.resume else time.perf_counter() - began
    board.begin(course.step)
    try:
        if course.descent is not None:
            # Lightning takes seconds to import, and a hand-set net does not need it.
            from relode.training.loop import run_course

            run_course(course, board, signals, save)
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


def _saved_course(task: Task, folder: Path) -> dict[str, Any] | None:
    """None if the run is new, or was stopped before its first step."""
    path = folder / LAST
    if not path.exists() and task.settings.resume is not None:
        path = Path(task.settings.resume).expanduser() / LAST
    if not path.exists():
        return None
    # Only numbers are taken from it: the model is built from the settings.
    saved = read_checkpoint(path, trust=True)
    if saved.get("data_hash") != task.data_hash:
        raise InputError(f"The data have changed since {path} was written. Restore them, or start a new run.")
    return saved["course"]
