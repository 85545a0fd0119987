"""What is measured of a state, where that is not just its leading components."""

import math
from types import ModuleType
from typing import Any

import numpy as np
import torch
from scipy.special import expit
from torch import Tensor, nn


class OutputMap(nn.Module):
    """y = x[:outputs] + feedthrough·u + weight1·softplus(weight0·(x, u) + bias0) + bias1, with so many `units`.

    For Gauss-Newton it also works on NumPy arrays, at any flat `weights`.
    """

    def __init__(self, width: int, inputs: int, outputs: int, units: int) -> None:
        super().__init__()
        self.outputs, self.units = outputs, units
        self.feedthrough = nn.Parameter(torch.zeros(outputs, inputs))
        if units:
            self.weight0 = nn.Parameter(torch.zeros(units, width + inputs))
            self.bias0 = nn.Parameter(torch.zeros(units))
            self.weight1 = nn.Parameter(torch.zeros(outputs, units))
            self.bias1 = nn.Parameter(torch.zeros(outputs))
        self._shapes = [tuple(weight.shape) for weight in self.parameters()]

    def forward(self, x: Tensor, u: Tensor) -> Tensor:
        return self._apply_weights(torch, x, u, list(self.parameters()))

    def values(self, x: np.ndarray, u: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return self._apply_weights(np, x, u, self._parted(weights))

    def derivatives(
        self, x: np.ndarray, u: np.ndarray, weights: np.ndarray
    ) -> tuple[np.ndarray | None, np.ndarray]:
        """(…, outputs, width) by the state, or None without units; and (…, outputs, weights) by the weights."""
        layers, identity = self._parted(weights)[1:], np.eye(self.outputs)

        def outer(left: np.ndarray, right: np.ndarray) -> np.ndarray:
            products = left[..., None] * right[..., None, None, :]
            return products.reshape(*x.shape[:-1], self.outputs, left.shape[-1] * right.shape[-1])

        if not layers:
            return None, outer(identity, u)
        (weight0, bias0, weight1, _), points = layers, np.concatenate([x, u], -1)
        sums = points @ weight0.T + bias0
        by_sums = weight1 * expit(sums)[..., None, :]
        by_state = by_sums @ weight0[:, : x.shape[-1]]
        by_state[..., : self.outputs] += identity
        by_weights = [
            outer(identity, u),
            outer(by_sums, points),
            by_sums,
            outer(identity, _softplus(np, sums)),
            np.broadcast_to(identity, (*x.shape[:-1], *identity.shape)),
        ]
        return by_state, np.concatenate(by_weights, -1)

    def _apply_weights(self, library: ModuleType, x: Any, u: Any, weights: list[Any]) -> Any:
        feedthrough, *layers = weights
        y = x[..., : self.outputs] + u @ feedthrough.T if u.shape[-1] else x[..., : self.outputs]
        if not layers:
            return y
        weight0, bias0, weight1, bias1 = layers
        sums = (library.concatenate([x, u], axis=-1) if u.shape[-1] else x) @ weight0.T + bias0
        return y + _softplus(library, sums) @ weight1.T + bias1

    def _parted(self, flat: np.ndarray) -> list[np.ndarray]:
        parts = np.split(flat, np.cumsum([math.prod(shape) for shape in self._shapes[:-1]], dtype=int))
        return [part.reshape(shape) for part, shape in zip(parts, self._shapes, strict=True)]


def _softplus(library: ModuleType, x: Any) -> Any:
    """Of operations that ONNX Runtime has in float64 too."""
    return (x + abs(x)) / 2 + library.log(1 + library.exp(-abs(x)))
