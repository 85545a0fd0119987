"""Lightning runs all stages of a task as one long epoch, with nothing in a step that the step does not need."""

import itertools
import logging
import signal
import threading
import time
import warnings
from collections.abc import Callable
from contextlib import closing
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.plugins.environments import LightningEnvironment

from relode.training.board import Board
from relode.training.course import Course
from relode.training.descent import Descent
from relode.training.monitor import adjoint_error
from relode.training.progress import Progress
from relode.training.ranks import Ranks
from relode.training.signals import Signals

SECONDS_BETWEEN_SAVES = 3.0
POINTS_IN_A_CURVE = 200


class Training(pl.LightningModule):
    """Steps through a course, swapping the optimiser at each stage."""

    def __init__(self, course: Course) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.course, self.options = course, course.task.settings.trainer
        self.descent: Descent
        self.on_sigterm = signal.getsignal(signal.SIGTERM)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        assert self.course.descent is not None
        return self.course.descent.optimizer

    def on_train_start(self) -> None:
        """Lightning's own answer to SIGTERM saves nothing, and puts ranks out of step."""
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, self.on_sigterm)

    def on_train_batch_start(self, batch: Any, index: int) -> None:
        descent = self.course.descent
        if descent is not None and descent is not getattr(self, "descent", None):
            self.trainer.optimizers, self.descent = [descent.optimizer], descent
            if isinstance(self.trainer.strategy, Ranks):
                descent.backpropagate = self.trainer.strategy.backpropagate

    def training_step(self, batch: Any, index: int) -> None:
        self.advance()

    def advance(self) -> dict[str, float]:
        logged = self.descent.advance(self.optimizers(), self.course.step)
        self.course.step += 1
        return logged

    def on_train_batch_end(self, outputs: Any, batch: Any, index: int) -> None:
        self.course.move_on(give_up=self.is_late())
        self.trainer.should_stop = self.course.descent is None

    def is_late(self) -> bool:
        return False


class Recorded(Training):
    """Training that is logged, shown, timed and saved. `save` writes last.ckpt."""

    def __init__(self, course: Course, board: Board, signals: Signals, save: Callable[[], None]) -> None:
        super().__init__(course)
        self.board, self.signals, self.save = board, signals, save
        self.next_save = self.clock = 0.0
        self.progress = Progress(self.options.enable_progress_bar is not False)

    def on_train_start(self) -> None:
        super().on_train_start()
        self.clock = time.perf_counter()

    def training_step(self, batch: Any, index: int) -> None:
        course, descent, numerics = self.course, self.descent, self.course.task.model.numerics
        before = (
            (numerics.stats.forward_evaluations, numerics.stats.backward_evaluations) if numerics else (0, 0)
        )
        logged = self.advance()
        every = self.options.log_every_n_steps or min(-(-descent.limit // POINTS_IN_A_CURVE), 50)
        if logged and ((descent.outcome.steps - 1) % every == 0 or descent.is_over):
            if numerics:
                logged["step/forward_evaluations"] = numerics.stats.forward_evaluations - before[0]
                logged["step/backward_evaluations"] = numerics.stats.backward_evaluations - before[1]
            if course.task.stage_count > 1:
                logged["step/stage"] = len(course.finished)
            logged |= descent.stage.watch() if descent.stage.watch else {}
            self.board.scalars(logged, course.step)
        elif "val/loss" in logged:
            self.board.scalars({"val/loss": logged["val/loss"]}, course.step)
        monitor = course.task.settings.gradient.monitor
        if logged and numerics and monitor and (course.step - 1) % monitor == 0:
            error = adjoint_error(descent.stage.objective, numerics)
            self.board.scalars({"step/gradient_error": error}, course.step)
        self.progress.show(descent)

    def on_train_batch_end(self, outputs: Any, batch: Any, index: int) -> None:
        course, now = self.course, time.perf_counter()
        course.seconds, self.clock = course.seconds + now - self.clock, now
        if self.is_late():
            course.task.notes.append(
                f"Training was cut short by trainer.max_time, after {course.step} steps."
            )
        if now >= self.next_save or self.signals.received:
            self.save()
            self.board.flush()
            # However large the state, saving takes at most a twentieth of the time.
            self.next_save = now + max(SECONDS_BETWEEN_SAVES, 20 * (time.perf_counter() - now))
            self.signals.check()
        super().on_train_batch_end(outputs, batch, index)

    def is_late(self) -> bool:
        if self.options.max_time is None:
            return False
        days, hours, minutes, seconds = map(int, self.options.max_time.split(":"))
        return self.course.seconds >= ((24 * days + hours) * 60 + minutes) * 60 + seconds


def fit(module: Training, ranks: Ranks | None) -> pl.Trainer:
    for name in ("pytorch_lightning", "lightning_fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="pytorch_lightning|lightning_fabric")
        trainer = pl.Trainer(
            accelerator=module.course.task.device.type,
            devices=ranks.size if ranks else 1,
            strategy=ranks or "auto",
            # The task has built its model in this precision already.
            precision="32-true",
            max_epochs=1,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            use_distributed_sampler=False,
            # A cluster's own environment would take over the signals.
            plugins=None if ranks else [LightningEnvironment()],
            **module.options.given("deterministic", "detect_anomaly", "profiler"),
        )
        trainer.fit(module, itertools.count())
    return trainer


def run_course(
    course: Course, board: Board, signals: Signals, save: Callable[[], None], ranks: Ranks | None
) -> None:
    module = Recorded(course, board, signals, save)
    with closing(module.progress), signals.deferred():
        trainer = fit(module, ranks)
    if module.options.profiler:
        print(trainer.profiler.summary())  # type: ignore[attr-defined]
    signals.check()
