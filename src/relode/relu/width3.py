"""Starts for training a net of width 3. They live in scaled coordinates, where `Scaled` poses the problem."""

from itertools import pairwise

import numpy as np
import torch
from torch import nn

from relode.relu.algebra import layers_of, sequential
from relode.relu.checks import Interval, checked_count, checked_interval
from relode.relu.measure import sample
from relode.relu.targets import Target, evaluate
from relode.relu.tents import UNIT, tent_sum

MAX_DEPTH = 16
CANDIDATES = 256


class Scaled:
    """A target with its interval and its values both mapped to [0, 1], so one recipe serves every target."""

    def __init__(self, target: Target, interval: Interval = UNIT) -> None:
        self.target, self.interval = target, checked_interval(interval)
        values = evaluate(target, sample(self.interval))
        self.offset, self.scale = float(values.min()), float(np.ptp(values)) or 1.0

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        lower, upper = self.interval
        points = np.clip(lower + (upper - lower) * inputs, lower, upper)
        return (evaluate(self.target, points) - self.offset) / self.scale

    def points(self, count: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Inputs and outputs, (count, 1) each: both ends, and a random point in each of equal cells."""
        cells = count - 2
        inside = (np.arange(cells) + torch.rand(cells, dtype=torch.float64).numpy()) / cells
        inputs = np.concatenate([[0], inside, [1]])[:, None]
        return torch.tensor(inputs), torch.tensor(self(inputs))

    def rescale(self, net: nn.Sequential) -> nn.Sequential:
        """The inverse of `unscale`, in float64."""
        layers, (lower, upper) = layers_of(net), self.interval
        weight, bias = layers[0]
        layers[0] = (weight * (upper - lower), bias + weight[:, 0] * lower)
        weight, bias = layers[-1]
        layers[-1] = (weight / self.scale, (bias - self.offset) / self.scale)
        return sequential(layers)

    def unscale(self, net: nn.Sequential, dtype: torch.dtype = torch.float64) -> nn.Sequential:
        """A copy of a plain net in the target's own units: the scaling is folded into its outer layers."""
        layers, (lower, upper) = layers_of(net), self.interval
        weight, bias = layers[0]
        layers[0] = (weight / (upper - lower), bias - weight[:, 0] * lower / (upper - lower))
        weight, bias = layers[-1]
        layers[-1] = (self.scale * weight, self.scale * bias + self.offset)
        return sequential(layers, dtype)


class TentNet(nn.Module):
    """w₀ + w₁·u₀ + Σₖ wₖ₊₁·uₖ on [0, 1], where u₀ = x and uₖ is the tent of uₖ₋₁ with its peak at pₖ.

    The parameters are the weights and the peaks' logits. Every tent maps [0, 1] onto itself whatever
    its peak, so there are always 2ⁿ linear pieces and no unit can die. (n, 1) -> (n, 1).
    """

    def __init__(self, logits: torch.Tensor, weights: torch.Tensor) -> None:
        super().__init__()
        self.logits, self.weights = nn.Parameter(logits), nn.Parameter(weights)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return _basis(inputs, self.logits) @ self.weights[:, None]

    def sequential(self) -> nn.Sequential:
        """The same function as a plain float64 net of width 3, in which every weight can be trained.

        The running sum is lifted clear of zero, so that small steps do not switch its unit off.
        """
        constant, slope, *weights = self.weights.tolist()
        terms = np.array([slope, *weights])
        sums = (constant + terms[terms < 0].sum() - 0.25, constant + terms[terms > 0].sum())
        return tent_sum(weights, _peaks(self.logits).tolist(), (constant, slope), sums).sequential()


def _peaks(logits: torch.Tensor) -> torch.Tensor:
    """Peaks within [¼, ¾]. Left free they run to the ends, and the steep tents stall later training."""
    return 0.5 + 0.25 * torch.tanh(logits)


def _basis(inputs: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
    """The columns 1, u₀, …, uₙ."""
    columns = [torch.ones_like(inputs), inputs]
    for peak in _peaks(logits):
        columns.append(torch.minimum(columns[-1] / peak, (1 - columns[-1]) / (1 - peak)))
    return torch.cat(columns, dim=-1)


def tent_start(depth: int, inputs: torch.Tensor, outputs: torch.Tensor) -> TentNet:
    """The best of CANDIDATES sets of peaks, each with its least-squares weights.

    One has all peaks at ½, which is right for a parabola. Alone it would not do: all its tents are even
    about ½, so for an odd target their weights vanish, and with them the gradient. The others are random,
    and nearer to ½ in deeper layers, where the pieces are short and the target is nearly a parabola.
    """
    depth = checked_count("depth", depth, MAX_DEPTH)
    candidates = torch.randn(CANDIDATES, depth, dtype=torch.float64) * 0.6 ** torch.arange(depth)
    candidates[0] = 0

    def fit(logits: torch.Tensor) -> tuple[float, torch.Tensor, torch.Tensor]:
        basis = _basis(inputs, logits)
        weights = torch.linalg.lstsq(basis, outputs, driver="gelsd").solution
        return float((basis @ weights - outputs).square().sum()), logits, weights[:, 0]

    _, logits, weights = min(map(fit, candidates), key=lambda fitted: fitted[0])
    return TentNet(logits.clone(), weights.clone())


def constructed_start(depth: int, problem: Scaled) -> nn.Sequential:
    """The hand-set net of the parabola through the target's values at 0, ½ and 1.

    For x² and x(1 − x) this is `square_net` and `bump_net`, in scaled coordinates.
    """
    depth = checked_count("depth", depth, MAX_DEPTH)
    first, middle, last = problem(np.array([0, 0.5, 1]))
    bulge = 4 * middle - 2 * (first + last)
    weights = torch.tensor([first, last - first, *(bulge * 4.0**-k for k in range(1, depth + 1))])
    return TentNet(torch.zeros(depth, dtype=torch.float64), weights).sequential()


def random_start(depth: int) -> nn.Sequential:
    """Kaiming's start, drawn from torch's generator. At width 3 a whole layer often starts dead."""
    sizes = [1, *[3] * checked_count("depth", depth, MAX_DEPTH), 1]
    return sequential(
        (torch.randn(rows, columns, dtype=torch.float64).numpy() * (2 / columns) ** 0.5, np.zeros(rows))
        for columns, rows in pairwise(sizes)
    )
