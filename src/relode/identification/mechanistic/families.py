"""The distributions of a measurement y about its curve, each with a mean or median m and one argument."""

import math
from typing import NamedTuple

import numpy as np
from scipy import special

TINY = 1e-150  # in place of a mean of zero, which a count of zero allows
LOG_TWO_PI = math.log(2 * math.pi)


class Density(NamedTuple):
    """−2·log of it, and a residual whose square has the mean 1. Then, by the mean and by the argument, half of the
    loss's slopes and Fisher's information. In all these families the information between the two is zero."""

    losses: np.ndarray
    residuals: np.ndarray
    scores: tuple[np.ndarray, np.ndarray]
    informations: tuple[np.ndarray, np.ndarray]


class Family:
    """`scale` names the transformation under which its noise is about alike everywhere."""

    scale = "plain"
    takes_counts = False

    def density(self, y: np.ndarray, mean: np.ndarray, argument: np.ndarray) -> Density:
        raise NotImplementedError

    def probit(
        self, limit: np.ndarray, side: np.ndarray, mean: np.ndarray, argument: np.ndarray
    ) -> np.ndarray:
        """The w for which Φ(w) is the probability that y is below (side -1) or above (1) the limit."""
        raise NotImplementedError

    def variance(self, mean: np.ndarray, argument: np.ndarray) -> np.ndarray:
        raise NotImplementedError


class Gaussian(Family):
    def density(self, y: np.ndarray, mean: np.ndarray, argument: np.ndarray) -> Density:
        residuals = (mean - y) / argument
        return Density(
            losses=residuals**2 + 2 * np.log(argument) + LOG_TWO_PI,
            residuals=residuals,
            scores=(residuals / argument, (1 - residuals**2) / argument),
            informations=(argument**-2, 2 * argument**-2),
        )

    def probit(
        self, limit: np.ndarray, side: np.ndarray, mean: np.ndarray, argument: np.ndarray
    ) -> np.ndarray:
        return side * (mean - limit) / np.where(argument >= 0, np.abs(argument), np.nan)

    def variance(self, mean: np.ndarray, argument: np.ndarray) -> np.ndarray:
        return argument**2


class Lognormal(Gaussian):
    """The curve is the median, and the argument is the deviation of the logarithm."""

    scale = "log"

    def density(self, y: np.ndarray, mean: np.ndarray, argument: np.ndarray) -> Density:
        losses, residuals, scores, informations = super().density(np.log(y), np.log(mean), argument)
        return Density(
            losses=losses + 2 * np.log(y),
            residuals=residuals,
            scores=(scores[0] / mean, scores[1]),
            informations=(informations[0] / mean**2, informations[1]),
        )

    def probit(
        self, limit: np.ndarray, side: np.ndarray, mean: np.ndarray, argument: np.ndarray
    ) -> np.ndarray:
        return super().probit(np.log(limit), side, np.log(np.maximum(mean, 0)), argument)

    def variance(self, mean: np.ndarray, argument: np.ndarray) -> np.ndarray:
        """About the median."""
        return mean**2 * (np.exp(2 * argument**2) - 2 * np.exp(argument**2 / 2) + 1)


class _Counts(Family):
    scale, takes_counts = "root", True

    def tails(self, count: np.ndarray, mean: np.ndarray, size: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The probabilities of at most this count, and of more."""
        raise NotImplementedError

    def probit(
        self, limit: np.ndarray, side: np.ndarray, mean: np.ndarray, argument: np.ndarray
    ) -> np.ndarray:
        count = np.where(side < 0, np.ceil(limit) - 1, np.floor(limit))
        at_most, more = self.tails(count, np.maximum(mean, 0), argument)
        return side * np.where(more < at_most, special.ndtri(more), -special.ndtri(at_most))

    def _density(self, y: np.ndarray, mean: np.ndarray, size: np.ndarray, logarithms: np.ndarray) -> Density:
        """With nothing by the size. A curve below zero counts as zero."""
        variances = np.where(mean > TINY, self.variance(mean, size), np.inf)
        return Density(
            losses=-2 * logarithms,
            residuals=(mean - y) / np.sqrt(variances),
            scores=((mean - y) / variances, np.zeros(len(y))),
            informations=(1 / variances, np.zeros(len(y))),
        )


class Poisson(_Counts):
    def density(self, y: np.ndarray, mean: np.ndarray, argument: np.ndarray) -> Density:
        mean = np.maximum(mean, 0)
        return self._density(y, mean, argument, special.xlogy(y, mean) - mean - special.gammaln(y + 1))

    def tails(self, count: np.ndarray, mean: np.ndarray, size: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return special.pdtr(count, mean), special.pdtrc(count, mean)

    def variance(self, mean: np.ndarray, argument: np.ndarray) -> np.ndarray:
        return np.maximum(mean, 0)


class NegativeBinomial(_Counts):
    """Of the variance m + m²/size."""

    # Counts with a larger size are Poisson's, to all the digits that the formulas keep.
    LARGEST_SIZE = 1e7

    def density(self, y: np.ndarray, mean: np.ndarray, argument: np.ndarray) -> Density:
        mean, size = (
            np.maximum(mean, 0),
            np.where(argument > 0, np.minimum(argument, self.LARGEST_SIZE), np.nan),
        )
        share = mean / (size + mean)
        choices = -special.betaln(size, y + 1) - np.log(size + y)
        found = self._density(y, mean, size, choices - size * np.log1p(mean / size) + special.xlogy(y, share))
        by_size = (
            special.digamma(size)
            - special.digamma(size + y)
            + np.log1p(mean / size)
            + (y - mean) / (size + mean)
        )
        # The information has no closed form. This one is exact for a large mean, and for a large size.
        information = (special.polygamma(1, size) - 1 / size) * share**2
        is_free = argument < self.LARGEST_SIZE
        return found._replace(
            scores=(found.scores[0], by_size * is_free),
            informations=(found.informations[0], information * is_free),
        )

    def tails(self, count: np.ndarray, mean: np.ndarray, size: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        size = np.minimum(size, self.LARGEST_SIZE)
        share = mean / (size + mean)
        return special.betaincc(count + 1, size, share), special.betainc(count + 1, size, share)

    def variance(self, mean: np.ndarray, argument: np.ndarray) -> np.ndarray:
        return np.maximum(mean, 0) + mean**2 / argument


FAMILIES: dict[str, Family] = {
    "normal": Gaussian(),
    "lognormal": Lognormal(),
    "poisson": Poisson(),
    "negative_binomial": NegativeBinomial(),
}
