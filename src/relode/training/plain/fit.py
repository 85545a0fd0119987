"""Fits a user's LightningModule, and then validates and tests it in one process."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import Callback, LightningDataModule, Trainer
from pytorch_lightning.callbacks import Checkpoint, EarlyStopping, ProgressBar, Timer
from pytorch_lightning.loggers import Logger
from pytorch_lightning.loggers.logger import DummyLogger
from pytorch_lightning.utilities.model_helpers import is_overridden

from relode.errors import InputError, SolveError
from relode.folder import LAST
from relode.keys import Flat
from relode.models.integrators import integrator_settings
from relode.models.own import SelfTraining
from relode.models.refinement import Metrics, is_a_cost, refined
from relode.optim.options import LEAST_EPOCHS, TrainingOptions
from relode.optim.stages.sequence import derived_seed
from relode.optim.stages.stage_run import DivergenceError
from relode.training import internals
from relode.training.callbacks.display import ModuleProgress
from relode.training.lightning import KeepSigterm, make_trainer, quietly, unwatched
from relode.training.logbook import Logbook
from relode.training.options import Rank, TrainerOptions
from relode.training.plain.hooks import overriding, seeded_setup
from relode.training.plain.optimizers import Defaults, Optimizers
from relode.training.plain.saving import ModuleCheckpointIO
from relode.training.plain.summary import SUMMARY, Summary, sorted_summary
from relode.training.plain.watching import (
    FiniteLoss,
    Meter,
    SharedStatistics,
    explaining_dtypes,
    validated_state,
)
from relode.training.plain.weights import building_hooks, keeping_weights
from relode.training.ranks import StartedDDP
from relode.training.setups import Setups
from relode.training.streams import seed_stream

SAMPLER_SEED = "PL_GLOBAL_SEED"


@dataclass
class ModuleFit:
    """`data` is None for a module with loaders of its own. `callbacks` are the user's."""

    model: SelfTraining
    data: LightningDataModule | None
    options: TrainerOptions
    training: TrainingOptions
    io: ModuleCheckpointIO
    callbacks: list[Callback]
    defaults: Defaults

    def __post_init__(self) -> None:
        self.module, self.notes = self.model.network, list[str]()
        self.meter = Meter(self.model.integrator, self.options.log_every_n_steps)
        self.optimizers = Optimizers(self.module, self.training.optimizer, self.options, self.defaults)
        owners = (owner for owner in (self.data, self.module) if owner is not None)
        self.setups = [Setups(owner, seed=self.training.seed) for owner in owners]
        self.batch_norm = SharedStatistics(self.options, device=self.training.device)
        self.batch_norm.check(self.module)  # before any rank is started
        if self.options.precision == "16-mixed" and self.training.device == "cpu":
            raise InputError("trainer.precision=16-mixed needs a GPU. On the CPU, write bf16-mixed.")
        self.trainer: Any = None

    def fit(self, first: list[Callback], loggers: list[Logger], rank: Rank | None = None) -> None:
        """The `first` callbacks come before all others."""
        callbacks = [*first, self.batch_norm, self.optimizers, FiniteLoss(), self.meter, *self.callbacks]
        if self.options.enable_progress_bar is not False and not _any(callbacks, ProgressBar):
            callbacks.append(ModuleProgress())
        limits = self.options.given("max_steps", "max_epochs", "min_steps", "min_epochs", "max_time")
        if not self.options.given("max_steps", "max_epochs"):
            limits["max_epochs"] = LEAST_EPOCHS
        configure = partial(self.optimizers.configure, self.module)
        with self._running(), overriding(self.module, configure_optimizers=configure):
            self.trainer = self._trainer(callbacks, loggers, rank, **limits)
            try:
                self.trainer.fit(self.module, datamodule=self.data, ckpt_path=self._resumed_path())
            except SolveError as error:
                raise DivergenceError(
                    f"Training diverged at step {self.trainer.global_step}. {error}"
                ) from None
            except RuntimeError as error:
                if self.io.saved and "in loading state_dict" in str(error):
                    cause = " ".join(str(error).split())[:200]
                    raise InputError(f"The run's {LAST} no longer fits its model's code: {cause}") from None
                raise
        self.notes += self.optimizers.notes
        self.notes += unwatched(self.trainer.callbacks, self.trainer.callback_metrics) + self._why_stopped()

    def first_batch(self) -> Any:
        """Set the module up as for training, and stop before its first step."""
        catcher = _FirstBatch()
        with suppress(_FirstBatch.Caught):
            self.fit([catcher], [_Scratch(self.io.run)])
            raise InputError("There is no training batch.")
        self.module.to(self.training.device)
        return catcher.batch

    def settings(self) -> Flat:
        used = self.optimizers.settings()
        if integrator := self.model.integrator:
            used |= integrator_settings(integrator) | {"backend": integrator.backend_used}
        return used | self.optimizers.length

    @property
    def logged_step(self) -> int:
        return internals.counters(self.trainer).stepped_batches

    def costs(self) -> Metrics:
        """What the training took."""
        metrics: Metrics = {
            "fit_seconds": self.meter.spent().seconds,
            "optimizer": self.settings()["optimizer"] or "none",
            "steps": self.trainer.global_step,
        }
        if integrator := self.model.integrator:
            metrics |= {
                "evaluations/forward": self.meter.forward,
                "evaluations/backward": self.meter.backward,
            }
            metrics |= {"backend": integrator.backend_used} if integrator.backend_used else {}
            if integrator.backend == "auto" and "torch" in integrator.paths:
                self.notes.append(f"The kernels were not used for every solve: {integrator.paths['torch']}.")
            if not integrator.paths:
                self.notes.append(
                    "The model never called its integrator, so solver and gradient had no effect."
                )
        return metrics

    def score(
        self,
        logbook: Logbook,
    ) -> Metrics:
        """Validate the final weights and test them, into the `logbook`. Returns the test under a finer solver."""
        is_validated = self.meter.validated == validated_state(self.trainer)
        if self.trainer.world_size > 1:  # Each rank has seen only its share, and some samples twice.
            counts, is_validated = internals.counters(self.trainer), False
            with quietly():
                self.trainer = self._trainer(self.callbacks, logbook.loggers, None)
            internals.set_counters(self.trainer, counts)
        parts = [part for part in ("val", "test") if self._has(part)]
        if not parts:
            return {}
        # The finer solver must meet the same random numbers, which training's own validation did not draw.
        if is_validated and parts[0] == "val" and (len(parts) > 1 or not self.model.integrator):
            del parts[0]
        scores: Metrics = {}
        for part in parts:
            with logbook.testing() if part == "test" else nullcontext():
                scores = self._evaluate(part)
                logbook.collect(self.trainer)
        if not scores or not self.model.integrator:
            return {}

        def named(found: Metrics) -> Metrics:
            return logbook.as_tested(found) if parts[-1] == "test" else found

        scores = named(scores)
        found = refined(
            self.model.integrator,
            scores,
            score=lambda: named(self._evaluate_unseen(parts[-1])),
            keys=[key for key in scores if not is_a_cost(key)],
            floor=None,
        )
        return {key: value for key, value in found.items() if key not in scores}

    def summary(self) -> Summary:
        """What the module's `run_summary` gives, if it has one."""
        if not hasattr(self.module, SUMMARY):
            return Summary({}, {}, {})
        seed_stream(self.training.seed, "summary")
        with torch.no_grad():
            return sorted_summary(getattr(self.module.to(self.training.device).eval(), SUMMARY)())

    def _has(self, part: str) -> bool:
        has_step = is_overridden("validation_step" if part == "val" else "test_step", self.module)
        has_loader = any(is_overridden(f"{part}_dataloader", owner) for owner in (self.data, self.module))
        return has_step and has_loader and self.options.batch_limits().get(part) != 0

    def _evaluate(self, part: str) -> Metrics:
        run = self.trainer.validate if part == "val" else self.trainer.test
        hooks = building_hooks(self.module)
        with self._running(), keeping_weights(self.module, hooks):
            each_loader = run(self.module, datamodule=self.data, verbose=False)
        return {key: value for scores in each_loader for key, value in scores.items()}

    def _evaluate_unseen(self, part: str) -> Metrics:
        """Without the user's callbacks and loggers, so that what the real test wrote stays as it is."""
        with tempfile.TemporaryDirectory(prefix="relode-") as scratch:
            self.trainer.callbacks = [KeepSigterm()]
            self.trainer.loggers = [_Scratch(Path(scratch))] if self.trainer.loggers else []
            internals.set_root_folder(self.trainer, Path(scratch))
            return self._evaluate(part)

    def _trainer(
        self, callbacks: list[Callback], loggers: list[Logger], rank: Rank | None, **more: Any
    ) -> Trainer:
        strategy = None
        if rank:
            finds_unused = self.options.strategy == "ddp_find_unused_parameters_true"
            strategy = StartedDDP(rank, find_unused_parameters=finds_unused)
            synchronises = self.batch_norm.is_needed and self.batch_norm.is_possible
            more |= {"sync_batchnorm": synchronises} | self.options.given("use_distributed_sampler")
        return make_trainer(
            self.options,
            device=self.training.device,
            folder=self.io.run,
            # Any Checkpoint keeps Lightning's own away.
            callbacks=callbacks if _any(callbacks, Checkpoint) else [*callbacks, Checkpoint()],
            loggers=loggers,
            checkpoint_io=self.io,
            strategy=strategy,
            **more,
        )

    def _resumed_path(self) -> Path | None:
        return self.io.run / LAST if self.io.saved else None

    @contextmanager
    def _running(self) -> Iterator[None]:
        """Lightning's sampler for several ranks takes its seed from the environment."""
        before = os.environ.get(SAMPLER_SEED)
        os.environ[SAMPLER_SEED] = str(derived_seed(self.training.seed))
        try:
            with quietly(), seeded_setup(self.setups), explaining_dtypes():
                yield
        finally:
            os.environ.pop(SAMPLER_SEED, None)
            os.environ.update({} if before is None else {SAMPLER_SEED: before})

    def _why_stopped(self) -> list[str]:
        trainer = self.trainer
        if not trainer.should_stop or self.options.fast_dev_run:
            return []
        cause = "the module or a callback"
        for callback in trainer.callbacks:
            if isinstance(callback, EarlyStopping) and callback.stopping_reason.value:
                cause = f"EarlyStopping on {callback.monitor}"
            elif isinstance(callback, Timer) and (callback.time_remaining() or 0) <= 0:
                cause = "trainer.max_time"
        return [f"Training was ended by {cause}, after {trainer.global_step} steps."]


def _any(callbacks: list[Callback], kind: type) -> bool:
    return any(isinstance(callback, kind) for callback in callbacks)


class _Scratch(DummyLogger):
    """Takes anything and keeps nothing, but has a folder for a module that asks for one."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.folder = str(folder)

    @property
    def save_dir(self) -> str:
        return self.folder

    log_dir = save_dir


class _FirstBatch(Callback):
    class Caught(Exception):
        pass

    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, batch_idx: int) -> None:
        self.batch = batch
        module.on_train_batch_start(batch, batch_idx)
        raise self.Caught
