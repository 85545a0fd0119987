"""The LightningModule. One `fit` runs all stages of a task, each with an optimiser of its own."""

import math
from collections.abc import Callable
from typing import Any

import torch
from pytorch_lightning import LightningModule
from torch import Tensor

from relode.errors import SolveError
from relode.models.checkpoints import describe
from relode.models.refinement import Metrics
from relode.ode.integrator import uncounted
from relode.optim.objective import Batch
from relode.optim.optimizers import for_lightning
from relode.optim.stages.sequence import StageSequence
from relode.optim.stages.stage_run import StageRun
from relode.training.lightning import seed_all
from relode.training.task import Predictions, Task, joined

# Results that the logger does not get: TensorBoard's alphabetical order would put them before the scores.
BOOKKEEPING = ("constant/", "evaluations/", "steps", "refined/agrees")


class TaskModule(LightningModule):
    """`model` and `objective` are those of the stage under way. `results` is filled in by the test loop."""

    def __init__(self, task: Task, sequence: StageSequence, config: dict[str, Any]) -> None:
        super().__init__()
        self.task, self.sequence, self.config = task, sequence, config
        self.results: Metrics = {}
        self._predictions: list[Predictions | None] = []
        self.own_keys = {"train/loss"}  # that it logs itself, unlike a user's callbacks
        self._counted = (0, 0)  # evaluations before this batch
        self.enter_stage()

    @property
    def run(self) -> StageRun:
        assert self.sequence.run is not None
        return self.sequence.run

    def enter_stage(self) -> None:
        self.model = self.task.current_model()
        self.objective = self.run.stage.objective if self.sequence.run else None

    def forward(self, *arguments: Any) -> Any:
        return self.task.current_model()(*arguments)

    def configure_optimizers(self) -> Any:
        run = self.run
        monitor = "val/loss" if self.task.validates and self.task.stage_count == 1 else "train/loss"
        return for_lightning(run.optimizer, run.scheduler, run.options.optimizer, monitor)

    def on_train_epoch_start(self) -> None:
        """A user's loader shuffles by the epoch's seed, so a resumed epoch is the same epoch."""
        if self.task.datamodule:
            seed_all(self.task.training.seed, self.current_epoch)

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> int | None:
        """A stage that ends within an epoch ends the epoch."""
        self._counted = self.evaluations()
        return -1 if self.run.is_over else None

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        self.run.stage.objective.use(self.task.scaled(batch))
        loss = self.run.evaluate(batch_idx)
        if loss.isfinite():
            self.log("train/loss", loss, prog_bar=True)
        # The loggers' axis: the steps taken once this one is over.
        self.log("step", float(self.global_step + 1))
        return loss

    def backward(self, loss: Tensor, *_: Any, **__: Any) -> None:
        self.run.backward(loss)

    def optimizer_step(
        self, epoch: int, batch_idx: int, optimizer: Any, optimizer_closure: Callable[[], Any] | None = None
    ) -> None:
        assert optimizer_closure is not None
        self.run.step(optimizer, optimizer_closure, self.sequence.step)
        self.sequence.step += 1

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        """What costs time is worked out only for the steps that are logged. A stage's last always is."""
        trainer: Any = self.trainer
        if self.run.is_over:
            trainer.log_every_n_steps = 1
        if self.global_step % trainer.log_every_n_steps and not trainer.should_stop:
            return
        logged: dict[str, float] = self.run.stage.watch() if self.run.stage.watch else {}
        if self.task.model.integrator:
            for way, now, before in zip(
                ("forward", "backward"), self.evaluations(), self._counted, strict=True
            ):
                logged[f"step/{way}_evaluations"] = now - before
        if self.task.stage_count > 1:
            logged["step/stage"] = len(self.sequence.finished)
        self.own_keys.update(logged)
        # No callback goes by these, and each call of `self.log` costs as much as a small model's step.
        for logger in self.loggers if logged else ():
            logger.log_metrics(logged, self.global_step)

    def validation_step(self, batch: Batch, batch_idx: int) -> Tensor | None:
        """Training goes on as if nothing had been measured: no evaluation is counted, and no random number used."""
        try:
            with uncounted(self.task.current_model().integrator), torch.random.fork_rng([]):
                self._predictions.append(predictions := self.task.predict(batch))
        except SolveError:
            self._predictions.append(None)
            return None
        return predictions[0]

    def on_validation_epoch_end(self) -> None:
        solved, has_failed = [x for x in self._predictions if x is not None], None in self._predictions
        self._predictions = []
        if has_failed:  # Then no earlier score may pass for the present one.
            earlier = [key for key in self.trainer.callback_metrics if key.startswith("val/")]
            found = dict.fromkeys([*earlier, "val/loss"], math.nan)
        else:
            found = self.task.evaluate("val", *joined(solved))
        self.own_keys.update(found)
        self.log_dict(found | {"step": float(self.sequence.step)})

    def test_step(self, batch: Batch, batch_idx: int) -> Tensor | None:
        """A task without test batches gets one empty batch, and is scored whole at the end."""
        if not batch:
            return None
        with uncounted(self.task.model.integrator):
            self._predictions.append(predictions := self.task.predict(batch))
        return predictions[0]

    def on_test_epoch_end(self) -> None:
        found: Metrics = {}
        if tested := [x for x in self._predictions if x is not None]:
            self.task.tested = joined(tested)
            found = self.task.evaluate("test", *self.task.tested)
        self.results = self.sequence.results(self.task.score)
        self.own_keys.update(found, self.results)
        for key, value in (found | self.results | {"step": self.sequence.step}).items():
            if isinstance(value, int | float):
                self.log(key, float(value), logger=key == "step" or not key.startswith(BOOKKEEPING))

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """So that `relode.load` opens what a ModelCheckpoint writes."""
        checkpoint |= describe(self.task.current_model(), self.config)

    def evaluations(self) -> tuple[int, int]:
        integrator = self.task.model.integrator
        return (
            (integrator.stats.forward_evaluations, integrator.stats.backward_evaluations)
            if integrator
            else (0, 0)
        )
