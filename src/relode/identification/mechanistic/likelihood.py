"""The loss that simulated values have, given the measurements: their squared residuals, or −2·log of a likelihood."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from scipy.special import log_ndtr

from relode.identification.mechanistic.cells import Cells
from relode.identification.mechanistic.families import FAMILIES, LOG_TWO_PI, Family

NUDGE = 1e-5  # of a mean's deviation, and of an argument, for central differences that keep ten digits
CERTAIN = 37.0  # a probit above which the probability is 1 in float64


class Terms(NamedTuple):
    """For each cell: its loss, its residual, and by its simulated values half of the loss's slope and curvature."""

    losses: np.ndarray
    residuals: np.ndarray
    scores: np.ndarray  # (cells, channels)
    informations: np.ndarray  # (cells, channels, channels)


class LeastSquares:
    """Each output's residuals have a weight, and are taken on a scale: "plain", "log" or "root".

    A censored cell has a residual only while the curve is on its wrong side.
    """

    channels = 1  # the simulated values of a cell

    def __init__(self, weights: np.ndarray, scales: Sequence[str]) -> None:
        self.weights, self.scales = weights, list(scales)
        self._is_log, self._is_root = (np.array(scales) == scale for scale in ("log", "root"))
        self._is_plain, self.least_deviations = set(scales) == {"plain"}, np.zeros(len(scales))

    @classmethod
    def by_deviations(cls, cells: Cells, scales: Sequence[str]) -> "LeastSquares":
        """With weights that give all outputs the same spread."""
        values = cls(np.ones(len(scales)), scales).scaled(cells.values, cells.outputs)[0]
        weights = np.ones(len(scales))
        for output in np.unique(cells.outputs):
            deviation, size = (statistic(values[cells.outputs == output]) for statistic in (np.std, _largest))
            weights[output] = 1 / (deviation if deviation > 1e-12 * size else size or 1)
        return cls(weights, scales)

    def least_squares(self, cells: Cells) -> "LeastSquares":
        return self

    @np.errstate(all="ignore")
    def scaled(self, values: np.ndarray, outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The values on their scales and with their weights, and the slopes of those. The root is smooth at zero."""
        weights = self.weights[outputs]
        if self._is_plain:
            return weights * values, weights
        is_log, is_root, roots = self._is_log[outputs], self._is_root[outputs], np.sqrt(np.abs(values) + 0.25)
        scaled = np.where(is_log, np.log(values), np.where(is_root, np.copysign(roots - 0.5, values), values))
        return weights * scaled, weights * np.where(is_log, 1 / values, np.where(is_root, 0.5 / roots, 1))

    def terms(self, cells: Cells, simulated: np.ndarray) -> Terms:
        fitted, slopes = self.scaled(simulated[:, 0], cells.outputs)
        residuals, slopes = (
            cells.weights * (fitted - self.scaled(cells.values, cells.outputs)[0]),
            cells.weights * slopes,
        )
        if cells.sides.any():
            is_met = np.where(cells.sides < 0, simulated[:, 0] < cells.values, cells.sides * residuals > 0)
            residuals, slopes = np.where(is_met, 0, residuals), np.where(is_met, 0, slopes)
        return Terms(residuals**2, residuals, (residuals * slopes)[:, None], (slopes**2)[:, None, None])

    def surprises(self, cells: Cells, simulated: np.ndarray) -> np.ndarray:
        """The size of each residual."""
        return np.abs(self.terms(cells, simulated).residuals)

    def total_squares(self, cells: Cells) -> np.ndarray:
        """Each cell's loss under the best constant for its output."""
        values = self.scaled(cells.values, cells.outputs)[0]
        means = np.bincount(cells.outputs, values) / np.maximum(np.bincount(cells.outputs), 1)
        return (values - means[cells.outputs]) ** 2

    def variances(self, observed: np.ndarray) -> np.ndarray:
        """(rows, outputs): the noise's, if the residuals have the variance 1."""
        return np.where(self._is_log, observed[:, : len(self.weights)] ** 2, 1) / self.weights**2


class NoiseLines:
    """Each output has a family. A cell's simulated values are its curve, and the argument of its noise."""

    channels = 2

    def __init__(self, names: Sequence[str]) -> None:
        self.families = [FAMILIES[name] for name in names]
        self.least_deviations = np.array([float(family.takes_counts) for family in self.families])

    def least_squares(self, cells: Cells) -> LeastSquares:
        """A stand-in that needs no estimate of the noise."""
        return LeastSquares.by_deviations(cells, [family.scale for family in self.families])

    @np.errstate(all="ignore")
    def terms(self, cells: Cells, simulated: np.ndarray) -> Terms:
        count = cells.size
        terms = Terms(np.empty(count), np.empty(count), np.empty((count, 2)), np.zeros((count, 2, 2)))
        for family in dict.fromkeys(self.families):
            is_own = np.array([other is family for other in self.families])[cells.outputs]
            exact, censored = (np.flatnonzero(is_own & kind) for kind in (cells.sides == 0, cells.sides != 0))
            density = family.density(cells.values[exact], *simulated[exact].T)
            terms.losses[exact], terms.residuals[exact] = density.losses, density.residuals
            for channel in range(2):
                terms.scores[exact, channel] = density.scores[channel]
                terms.informations[exact, channel, channel] = density.informations[channel]
            if len(censored):
                found = _censored(family, cells.take(censored), *simulated[censored].T)
                for part, values in zip(terms, found, strict=True):
                    part[censored] = values
        return terms

    @np.errstate(all="ignore")
    def surprises(self, cells: Cells, simulated: np.ndarray) -> np.ndarray:
        """The size of each residual. For a count it is that of a normal one which is as rare, since counts are skewed."""
        sizes = np.abs(self.terms(cells, simulated).residuals)
        for output, family in enumerate(self.families):
            if family.takes_counts:
                own = (cells.outputs == output) & (cells.sides == 0)
                counts, (means, arguments) = cells.values[own], simulated[own].T
                sides = np.where(counts > means, 1, -1)
                sizes[own] = (-family.probit(counts - sides / 2, sides, means, arguments)).clip(0, CERTAIN)
        return sizes

    @np.errstate(all="ignore")
    def variances(self, observed: np.ndarray) -> np.ndarray:
        count = len(self.families)
        each = (
            family.variance(observed[:, i], observed[:, count + i]) for i, family in enumerate(self.families)
        )
        return np.column_stack(list(each))


Likelihood: TypeAlias = LeastSquares | NoiseLines


def _largest(values: np.ndarray) -> float:
    return float(np.abs(values).max())


def _censored(family: Family, cells: Cells, mean: np.ndarray, argument: np.ndarray) -> Terms:
    """The loss is −2·log Φ(w), whose curvature is taken as if the probit w were linear."""

    def probit(change_of_mean: np.ndarray | float, change_of_argument: np.ndarray | float) -> np.ndarray:
        return family.probit(cells.values, cells.sides, mean + change_of_mean, argument + change_of_argument)

    w, by_argument = probit(0, 0), NUDGE * np.where(argument > 0, argument, 1)
    by_mean = NUDGE * np.minimum(
        np.sqrt(family.variance(mean, argument)), np.inf if family.scale == "plain" else mean
    )
    slopes = np.column_stack(
        [
            (probit(by_mean, 0) - probit(-by_mean, 0)) / (2 * by_mean),
            (probit(0, by_argument) - probit(0, -by_argument)) / (2 * by_argument),
        ]
    )
    slopes, w = np.where(w[:, None] > CERTAIN / 2, 0, slopes), np.minimum(w, CERTAIN)
    logarithms = log_ndtr(w)
    hazard = np.exp(-(w**2 + LOG_TWO_PI) / 2 - logarithms)
    curvature = (hazard * (hazard + w)).clip(0, 1)
    return Terms(
        losses=-2 * logarithms,
        residuals=cells.sides * np.minimum(w, 0),
        scores=-hazard[:, None] * slopes,
        informations=curvature[:, None, None] * slopes[:, :, None] * slopes[:, None],
    )
