"""From the group `optimizer` to PyTorch's optimiser and scheduler."""

import math
from typing import Any

import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler, OneCycleLR

from relode.keys import Flat
from relode.optim.options import OptimizerOptions
from relode.targets import build

# The keys of a user's scheduler that say when Lightning steps it. The others are its arguments.
SCHEDULING = ("interval", "frequency", "monitor")
SCHEDULED = ("adam", "sgd")  # the optimisers that have `optimizer.schedule`


def first_order(
    kind: str, options: OptimizerOptions, weights: list[nn.Parameter], lr: float
) -> torch.optim.Optimizer:
    """A user's class, SGD, or Adam."""
    if options.custom:
        return build("optimizer", options.custom, torch.optim.Optimizer, weights)
    if kind == "sgd":
        return torch.optim.SGD(weights, lr, options.momentum)
    return torch.optim.Adam(weights, lr, fused=all(weight.is_floating_point() for weight in weights))


def own_scheduler(options: OptimizerOptions, optimizer: torch.optim.Optimizer) -> LRScheduler | None:
    if not options.scheduler:
        return None
    arguments = {key: value for key, value in options.scheduler.items() if key not in SCHEDULING}
    return build("scheduler", arguments, LRScheduler, optimizer)


def for_lightning(
    optimizer: torch.optim.Optimizer, scheduler: LRScheduler | None, options: OptimizerOptions, monitor: str
) -> Any:
    """What `configure_optimizers` returns. `monitor` is the default for a scheduler that watches a score."""
    if scheduler is None:
        return optimizer
    when = {"interval": "step" if isinstance(scheduler, OneCycleLR) else "epoch", "monitor": monitor}
    when |= {key: value for key, value in (options.scheduler or {}).items() if key in SCHEDULING}
    return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, **when}}


def follows_cosine(kind: str, options: OptimizerOptions) -> bool:
    return kind in SCHEDULED and options.schedule == "cosine" and not options.scheduler


def cosine_rate(lr: float, step: float, steps: float) -> float:
    """A function of the step alone, so that a resumed run can stretch it to a new number of `steps`."""
    return lr * math.cos(math.pi / 2 * step / max(steps, 1)) ** 2


def optimizer_settings(kind: str, options: OptimizerOptions, lr: float) -> Flat:
    used: Flat = {"optimizer": kind, "optimizer.lr": None if kind == "gauss_newton" else lr}
    if kind in SCHEDULED and not options.scheduler:
        used["optimizer.schedule"] = options.schedule
    return used
