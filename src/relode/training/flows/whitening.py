"""The fixed map from the data's own units to points that are as nearly standard normal as a simple map can make them."""

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor, nn

# A column's width in units of its interquartile range. At the least it is a logarithm that is still safe just below
# the smallest value, and at the most it is not bent at all.
LEAST_WIDTH, MOST_WIDTH = 0.02, 1000.0
MOST_ROWS, ITERATIONS = 10_000, 50  # that choose the bends, which are only two numbers a column


class Whitening(nn.Module):
    """z = (asinh((x − centre) / width) − mean)·matrix, in float64 whatever the run's precision.

    The asinh takes in skewed and heavy tails, which a bounded velocity cannot.
    """

    def __init__(self, dimensions: int) -> None:
        super().__init__()
        self.centre = self.mean = torch.zeros(dimensions, dtype=torch.float64)
        self.width, self.matrix = self.centre + 1, torch.eye(dimensions, dtype=torch.float64)

    def get_extra_state(self) -> dict[str, Tensor]:
        """Buffers would be cast with the network."""
        return {name: getattr(self, name) for name in ("centre", "width", "mean", "matrix")}

    def set_extra_state(self, state: dict[str, Tensor]) -> None:
        for name, own in self.get_extra_state().items():
            setattr(self, name, state[name].to(own).reshape(own.shape))

    def fit(self, rows: Tensor) -> None:
        self.centre, self.width = _likeliest_bends(rows[:: -(-len(rows) // MOST_ROWS)])
        bent = torch.asinh((rows - self.centre) / self.width)
        self.mean, deviation = bent.mean(0), bent.std(0)
        variances, axes = torch.linalg.eigh(torch.corrcoef(bent.T).reshape(self.matrix.shape))
        self.matrix = (axes / variances.sqrt()) @ axes.T / deviation[:, None]

    def forward(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """z, and log |det ∂z/∂x|."""
        centre, width, mean, matrix = (x.to(points.device) for x in self.get_extra_state().values())
        bent, log_slope = _bend(points.double(), centre, width)
        return (bent - mean) @ matrix, log_slope + matrix.slogdet().logabsdet

    def inverse(self, whitened: Tensor) -> Tensor:
        centre, width, mean, matrix = (x.to(whitened.device) for x in self.get_extra_state().values())
        return centre + width * torch.sinh(whitened.double() @ matrix.inverse() + mean)


def _bend(points: Tensor, centre: Tensor, width: Tensor) -> tuple[Tensor, Tensor]:
    return torch.asinh((points - centre) / width), -torch.hypot(points - centre, width).log().sum(-1)


def _likeliest_bends(rows: Tensor) -> tuple[Tensor, Tensor]:
    """The centres and widths under which a Gaussian explains the rows best."""
    low, median, high = rows.quantile(rows.new_tensor([0.25, 0.5, 0.75]), dim=0)
    spread = torch.where(high > low, high - low, rows.std(0))
    scaled, count = (rows - median) / spread, rows.shape[1]

    @torch.enable_grad()
    def nll(values: np.ndarray) -> tuple[float, np.ndarray]:
        point = torch.tensor(values, requires_grad=True)
        bent, log_slope = _bend(scaled, centre=point[:count], width=point[count:].exp())
        loss = bent.T.cov().reshape(count, count).logdet() / 2 - log_slope.mean()
        return loss.item(), torch.autograd.grad(loss, point)[0].numpy()

    bounds = [(None, None)] * count + [(np.log(LEAST_WIDTH), np.log(MOST_WIDTH))] * count
    found = minimize(nll, np.zeros(2 * count), jac=True, bounds=bounds, options={"maxiter": ITERATIONS})
    centre, log_width = torch.from_numpy(found.x).split(count)
    return median + spread * centre, spread * log_width.exp()
