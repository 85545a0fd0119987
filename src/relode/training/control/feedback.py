"""A policy's network, from the time and the states in their own units to controls within their bounds."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from relode.equations.control import ControlProblem
from relode.training.control.bounds import Bounded


class Feedback(nn.Module):
    """A tanh network beside a linear gain, which goes on working far from the states that training saw.

    It starts at `bounded.centre`. Whoever knows the problem's sizes sets the states' `centre` and `scale`.
    """

    centre: Tensor
    scale: Tensor

    def __init__(self, problem: ControlProblem, hidden: Sequence[int]) -> None:
        super().__init__()
        sizes, controls = [len(problem.states) + 1, *hidden], len(problem.controls)
        self.horizon, self.bounded = problem.horizon, Bounded(problem)
        self.layers = nn.ModuleList(nn.Linear(*pair, dtype=torch.float64) for pair in pairwise(sizes))
        self.output = nn.Linear(sizes[-1], controls, dtype=torch.float64)
        self.gain = nn.Parameter(torch.zeros(controls, sizes[0], dtype=torch.float64))
        for weight in (layer.get_parameter("weight") for layer in self.layers):
            nn.init.xavier_uniform_(weight)
        nn.init.zeros_(self.output.weight)
        nn.init.zeros_(self.output.bias)
        self.register_buffer("centre", problem.central_start())
        self.register_buffer("scale", torch.ones_like(self.centre))

    def features(self, t: Tensor, states: Tensor) -> Tensor:
        """`t` is one time, or a column with one for each row. Over the horizon it becomes −2 to 2."""
        clock = (t * (4 / self.horizon) - 2).expand(states.shape[0], 1)
        return torch.cat([clock, (states - self.centre) / self.scale], 1)

    def forward(self, t: Tensor, states: Tensor) -> Tensor:
        values = features = self.features(t, states)
        for layer in self.layers:
            values = layer(values).tanh()
        return self.bounded(self.output(values) + nn.functional.linear(features, self.gain))
