"""Watching the adjoint's gradient while it trains."""

import math

import torch

from relode.errors import SolveError
from relode.models.numerics import Numerics
from relode.optim.objective import Objective, flatten, trainable


def adjoint_error(objective: Objective, numerics: Numerics) -> float:
    """‖adjoint − direct‖ / ‖direct‖ at the current weights. Training goes on as if nothing had been measured."""
    gradients, buffers = [], [(buffer, buffer.clone()) for buffer in objective.buffers()]
    for mode in ("adjoint", "direct"):
        try:
            with numerics.using(gradient=mode), torch.random.fork_rng([]):
                found = torch.autograd.grad(objective.loss(), trainable(objective), materialize_grads=True)
        except SolveError:
            return math.inf
        finally:
            for buffer, before in buffers:  # such as a batch norm's running mean
                buffer.data.copy_(before)
        gradients.append(flatten(found))
    return ((gradients[0] - gradients[1]).norm() / gradients[1].norm()).item()
