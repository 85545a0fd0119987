"""One step of Radau's method in PyTorch, for any field. Backpropagation runs through its Newton iterations."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from relode.errors import InputError
from relode.ode.methods import radau
from relode.ode.methods.radau import MOST_COUPLED, SLOW, SMALLEST_SIZE
from relode.ode.step_time import spread

# Each iteration makes one more order of derivatives exact for a linear field.
LEAST_ITERATIONS, MOST_ITERATIONS = 3, 12


def implicit_step(
    slope: Callable[[int, Tensor], Tensor], state: Tensor, size: np.ndarray
) -> tuple[Tensor, list[Tensor]]:
    """The step's end, its error divided by `size`, and the slope at the end. The error includes Newton's."""
    jacobian = _jacobian(slope, state)
    blocks, width = jacobian.shape[:2]
    sizes = spread(size, state).expand_as(state).reshape(blocks, width)
    matrix, weights = (state.new_tensor(x) for x in (radau.MATRIX, radau.ERROR))
    identity, moved = torch.eye(width).to(state), sizes[..., None] * jacobian
    newton = torch.eye(3 * width).to(state) - torch.kron(matrix[None], moved.contiguous())
    factors, pivots, _ = torch.linalg.lu_factor_ex(newton)
    flat, increments = state.reshape(blocks, width), state.new_zeros(blocks, 3, width)
    before, limits = math.inf, torch.finfo(state.dtype)
    for iteration in range(1, MOST_ITERATIONS + 1):
        points = (flat[:, None] + increments).unbind(1)
        slopes = [
            slope(stage, x.reshape(state.shape)).reshape(blocks, width) for stage, x in enumerate(points, 1)
        ]
        defect = sizes[:, None] * (matrix @ torch.stack(slopes, 1)) - increments
        correction = torch.linalg.lu_solve(factors, pivots, defect.reshape(blocks, -1, 1)).reshape(
            blocks, 3, width
        )
        increments = increments + correction
        with torch.no_grad():
            scale, left = flat.abs() + increments[:, 2].abs(), correction.abs().amax(1)
            changes = left / (scale + SMALLEST_SIZE * scale.amax(1, keepdim=True) + limits.tiny)
            # A sample that has failed does not stop the others.
            change = changes.nan_to_num(0, 0).max().item()
        rate, before = min(change / before, 1) if before else 0, change
        if iteration >= LEAST_ITERATIONS and (rate > SLOW or change * rate < limits.eps**radau.DIGITS):
            break
    first = slope(0, state)
    with torch.no_grad():
        right = (sizes * first.reshape(blocks, width) + weights @ increments)[..., None]
        estimate = torch.linalg.solve_ex(radau.EIGENVALUE * identity - moved, right)[0][..., 0]
        error = torch.where(sizes != 0, (estimate.abs() + rate * left) / sizes, 0)
    return (flat + increments[:, 2]).reshape(state.shape), [
        x.reshape(state.shape) for x in (error, slopes[2])
    ]


def _jacobian(slope: Callable[[int, Tensor], Tensor], state: Tensor) -> Tensor:
    """(blocks, width, width), in the smallest blocks that do not act on each other. Zero where autograd sees none."""
    with torch.inference_mode(False), torch.enable_grad():
        point = state.detach().clone().requires_grad_()
        value = slope(1, point)
        if not value.requires_grad:
            return state.new_zeros(state.numel(), 1, 1)

        def pulled(seed: Tensor) -> Tensor:
            found = torch.autograd.grad(value, point, seed.reshape(value.shape), True, materialize_grads=True)
            return found[0].reshape(seed.shape).nan_to_num(0, 0, 0)

        for width in sorted(
            {math.prod(state.shape[axis:]) for axis in (-1, 1, 0) if axis < state.ndim} or {1}
        ):
            if width > MOST_COUPLED:
                break
            blocks = state.numel() // width
            jacobian = torch.stack([pulled(row.expand(blocks, -1)) for row in torch.eye(width).to(state)], 1)
            if blocks == 1:
                return jacobian
            probe = torch.arange(1, state.numel() + 1).to(state).sin().reshape(blocks, 1, width)
            gap = (probe @ jacobian - pulled(probe)).abs()
            if (gap <= torch.finfo(state.dtype).eps ** 0.5 * (probe.abs() @ jacobian.abs())).all():
                return jacobian
    raise InputError(
        f"radau5 takes states in which at most {MOST_COUPLED:,} entries act on each other, and this one has the shape "
        f"{tuple(state.shape)}. Use an explicit solver, such as dopri5."
    )
