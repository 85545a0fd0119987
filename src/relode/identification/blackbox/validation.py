"""The errors of free simulations of validation rows, as one score and as a function of the horizon."""

import math
from collections.abc import Sequence

import numpy as np

from relode.identification.blackbox.folds import Fold
from relode.identification.linear_algebra import column_means

WORST = 10.0  # deviations: any larger error counts as this, so that divergence can be compared
MOSTLY_NOISE = 0.3  # margins are shares of at most this error, since much of a larger one is noise
# In time units. In chaos only the short horizons tell models apart, and with a drift only the long ones.
HORIZONS = (4, 16, math.inf)


class Errors:
    """In deviations of the outputs: (rows, outputs) for each fold, NaN where nothing is measured."""

    def __init__(self, errors: Sequence[np.ndarray], folds: Sequence[Fold]) -> None:
        squares = [np.minimum(np.abs(own), WORST) ** 2 + 1e-30 for own in errors]
        self.cells = np.concatenate(errors).clip(-WORST, WORST)
        self.horizons = np.concatenate([fold.forecasts.horizons for fold in folds])
        # An output that is never validated gets the error of its mean.
        self.each = np.nan_to_num(column_means(np.concatenate(squares)), nan=1.0) ** 0.5
        self.pooled = float(np.mean(self.each**2)) ** 0.5
        # Geometric means, so that one fold with events that the others lack does not decide alone.
        self.folds = np.array(
            [_score(own, fold.forecasts.horizons) for own, fold in zip(squares, folds, strict=True)]
        )
        # Nor must one fold that went astray set the band alone.
        typical = math.exp(np.mean([np.log(np.nanmean(own)) / 2 for own in squares]))
        self.discount = min(2 * typical / self.pooled, 1)
        self.score = math.exp(np.log(self.folds).mean())

    def beats(self, other: "Errors", margin: float) -> bool:
        """Whether this error is lower by the share `margin`."""
        return self.score < other.score - margin * min(other.score, MOSTLY_NOISE)


def _score(squares: np.ndarray, horizons: np.ndarray) -> float:
    parts = (squares[horizons <= longest] for longest in HORIZONS)
    return math.exp(np.mean([np.log(np.nanmean(part)) / 2 for part in parts if not np.isnan(part).all()]))
