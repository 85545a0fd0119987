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
from relode.ode.eager.stepping import resume
from relode.ode.problem import Scheme


class Checkpoint(NamedTuple):
    step: int
    state: Tensor
    slope: Tensor | None  # that the step carries over
    random: Random  # a field with dropout must draw the same numbers again


class Checkpoints:
    """Is shown every step. It need not know their number: whenever it holds too many, it drops every other one."""

    def __init__(self, random: Random) -> None:
        self.kept: list[Checkpoint] = []
        self.stride, self.random = 1, random

    def __call__(self, step: int, state: Tensor, slope: Tensor | None) -> None:
        if step == 0:
            self.kept, self.stride = [Checkpoint(0, state, None, self.random)], 1
        elif step % self.stride == 0:
            random, last = random_state(state.device), self.kept[-1].random
            self.kept.append(
                Checkpoint(step, state, slope, last if same_random_state(random, last) else random)
            )
            if len(self.kept) > self.stride + 1:
                self.kept, self.stride = self.kept[::2], 2 * self.stride

    def backward(self, scheme: Scheme, captured: Captured, final: Tensor, cotangents: Tensor) -> list[Tensor]:
        """The gradients for y0 and the weights, given the `final` state."""
        grid, last, weights = scheme.grid, len(scheme.grid), captured.weights
        totals = [torch.zeros_like(weight) for weight in weights]
        adjoints = [
            torch.zeros_like(final)
        ]  # of what the next section starts from: a state, and perhaps a slope
        for first, state, slope, random in reversed(self.kept):
            own = np.flatnonzero((grid.outputs > first) & (grid.outputs <= last))
            places = None if grid.places is None else np.append(grid.places[own], 1)
            section = scheme.section(first, last, np.append(grid.outputs[own], last), places)
            starts = [each.detach().requires_grad_() for each in (state, slope) if each is not None]
            set_random_state(random, state.device)
            with torch.enable_grad(), captured.precision():
                states, slopes = resume(section, starts[0], None if slope is None else starts[1])
                reached = torch.cat([states, slopes[-1][None]]) if len(adjoints) > 1 else states
            check_repeated(states[-1], final, "checkpoint")
            seeds = torch.cat([cotangents[torch.from_numpy(own)], torch.stack(adjoints)])
            found = pull_back(reached, [*weights, *starts], seeds)
            totals, adjoints = list(map(torch.add, totals, found)), found[len(weights) :]
            last, final = first, state
            del states, slopes, reached  # and their graph, before the next section's is made
        return [adjoints[0] + cotangents[0], *totals]
