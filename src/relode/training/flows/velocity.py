"""A flow's velocity f(t, z), with the trace of its Jacobian ∂f/∂z."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from relode.errors import InputError, suggest

# Each activation, and its slope from its argument and its value. ReLU's slope jumps, so its trace has no gradient.
ACTIVATIONS: dict[str, tuple[Callable[[Tensor], Tensor], Callable[[Tensor, Tensor], Tensor]]] = {
    "sin": (torch.sin, lambda argument, value: argument.cos()),
    "tanh": (torch.tanh, lambda argument, value: 1 - value * value),
    "softplus": (nn.functional.softplus, lambda argument, value: argument.sigmoid()),
}
# The deviation of the first layer's arguments on whitened points: its units bend several times across the data.
FIRST_SPREAD = 2.0


class Velocity(nn.Module):
    """A dense network whose biases are linear in t, from 0 to 1. It starts as zero."""

    def __init__(self, dimensions: int, hidden: Sequence[int], activation: str) -> None:
        super().__init__()
        if activation not in ACTIVATIONS:
            raise InputError(
                f"A flow cannot have the activation '{activation}'. {suggest(activation, ACTIVATIONS)}"
            )
        if not hidden:
            raise InputError("A flow needs a hidden layer. Without one, it is a Gaussian.")
        self.activate, self.slope = ACTIVATIONS[activation]
        self.layers = nn.ModuleList(nn.Linear(*sizes) for sizes in pairwise([dimensions, *hidden]))
        self.drifts = nn.ParameterList(
            torch.randn(width) / (1 + 2 * depth) for depth, width in enumerate(hidden)
        )
        self.output = nn.Linear(hidden[-1], dimensions)
        first, *later = self.hidden_layers()
        nn.init.normal_(first.weight, std=FIRST_SPREAD / dimensions**0.5)
        nn.init.normal_(first.bias, std=FIRST_SPREAD / 2**0.5)
        for layer in later:
            nn.init.xavier_uniform_(layer.weight)
        nn.init.zeros_(self.output.weight)
        nn.init.zeros_(self.output.bias)

    def hidden_layers(self) -> list[nn.Linear]:
        return list(self.layers)  # type: ignore[arg-type]

    def forward(self, t: Tensor, z: Tensor) -> Tensor:
        return self._with_slopes(t, z)[0]

    def with_trace(self, t: Tensor, z: Tensor, probe: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """f, and the trace (n,). With a `probe` ε of the shape of z, Hutchinson's estimate εᵀ(∂f/∂z)ε stands for it.

        The Jacobian is the product of the layers' weights and of the diagonal matrices of the activations' slopes.
        """
        velocity, slopes = self._with_slopes(t, z)
        weights, last = [layer.weight for layer in self.hidden_layers()], self.output.weight
        if probe is None and len(weights) == 2:
            # tr(W₃D₂W₂D₁W₁) = d₂ᵀ(W₂ ∘ (W₁W₃)ᵀ)d₁, which costs one layer's work in any number of dimensions.
            coupling = weights[1] * (weights[0] @ last).T
            return velocity, (slopes[1] * nn.functional.linear(slopes[0], coupling)).sum(1)
        # The exact trace is the sum over the unit vectors as probes.
        probes = torch.eye(z.shape[1], dtype=z.dtype, device=z.device) if probe is None else probe[:, None]
        tangents = probes
        for weight, slope in zip(weights, slopes, strict=True):
            tangents = slope[:, None] * nn.functional.linear(tangents, weight)
        return velocity, (tangents * (probes @ last)).sum((1, 2))

    def _with_slopes(self, t: Tensor, z: Tensor) -> tuple[Tensor, list[Tensor]]:
        """f, and the slopes of each layer's activations."""
        centred, slopes = 2 * t - 1, []
        for layer, drift in zip(self.layers, self.drifts, strict=True):
            argument = layer(z) + centred * drift
            z = self.activate(argument)
            slopes.append(self.slope(argument, z))
        return self.output(z), slopes
