"""The optimisers of a user's module, and the length of its training."""

import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.utilities.model_helpers import is_overridden
from torch.optim import LBFGS, Optimizer

from relode.errors import InputError
from relode.keys import Flat
from relode.optim.objective import trainable
from relode.optim.optimizers import (
    cosine_rate,
    first_order,
    follows_cosine,
    for_lightning,
    optimizer_settings,
    own_scheduler,
)
from relode.optim.options import LEAST_EPOCHS, LEAST_STEPS, OWN_RATE, OptimizerOptions
from relode.training.internals import counters, set_max_epochs, set_max_steps, training_batches
from relode.training.options import TrainerOptions
from relode.training.plain.schedules import check_lengths

UNKNOWN_LENGTH = (
    "The training loader does not tell its length, so the rate can follow only whole epochs. If it is endless, set "
    "trainer.max_steps."
)


class Defaults(NamedTuple):
    """Where the run's settings are null. Without `epochs`, the length follows the loader."""

    epochs: int | None = None
    lr: float = OWN_RATE


class Optimizers(Callback):
    """Stands in for `configure_optimizers`, since the default length must be known before a scheduler is made.

    It gives the module's own optimisers, or else that of the `options`, whose cosine schedule it then follows.
    """

    def __init__(
        self, module: LightningModule, options: OptimizerOptions, trainer: TrainerOptions, defaults: Defaults
    ) -> None:
        self.options, self.limits, self.defaults = options, trainer, defaults
        self.own = module.configure_optimizers if is_overridden("configure_optimizers", module) else None
        self.kind = "adam" if options.kind == "auto" else options.kind
        self.lr = options.lr or (1.0 if self.kind == "lbfgs" else defaults.lr)
        self.made: list[Optimizer] = []
        self.length: Flat = {}  # the default, if that applies
        self.notes: list[str] = []

    def on_fit_start(self, trainer: Trainer, module: Any) -> None:
        self.made = list(trainer.optimizers)
        check_lengths(trainer)

    def settings(self) -> Flat:
        """The module's own optimisers go by the names of their classes."""
        if not self.own:
            return optimizer_settings(self.kind, self.options, self.lr)
        rates = [float(optimizer.defaults["lr"]) for optimizer in self.made if optimizer.defaults.get("lr")]
        return {
            "optimizer": "+".join(type(optimizer).__name__ for optimizer in self.made) or None,
            "optimizer.lr": rates[0] if len(rates) == 1 else rates or None,
        }

    def configure(self, module: LightningModule) -> Any:
        trainer = module.trainer
        if not (self.limits.given("max_steps", "max_epochs") or self.limits.fast_dev_run):
            self._choose_length(trainer)
        elif trainer.max_steps < 0 and training_batches(trainer) == math.inf and trainer.is_global_zero:
            print(UNKNOWN_LENGTH, file=sys.stderr)
        if self.own:
            with self._telling_epochs(trainer):
                return self.own()
        if not (weights := trainable(module)):
            raise InputError("The model has no trainable parameters. Declare some as nn.Parameter.")
        if self.kind == "lbfgs":
            return LBFGS(weights, self.lr, line_search_fn="strong_wolfe")
        optimizer = first_order(self.kind, self.options, weights, self.lr)
        return for_lightning(optimizer, own_scheduler(self.options, optimizer), self.options, "val/loss")

    def on_train_batch_start(self, trainer: Any, module: Any, *_: Any) -> None:
        if self.own or not follows_cosine(self.kind, self.options):
            return
        step, steps = counters(trainer).stepped_batches, trainer.estimated_stepping_batches
        if steps < 0:  # The loader does not tell its length.
            step, steps = trainer.current_epoch, trainer.max_epochs
        trainer.optimizers[0].param_groups[0]["lr"] = cosine_rate(self.lr, step, steps)

    def _choose_length(self, trainer: Trainer) -> None:
        """The Trainer was made with `LEAST_EPOCHS`."""
        least_steps = max(0 if self.defaults.epochs else LEAST_STEPS, self.limits.min_steps or 0)
        if training_batches(trainer) == math.inf:
            set_max_steps(trainer, least_steps)
            set_max_epochs(trainer, least_steps)  # which ends it if the loader has run dry
            self.length = {"trainer.max_steps": least_steps}
            self.notes.append(
                f"The training loader does not tell its length, so the default is {least_steps:,} steps. "
                "Set trainer.max_steps for another number."
            )
            return
        epochs = max(self.defaults.epochs or LEAST_EPOCHS, self.limits.min_epochs or 0)
        if (steps := trainer.estimated_stepping_batches) > 0:
            epochs = max(epochs, math.ceil(least_steps * LEAST_EPOCHS / steps))
        set_max_epochs(trainer, epochs)
        self.length = {"trainer.max_epochs": epochs}

    @contextmanager
    def _telling_epochs(self, trainer: Any) -> Iterator[None]:
        """Where steps limit the run, `max_epochs` is for a while the epochs that they take, or -1 if none can tell.

        It must not stay so, since a module may take fewer steps in an epoch than it has batches.
        """
        limit = trainer.max_epochs
        if trainer.max_steps >= 0 and self.limits.max_epochs is None:
            per_epoch = training_batches(trainer) / trainer.accumulate_grad_batches
            is_known = 0 < per_epoch < math.inf
            set_max_epochs(trainer, math.ceil(trainer.max_steps / math.ceil(per_epoch)) if is_known else -1)
        try:
            yield
        finally:
            set_max_epochs(trainer, limit)
