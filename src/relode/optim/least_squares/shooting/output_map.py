"""What is measured of a state, where that is not just its leading components."""

import torch
from torch import Tensor, nn

from relode.optim.objective import unflatten


class OutputMap(nn.Module):
    """y = x[:outputs] + feedthrough·u + weight1·softplus(weight0·(x, u) + bias0) + bias1, with so many `units`.

    Its methods take all its weights as one flat tensor, if they are to be others than its own.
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

    def forward(self, x: Tensor, u: Tensor, weights: Tensor | None = None) -> Tensor:
        feedthrough, *layers = self._weights(weights)
        y = x[..., : self.outputs] + u @ feedthrough.T if u.shape[-1] else x[..., : self.outputs]
        if not layers:
            return y
        weight0, bias0, weight1, bias1 = layers
        sums = (torch.cat([x, u], -1) if u.shape[-1] else x) @ weight0.T + bias0
        return y + _softplus(sums) @ weight1.T + bias1

    @torch.no_grad()
    def derivatives(
        self, x: Tensor, u: Tensor, weights: Tensor | None = None
    ) -> tuple[Tensor | None, Tensor]:
        """(…, outputs, width) by the state, or None without units; and (…, outputs, weights) by the flat weights."""
        layers, identity = self._weights(weights)[1:], torch.eye(self.outputs).to(x)

        def by_matrix(argument: Tensor) -> Tensor:
            return (identity[:, :, None] * argument[..., None, None, :]).flatten(-2)

        if not layers:
            return None, by_matrix(u)
        (weight0, bias0, weight1, _), points = layers, torch.cat([x, u], -1)
        sums = points @ weight0.T + bias0
        by_sums = weight1 * sums.sigmoid()[..., None, :]
        by_state = by_sums @ weight0[:, : x.shape[-1]]
        by_state[..., : self.outputs] += identity
        by_weights = [
            by_matrix(u),
            (by_sums[..., None] * points[..., None, None, :]).flatten(-2),
            by_sums,
            by_matrix(_softplus(sums)),
            identity.expand(*x.shape[:-1], -1, -1),
        ]
        return by_state, torch.cat(by_weights, -1)

    def _weights(self, flat: Tensor | None) -> list[Tensor]:
        own: list[Tensor] = list(self.parameters())
        return own if flat is None else unflatten(flat, own)


def _softplus(x: Tensor) -> Tensor:
    """Of operations that ONNX Runtime has in float64 too."""
    size = x.abs()
    return (x + size) / 2 + torch.log(1 + torch.exp(-size))
