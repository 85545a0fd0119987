"""last.ckpt: writing it while training, and putting the Trainer back where it was written."""

import copy
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import Callback

from relode.models.checkpoints import describe, write_checkpoint
from relode.training.internals import set_place
from relode.training.logbook import Logbook
from relode.training.module import TaskModule
from relode.training.signals import Signals

SECONDS_BETWEEN_SAVES = 3.0  # the most work that a kill loses, unless a step or a save is slower
TRAINING_PER_SAVING = 20  # however large the state, saving takes at most a twentieth of the time


class SavingPace:
    """Says when last.ckpt is due again."""

    def __init__(self) -> None:
        self.due = time.perf_counter()

    @property
    def overdue(self) -> float:
        """In seconds, and negative before it is due."""
        return time.perf_counter() - self.due

    @contextmanager
    def saving(self) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self.due = began + max(SECONDS_BETWEEN_SAVES, TRAINING_PER_SAVING * (time.perf_counter() - began))


class LastCheckpoint(Callback):
    """Saves to `path` between two steps, now and then and at a signal, which it then raises.

    `stateful` are the user's callbacks and data module, by the key of their state. A user's loader cannot go on
    within an epoch, so with one the state is always that of the epoch's start.
    """

    def __init__(
        self, path: Path | None, signals: Signals, stateful: dict[str, Any], logbook: Logbook
    ) -> None:
        self.path, self.signals, self.stateful, self.logbook = path, signals, stateful, logbook
        self.pace, self.has_stepped = SavingPace(), False
        self.epoch_start: dict[str, Any] | None = None

    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, batch_idx: int) -> None:
        if module.task.datamodule and batch_idx == 0:
            self.epoch_start = self._state(module)
        is_due = self.has_stepped and self.pace.overdue >= 0
        if batch_idx % trainer.accumulate_grad_batches == 0 and (is_due or self.signals.received):
            with self.pace.saving():
                self.save(module, self.epoch_start)
            self.signals.check()
        self.has_stepped = True

    def save(self, module: TaskModule, state: dict[str, Any] | None = None) -> None:
        if self.path:
            more = {"data_hash": module.task.data_hash, "threads": torch.get_num_threads()}
            write_checkpoint(
                self.path, describe(module.task.model, module.config) | more | (state or self._state(module))
            )

    def _state(self, module: TaskModule) -> dict[str, Any]:
        others = {key: copy.deepcopy(part.state_dict()) for key, part in self.stateful.items()}
        return {"course": module.sequence.state(), "others": others, "logbook": self.logbook.state()}


class Resume(Callback):
    """Sets Lightning's counters from the sequence's place, and gives `stateful` their `states` back.

    The counters are not taken from a checkpoint, so runs that never stored them resume as well.
    """

    def __init__(self, stateful: dict[str, Any], states: dict[str, Any]) -> None:
        self.stateful, self.states = stateful, states

    def on_fit_start(self, trainer: Any, module: Any) -> None:
        for key, part in self.stateful.items():
            if self.states.get(key):
                part.load_state_dict(self.states[key])
        run, sequence = module.run, module.sequence
        epoch, steps = divmod(run.outcome.steps, run.steps_per_epoch)
        set_place(trainer, sequence.epochs + epoch, sequence.step, steps, run.options.accumulate)
