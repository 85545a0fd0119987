"""Pólya's algorithm: a small largest error from fits of ever higher powers of the error."""

import math

from torch import Tensor, nn

from relode.relu.algebra import layers_of, sequential
from relode.relu.measure import measure
from relode.relu.tents import UNIT
from relode.relu.width3 import Scaled

POWERS = (4, 8, 16, 32, 64, 128)


class Power:
    """The mean of |error|ᵖ, in units of `scale`, as a criterion for Gauss-Newton. Tensors are (n, 1).

    Past `scale` it goes on as the parabola of the same slope and curvature, so that a bad step cannot overflow.
    """

    def __init__(self, power: int, scale: float) -> None:
        self.power, self.scale = power, scale

    def __call__(self, outputs: Tensor, targets: Tensor) -> Tensor:
        power, (within, beyond) = self.power, self._split(outputs - targets)
        return self.scale**2 * (2 / power * within**power + 2 * beyond + (power - 1) * beyond**2).mean()

    def whitened(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        power, (within, beyond) = self.power, self._split(errors := outputs - targets)
        root = math.sqrt(power - 1)
        sizes = within ** (power / 2) / root + root * beyond
        return root * within[..., None] ** (power / 2 - 1), self.scale * errors.sign() * sizes

    def _split(self, errors: Tensor) -> tuple[Tensor, Tensor]:
        sizes = errors.abs() / self.scale
        within = sizes.clamp(max=1)
        return within, sizes - within


def centred(net: nn.Sequential, problem: Scaled) -> tuple[float, nn.Sequential]:
    """The true largest error, in scaled units, of a copy that is shifted to err equally above and below."""
    found, (*hidden, (weight, bias)) = measure(net, problem, UNIT), layers_of(net)
    shift = (found.highest + found.lowest) / 2
    return found.highest - shift, sequential([*hidden, (weight, bias - shift)])
