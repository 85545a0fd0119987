"""The Taylor test: how the remainders of a loss's expansion fall along a line through the weights."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

# The loss at flat weights, in float64; not finite where it does not exist.
Loss = Callable[[Tensor], float]

STEPS = 2.0 ** -np.arange(1, 21)
EPSILON = torch.finfo(torch.float64).eps
# The order is fitted to this many of the smallest steps whose E₁ is this many times the round-off.
FITTED, CLEARANCE = 4, 50


class Taylor(NamedTuple):
    """E₀ = |L(θ + hv) − L(θ)| and E₁ = |L(θ + hv) − L(θ) − h·∇Lᵀv| at each h of `steps`."""

    steps: np.ndarray
    change: np.ndarray
    remainder: np.ndarray
    floor: float  # round-off may show in remainders below this

    @property
    def fitted(self) -> np.ndarray:
        """The indices of the smallest steps above the floor. Only there can a small error outweigh curvature."""
        usable = np.isfinite(self.remainder) & (self.remainder > self.floor)
        return np.flatnonzero(usable)[-FITTED:]

    @property
    def order(self) -> float:
        """The slope of log E₁ against log h: 2 for a right gradient, and 1 where an error shows."""
        if len(fitted := self.fitted) < 2:
            return math.nan
        return float(np.polyfit(np.log(self.steps[fitted]), np.log(self.remainder[fitted]), 1)[0])


class Line:
    """The loss along θ + h·v, against which any number of gradients can be held."""

    def __init__(self, loss: Loss, point: Tensor, direction: Tensor) -> None:
        self.direction, centre = direction, loss(point)
        self.changes = np.array([loss(point + step * direction) - centre for step in STEPS])
        # Over so short a stretch, third differences hold round-off alone, √20 times enlarged (Moré and Wild 2011).
        close = [loss(point + count * 2.0**-34 * direction) for count in range(1, 8)]
        noise = float(np.sqrt(np.mean(np.diff(close, 3) ** 2) / 20))
        self.floor = CLEARANCE * max(EPSILON * abs(centre), noise)

    def taylor(self, gradient: Tensor) -> Taylor:
        slope = float(gradient @ self.direction)
        return Taylor(STEPS, np.abs(self.changes), np.abs(self.changes - STEPS * slope), self.floor)


def scales(point: Tensor, sizes: list[int]) -> Tensor:
    """For each weight the root mean square of its tensor, or of all weights if the tensor is all but zero."""
    overall = point.square().mean().sqrt().item() or 1.0
    own = [part.square().mean().sqrt().item() for part in point.split(sizes)]
    return point.new_tensor([x if x > 1e-10 * overall else overall for x in own]).repeat_interleave(
        torch.tensor(sizes)
    )
