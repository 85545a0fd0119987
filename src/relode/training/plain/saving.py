"""A LightningModule's checkpoints: Lightning's own with relode's keys added, and the place to resume at."""

import copy
import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import Callback, Trainer
from torch import distributed

from relode.errors import InputError, SolveError
from relode.folder import LAST
from relode.models.checkpoints import describe, read_checkpoint, write_checkpoint
from relode.models.own import SelfTraining
from relode.training import internals
from relode.training.callbacks.saving import SavingPace
from relode.training.checkpoint_io import GuardedCheckpointIO
from relode.training.logbook import Logbook
from relode.training.plain import schedules
from relode.training.plain.watching import has_finite_weights
from relode.training.signals import Signals
from relode.training.snapshot import random_state, set_random_state
from relode.training.streams import seed_stream

# How long a save waits for the next epoch. There it loses nothing that a module gathers over an epoch.
SECONDS_FOR_THE_EPOCH = 3.0
LIMITS = ("max_steps", "max_epochs", "max_time")


class ModuleCheckpointIO(GuardedCheckpointIO):
    """What it writes opens with `relode.load`. What it loads is the run's `saved` state, which has been checked."""

    def __init__(self, run: Path, model: SelfTraining, config: dict[str, Any], saved: dict[str, Any]) -> None:
        super().__init__(run)
        self.model, self.config, self.saved = model, config, saved

    def described(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        for key in checkpoint.keys() & {"hyper_parameters", "datamodule_hyper_parameters"}:
            checkpoint[key] = _plain_entries(checkpoint[key])
        checkpoint.pop("hparams_type", None)
        return checkpoint | describe(self.model, self.config, checkpoint["state_dict"])

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        super().save_checkpoint(self.described(checkpoint), path)

    def load_checkpoint(self, path: Any, *_: Any, **__: Any) -> dict[str, Any]:
        """`Resuming` restores the loops, since Lightning would repeat an epoch's first batches and skip its hooks."""
        if Path(path).resolve() != (self.run / LAST):
            return read_checkpoint(Path(path), trust=False)
        return {key: value for key, value in self.saved.items() if key != "loops"}


def _plain_entries(arguments: dict[str, Any]) -> dict[str, Any]:
    """`save_hyperparameters` also keeps objects, such as the integrator. The run's config rebuilds those."""
    plain = {}
    for name, value in arguments.items():
        with suppress(TypeError, ValueError):
            plain[name] = json.loads(json.dumps(value))
    return plain


class Resuming(Callback):
    """Saves to `path` now and then and at a signal, which it then raises; and goes on from the `saved` state.

    Each epoch's random numbers follow from the seed. To go on within one, its first batches are therefore loaded
    again, and then the generators are put where they were. It must be the first callback.
    """

    def __init__(
        self,
        *,
        path: Path | None,
        io: ModuleCheckpointIO,
        logbook: Logbook,
        signals: Signals,
        seed: int,
        hash_data: Callable[[Trainer], str],
        compares_data: bool,
    ) -> None:
        self.path, self.io, self.logbook, self.signals, self.seed = path, io, logbook, signals, seed
        self.saved, self.hash_data, self.data_hash = io.saved, hash_data, io.saved.get("data_hash")
        self.compares_data, self.pace, self.has_trained = compares_data, SavingPace(), False
        self.schedules: list[str] = []
        self.at_the_cut: dict[str, Any] | None = None  # the checkpoint, if training ends within an epoch

    def on_fit_start(self, trainer: Trainer, module: Any) -> None:
        self.schedules = schedules.planned(trainer)
        if self.saved and self._has_new_limits():
            schedules.stretch(trainer, self.saved)

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        self.data_hash = self.hash_data(trainer)
        internals.before_each_fetch(trainer, lambda: self._before_fetch(trainer))
        if not self.saved:
            return
        if self.compares_data and self.saved["data_hash"] != self.data_hash:
            raise InputError(
                f"The data have changed since {LAST} was written. Restore them, or start a new run."
            )
        place = self.saved["place"]
        counts = internals.Counters(**place["counters"])
        if 0 <= trainer.max_steps < counts.steps and not place["was_stopped"] and self._has_new_limits():
            raise InputError(f"The run has taken {counts.steps} steps already. Raise trainer.max_steps.")
        internals.set_counters(trainer, counts)
        trainer.should_stop = place["was_stopped"] and not self._has_new_limits()

    def on_train_epoch_start(self, trainer: Trainer, module: Any) -> None:
        if self.has_trained:
            self._save_if_due(trainer, batches=0, patience=0.0)
        seed_stream(self.seed, "epoch", trainer.current_epoch, trainer.global_rank)

    def on_train_epoch_end(self, trainer: Trainer, module: Any) -> None:
        """Lightning ends an epoch that is cut short like any other. A longer run must go on from before those hooks."""
        is_ending = trainer.should_stop or 0 <= trainer.max_steps <= trainer.global_step
        self.at_the_cut = None
        if self.path and self.has_trained and is_ending and not _is_epoch_whole(trainer):
            batches = internals.batches_in_epoch(trainer)
            self.at_the_cut = copy.deepcopy(self._checkpoint(trainer, trainer.current_epoch, batches))

    def on_train_end(self, trainer: Trainer, module: Any) -> None:
        if not self.has_trained:
            if self.saved and (final := self.saved["place"].get("final_state")):
                module.load_state_dict(final, strict=module.strict_loading)
        elif self.at_the_cut:
            _check_weights(trainer)
            final = trainer.strategy.lightning_module_state_dict()
            self.at_the_cut["place"] |= {"final_state": final, "was_stopped": trainer.should_stop}
            self._write(trainer, self.at_the_cut)
        else:
            self._save(trainer, trainer.current_epoch, batches=0)

    def _before_fetch(self, trainer: Trainer) -> None:
        batches = internals.batches_in_epoch(trainer)
        if not self.has_trained and self.saved and self.saved["place"]["batches"]:
            self._go_on_within_the_epoch(trainer)
        elif batches and batches % trainer.accumulate_grad_batches == 0:
            self._save_if_due(trainer, batches, patience=SECONDS_FOR_THE_EPOCH)
        self.has_trained = True

    def _go_on_within_the_epoch(self, trainer: Trainer) -> None:
        """The hooks of the epoch's start have run a second time, so what they may have changed is restored again."""
        saved = self.saved
        internals.skip_batches(trainer, saved["place"]["batches"])
        trainer.strategy.load_model_state_dict(saved, strict=trainer.lightning_module.strict_loading)
        trainer.strategy.load_optimizer_state_dict(saved)
        for config, state in zip(trainer.lr_scheduler_configs, saved["lr_schedulers"], strict=True):
            config.scheduler.load_state_dict(state)
        set_random_state(saved["place"]["random"][trainer.global_rank])

    def _save_if_due(self, trainer: Trainer, batches: int, patience: float) -> None:
        """A save that is due, or that a signal asks for, waits for `patience` seconds."""
        is_due, number = max(self.pace.overdue, self.signals.waited) >= patience, self.signals.received or 0
        if trainer.world_size > 1:  # All ranks save and stop together.
            votes = torch.tensor([is_due, number], device=trainer.strategy.root_device)
            distributed.all_reduce(votes, distributed.ReduceOp.MAX)
            is_due, number = votes.tolist()
        if is_due:
            with self.pace.saving():
                self._save(trainer, trainer.current_epoch, batches)
            self.signals.received = number or self.signals.received
            if number:
                self.signals.check()

    def _save(self, trainer: Trainer, epochs: int, batches: int) -> None:
        """After that many whole `epochs`, and `batches` of the next."""
        _check_weights(trainer)
        if self.path:
            self._write(trainer, self._checkpoint(trainer, epochs, batches))

    def _checkpoint(self, trainer: Trainer, epochs: int, batches: int) -> dict[str, Any]:
        random: list[Any] = [random_state()] * trainer.world_size
        if trainer.world_size > 1:
            distributed.all_gather_object(random, random[0])
        place = {
            "counters": internals.counters(trainer)._replace(epochs=epochs)._asdict(),
            "batches": batches,
            "random": random if batches else [],
            "was_stopped": trainer.should_stop,
            "schedules": self.schedules,
        }
        checkpoint = self.io.described(internals.checkpoint_of(trainer, weights_only=False))
        return checkpoint | {"place": place, "data_hash": self.data_hash, "threads": torch.get_num_threads()}

    def _write(self, trainer: Trainer, checkpoint: dict[str, Any]) -> None:
        self.logbook.collect(trainer)
        if self.path and trainer.is_global_zero:
            write_checkpoint(self.path, checkpoint | {"logbook": self.logbook.state()})

    def _has_new_limits(self) -> bool:
        before, now = (config.get("trainer", {}) for config in (self.saved["config"], self.io.config))
        return any(before.get(key) != now.get(key) for key in LIMITS)


def _is_epoch_whole(trainer: Trainer) -> bool:
    return trainer.is_last_batch or internals.batches_in_epoch(trainer) >= trainer.num_training_batches


def _check_weights(trainer: Trainer) -> None:
    if not has_finite_weights(trainer.lightning_module):
        raise SolveError("The gradient or the new weights are not finite.")
