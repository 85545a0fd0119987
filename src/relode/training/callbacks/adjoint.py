"""Watching the adjoint's gradient while it trains."""

import math
from collections.abc import Callable
from typing import Any

import torch
from pytorch_lightning import Callback

from relode.errors import SolveError
from relode.ode.integrator import Integrator
from relode.optim.objective import Objective, flatten, trainable
from relode.timing import off_the_clock
from relode.training.snapshot import Snapshot

# The losses of a module's training step on a batch with its index, and the integrator that they use.
Losses = Callable[[Any, Any, int], tuple[list[Objective], Integrator]]


class AdjointMonitor(Callback):
    """Logs `adjoint_error` after the first step, and then after every `interval` more."""

    def __init__(self, interval: int, losses: Losses) -> None:
        self.interval, self.losses = interval, losses

    def on_train_batch_start(self, trainer: Any, *_: Any) -> None:
        self.first_step = trainer.global_step  # Several optimisers take several steps on one batch.

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if all(step % self.interval for step in range(self.first_step, trainer.global_step)):
            return
        with off_the_clock():
            objectives, integrator = self.losses(module, batch, batch_idx)
            errors = [adjoint_error(objective, integrator) for objective in objectives]
        for logger in trainer.loggers if errors else []:
            logger.log_metrics({"step/gradient_error": max(errors)}, trainer.global_step)


def stage_losses(module: Any, batch: Any, index: int) -> tuple[list[Objective], Integrator]:
    run = module.run
    return [run.stage.objective] if run.outcome.error is None else [], module.task.model.integrator


def adjoint_error(objective: Objective, integrator: Integrator) -> float:
    """‖adjoint − direct‖ / ‖direct‖ at the current weights. Training goes on as if nothing had been measured."""
    gradients, before = [], Snapshot(objective)
    for mode in ("adjoint", "direct"):
        try:
            with integrator.using(gradient=mode):
                found = torch.autograd.grad(objective.loss(), trainable(objective), materialize_grads=True)
        except SolveError:
            return math.inf
        finally:
            before.restore()
        gradients.append(flatten(found))
    error, size = (gradients[0] - gradients[1]).norm().item(), gradients[1].norm().item()
    return error / size if size else error and math.inf
