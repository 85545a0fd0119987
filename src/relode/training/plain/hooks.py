"""The few methods of a user's module or data module that a run stands in for."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from pytorch_lightning import Callback, LightningDataModule, LightningModule, Trainer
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
from relode.training.internals import counters, set_max_epochs
from relode.training.lightning import seed_all
from relode.training.options import TrainerOptions

# Each has random numbers of its own, which follow from the run's seed.
STREAMS = ("setup", "fit", "validate", "test", "epoch")


def seed_stream(seed: int, stream: str, *numbers: int) -> None:
    seed_all(seed, STREAMS.index(stream), *numbers)


@contextmanager
def overriding(owner: Any, **methods: Any) -> Iterator[None]:
    """For a while, this one object has other methods."""
    before = {name: vars(owner)[name] for name in methods if name in vars(owner)}
    vars(owner).update(methods)
    try:
        yield
    finally:
        for name in methods:
            vars(owner).pop(name, None)
        vars(owner).update(before)


@contextmanager
def seeded_setup(seed: int, *owners: LightningModule | LightningDataModule | None) -> Iterator[None]:
    """Every `setup` draws the same numbers, on all ranks and for every stage, so a random split stays one split.

    What follows it differs by the stage, so a loader that generates its data gives the test other data.
    """
    with ExitStack() as stack:
        for owner in owners:
            if owner is not None:
                stack.enter_context(overriding(owner, setup=partial(_set_up, owner.setup, seed)))
        yield


def _set_up(setup: Callable[..., None], seed: int, stage: str) -> None:
    seed_stream(seed, "setup")
    setup(stage=stage)
    seed_stream(seed, stage if stage in STREAMS else "test")


class Optimizers(Callback):
    """Stands in for `configure_optimizers`, since the default length must be known before a scheduler is made.

    It gives the module's own optimisers, or else that of the `options`, whose cosine schedule it then follows.
    """

    def __init__(self, module: LightningModule, options: OptimizerOptions, trainer: TrainerOptions) -> None:
        self.options, self.limits = options, trainer
        self.own = module.configure_optimizers if is_overridden("configure_optimizers", module) else None
        self.kind = "adam" if options.kind == "auto" else options.kind
        self.lr = options.lr or (1.0 if self.kind == "lbfgs" else OWN_RATE)
        self.made: list[Optimizer] = []

    def on_fit_start(self, trainer: Trainer, module: Any) -> None:
        self.made = list(trainer.optimizers)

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
        if not (self.limits.given("max_steps", "max_epochs") or self.limits.fast_dev_run):
            self._lengthen(module.trainer)
        if self.own:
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

    def _lengthen(self, trainer: Trainer) -> None:
        """The Trainer was made with `LEAST_EPOCHS`."""
        epochs = max(LEAST_EPOCHS, self.limits.min_epochs or 0)
        if (steps := trainer.estimated_stepping_batches) > 0:
            least_steps = max(LEAST_STEPS, self.limits.min_steps or 0)
            epochs = max(epochs, math.ceil(least_steps * LEAST_EPOCHS / steps))
        set_max_epochs(trainer, epochs)
