"""What every run's Trainer has in common, whether it trains a task's stages or a user's LightningModule."""

import logging
import random
import signal
import threading
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.callbacks import ProgressBar
from pytorch_lightning.loggers import Logger
from pytorch_lightning.plugins import CheckpointIO
from pytorch_lightning.plugins.environments import LightningEnvironment
from pytorch_lightning.strategies import DDPStrategy
from pytorch_lightning.utilities.exceptions import MisconfigurationException

from relode.errors import InputError, RelodeError
from relode.optim.stages.sequence import derived_seed
from relode.training.options import TrainerOptions

# These arguments go to the Trainer as they are.
PASSED = (
    *("fast_dev_run", "overfit_batches", "limit_train_batches", "limit_val_batches", "limit_test_batches"),
    *("val_check_interval", "check_val_every_n_epoch", "num_sanity_val_steps"),
    *("reload_dataloaders_every_n_epochs", "accumulate_grad_batches"),
    *("gradient_clip_val", "gradient_clip_algorithm", "enable_model_summary"),
    *("deterministic", "benchmark", "detect_anomaly", "profiler"),
)
# By default a curve gets about so many points, and at least one in Lightning's usual 50 steps.
LOGGED_POINTS, LONGEST_LOG_GAP = 200, 50


def seed_all(*numbers: int) -> None:
    """A user's classes may draw from any of the three global generators."""
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(derived_seed(*numbers))


def usual_log_gap(steps: int) -> int:
    return min(max(-(-steps // LOGGED_POINTS), 1), LONGEST_LOG_GAP)


def make_trainer(
    options: TrainerOptions,
    *,
    device: str,
    folder: Path,
    callbacks: list[Callback],
    loggers: list[Logger],
    checkpoint_io: CheckpointIO,
    strategy: DDPStrategy | None,
    **defaults: Any,
) -> Trainer:
    """The `options` win over the `defaults`."""
    defaults = {"num_sanity_val_steps": 0, "enable_model_summary": False} | defaults
    trainer = Trainer(
        accelerator=device,
        devices=options.per_node if strategy else 1,
        num_nodes=options.nodes if strategy else 1,
        strategy=strategy or "auto",
        precision=options.precision_name,
        logger=loggers or False,
        callbacks=[KeepSigterm(), *callbacks],
        # A cluster's own environment would take over the signals.
        plugins=[checkpoint_io] if strategy else [checkpoint_io, LightningEnvironment()],
        enable_progress_bar=any(isinstance(callback, ProgressBar) for callback in callbacks),
        enable_autolog_hparams=False,
        default_root_dir=folder,
        inference_mode=False,
        **defaults | options.given(*PASSED),
    )
    if any(getattr(callback, "verbose", False) for callback in callbacks):
        logging.getLogger("lightning_fabric.utilities.rank_zero").setLevel(logging.INFO)
        logging.getLogger("pytorch_lightning.utilities.rank_zero").setLevel(logging.INFO)
    return trainer


def unwatched(callbacks: list[Callback], logged: Any) -> list[str]:
    """Notes on the callbacks whose `monitor` is not among the keys `logged`."""
    return [
        f"{type(callback).__name__} monitors {key}, which training never logged."
        for callback in callbacks
        if (key := getattr(callback, "monitor", None)) and key not in logged
    ]


@contextmanager
def quietly() -> Iterator[None]:
    """Lightning says only what the user asked it for, and its refusals become messages."""
    for package in ("pytorch_lightning", "lightning_fabric"):
        for name in (package, f"{package}.utilities.rank_zero"):
            logging.getLogger(name).setLevel(logging.ERROR)
    for name in ("callbacks", "profilers"):
        logging.getLogger(f"pytorch_lightning.{name}").setLevel(logging.INFO)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="pytorch_lightning|lightning_fabric")
            yield
    except (MisconfigurationException, RuntimeError, ValueError) as error:
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        if isinstance(error, RelodeError) or not frame.f_globals["__name__"].startswith("pytorch_lightning"):
            raise
        raise InputError(f"Lightning refuses these settings: {' '.join(str(error).split())}") from None


class KeepSigterm(Callback):
    """Puts back the handler that Lightning replaces: its own saves nothing, and puts ranks out of step."""

    def __init__(self) -> None:
        self.handler = signal.getsignal(signal.SIGTERM)

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, self.handler)

    on_sanity_check_start = on_validation_start = on_test_start = on_train_start
