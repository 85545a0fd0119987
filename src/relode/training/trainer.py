"""Runs a task's stages in one fit of a Trainer, and then its test."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pytorch_lightning import Callback, Trainer
from pytorch_lightning.callbacks import ProgressBar

from relode.errors import InputError
from relode.training.callbacks.display import SaveFigures, StageProgress
from relode.training.callbacks.saving import Resume
from relode.training.callbacks.stages import FitTimer, OptimizerSwitch, StageSwitch
from relode.training.checkpoint_io import GuardedCheckpointIO
from relode.training.data import Batches, TaskData
from relode.training.ddp import DataParallel
from relode.training.lightning import make_trainer, quietly, seed_all, unwatched
from relode.training.logbook import Logbook
from relode.training.module import TaskModule
from relode.training.options import TrainerOptions


@dataclass
class Training:
    """A task under Lightning, with the user's `callbacks`."""

    module: TaskModule
    options: TrainerOptions
    folder: Path
    callbacks: list[Callback]
    logbook: Logbook
    _single: Trainer | None = None  # the Trainer of a fit in one process, which then runs the test too

    def __post_init__(self) -> None:
        task, options = self.module.task, self.options
        unused = options.given("val_check_interval", "check_val_every_n_epoch", "num_sanity_val_steps")
        if task.stage_count and not task.validates and any(unused.values()):
            raise InputError(
                f"trainer.{next(iter(unused))} does not apply to this run, which has no validation batches."
            )
        if options.limit_test_batches == 0 and task.batches("test") == []:
            raise InputError(
                "trainer.limit_test_batches=0 does not apply to this run, which has no test batches."
            )

    def stateful(self) -> dict[str, Any]:
        """What has a state of its own that last.ckpt must keep."""
        data = self.module.task.datamodule
        return {x.state_key: x for x in self.callbacks} | ({"datamodule": data} if data else {})

    def fit(self, first: list[Callback], states: dict[str, Any], ranks: DataParallel | None) -> None:
        """Run the stages that remain. The `first` callbacks come before all others."""
        task, sequence, run, options = self.module.task, self.module.sequence, self.module.run, self.options
        callbacks = [
            Resume(self.stateful(), states),
            OptimizerSwitch(),
            *first,
            self.logbook,
            *self.callbacks,
        ]
        callbacks += [FitTimer(options.seconds, sequence.seconds)] if options.max_time else []
        if options.enable_progress_bar is not False and not any(
            isinstance(x, ProgressBar) for x in callbacks
        ):
            callbacks.append(StageProgress())
        more: dict[str, Any] = {"max_epochs": -1}
        if task.stage_count == 1:
            more = {"max_steps": run.limit, "max_epochs": math.ceil(run.limit / run.steps_per_epoch)}
        elif task.validates or run.stage.objective.batches > 1 or task.training.accumulate > 1:
            more["reload_dataloaders_every_n_epochs"] = 1  # Another stage may have another number of batches.
        if isinstance(options.val_check_interval, int) and options.val_check_interval > run.steps_per_epoch:
            more["check_val_every_n_epoch"] = None  # Then batches are counted across epochs.
        more |= {} if task.validates else {"limit_val_batches": 0}
        data = task.datamodule or TaskData(task, sequence, repeats=bool(options.overfit_batches))
        with quietly():
            trainer = self._trainer([*callbacks, StageSwitch(options, self.callbacks)], ranks, **more)
            if task.datamodule:
                seed_all(task.training.seed, sequence.step)
            trainer.fit(self.module, datamodule=data)
        self._single = None if ranks else trainer
        self.logbook.end_training(trainer)
        # A table's final fit has no validation rows, though its folds had.
        folded = [
            x for x in self.callbacks if task.validates and str(getattr(x, "monitor", "")).startswith("val/")
        ]
        task.notes += unwatched([x for x in self.callbacks if x not in folded], trainer.callback_metrics)

    def test(self) -> None:
        """Score the model, and draw it."""
        task = self.module.task
        batches = task.batches("test") if self.options.limit_test_batches != 0 else []
        with quietly(), self.logbook.testing(own_keys=self.module.own_keys):
            trainer = self._single or self._trainer([*self.callbacks, StageSwitch(self.options, [])], None)
            if batches != [] and task.datamodule:
                trainer.test(self.module, datamodule=task.datamodule, verbose=False)
            else:
                if not batches:
                    trainer.limit_test_batches = 1
                trainer.datamodule = None  # type: ignore[attr-defined]
                trainer.test(self.module, Batches.of(batches or [()]), verbose=False)
            self.logbook.collect(trainer)

    def _trainer(self, callbacks: list[Callback], ranks: DataParallel | None, **defaults: Any) -> Trainer:
        """`StageSwitch`, which is a Checkpoint, keeps Lightning's own away."""
        return make_trainer(
            self.options,
            device=self.module.task.device.type,
            folder=self.folder,
            callbacks=[SaveFigures(self.folder), *callbacks],
            loggers=self.logbook.loggers,
            checkpoint_io=GuardedCheckpointIO(self.folder),
            strategy=ranks,
            use_distributed_sampler=False,
            **defaults,
        )
