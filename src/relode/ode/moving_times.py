"""Gradients for the times of a solve.

Let the times move by δ, and the time between two of them by the line δ(t) through their moves. On the unmoved clock
the state then obeys y′ = f(t + δ(t), y)·(1 + δ′). A Runge–Kutta step of this field is the moved step of f, so every
solver and gradient mode differentiates the times as it does any other input.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from relode.errors import InputError
from relode.ode.arguments import Times, controls_in
from relode.ode.drive import Drive
from relode.ode.problem import Problem
from relode.ode.step_time import spread


def movable(times: Times) -> Tensor | None:
    """`times` as a tensor, if any of them needs a derivative."""
    listed = times if isinstance(times, list | tuple) else [times]
    moving = [each for each in listed if isinstance(each, Tensor) and _is_differentiated(each)]
    if not moving or isinstance(times, Tensor):
        return moving[0] if moving else None
    return torch.stack(
        [torch.as_tensor(each, dtype=torch.float64, device=moving[0].device) for each in listed]
    )


def with_moving_times(problem: Problem, times: Tensor, points: np.ndarray, hold: str | None) -> Problem:
    obstacles = {
        "the field's weights have several nodes": controls_in(problem.field),
        "the inputs are cubic": hold == "cubic",
        "a time is repeated": not np.diff(points, axis=0).all(),
    }
    for obstacle in filter(obstacles.get, obstacles):
        raise InputError(
            f"solve has no gradient for times where {obstacle}. Detach them, or scale the field by a parameter."
        )
    moves = (times - times.detach()).reshape(points.shape).to(problem.y0)
    changes = moves.diff(dim=0)
    rates = changes / moves.new_tensor(np.diff(points, axis=0))
    terms = torch.stack([moves[:-1], rates, changes, torch.zeros_like(rates)], 1)
    drive = _Moves(terms.unflatten(1, (2, 2)).movedim(2, -1), problem.drive)
    return problem._replace(field=_Moved(problem.field), drive=drive)


def _is_differentiated(tensor: Tensor) -> bool:
    is_dual = torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None
    return is_dual or (tensor.requires_grad and torch.is_grad_enabled())


class _Moves(Drive):
    """Its two columns are δ and δ′. The field's own `inputs` come along."""

    def __init__(self, coefficients: Tensor, inputs: Drive | None) -> None:
        super().__init__(coefficients)
        self.inputs = inputs

    @property
    def trainable(self) -> list[Tensor]:
        return [self.coefficients, *(self.inputs.trainable if self.inputs else ())]

    def joined(self) -> Tensor:
        if self.inputs is None:
            return self.coefficients
        inputs = self.inputs.coefficients
        inputs = inputs.reshape(*inputs.shape[:2], -1, inputs.shape[-1])
        samples = max(inputs.shape[2], self.coefficients.shape[2])
        lines = nn.functional.pad(inputs, (0, 0, 0, 0, 0, 2 - inputs.shape[1]))
        return torch.cat([part.expand(-1, -1, samples, -1) for part in (self.coefficients, lines)], -1)

    def signals(self, interval: int, fraction: np.ndarray, state: Tensor) -> list[Tensor]:
        shape = () if self.coefficients.shape[2] == 1 else (-1, *[1] * (state.ndim - 1))
        start, rate, change, _ = (
            part.reshape(shape) for part in self.coefficients[interval].mT.flatten(0, 1)
        )
        inputs = self.inputs.signals(interval, fraction, state) if self.inputs else []
        return [start + spread(fraction, state) * change, rate, *inputs]


class _Moved(nn.Module):
    def __init__(self, field: Any) -> None:
        super().__init__()
        self.field, self.separable = field, getattr(field, "separable", False)

    def forward(self, t: Tensor, y: Tensor, move: Tensor, rate: Tensor, *inputs: Tensor) -> Tensor:
        slope = self.field(t + move, y, *inputs)
        return slope * (1 + rate) if isinstance(slope, Tensor) and slope.shape == y.shape else slope
