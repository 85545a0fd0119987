"""Three ways to solve (JᵀJ + G + μI)δ = −g for the loss ‖r‖² + penalty, where g = Jᵀr + G(θ − θ₀)."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from relode.optim.penalty import Penalty

CG_ITERATIONS = 100
CG_TOLERANCE = 1e-2


def _factorised(matrix: Tensor, shift: float, vector: Tensor) -> Tensor:
    shifted = matrix.clone()
    shifted.diagonal().add_(shift)
    return torch.cholesky_solve(vector[:, None], torch.linalg.cholesky(shifted))[:, 0]


def _predicted(gradient: Tensor, change: Tensor, damping: float) -> float:
    return float(change @ (damping * change - gradient))


class Primal:
    """Factorises the weights' side. J and r come in blocks of rows, so any number of rows fits."""

    def __init__(self, loss: float, blocks: Iterable[tuple[Tensor, Tensor]], penalty: Penalty) -> None:
        self.loss, self.matrix, self.gradient = loss, penalty.matrix(), penalty.gradient()
        for jacobian, residuals in blocks:
            self.matrix.addmm_(jacobian.T, jacobian)
            self.gradient.addmv_(jacobian.T, residuals)
        self.curvature = self.matrix.diagonal().mean().item()

    def step(self, damping: float) -> tuple[Tensor, float]:
        change = -_factorised(self.matrix, damping, self.gradient)
        return change, _predicted(self.gradient, change, damping)


class Dual:
    """Factorises the residuals' side: δ = −D⁻¹(p + Jᵀ(I + J·D⁻¹Jᵀ)⁻¹(r − J·D⁻¹p)), D = G + μI, p = G(θ − θ₀)."""

    def __init__(self, loss: float, blocks: Iterable[tuple[Tensor, Tensor]], penalty: Penalty) -> None:
        self.loss, self.penalty, self.pull = loss, penalty, penalty.gradient()
        self.jacobian, self.residuals = (torch.cat(parts) for parts in zip(*blocks, strict=True))
        self.gradient = self.jacobian.T @ self.residuals + self.pull
        self.curvature = self.jacobian.norm().item() ** 2 / len(self.gradient)

    def step(self, damping: float) -> tuple[Tensor, float]:
        scaled = self.penalty.solve(self.jacobian, damping)
        multipliers = _factorised(scaled @ self.jacobian.T, 1.0, self.residuals - scaled @ self.pull)
        change = -self.penalty.solve(self.pull, damping) - multipliers @ scaled
        return change, _predicted(self.gradient, change, damping)


class Iterative:
    """Conjugate gradients, given Jᵀr and `product`, v ↦ JᵀJv. Stopping early only adds to the damping."""

    def __init__(
        self, loss: float, slope: Tensor, product: Callable[[Tensor], Tensor], penalty: Penalty
    ) -> None:
        self.loss, self.product, self.penalty = loss, product, penalty
        self.gradient = slope + penalty.gradient()
        # Hutchinson's estimate of the mean diagonal entry.
        signs = torch.randint(2, slope.shape, generator=torch.Generator().manual_seed(0)).to(slope) * 2 - 1
        self.curvature = (signs @ product(signs)).item() / len(slope)

    def step(self, damping: float) -> tuple[Tensor, float]:
        change, residual = torch.zeros_like(self.gradient), -self.gradient
        direction, size = residual, residual @ residual
        goal = CG_TOLERANCE**2 * size
        for _ in range(CG_ITERATIONS):
            if size <= goal:
                break
            image = self.product(direction) + self.penalty.times(direction) + damping * direction
            length = size / (direction @ image)
            change, residual = change + length * direction, residual - length * image
            before, size = size, residual @ residual
            direction = residual + size / before * direction
        return change, _predicted(self.gradient, change, damping)
