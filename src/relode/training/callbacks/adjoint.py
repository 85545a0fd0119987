"""Watching the adjoint's gradient while it trains."""

import math
from typing import Any

import torch
from pytorch_lightning import Callback

from relode.errors import SolveError
from relode.ode.integrator import Integrator
from relode.optim.objective import Objective, flatten, trainable


class AdjointMonitor(Callback):
    """Logs `adjoint_error` after the first step, and then after every `interval` more."""

    def __init__(self, interval: int) -> None:
        self.interval, self.last_step = interval, 0

    def on_train_batch_end(self, trainer: Any, module: Any, *_: Any) -> None:
        step, run = trainer.global_step, module.run
        if step != self.last_step and (step - 1) % self.interval == 0 and run.outcome.error is None:
            self.last_step, error = step, adjoint_error(run.stage.objective, module.task.model.integrator)
            for logger in trainer.loggers:
                logger.log_metrics({"step/gradient_error": error}, step)


def adjoint_error(objective: Objective, integrator: Integrator) -> float:
    """‖adjoint − direct‖ / ‖direct‖ at the current weights. Training goes on as if nothing had been measured."""
    gradients, buffers = [], [(buffer, buffer.clone()) for buffer in objective.buffers()]
    for mode in ("adjoint", "direct"):
        try:
            with integrator.using(gradient=mode), torch.random.fork_rng([]):
                found = torch.autograd.grad(objective.loss(), trainable(objective), materialize_grads=True)
        except SolveError:
            return math.inf
        finally:
            for buffer, before in buffers:  # such as a batch norm's running mean
                buffer.data.copy_(before)
        gradients.append(flatten(found))
    return ((gradients[0] - gradients[1]).norm() / gradients[1].norm()).item()
