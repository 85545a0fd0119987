"""The normal equations of multiple shooting, solved in time linear in the number of windows."""

import threading
from contextlib import ContextDecorator
from typing import NamedTuple

import numpy as np
import torch
from scipy.linalg.lapack import dpbtrf, dpotrf, dpotrs, dtbtrs
from threadpoolctl import ThreadpoolController


class _OnOneThread(ContextDecorator):
    """NumPy and SciPy each bring threads of their own, which spin between calls and take the cores from PyTorch's.

    Their number is the whole process's, so of several threads that are within this, the last to leave restores it.
    """

    def __init__(self) -> None:
        self._libraries = ThreadpoolController().select(prefix="libscipy_openblas")
        self._lock, self._within = threading.Lock(), 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._within:
                self._limit = self._libraries.limit(limits=1)
            self._within += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._within -= 1
            if not self._within:
                self._limit.restore_original_limits()


on_one_thread = _OnOneThread()


class Factors(NamedTuple):
    """L, banded, with D = LLᵀ; X = L⁻¹B; and the Schur complement C − XᵀX, all that is left for the weights."""

    states: np.ndarray
    border: np.ndarray
    complement: np.ndarray

    def eliminate(self, vector: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """L⁻¹ times the states' part, and the right-hand side that goes with the complement."""
        count = len(self.border)
        partial = dtbtrs(self.states, vector[:count, None], uplo="L")[0]
        return partial, vector[count:, None] - self.border.T @ partial

    def solve(self, vector: np.ndarray) -> np.ndarray:
        partial, weights = self.eliminate(vector)
        if len(weights):
            factor, failed = dpotrf(self.complement)
            if failed:
                raise torch.linalg.LinAlgError("The Schur complement is not positive definite.")
            weights = dpotrs(factor, weights)[0]
        states = dtbtrs(self.states, partial - self.border @ weights, uplo="L", trans="T")[0]
        return np.append(states, weights)


class Bordered:
    """JᵀJ = [[D, B], [Bᵀ, C]] over (states, weights). D is block tridiagonal: a window touches only the next."""

    def __init__(self, windows: int, width: int, weights: int) -> None:
        self.width, self.count = width, weights
        self.diagonal, self.below = np.zeros((2, windows, width, width))
        self.border, self.corner = np.zeros((windows, width, weights)), np.zeros((weights, weights))

    def add_rows(self, span: slice, jacobian: np.ndarray) -> None:
        """Rows of J that each depend on one window: (windows, rows, weights + width)."""
        count, flat = self.count, jacobian.reshape(-1, jacobian.shape[2])
        products = np.ascontiguousarray(jacobian[..., count:].swapaxes(1, 2)) @ jacobian
        self.diagonal[span] += products[..., count:]
        self.border[span] += products[..., :count]
        # NumPy's product halves the work by symmetry, and PyTorch's shares it among the threads.
        rows = torch.from_numpy(flat) if torch.get_num_threads() > 2 else flat
        self.corner += np.asarray(rows.T @ rows)[:count, :count]

    def add_gaps(self, links: np.ndarray, ends: np.ndarray) -> None:
        """The rows of links·(end − next start), where `ends` holds the derivatives of links·end."""
        self.add_rows(slice(-1), ends)
        self.diagonal[1:] += links[..., None] ** 2 * np.eye(self.width)
        self.below[:-1] -= links[..., None] * ends[..., self.count :]
        self.border[1:] -= links[..., None] * ends[..., : self.count]

    def finish(self, physical: np.ndarray) -> np.ndarray:
        """Lay D out in bands, and return the unit of each unknown's damping.

        That is the mean curvature of the states, or of the weights. A `physical` parameter has its own, so that
        its units do not matter.
        """
        width, size = self.width, self.width * len(self.diagonal)
        columns = np.concatenate([self.diagonal, self.below, np.zeros_like(self.below)], axis=1)
        column, offset = np.arange(width), np.arange(2 * width)[:, None]
        self.bands = columns[:, column + offset, column].swapaxes(0, 1).reshape(2 * width, size)
        self.border = np.asfortranarray(self.border.reshape(size, self.count))
        own = self.corner.diagonal()
        shared = own[~physical].sum() / max((~physical).sum(), 1)
        return np.append(
            np.full(size, self.bands[0].mean() + 1e-30), np.where(physical, own, shared) + 1e-200
        )

    def factorise(self, shifts: np.ndarray) -> Factors:
        """Of JᵀJ + diag(shifts)."""
        bands, size = self.bands.copy(), len(self.border)
        bands[0] += shifts[:size] + 1e-14 * bands[0].mean()
        factor, failed = dpbtrf(bands, lower=1)
        if failed:
            raise torch.linalg.LinAlgError("The states' matrix is not positive definite.")
        solved = dtbtrs(factor, self.border, uplo="L")[0] if self.count else self.border
        return Factors(factor, solved, self.corner + np.diag(shifts[size:]) - solved.T @ solved)
