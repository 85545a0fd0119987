"""The covariance of the estimates, in their coordinates, under the noise that the residuals show."""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri, stdtrit

from relode.identification.mechanistic.clusters import Clusters, clusters_of, with_clusters
from relode.identification.mechanistic.families import LOG_TWO_PI
from relode.identification.mechanistic.likelihood import LeastSquares
from relode.identification.mechanistic.noise import (
    DRIFT_PARAMETERS,
    Drift,
    Residuals,
    Sizes,
    drift_of,
    sizes_of,
)
from relode.identification.mechanistic.problem import Problem, summed
from relode.optim.least_squares.blocks import Inverse

# Two ridges, as shares of the diagonal. A variance that depends on which is added is not set by the data.
FINE, COARSE, UNSETTLED = 1e-13, 1e-11, 1.5
HOPELESS = 1e6  # a standard error, in coordinates, that says nothing at all
# Residuals below this share of the data's size are the solver's errors, and have no statistics.
EXACT = 1e-7
NOTABLE = 1.1  # an error that is too small by less than this factor still covers 92 %
LONG_RECORD = 20  # spare measurements: in fewer, a slow drift looks like another value of some unknown
WELL_KNOWN = 9  # degrees of freedom, from which a scatter is known to within about a quarter
UPPER = 0.975  # the quantile at which a 95 % interval ends


class NoiseModel(NamedTuple):
    """What the residuals of one fit show. `middle` is JᵀΣJ for each of its records, and `aic` the noise's part in it."""

    sizes: Sizes
    drift: Drift | None
    middle: np.ndarray
    aic: float


def errors_of(covariance: np.ndarray) -> np.ndarray:
    return np.sqrt(np.abs(np.einsum("rii->ri", covariance)))


class Uncertainty:
    """Arrays have a first axis for the records. Records that share no unknown share no noise either.

    `classical` is `variance`·(JᵀJ)⁻¹, where the variance is 1 under noise lines. `covariance` also allows for a drift,
    for outputs of unequal noise, and for records that differ. An interval ends where the loss has risen by
    variance·(`quantiles`·`widening`)². `noise` is each output's factor on the likelihood's variances.
    """

    def __init__(self, problem: Problem, points: np.ndarray) -> None:
        self.problem, cells, parameters = problem, problem.cells, problem.parameters
        self.linearised = linearised = problem.linearised(points)
        self.is_least_squares, count = isinstance(problem.likelihood, LeastSquares), len(points)
        normal = summed(linearised, np.diff(problem.edges), is_sound=np.ones(count, bool))
        self.loss, self.squares = float(normal.losses.sum()), float(normal.squares.sum())
        self.prior = np.zeros((len(parameters), len(parameters)))
        if problem.prior:
            self.prior[np.diag_indices(parameters.shared)] = problem.prior.precisions / count
        self.matrices = normal.matrices + self.prior
        self.inverse, self._coarse = (
            Inverse(self.matrices, parameters.shared, ridge) for ridge in (FINE, COARSE)
        )
        fine, coarse = self.inverse.blocks(), self._coarse.blocks()

        is_exact = cells.sides == 0
        self.residuals = Residuals(
            values=linearised.terms.residuals[is_exact],
            jacobian=linearised.jacobian()[is_exact],
            outputs=cells.outputs[is_exact],
            edges=cells.take(is_exact).edges(count),
        )
        self.leverages = self.residuals.leverages(coarse).clip(0, 1)
        self._count_freedom(normal.squares)
        self.classical = self.variance[:, None, None] * fine
        errors = errors_of(self.classical)
        self.is_determined = (errors_of(fine) < UNSETTLED * errors_of(coarse)) & (errors < HOPELESS)

        stand_in = problem.likelihood.least_squares(cells)
        plain_squares = float(stand_in.terms(cells, linearised.simulated[..., 0]).losses.sum())
        sizes = stand_in.scaled(cells.values, cells.outputs)[1] * cells.values
        self.unexplained = plain_squares / max(float(stand_in.total_squares(cells).sum()), 1e-300)
        self.is_exact = plain_squares <= EXACT**2 * float(sizes @ sizes)

        self.covariance, self.widening = self.classical, np.ones_like(errors)
        self.noise = np.tile(self._usual_noise[:, None], len(problem.outputs))
        self.models: list[NoiseModel] = []
        self.clusters: Clusters | None = None
        self.has_pattern = False  # within records that are too short for a drift
        if self.freedom.min() > 0 and not self.is_exact and len(self.residuals.values):
            self._allow_for_noise(normal.gradients, fine - coarse)
        self.is_widened = bool((self.widening != 1).any())

    @property
    def drifts(self) -> list[Drift]:
        return [model.drift for model in self.models if model.drift]

    @property
    def records_differ(self) -> bool:
        return self.clusters is not None and (self.clusters.differ or self.has_pattern)

    def correlations(self) -> np.ndarray:
        """The mean over the records."""
        errors = np.maximum(errors_of(covariance := self.inverse.blocks()), 1e-150)
        return (covariance / errors[:, None] / errors[:, :, None]).mean(0).clip(-1, 1)

    def aic(self) -> float:
        """Of the measurements themselves, so that fits with other residuals or noise lines can be compared too."""
        likelihood, cells = self.problem.likelihood, self.problem.cells
        if not isinstance(likelihood, LeastSquares):
            return self.loss + 2 * self.unknowns
        stretch = np.log(likelihood.scaled(cells.values, cells.outputs)[1][cells.sides == 0]).sum()
        noise = sum(model.aic for model in self.models) if self.models else _white_aic(self.residuals, False)
        return float(noise - 2 * stretch + 2 * self.unknowns)

    def _count_freedom(self, squares: np.ndarray) -> None:
        """A network's weights count by what they can absorb. A record with no cell to spare takes the others' noise."""
        problem, parameters, simulated = self.problem, self.problem.parameters, self.linearised.simulated
        records, shared = len(squares), parameters.shared
        of_noise = np.asarray(~simulated[:, 0, 1:].any(0) & simulated[:, -1, 1:].any(0))
        self.has_free_noise = self.is_least_squares or bool(of_noise.any())
        self.unknowns: float = shared + records * (len(parameters) - shared)
        of_curves = self.unknowns - of_noise[:shared].sum() - records * of_noise[shared:].sum()
        if parameters.has_weights:
            self.unknowns, of_curves = self.unknowns - of_curves + self.leverages.sum(), self.leverages.sum()
        counts, freedom = (
            np.full(records, problem.cells.size),
            np.full(records, float(problem.cells.size - of_curves)),
        )
        self._has_spare = np.ones(records, bool)
        if problem.is_separable:
            spare = np.diff(problem.edges) - (~of_noise).sum()
            self._has_spare = spare > 0
            counts, freedom = np.where(spare > 0, [np.diff(problem.edges), spare], [counts, freedom])
            squares = np.where(spare > 0, squares, squares.sum())
        else:
            squares = np.full(records, squares.sum())
        self.freedom, freedom = freedom, np.where(freedom > 0, freedom, np.nan)
        quantiles = stdtrit(freedom, UPPER)
        if self.is_least_squares:
            self.variance = self._usual_noise = squares / freedom
        elif self.has_free_noise:
            # With these, a constant deviation gets the intervals and the band of least squares.
            self.variance, self._usual_noise = np.ones(records), counts / freedom
            quantiles = np.sqrt(counts * np.log1p(quantiles**2 / freedom))
        else:
            self.variance = self._usual_noise = np.ones(records)
            quantiles = np.full(records, ndtri(UPPER))
        self.quantiles = np.tile(quantiles[:, None], len(parameters))

    def _allow_for_noise(self, gradients: np.ndarray, free: np.ndarray) -> None:
        """`free` is the part of the inverse that the data do not set, and which must stay uncertain."""
        problem, residuals, shared = self.problem, self.residuals, self.problem.parameters.shared
        if problem.is_separable:
            fits = [np.array([record]) for record in np.flatnonzero(self._has_spare)]
            parts = [residuals.of_record(int(fit[0])) for fit in fits]
            leverages = [
                self.leverages[residuals.edges[fit[0]] : residuals.edges[fit[0] + 1]] for fit in fits
            ]
        else:
            fits, parts, leverages = [problem.every[0]], [residuals], [self.leverages]
        if len(problem.records) > 1 and shared:
            is_usable = (self.is_determined[0] & problem.parameters.is_named)[:shared]
            variances = self.classical[0].diagonal() * (self._usual_noise[0] / self.variance[0])
            self.clusters = clusters_of(self._coarse, gradients, variances, is_usable)
        middle, is_drifting = self.matrices.copy(), np.zeros(len(problem.records), bool)
        for records, part, leverage in zip(fits, parts, leverages, strict=True):
            if not (part.values.any() and (1 - leverage).sum() > 0):
                continue
            self.models.append(model := self._noise_model(part, leverage))
            middle[records] += model.middle
            is_drifting[records] = model.drift is not None
            if self.is_least_squares:
                self.noise[records] = model.sizes.variances * (max(model.drift.size, 1) if model.drift else 1)
        if is_drifting.any() or any(model.sizes.are_unequal for model in self.models):
            self.covariance = self.variance[:, None, None] * (self._coarse.sandwich(middle) + free)
        classical = np.where(self.is_determined, errors_of(self.classical), np.inf)
        ratios = errors_of(self.covariance) / np.maximum(classical, 1e-300)
        is_notable = ratios.max(1, initial=0) > NOTABLE
        is_notable = is_notable if problem.is_separable else is_notable.any()
        self.widening = np.where((is_drifting | is_notable)[:, None], np.maximum(ratios, 1), 1)
        if self.records_differ:
            self._allow_for_clusters(classical[0])

    def _allow_for_clusters(self, classical: np.ndarray) -> None:
        """A shared unknown goes by the records' scatter if that is well known, and else by the wider of two intervals.

        A record's own is not in doubt for how others differ.
        """
        assert self.clusters is not None
        unknowns, covariance, freedoms, differ = self.clusters
        ratios, quantiles = np.sqrt(covariance.diagonal()) / classical[unknowns], stdtrit(freedoms, UPPER)
        is_wider = (ratios > 1) & (ratios * quantiles > (self.widening * self.quantiles)[0, unknowns])
        is_taken = is_wider | (differ & (freedoms >= WELL_KNOWN))
        self.widening[:, unknowns[is_taken]] = ratios[is_taken]
        self.quantiles[:, unknowns[is_taken]] = quantiles[is_taken]
        self.covariance = with_clusters(self.covariance, self.clusters)

    def _noise_model(self, residuals: Residuals, leverages: np.ndarray) -> NoiseModel:
        """Its middle is what the noise adds to JᵀJ, in units of the pooled variance.

        How records differ shows as a correlation within each. That is no drift, and is taken out before one is sought.
        In short records the two cannot be told apart, and the records' scatter allows for both. Nor does a short record
        overrule noise lines.
        """
        shared, sizes = (
            self.problem.parameters.shared,
            sizes_of(residuals, leverages, len(self.problem.outputs)),
        )
        if not self.is_least_squares:  # The lines give each output's size.
            sizes = sizes._replace(are_unequal=False)
        standardised, prior = residuals.divided(sizes.deviations), self.prior / sizes.pooled
        weighted = residuals.jacobian * (sizes.deviations / sizes.pooled**0.5)[residuals.outputs, None]
        drift = drift_of(standardised, weighted, shared, float((1 - leverages).sum()), prior)
        aic = _white_aic(residuals, sizes.are_unequal) + (2 * DRIFT_PARAMETERS - drift.gain if drift else 0)
        is_short = (1 - leverages).sum() < LONG_RECORD * (len(residuals.edges) - 1)
        if drift and is_short and (self.clusters or not self.is_least_squares):
            drift, self.has_pattern = None, True
        elif drift and self.records_differ:
            apart = Inverse(self.matrices, 0, COARSE).blocks()
            drift = drift_of(standardised, weighted, 0, float((1 - residuals.leverages(apart)).sum()), prior)
        middle = np.zeros(1)
        if drift or sizes.are_unequal:
            plain = residuals.products(residuals.jacobian, residuals.jacobian)
            middle = residuals.products(weighted, drift.spread if drift else weighted) - plain
        return NoiseModel(sizes=sizes, drift=drift, middle=middle, aic=aic)


def _white_aic(residuals: Residuals, are_unequal: bool) -> float:
    """Of normal and independent noise, with one variance or one for each output."""
    groups = residuals.outputs if are_unequal else np.zeros(len(residuals.values), int)
    pairs = zip(np.bincount(groups).tolist(), np.bincount(groups, residuals.values**2).tolist(), strict=True)
    return sum(n * (math.log(max(squares / n, 1e-300)) + LOG_TWO_PI + 1) + 2 for n, squares in pairs if n)
