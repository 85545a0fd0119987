"""What the residuals say about the noise: whether it is correlated in time, or differs between outputs."""

import math
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy.linalg.lapack import dpttrf, dpttrs
from scipy.optimize import minimize_scalar
from scipy.special import chdtrc

from relode.optim.least_squares.blocks import Inverse, vecdot

RIDGE = 1e-11
# Twice the gain in log-likelihood that counts as clear: independent noise reaches it in about 1 % of fits.
CLEAR_CORRELATION = 6.6
WORTH_A_LOOK = 0.5  # the same gain, at either of two rough guesses
CLEAR_INEQUALITY = 1e-3  # the p-value of Bartlett's test
LEAST_FREEDOM = 5  # with fewer spare measurements, the residuals say nothing about their own structure
LEAST_FOR_DRIFT = 10  # and with fewer than this, nothing about a correlation
# An output's band leans on the other outputs' residuals as if they were so many of its own.
BORROWED_FREEDOM = 3
MOST_MEMORIES = 10
LOG_RATIOS = (-6.0, 12.0)  # of white noise to the drift's innovations, in variance
DRIFT_PARAMETERS = 2  # that ratio, and the memory


class Residuals(NamedTuple):
    """Of some records, with their derivatives. Record r has those from `edges[r]` up to `edges[r + 1]`."""

    values: np.ndarray
    jacobian: np.ndarray
    outputs: np.ndarray
    edges: np.ndarray

    @property
    def continues(self) -> np.ndarray:
        """Whether each cell but the first follows one of the same series."""
        return (np.diff(self.outputs) == 0) & ~np.isin(np.arange(1, len(self.values)), self.edges)

    def of_record(self, record: int) -> "Residuals":
        cells = slice(self.edges[record], self.edges[record + 1])
        edges = np.array([0, cells.stop - cells.start])
        return Residuals(self.values[cells], self.jacobian[cells], self.outputs[cells], edges)

    def divided(self, deviations: np.ndarray) -> "Residuals":
        """By one for each output."""
        each = deviations[self.outputs]
        return self._replace(values=self.values / each, jacobian=self.jacobian / each[:, None])

    def products(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        return np.array(
            [left[first:last].T @ right[first:last] for first, last in pairwise(self.edges.tolist())]
        )

    def leverages(self, covariance: np.ndarray) -> np.ndarray:
        """Each cell's share of the unknowns, given each record's block of (JᵀJ)⁻¹."""
        parts = zip(np.split(self.jacobian, self.edges[1:-1]), covariance, strict=True)
        return np.concatenate([vecdot(rows @ block, rows) for rows, block in parts])


class Sizes(NamedTuple):
    """Each output's variance, and that of all. Unless they `are_unequal`, each is drawn towards the `pooled` one."""

    variances: np.ndarray
    pooled: float
    are_unequal: bool

    @property
    def deviations(self) -> np.ndarray:
        """Those that the errors are to assume."""
        return np.sqrt(self.variances if self.are_unequal else np.full(len(self.variances), self.pooled))


def sizes_of(residuals: Residuals, leverages: np.ndarray, outputs: int) -> Sizes:
    spare, squares = (
        np.bincount(residuals.outputs, x, outputs) for x in (1 - leverages, residuals.values**2)
    )
    pooled = float(squares.sum() / spare.sum())
    if spare.sum() < LEAST_FREEDOM or outputs == 1:
        return Sizes(np.full(outputs, pooled), pooled, are_unequal=False)
    is_usable = (spare >= 2) & (squares > 0)
    variances, freedoms = np.where(is_usable, squares / np.maximum(spare, 1), pooled), spare[is_usable]
    if len(freedoms) > 1:
        bartlett = freedoms @ np.log(
            np.average(variances[is_usable], weights=freedoms) / variances[is_usable]
        )
        if chdtrc(len(freedoms) - 1, bartlett / (1 + np.mean(1 / freedoms) / 2)) < CLEAR_INEQUALITY:
            return Sizes(variances, pooled, are_unequal=True)
    return Sizes(
        (squares + BORROWED_FREEDOM * pooled) / (spare + BORROWED_FREEDOM), pooled, are_unequal=False
    )


class Drift(NamedTuple):
    """Noise that is correlated over about `memory` measurements, and whose variance is `size` times the residuals'.

    `spread` is its covariance times the Jacobian. `gain` is by how much it lowers −2·log of the likelihood.
    """

    memory: float
    size: float
    spread: np.ndarray
    gain: float


class _DriftFit(NamedTuple):
    memory: float
    ratio: float
    restricted: float  # the log-likelihood that allows for what the unknowns absorb
    factor: float
    loss: float  # −2·log of the plain likelihood, up to a constant


class _DriftModel:
    """Noise of the covariance ratio·I + T⁻¹, up to a factor: white noise, and an autoregression of the precision T."""

    def __init__(self, residuals: Residuals, shared: int, freedom: float, prior: np.ndarray) -> None:
        self.residuals, self.shared, self.freedom = residuals, shared, freedom
        # A fixed ridge gives a direction that the data leave free the same part in every likelihood.
        self.prior = prior + RIDGE * residuals.products(residuals.jacobian, residuals.jacobian) * np.eye(
            len(prior)
        )
        self.both, self.continues = (
            np.column_stack([residuals.jacobian, residuals.values]),
            residuals.continues,
        )

    def precision(self, memory: float) -> tuple[np.ndarray, np.ndarray]:
        correlation = math.exp(-1 / memory)
        links = self.continues * correlation
        diagonal = np.full(len(self.both), 1 - correlation**2)
        diagonal[1:] += links**2
        diagonal[:-1] += links**2
        return diagonal, -links

    def fit(self, memory: float, ratio: float) -> _DriftFit:
        diagonal, side = self.precision(memory)
        product = diagonal[:, None] * self.both
        product[1:] += side[:, None] * self.both[:-1]
        product[:-1] += side[:, None] * self.both[1:]
        pivots, factors, _ = dpttrf(1 + ratio * diagonal, ratio * side)
        blocks = self.residuals.products(self.both, dpttrs(pivots, factors, product)[0])
        inverse = Inverse(blocks[:, :-1, :-1] + self.prior, self.shared, RIDGE**3)
        squares = max(blocks[:, -1, -1].sum() - inverse.quadratic(blocks[:, -1, :-1]), 1e-300)
        determinant = np.log(pivots).sum() - np.log(dpttrf(diagonal, side)[0]).sum()
        return _DriftFit(
            memory=memory,
            ratio=ratio,
            restricted=-(self.freedom * math.log(squares) + determinant + inverse.log_determinant) / 2,
            factor=squares / self.freedom,
            loss=len(diagonal) * math.log(squares) + determinant,
        )

    def best_fit(self, memory: float) -> _DriftFit:
        found = minimize_scalar(
            lambda ratio: -self.fit(memory, math.exp(ratio)).restricted,
            bounds=LOG_RATIOS,
            options={"xatol": 1.0},
        )
        return self.fit(memory, math.exp(found.x))


def drift_of(
    standardised: Residuals, jacobian: np.ndarray, shared: int, freedom: float, prior: np.ndarray
) -> Drift | None:
    """None unless a drift is clearly more likely than white noise. Its covariance is applied to `jacobian`.

    `prior` is a penalty's part of each record's block.
    """
    if freedom < LEAST_FOR_DRIFT:
        return None
    model = _DriftModel(standardised, shared, freedom, prior)
    longest = int(np.diff(np.flatnonzero(np.r_[True, ~model.continues, True])).max())
    if longest < 3:
        return None
    white = model.fit(1e-3, 0.0)
    rough = max(model.fit(1.0, 0.0).restricted, model.fit(longest / 8, longest / 4).restricted)
    if 2 * (rough - white.restricted) < WORTH_A_LOOK:
        return None
    memories = np.geomspace(0.7, longest, min(int(math.log2(longest)) + 2, MOST_MEMORIES))
    fits = [model.best_fit(memory) for memory in memories.tolist()]
    likelihoods = np.array([fit.restricted for fit in fits])
    if 2 * (likelihoods.max() - white.restricted) < CLEAR_CORRELATION:
        return None
    # The memory is itself uncertain, so the covariance is averaged over it, by its likelihood.
    weights = np.exp(likelihoods - likelihoods.max())
    spread, size = np.zeros_like(jacobian), 0.0
    for weight, fit in zip(weights / weights.sum(), fits, strict=True):
        if jacobian.size:
            pivots, factors, _ = dpttrf(*model.precision(fit.memory))
            spread += weight * fit.factor * (fit.ratio * jacobian + dpttrs(pivots, factors, jacobian)[0])
        size += weight * fit.factor * (fit.ratio + 1 / -math.expm1(-2 / fit.memory))
    gain = white.loss - min(fit.loss for fit in fits)
    return Drift(memory=fits[weights.argmax()].memory, size=size, spread=spread, gain=gain)
