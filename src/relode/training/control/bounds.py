"""Controls of any size from numbers of about 1, within their bounds by construction."""

import math

import torch
from torch import Tensor, nn

from relode.equations.control import ControlProblem

# The width over which a control bends into its bound, as a share of its scale. The bend's tails are algebraic, so a
# control that lies on its bound still has a gradient.
BEND = 0.1


class Bounded(nn.Module):
    """u = centre + scale·v, smoothly clamped. Whoever knows the problem's sizes sets those two."""

    centre: Tensor
    scale: Tensor
    low: Tensor
    high: Tensor

    def __init__(self, problem: ControlProblem) -> None:
        super().__init__()
        self.register_buffer("centre", torch.tensor(problem.idle, dtype=torch.float64))
        self.register_buffer("scale", torch.ones_like(self.centre))
        self.register_buffer("low", self.centre.new_tensor(problem.low), persistent=False)
        self.register_buffer("high", self.centre.new_tensor(problem.high), persistent=False)
        self.is_bounded = any(map(math.isfinite, (*problem.low, *problem.high)))

    def forward(self, values: Tensor) -> Tensor:
        controls = self.centre + self.scale * values
        if not self.is_bounded:
            return controls
        bent = controls + self._overshoot(self.low, controls, -1) - self._overshoot(self.high, controls, 1)
        return torch.minimum(torch.maximum(bent, self.low), self.high)  # for the last digit

    def values_of(self, controls: Tensor) -> Tensor:
        """The inverse, but for the bends."""
        return (controls - self.centre) / self.scale

    def unsaturated(self, values: Tensor) -> Tensor:
        """Nearly the same controls, from values that are no further past a bound than its bend reaches."""
        return values.clamp(self.values_of(self.low) - 2 * BEND, self.values_of(self.high) + 2 * BEND)

    def _overshoot(self, bound: Tensor, controls: Tensor, side: int) -> Tensor:
        """About how far the controls are past the bound, or zero where there is none."""
        exists = bound.abs() < math.inf
        past = side * (controls - bound.where(exists, 0))
        return (past + (past * past + (BEND * self.scale) ** 2).sqrt()) * (exists.to(bound.dtype) / 2)
