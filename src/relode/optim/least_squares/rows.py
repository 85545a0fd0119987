"""Rows of a network's Jacobian, one for each sample, by backward substitution through its layers."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

# From a cotangent of a layer's output to that of its input, and to each sample's own weight gradients (n, ·).
Pull = Callable[[Tensor], tuple[Tensor, list[Tensor]]]


@torch.no_grad()
def linearised(layer: nn.Module, inputs: Tensor) -> tuple[Tensor, Pull]:
    """The layer's outputs and its `Pull`. A layer may bring its own, as a method `linearised(inputs)`."""
    if hasattr(layer, "linearised"):
        return layer.linearised(inputs)  # type: ignore[operator]
    if type(layer) is nn.Sequential:
        return _chain(layer, inputs)
    outputs = layer(inputs)
    if type(layer) is nn.ReLU:
        return outputs, lambda cotangent: (cotangent * (inputs > 0), [])
    weights = {name: weight.detach() for name, weight in layer.named_parameters() if weight.requires_grad}
    if type(layer) is nn.Linear and list(weights) == ["weight", "bias"]:
        weight = weights["weight"]
        return outputs, lambda w: (w @ weight, [(w[:, :, None] * inputs[:, None]).flatten(1), w])

    def pull_one(sample: Tensor, cotangent: Tensor) -> tuple[Tensor, list[Tensor]]:
        _, pull, *_ = torch.func.vjp(
            lambda x, own: torch.func.functional_call(layer, own, x[None])[0], sample, weights
        )
        before, gradients = pull(cotangent)
        return before, [gradient.reshape(-1) for gradient in gradients.values()]

    return outputs, lambda cotangent: torch.vmap(pull_one)(inputs, cotangent)


def _chain(layers: nn.Sequential, values: Tensor) -> tuple[Tensor, Pull]:
    pulls = []
    for layer in layers:
        values, pull = linearised(layer, values)
        pulls.append(pull)

    def pull_all(cotangent: Tensor) -> tuple[Tensor, list[Tensor]]:
        gradients: list[Tensor] = []
        for pull in reversed(pulls):
            cotangent, own = pull(cotangent)
            gradients = own + gradients
        return cotangent, gradients

    return values, pull_all
