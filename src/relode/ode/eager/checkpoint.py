"""The exact discrete gradient in O(√steps) memory: keep every √steps-th state, and recompute between them."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from relode.ode.eager.captured import (
    Captured,
    Random,
    check_repeated,
    random_state,
    same_random_state,
    set_random_state,
)
from relode.ode.eager.products import pull_back
from relode.ode.eager.stepping import integrate
from relode.ode.problem import Scheme


class Checkpoint(NamedTuple):
    step: int
    state: Tensor
    random: Random  # a field with dropout must draw the same numbers again


class Checkpoints:
    """Is shown every step. It need not know their number: whenever it holds too many, it drops every other one."""

    def __init__(self, random: Random) -> None:
        self.kept: list[Checkpoint] = []
        self.stride, self.random = 1, random

    def __call__(self, step: int, state: Tensor) -> None:
        if step == 0:
            self.kept, self.stride = [Checkpoint(0, state, self.random)], 1
        elif step % self.stride == 0:
            random, last = random_state(state.device), self.kept[-1].random
            self.kept.append(Checkpoint(step, state, last if same_random_state(random, last) else random))
            if len(self.kept) > self.stride + 1:
                self.kept, self.stride = self.kept[::2], 2 * self.stride

    def backward(self, scheme: Scheme, captured: Captured, final: Tensor, cotangents: Tensor) -> list[Tensor]:
        """The gradients for y0 and the weights, given the `final` state."""
        grid, last, weights = scheme.grid, len(scheme.grid), captured.weights
        totals = [torch.zeros_like(weight) for weight in weights]
        adjoint = torch.zeros_like(final)  # of the state that the next section starts from
        for first, state, random in reversed(self.kept):
            within = np.flatnonzero((grid.outputs > first) & (grid.outputs <= last))
            places = None if grid.places is None else np.append(grid.places[within], 1)
            section = scheme.section(first, last, np.append(grid.outputs[within], last), places)
            start = state.detach().requires_grad_()
            set_random_state(random, state.device)
            with torch.enable_grad(), captured.precision():
                states = integrate(section, start)
            check_repeated(states[-1], final, "checkpoint")
            seeds = torch.cat([cotangents[torch.from_numpy(within)], adjoint[None]])
            *found, adjoint = pull_back(states, [*weights, start], seeds)
            totals, last, final = list(map(torch.add, totals, found)), first, state
            del states  # and their graph, before the next section's is made
        return [adjoint + cotangents[0], *totals]
