"""An algebra of ReLU nets that tracks ranges and errors: affine maps, carrying, composing, side by side."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import nn

from relode.errors import InputError

Layer = tuple[np.ndarray, np.ndarray]

# The slope of a function that has none, such as a fractal. Infinity would not do, since 0·∞ is not 0.
UNBOUNDED = 1e150


@dataclass(frozen=True, eq=False)
class Net:
    """Affine layers with ReLU between them, and what is proven about them in exact arithmetic.

    A net stands for an ideal function, such as x². Boxes hold one (lower, upper) row for each coordinate.
    """

    layers: tuple[Layer, ...]  # weight and bias, in float64
    domain: np.ndarray  # (inputs, 2): the box on which the rest holds
    range: np.ndarray  # (outputs, 2): a box around the values of the net and of the ideal function
    error: np.ndarray  # (outputs,): a bound on |net − ideal|
    slope: np.ndarray  # (outputs, inputs): a bound on |∂ideal/∂input|

    @property
    def depth(self) -> int:
        """The number of hidden layers."""
        return len(self.layers) - 1

    @property
    def width(self) -> int:
        """The number of units in the widest hidden layer."""
        return max((len(bias) for _, bias in self.layers[:-1]), default=0)

    def then(self, outer: "Net") -> "Net":
        """outer ∘ self. The two affine layers that meet become one, so the depths add."""
        slack = 1e-9 * np.abs(outer.domain).max(axis=1, keepdims=True)
        if ((self.range - outer.domain) * [-1, 1] > slack).any():
            raise InputError(
                f"Values in {self.range.tolist()} cannot enter a net that holds on {outer.domain.tolist()}. "
                "Build the outer net on the inner net's range."
            )
        (inner_weight, inner_bias), (weight, bias) = self.layers[-1], outer.layers[0]
        joint = (weight @ inner_weight, weight @ inner_bias + bias)
        return Net(
            (*self.layers[:-1], joint, *outer.layers[1:]),
            self.domain,
            outer.range,
            outer.error + outer.slope @ self.error,
            outer.slope @ self.slope,
        )

    def map(self, weight: ArrayLike, bias: ArrayLike = 0.0) -> "Net":
        """weight · self + bias, at the same depth."""
        return self.then(affine(self.range, weight, bias))

    def relu(self) -> "Net":
        """relu ∘ self, one layer deeper."""
        count = len(self.range)
        layers = (*self.layers, (np.eye(count), np.zeros(count)))
        return replace(self, layers=layers, range=np.maximum(self.range, 0.0))

    def knowing(self, **facts: ArrayLike) -> "Net":
        """The same layers with a `range`, `error` or `slope` that a theorem gives and the rules cannot."""
        fields = {name: np.full(getattr(self, name).shape, fact, float) for name, fact in facts.items()}
        return replace(self, layers=self.layers, **fields)

    def sequential(self, dtype: torch.dtype = torch.float64) -> nn.Sequential:
        """The plain PyTorch net, (n, inputs) -> (n, outputs)."""
        return sequential(self.layers, dtype)


def affine(domain: ArrayLike, weight: ArrayLike, bias: ArrayLike = 0.0) -> Net:
    """x ↦ weight · x + bias on a box, with no hidden layer."""
    box, matrix = np.array(domain, float, ndmin=2), np.array(weight, float, ndmin=2)
    offset = np.full(len(matrix), bias, float)
    image = np.maximum(matrix, 0) @ box + np.minimum(matrix, 0) @ box[:, ::-1] + offset[:, None]
    return Net(((matrix, offset),), box, image, np.zeros(len(matrix)), np.abs(matrix))


def carry(domain: ArrayLike, depth: int = 1) -> Net:
    """The identity on a box, through `depth` hidden layers: x = relu(x − lower) + lower."""
    box = np.array(domain, float, ndmin=2)
    identity, zero, lower = np.eye(len(box)), np.zeros(len(box)), box[:, 0]
    biases = [-lower, *[zero] * (depth - 1), lower] if depth else [zero]
    return Net(tuple((identity, bias) for bias in biases), box, box, zero, identity)


def beside(*nets: Net) -> Net:
    """(x, y, …) ↦ (f(x), g(y), …). The widths add, and shallower nets carry their results to the end."""
    depth = max(net.depth for net in nets)
    padded = [net if net.depth == depth else net.then(carry(net.range, depth - net.depth)) for net in nets]
    layers = tuple(
        (_block_diagonal([weight for weight, _ in level]), np.concatenate([bias for _, bias in level]))
        for level in zip(*(net.layers for net in padded), strict=True)
    )
    return Net(
        layers,
        np.concatenate([net.domain for net in nets]),
        np.concatenate([net.range for net in nets]),
        np.concatenate([net.error for net in nets]),
        _block_diagonal([net.slope for net in nets]),
    )


def _block_diagonal(blocks: list[np.ndarray]) -> np.ndarray:
    matrix = np.zeros((sum(block.shape[0] for block in blocks), sum(block.shape[1] for block in blocks)))
    row = column = 0
    for block in blocks:
        matrix[row : row + block.shape[0], column : column + block.shape[1]] = block
        row, column = row + block.shape[0], column + block.shape[1]
    return matrix


def sequential(layers: Iterable[Layer], dtype: torch.dtype = torch.float64) -> nn.Sequential:
    """Linear layers with these weights and ReLU between them. Torch's random state is left as it was."""
    if not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise InputError(f"A net cannot have the dtype {dtype!r}. Use torch.float64 or torch.float32.")
    modules: list[nn.Module] = []
    with torch.random.fork_rng(devices=[]):
        for weight, bias in layers:
            if not all((np.abs(array) <= torch.finfo(dtype).max).all() for array in (weight, bias)):
                raise InputError(f"The net's weights overflow {dtype}. Rescale the function or the interval.")
            linear = nn.Linear(weight.shape[1], weight.shape[0], device="cpu")
            linear.weight = nn.Parameter(torch.tensor(weight, dtype=dtype))
            linear.bias = nn.Parameter(torch.tensor(bias, dtype=dtype))
            modules += [linear, nn.ReLU()]
    return nn.Sequential(*modules[:-1])


def layers_of(net: nn.Sequential) -> list[Layer]:
    """Float64 copies of the weights of a plain net: the inverse of `sequential`."""
    linears = [module for module in list(net)[::2] if isinstance(module, nn.Linear)]
    if len(net) != 2 * len(linears) - 1 or not all(isinstance(gate, nn.ReLU) for gate in list(net)[1::2]):
        raise InputError("This is not a plain ReLU net. Give Linear layers with one ReLU between each two.")

    def array(tensor: torch.Tensor) -> np.ndarray:
        return tensor.detach().cpu().double().numpy().copy()

    return [
        (array(linear.weight), np.zeros(linear.out_features) if linear.bias is None else array(linear.bias))
        for linear in linears
    ]
