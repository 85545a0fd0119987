"""A module's own schedulers, where they depend on the length of its training."""

import warnings
from typing import Any

from pytorch_lightning import Trainer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from relode.errors import InputError

LENGTHS = ("T_max", "total_steps", "total_iters")  # under which PyTorch's schedulers keep theirs


def check_lengths(trainer: Trainer) -> None:
    """Lightning gives -1 for a length that it does not know, and a cosine over that alternates."""
    for config in trainer.lr_scheduler_configs:
        for scheduler in getattr(config.scheduler, "_schedulers", [config.scheduler]):
            for name in (name for name in LENGTHS if getattr(scheduler, name, 0) < 0):
                raise InputError(
                    f"{type(scheduler).__name__} got {name}={getattr(scheduler, name)}, as the loader does not tell "
                    "its length. Set both trainer.max_steps and trainer.max_epochs, or trainer.limit_train_batches."
                )


def planned(trainer: Trainer) -> list[str]:
    """Before the first step: what tells each schedule from one that was made for another length."""
    return [str(config.scheduler.state_dict()) for config in trainer.lr_scheduler_configs]


def stretch(trainer: Trainer, saved: dict[str, Any]) -> None:
    """Before `saved` is restored: where the new length has changed a schedule, put that one's state into it."""
    configs, states = trainer.lr_scheduler_configs, saved["lr_schedulers"]
    plans = zip(configs, planned(trainer), saved["place"]["schedules"], strict=False)
    changed = [config.scheduler.optimizer for config, now, before in plans if now != before]
    for index, config in enumerate(configs):
        scheduler: Any = config.scheduler
        if scheduler.optimizer not in changed:
            continue
        if isinstance(scheduler, ReduceLROnPlateau) or "last_epoch" not in states[index]:
            raise InputError(
                f"The schedule was made for the run's first length, and {type(scheduler).__name__} cannot be "
                "stretched to another. Start a new run of the full length."
            )
        with warnings.catch_warnings(action="ignore"):  # that the optimiser has not stepped
            for _ in range(int(states[index]["last_epoch"])):
                scheduler.step()
        states[index] = scheduler.state_dict()
    for optimizer, state in zip(trainer.optimizers, saved["optimizer_states"], strict=False):
        if optimizer in changed:
            state["param_groups"] = optimizer.state_dict()["param_groups"]
