"""Lightning runs all stages of a task as one long epoch, with nothing in a step that the step does not need."""

import itertools
import logging
import sys
import time
import warnings
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.plugins.environments import LightningEnvironment
from tqdm import tqdm

from relode.training.board import Board
from relode.training.course import Course
from relode.training.monitor import adjoint_error
from relode.training.signals import Signals

SECONDS_BETWEEN_SAVES = 3.0
POINTS_IN_A_CURVE = 200


class Training(pl.LightningModule):
    """Steps through a course, swapping the optimiser at each stage. `save` writes last.ckpt."""

    def __init__(self, course: Course, board: Board, signals: Signals, save: Callable[[], None]) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.course, self.board, self.signals, self.save = course, board, signals, save
        self.options = course.task.settings.trainer
        self.next_save, self.clock = 0.0, time.perf_counter()
        self.bar = tqdm(
            file=sys.stdout,
            disable=self.options.enable_progress_bar is False,
            mininterval=0.1 if sys.stdout.isatty() else 5,
            miniters=1,
            bar_format="{desc} {bar:24} {n}/{total} [{elapsed}{postfix}]",
            total=course.descent.limit if course.descent else 0,
            delay=1e-9,
        )
        self.shown: Any = None

    def configure_optimizers(self) -> torch.optim.Optimizer:
        assert self.course.descent is not None
        return self.course.descent.optimizer

    def on_train_batch_start(self, batch: Any, index: int) -> None:
        descent = self.course.descent
        if descent is not None and descent is not self.shown:
            self.trainer.optimizers, self.shown = [descent.optimizer], descent
            self.bar.total, self.bar.n, self.bar.last_print_n = descent.limit, *[descent.outcome.steps] * 2
            self.bar.set_description_str(f"{descent.stage.name} ({descent.stage.optimizer})", refresh=False)

    def training_step(self, batch: Any, index: int) -> None:
        course, descent = self.course, self.course.descent
        assert descent is not None
        numerics = course.task.model.numerics
        before = (numerics.stats.forward_evaluations, numerics.stats.backward_evaluations) if numerics else ()
        logged = descent.advance(self.optimizers(), course.step)
        course.step += 1
        every = self.options.log_every_n_steps or min(-(-descent.limit // POINTS_IN_A_CURVE), 50)
        if logged and ((descent.outcome.steps - 1) % every == 0 or descent.is_over):
            if numerics:
                logged["step/forward_evaluations"] = numerics.stats.forward_evaluations - before[0]
                logged["step/backward_evaluations"] = numerics.stats.backward_evaluations - before[1]
            if course.task.stage_count > 1:
                logged["step/stage"] = len(course.finished)
            logged |= descent.stage.watch() if descent.stage.watch else {}
            self.board.scalars(logged, course.step)
            self.bar.set_postfix_str(f"loss {logged['train/loss']:.3e}", refresh=False)
        monitor = course.task.settings.gradient.monitor
        if logged and numerics and monitor and (course.step - 1) % monitor == 0:
            error = adjoint_error(descent.stage.objective, numerics)
            self.board.scalars({"step/gradient_error": error}, course.step)
        self.bar.update()

    def on_train_batch_end(self, outputs: Any, batch: Any, index: int) -> None:
        course, now = self.course, time.perf_counter()
        course.seconds, self.clock = course.seconds + now - self.clock, now
        is_late = self.options.max_time is not None and course.seconds >= _seconds(self.options.max_time)
        if is_late:
            course.task.notes.append(
                f"Training was cut short by trainer.max_time, after {course.step} steps."
            )
        if now >= self.next_save or self.signals.received:
            self.save()
            self.board.flush()
            # However large the state, saving takes at most a twentieth of the time.
            self.next_save = now + max(SECONDS_BETWEEN_SAVES, 20 * (time.perf_counter() - now))
            self.signals.check()
        course.move_on(give_up=is_late)
        self.trainer.should_stop = course.descent is None


def _seconds(duration: str) -> float:
    days, hours, minutes, seconds = map(int, duration.split(":"))
    return timedelta(days=days, hours=hours, minutes=minutes, seconds=seconds).total_seconds()


def run_course(course: Course, board: Board, signals: Signals, save: Callable[[], None]) -> None:
    if course.descent is None:
        return
    options = course.task.settings.trainer
    for name in ("pytorch_lightning", "lightning_fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    module = Training(course, board, signals, save)
    with module.bar, signals.deferred(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="pytorch_lightning|lightning_fabric")
        trainer = pl.Trainer(
            accelerator=course.task.device.type,
            devices=1,
            # The task has built its model in this precision already.
            precision="32-true",
            max_epochs=1,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            # A cluster's own environment would take over the signals.
            plugins=[LightningEnvironment()],
            **options.given("deterministic", "detect_anomaly", "profiler"),
        )
        trainer.fit(module, itertools.count())
    if options.profiler:
        print(trainer.profiler.summary())
    signals.check()
