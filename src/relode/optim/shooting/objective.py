"""The loss of multiple shooting, and its Gauss-Newton model."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from relode.optim.objective import Objective, flatten, trainable
from relode.optim.shooting.schur import Bordered
from relode.optim.shooting.windows import Solving, Windows


class Decay(NamedTuple):
    """Σ rates·(θ − anchor)² over the field's weights. Those that are `physical` have units of their own."""

    rates: Tensor
    anchor: Tensor
    physical: Tensor


class StatePrior(NamedTuple):
    """‖root·s − offset‖² for the first state s of each track: `root` is (n, n), and `offsets` (tracks, n)."""

    root: Tensor
    offsets: Tensor


def _array(tensor: Tensor) -> np.ndarray:
    return tensor.numpy(force=True).astype(np.float64, copy=False)


class Shooting(Objective):
    """(Σ ‖outputs − data‖² + continuity·Σ ‖end of a window − start of the next‖² + prior) / cells + decay.

    The outputs are the leading components of the state. The unknowns are `starts`, then the field's weights.
    """

    def __init__(
        self,
        field: nn.Module,
        windows: Windows,
        starts: Tensor,
        how: Solving,
        continuity: float,
        decay: Decay | None = None,
        prior: StatePrior | None = None,
    ) -> None:
        super().__init__()
        self.starts, self.field = nn.Parameter(starts.detach().clone()), field
        self.windows, self.how, self.decay, self.prior = windows, how, decay, prior
        self.weights = trainable(field)
        self.links = starts.new_tensor(continuity**0.5 * windows.joined)[:, None]

    def loss(self) -> Tensor:
        misfit, ends = self.starts.new_zeros(()), []
        for batch in self.windows.batches:
            states = batch.solve(self.field, self.starts, self.how)
            misfit = misfit + batch.residuals(states).square().sum()
            ends.append(states[-1])
        return self._total(misfit, torch.cat(ends))

    @torch.no_grad()
    def linearise(self) -> Bordered:
        count, width = sum(map(torch.numel, self.weights)), self.starts.shape[1]
        system = Bordered(len(self.windows), width, count, self.windows.cells)
        misfit, ends, finals = self.starts.new_zeros(()), [], []
        for batch in self.windows.batches:
            states, jacobian, final = batch.differentiate(self.field, self.starts, self.how)
            residuals = batch.residuals(states)
            misfit += residuals.square().sum()
            jacobian = jacobian.mul_(batch.mask.transpose(0, 1)[..., None]).flatten(1, 2)
            system.add_misfit(batch.span, _array(jacobian), _array(residuals.transpose(0, 1).flatten(1)))
            ends.append(states[-1].clone())
            finals.append(final)
        end = torch.cat(ends)
        system.add_gaps(_array(self.links), _array(torch.cat(finals)[:-1]), _array(self._gaps(end)))
        if self.prior:
            system.add_prior(self.windows.leading, _array(self.prior.root), _array(self._surprise()))
        if self.decay:
            rates, anchor, physical = self.decay
            system.add_decay(_array(rates), _array(flatten(self.weights) - anchor), physical.cpu().numpy())
        return system.finished(self._total(misfit, end).item(), self.starts)

    def _gaps(self, ends: Tensor) -> Tensor:
        return self.links * (ends[:-1] - self.starts[1:])

    def _surprise(self) -> Tensor:
        assert self.prior is not None
        return self.starts[self.windows.leading] @ self.prior.root.T - self.prior.offsets

    def _total(self, misfit: Tensor, ends: Tensor) -> Tensor:
        total = misfit + self._gaps(ends).square().sum()
        total = (total + self._surprise().square().sum() if self.prior else total) / self.windows.cells
        if self.decay:
            offset = torch.cat([weight.reshape(-1) for weight in self.weights]) - self.decay.anchor
            total = total + self.decay.rates @ offset.square()
        return total
