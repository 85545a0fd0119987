"""What the residuals say about the noise: whether it is correlated in time, or differs between outputs."""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy.linalg.lapack import dpttrf, dpttrs
from scipy.optimize import minimize_scalar
from scipy.special import chdtrc

from relode.optim.least_squares.blocks import Inverse

RIDGE = 1e-11
# Twice the gain in log-likelihood that counts as clear: independent noise reaches it in about 1 % of fits.
CLEAR_CORRELATION = 6.6
WORTH_A_LOOK = 0.5  # the same gain, at either of two rough guesses
CLEAR_INEQUALITY = 1e-3  # the p-value of Bartlett's test
LEAST_FREEDOM = 5  # with fewer spare measurements, the residuals say nothing about their own structure
# An output's band leans on the other outputs' residuals as if they were so many of its own.
BORROWED_FREEDOM = 3
MOST_MEMORIES = 10
LOG_RATIOS = (-6.0, 12.0)  # of white noise to the drift's innovations, in variance


class Cells(NamedTuple):
    """The measured cells, by record, then output, then time. Record r has those from `edges[r]` to `edges[r + 1]`."""

    residuals: np.ndarray
    jacobian: np.ndarray
    outputs: np.ndarray
    edges: np.ndarray

    @property
    def continues(self) -> np.ndarray:
        """Whether each cell but the first follows one of the same series."""
        follows = np.diff(self.outputs) == 0
        follows[self.edges[1:-1] - 1] = False
        return follows

    def products(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        return np.array(
            [left[first:last].T @ right[first:last] for first, last in pairwise(self.edges.tolist())]
        )


class Noise(NamedTuple):
    """Each output's variance, and JᵀΣJ for each record, or None if the classical errors hold.

    `memory` is the number of measurements over which a correlation falls to 1/e, or None if there is none.
    """

    variances: np.ndarray
    middle: np.ndarray | None = None
    memory: float | None = None
    is_unequal: bool = False


class _Drift:
    """Noise of the covariance ratio·I + T⁻¹, up to a factor: white noise, and an autoregression of the precision T."""

    def __init__(self, cells: Cells, shared: int, freedom: float, prior: np.ndarray) -> None:
        self.cells, self.shared, self.freedom = cells, shared, freedom
        # A fixed ridge gives a direction that the data leave free the same part in every likelihood.
        self.prior = prior + RIDGE * cells.products(cells.jacobian, cells.jacobian) * np.eye(len(prior))
        self.both, self.continues = np.column_stack([cells.jacobian, cells.residuals]), cells.continues

    def precision(self, memory: float) -> tuple[np.ndarray, np.ndarray]:
        links = self.continues * (correlation := math.exp(-1 / memory))
        return 1 - correlation**2 + np.r_[0, links**2] + np.r_[links**2, 0], -links

    def fit(self, memory: float, ratio: float) -> tuple[float, float]:
        """The restricted log-likelihood, which allows for what the unknowns absorb, and the factor."""
        diagonal, side = self.precision(memory)
        product = diagonal[:, None] * self.both
        product[1:] += side[:, None] * self.both[:-1]
        product[:-1] += side[:, None] * self.both[1:]
        pivots, factors, _ = dpttrf(1 + ratio * diagonal, ratio * side)
        blocks = self.cells.products(self.both, dpttrs(pivots, factors, product)[0])
        inverse = Inverse(blocks[:, :-1, :-1] + self.prior, self.shared, RIDGE**3)
        factor = max(blocks[:, -1, -1].sum() - inverse.quadratic(blocks[:, -1, :-1]), 1e-300) / self.freedom
        determinants = (
            np.log(pivots).sum() - np.log(dpttrf(diagonal, side)[0]).sum() + inverse.log_determinant
        )
        return -(self.freedom * math.log(factor) + determinants) / 2, factor

    def best_fits(self, memories: np.ndarray) -> Iterator[tuple[float, float, float, float]]:
        for memory in memories.tolist():
            found = minimize_scalar(
                lambda ratio, memory=memory: -self.fit(memory, math.exp(ratio))[0],
                bounds=LOG_RATIOS,
                options={"xatol": 1.0},
            )
            yield *self.fit(memory, math.exp(found.x)), memory, math.exp(found.x)


def noise_of(cells: Cells, shared: int, leverages: np.ndarray, outputs: int, prior: np.ndarray) -> Noise:
    """`leverages` are each cell's share of the unknowns, and `prior` is a penalty's part of each record's block."""
    spare, squares = (np.bincount(cells.outputs, x, outputs) for x in (1 - leverages, cells.residuals**2))
    pooled = squares.sum() / spare.sum()
    if spare.sum() < LEAST_FREEDOM:
        return Noise(np.full(outputs, pooled))
    is_usable = (spare >= 2) & (squares > 0)
    variances = np.where(is_usable, squares / np.maximum(spare, 1), pooled)
    own, count = spare[is_usable], int(is_usable.sum())
    bartlett = (
        own @ np.log(np.average(variances[is_usable], weights=own) / variances[is_usable]) if count else 0
    )
    is_unequal = count > 1 and chdtrc(count - 1, bartlett / (1 + np.mean(1 / own) / 2)) < CLEAR_INEQUALITY
    deviations = np.sqrt(variances if is_unequal else np.full(outputs, pooled))[cells.outputs]
    if not is_unequal:
        variances = (squares + BORROWED_FREEDOM * pooled) / (spare + BORROWED_FREEDOM)
    weighted = cells.jacobian * deviations[:, None]
    white = Noise(
        variances, cells.products(weighted, weighted) if is_unequal else None, None, bool(is_unequal)
    )

    standard = cells._replace(
        residuals=cells.residuals / deviations, jacobian=cells.jacobian / deviations[:, None]
    )
    drift = _Drift(standard, shared, float(spare.sum()), prior / pooled)
    longest = int(np.diff(np.flatnonzero(np.r_[True, ~drift.continues, True])).max())
    independent = drift.fit(1e-3, 0.0)[0]
    rough = max(drift.fit(1.0, 0.0)[0], drift.fit(longest / 8, longest / 4)[0])
    if longest < 3 or 2 * (rough - independent) < WORTH_A_LOOK:
        return white
    memories = np.geomspace(0.7, longest, min(int(math.log2(longest)) + 2, MOST_MEMORIES))
    fits = np.array(list(drift.best_fits(memories)))
    if 2 * (fits[:, 0].max() - independent) < CLEAR_CORRELATION:
        return white
    # The memory is itself uncertain, so the covariance is averaged over it, by its likelihood.
    weights = np.exp(fits[:, 0] - fits[:, 0].max())
    spread, total = np.zeros_like(weighted), 0.0
    for weight, (_, factor, memory, ratio) in zip(weights / weights.sum(), fits, strict=True):
        pivots, factors, _ = dpttrf(*drift.precision(memory))
        spread += weight * factor * (ratio * weighted + dpttrs(pivots, factors, weighted)[0])
        total += weight * factor * (ratio + 1 / -math.expm1(-2 / memory))
    return Noise(
        variances * max(total, 1),
        cells.products(weighted, spread),
        fits[weights.argmax(), 2],
        bool(is_unequal),
    )
