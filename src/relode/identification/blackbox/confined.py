"""A learnt field that is linear and stable far from its training data, where it knows nothing."""

import numpy as np
import torch
from torch import Tensor, nn

from relode.identification.linear_algebra import jacobians, stabilised

# The learnt field holds up to this share of each variable's training range beyond that range.
REACH = 0.75


def box(points: Tensor, margin: float) -> tuple[Tensor, Tensor]:
    low, high = points.amin(0), points.amax(0)
    return low - margin * (high - low), high + margin * (high - low)


class Confined(nn.Module):
    """f(c) + J·(z − c), where z = (x, u) and c is the nearest point to z of the box around the training `points`.

    J is the mean of f's Jacobian at those points, with its growing modes made to decay. So bounded inputs give
    bounded states, unless a mode neither grows nor decays, as a position's does.
    """

    low: Tensor
    high: Tensor
    matrix: Tensor

    def __init__(self, field: nn.Module, points: Tensor, width: int) -> None:
        super().__init__()
        self.field, self.width = field, width
        mean = stabilised(jacobians(field, points, width)[1].mean(0), 0, np.inf)
        for name, value in zip(
            ("low", "high", "matrix"), (*box(points, REACH), points.new_tensor(mean)), strict=True
        ):
            self.register_buffer(name, value)

    def forward(self, t: Tensor, x: Tensor, u: Tensor | None = None) -> Tensor:
        point = x if u is None else torch.cat([x, u], -1)
        nearest = torch.minimum(torch.maximum(point, self.low), self.high)
        driven = () if u is None else (nearest[..., self.width :],)
        return self.field(t, nearest[..., : self.width], *driven) + nn.functional.linear(
            point - nearest, self.matrix
        )
