"""Lawson's algorithm: a small largest error from a sequence of weighted least-squares fits."""

import math

import torch
from torch import nn

from relode.relu.algebra import layers_of, sequential
from relode.relu.measure import measure
from relode.relu.tents import UNIT
from relode.relu.width3 import Scaled


class Minimax:
    """Fit `net` to the points with `weights`, call `update`, repeat, and take `best`.

    Lawson's rule multiplies each weight by its point's |error|, which gathers the weight on the points
    where the error peaks. For a nonlinear model a round can make things worse, so the best net is kept.
    """

    def __init__(
        self, net: nn.Sequential, problem: Scaled, inputs: torch.Tensor, outputs: torch.Tensor
    ) -> None:
        self.net, self.problem, self.inputs, self.outputs = net, problem, inputs, outputs
        self.weights = torch.ones_like(outputs)  # (n, 1), with mean 1
        self.best, self.best_error = net, math.inf  # the error is in scaled units
        self._keep_if_best()

    @torch.no_grad()
    def update(self) -> None:
        """Keep the net if it is the best so far, and reweight the points."""
        self._keep_if_best()
        weights = self.weights * (self.net(self.inputs) - self.outputs).abs()
        if weights.mean() > 0:
            # A floor lets a point return to the fit when the error moves to it.
            self.weights = 0.99 * weights / weights.mean() + 0.01

    def _keep_if_best(self) -> None:
        """Judge by the true largest error, after the shift that makes it equal above and below."""
        found = measure(self.net, self.problem, UNIT)
        shift, error = (found.highest + found.lowest) / 2, (found.highest - found.lowest) / 2
        if error < self.best_error:
            *hidden, (weight, bias) = layers_of(self.net)
            self.best, self.best_error = sequential([*hidden, (weight, bias - shift)]), error


class WeightedSquares:
    """The mean of weights·(outputs − targets)², as a criterion for Gauss-Newton. All three are (n, 1)."""

    def __init__(self, weights: torch.Tensor) -> None:
        self.weights = weights

    def __call__(self, outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return (self.weights * (outputs - targets).square()).mean()

    def whitened(self, outputs: torch.Tensor, targets: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        roots = self.weights.sqrt()
        return roots[..., None], roots * (outputs - targets)
