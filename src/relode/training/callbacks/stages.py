"""Takes the Trainer from one stage to the next, and decides what a request to stop ends."""

import copy
import math
from datetime import timedelta
from typing import Any

from pytorch_lightning import Callback, Trainer
from pytorch_lightning.callbacks import Checkpoint, EarlyStopping, Timer
from pytorch_lightning.callbacks.early_stopping import EarlyStoppingReason

from relode.optim.fit import Fit
from relode.training.ddp import DataParallel
from relode.training.internals import set_min_steps
from relode.training.lightning import usual_log_gap
from relode.training.module import TaskModule
from relode.training.options import TrainerOptions

VALIDATION_POINTS = 20  # by default, in the curves of a stage that no callback watches


class StageSwitch(Checkpoint):
    """An EarlyStopping watches each stage afresh, and ends that stage. Any other stop ends the run.

    It is a Checkpoint because Lightning calls those last, after the user's `callbacks` have seen the epoch.
    """

    def __init__(self, options: TrainerOptions, callbacks: list[Callback]) -> None:
        self.options, self.callbacks = options, callbacks
        stoppers = (callback for callback in callbacks if isinstance(callback, EarlyStopping))
        self.fresh = {stopper: copy.deepcopy(stopper.state_dict()) for stopper in stoppers}
        self.all: list[Callback] = []

    def on_fit_start(self, trainer: Any, module: Any) -> None:
        self.all = list(trainer.callbacks)
        self._enter(trainer, module)

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        run, sequence = module.run, module.sequence
        is_asked = trainer.should_stop and run.outcome.steps >= run.least
        stoppers = [x for x in self.fresh if x.stopping_reason is not EarlyStoppingReason.NOT_STOPPED]
        if not (is_asked or run.is_over or trainer.fast_dev_run):
            return
        if is_asked and not run.is_over:
            module.task.notes.append(_why_stopped(trainer, stoppers, sequence.step, module.task.stage_count))
            run.stopped = bool(stoppers)
        sequence.move_on(give_up=bool(trainer.fast_dev_run) or (is_asked and not stoppers))
        module.enter_stage()
        trainer.should_stop = sequence.run is None
        set_min_steps(trainer, None)
        if sequence.run:
            for stopper, state in self.fresh.items():
                stopper.load_state_dict(copy.deepcopy(state))
            self._enter(trainer, module)

    def on_train_end(self, trainer: Any, module: Any) -> None:
        module.sequence.move_on(give_up=True)
        trainer.callbacks = self.all

    def _enter(self, trainer: Any, module: TaskModule) -> None:
        run, options, task = module.run, self.options, module.task
        if isinstance(trainer.strategy, DataParallel):
            assert isinstance(run.stage.objective, Fit)
            run.stage.objective.parallel = trainer.strategy.loss
        set_min_steps(trainer, module.sequence.step - run.outcome.steps + run.least)
        trainer.log_every_n_steps = options.log_every_n_steps or usual_log_gap(run.limit)
        is_watched = self.callbacks or run.scheduler or trainer.fast_dev_run
        if not (is_watched or options.given("val_check_interval", "check_val_every_n_epoch")):
            trainer.check_val_every_n_epoch = math.ceil(run.limit / run.steps_per_epoch / VALIDATION_POINTS)
        if task.validates and not task.datamodule:
            self._suspend(trainer, module, has_validation=bool(task.batches("val")))

    def _suspend(self, trainer: Any, module: TaskModule, has_validation: bool) -> None:
        """In a stage without validation rows, nothing may go on watching an earlier stage's score."""
        watchers = [x for x in self.callbacks if str(getattr(x, "monitor", "")).startswith("val/")]
        trainer.callbacks = [x for x in self.all if has_validation or x not in watchers]
        for key in [key for key in trainer.callback_metrics if key.startswith("val/")]:
            del trainer.callback_metrics[key]
        if watchers and not has_validation:
            names = " and ".join(type(watcher).__name__ for watcher in watchers)
            module.task.notes.append(
                f"{names} watched only the folds: the final fit trains on all their rows."
            )


class OptimizerSwitch(Callback):
    """Gives the Trainer a new stage's optimiser.

    That waits for the next epoch, since Lightning steps the old stage's scheduler after the last callback.
    """

    def on_train_epoch_start(self, trainer: Trainer, module: Any) -> None:
        if trainer.optimizers[0] is not module.run.optimizer:
            trainer.strategy.setup_optimizers(trainer)


class FitTimer(Timer):
    """Lightning's Timer, counting from the `seconds` that the run has trained already."""

    def __init__(self, most: float, seconds: float) -> None:
        super().__init__(timedelta(seconds=most), verbose=False)
        self.load_state_dict({"time_elapsed": {"train": seconds}})

    def on_fit_start(self, *_: Any, **__: Any) -> None:
        """A run takes one step at least."""


def _why_stopped(trainer: Any, stoppers: list[EarlyStopping], step: int, stage_count: int) -> str:
    if stoppers:
        when = f"training after {step} steps" if stage_count == 1 else "one or more stages"
        return f"EarlyStopping on {stoppers[0].monitor} ended {when}."
    is_late = any(isinstance(x, FitTimer) and (x.time_remaining() or 0) <= 0 for x in trainer.callbacks)
    return f"Training was cut short by {'trainer.max_time' if is_late else 'a callback'}, after {step} steps."
