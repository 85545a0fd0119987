"""The normal equations of multiple shooting, solved in time linear in the number of windows."""

import numpy as np
import torch
from scipy.linalg.lapack import dpbtrf, dposv, dtbtrs
from torch import Tensor


class Bordered:
    """[[D, B], [Bᵀ, C]]·(δs, δθ) = −(g, h), in which D is block tridiagonal: a window touches only the next.

    With the banded Cholesky factor D = LLᵀ and X = L⁻¹B, the states drop out, leaving the Schur complement
    C − XᵀX for the weights. The sums are over residuals, and the loss is such a sum divided by `cells`.
    """

    curvature = 1.0  # the damping is relative already: see `finished`

    def __init__(self, windows: int, width: int, weights: int, cells: int) -> None:
        self.width, self.count, self.cells = width, weights, max(cells, 1)
        self.diagonal, self.below = np.zeros((2, windows, width, width))
        # The gradients ride along as a last column: (B, g) and (C, h).
        self.border = np.zeros((windows, width, weights + 1))
        self.corner = np.zeros((weights, weights + 1))
        self.physical = np.zeros(weights, dtype=bool)
        self.loss = np.nan

    @np.errstate(all="ignore")
    def add_misfit(self, span: slice, jacobian: np.ndarray, residuals: np.ndarray) -> None:
        """Residuals (windows, rows) and their derivatives (windows, rows, weights + width)."""
        count, flat = self.count, jacobian.reshape(-1, jacobian.shape[2])
        by_start = np.ascontiguousarray(jacobian[..., count:].swapaxes(1, 2))
        products = by_start @ jacobian
        self.diagonal[span] += products[..., count:]
        self.border[span, :, :count] += products[..., :count]
        self.border[span, :, count:] += by_start @ residuals[..., None]
        if count:
            self.corner[:, :count] += (flat.T @ flat)[:count, :count]
            self.corner[:, count] += (residuals.reshape(-1) @ flat)[:count]

    @np.errstate(all="ignore")
    def add_gaps(self, links: np.ndarray, finals: np.ndarray, gaps: np.ndarray) -> None:
        """gaps = links·(end − next start), where `finals` are the derivatives of the ends."""
        if links.any():
            count, weighted = self.count, links[..., None] * finals
            self.add_misfit(slice(-1), weighted, gaps)
            self.diagonal[1:] += links[..., None] ** 2 * np.eye(self.width)
            self.below[:-1] -= links[..., None] * weighted[..., count:]
            self.border[1:, :, :count] -= links[..., None] * weighted[..., :count]
            self.border[1:, :, count] -= links * gaps

    def add_prior(self, windows: np.ndarray, root: np.ndarray, residuals: np.ndarray) -> None:
        self.diagonal[windows] += root.T @ root
        self.border[windows, :, -1] += residuals @ root

    def add_decay(self, rates: np.ndarray, offsets: np.ndarray, physical: np.ndarray) -> None:
        self.corner[np.diag_indices(self.count)] += self.cells * rates
        self.corner[:, -1] += self.cells * rates * offsets
        self.physical = physical

    @np.errstate(all="ignore")
    def finished(self, loss: float, like: Tensor) -> "Bordered":
        """The damping of a state or a weight is in units of its kind's mean curvature, and that of a physical
        parameter in units of its own, so that its units do not matter."""
        width, windows = self.width, len(self.diagonal)
        columns = np.concatenate([self.diagonal, self.below, np.zeros_like(self.below)], axis=1)
        column, offset = np.arange(width), np.arange(2 * width)[:, None]
        self.bands = columns[:, column + offset, column].swapaxes(0, 1).reshape(2 * width, windows * width)
        self.border = np.asfortranarray(self.border.reshape(windows * width, -1))
        own = self.corner.diagonal()
        shared = own[~self.physical].mean() if (~self.physical).any() else 0.0
        self.state_unit = self.bands[0].mean() + 1e-30
        self.units = np.where(self.physical, own, shared) + 1e-200
        is_finite = np.isfinite(self.state_unit + self.corner.sum() + self.border.sum())
        self.loss, self.like = loss if is_finite else np.nan, like
        return self

    def _eliminated(self, damping: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """L, L⁻¹(B, g), and the Schur complement with its right-hand side."""
        bands = self.bands.copy()
        bands[0] += (damping + 1e-14) * self.state_unit
        factor, failed = dpbtrf(bands, lower=1)
        if failed:
            raise torch.linalg.LinAlgError("The states' matrix is not positive definite.")
        solved = dtbtrs(factor, self.border, uplo="L")[0]
        return factor, solved, self.corner - (solved.T @ solved)[:-1]

    @np.errstate(all="ignore")
    def step(self, damping: float) -> tuple[Tensor, float]:
        factor, solved, reduced = self._eliminated(damping)
        weights = np.zeros(0)
        if self.count:
            _, weights, failed = dposv(reduced[:, :-1] + np.diag(damping * self.units), -reduced[:, -1])
            if failed:
                raise torch.linalg.LinAlgError("The Schur complement is not positive definite.")
        states = -dtbtrs(factor, solved @ np.append(weights, 1.0)[:, None], uplo="L", trans="T")[0][:, 0]
        predicted = states @ (damping * self.state_unit * states - self.border[:, -1])
        predicted += weights @ (damping * self.units * weights - self.corner[:, -1])
        return self.like.new_tensor(np.concatenate([states, weights])), float(predicted) / self.cells

    def information(self) -> np.ndarray:
        """JᵀJ for the weights, with the states free. The noise's variance times its inverse is their covariance."""
        return self._eliminated(0.0)[2][:, :-1]
