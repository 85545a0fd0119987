"""What an optimiser sees of a problem."""

from collections.abc import Iterable
from typing import Protocol

import torch
from torch import Tensor, nn

# Samples and their targets; empty for an objective that always takes all its data.
Batch = tuple[Tensor, ...]


class Linearisation(Protocol):
    """The model L + 2gᵀδ + δᵀHδ of the loss near the current weights, H being the Gauss-Newton matrix."""

    loss: float
    curvature: float  # a typical diagonal entry of H, the unit of the damping

    def step(self, damping: float) -> tuple[Tensor, float]:
        """δ = −(H + damping·I)⁻¹g over the trainable weights, flat, and the decrease that the model predicts.

        It may raise `torch.linalg.LinAlgError` or `SolveError`; the step is then tried with more damping.
        """
        ...


class Objective(nn.Module):
    """A loss as a function of this module's trainable parameters."""

    batches = 1  # in one pass over the data
    backend = "torch"  # unless its solves say otherwise
    suspect = "the field"  # the code of the user's in which a fault of the gradient may lie

    def batch(self, index: int) -> Batch:
        """A function of the index alone, so that a resumed run sees the same minibatches."""
        return ()

    def use(self, batch: Batch) -> None:
        """Make this batch the one that the loss is taken on."""

    def select(self, index: int) -> None:
        self.use(self.batch(index))

    def loss(self) -> Tensor:
        raise NotImplementedError

    def linearise(self) -> Linearisation:
        raise NotImplementedError


def trainable(module: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in module.parameters() if parameter.requires_grad]


def flatten(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().reshape(-1) for tensor in tensors])


def unflatten(flat: Tensor, like: Iterable[Tensor]) -> list[Tensor]:
    shapes = [tensor.shape for tensor in like]
    parts = flat.split([shape.numel() for shape in shapes])
    return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]


@torch.no_grad()
def assign(parameters: list[nn.Parameter], flat: Tensor) -> None:
    for parameter, values in zip(parameters, unflatten(flat, parameters), strict=True):
        parameter.copy_(values)
