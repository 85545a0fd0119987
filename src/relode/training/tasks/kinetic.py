"""A ResNet's objective with a cost on the speed of its paths, which straightens them."""

from typing import Any

import torch
from torch import Tensor

from relode.optim.fit import Fit


class KineticFit(Fit):
    """Adds `kinetic` times the mean of ½∫‖Y′‖² dt. Gauss-Newton has no rows for that."""

    def __init__(self, *arguments: Any, kinetic: float, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.kinetic = kinetic

    def mean_loss(self, inputs: Tensor, targets: Tensor) -> Tensor:
        energies: list[Tensor] = []
        outputs = self.network(inputs, energies)
        return self.criterion(outputs, targets) + self.kinetic * torch.stack(energies).sum(0).mean()


@torch.no_grad()
def mean_energy(network: Any, batches: list[Tensor]) -> float:
    """Of all samples in these batches of scaled inputs."""
    energies: list[Tensor] = []
    for inputs in batches:
        network(inputs, energies)
    return torch.cat(energies).sum().item() / sum(map(len, batches))
