"""What a fit leaves over: whether it is noise, and other noise like it."""

import math
from dataclasses import replace

import numpy as np
from scipy.special import fdtrc

from relode.identification.linear_algebra import column_means
from relode.optim.least_squares.shooting import Tracks

EXACT = 4e-7  # of the data's variance: a smaller squared error is that of the steps and of holding the inputs
MOST_LAGS = 200
SIGNIFICANT = 2.5  # standard errors
# A correlation of either sign at one of so many lags, as from a ringing that was missed. A fit itself causes smaller
# ones.
HUM, HUM_LAGS = 0.2, 20
BY_CHANCE = 1e-3  # the p-value under which errors count as related to the inputs


class Residuals:
    """`errors` (rows, outputs) of a fit to `tracks`, NaN where nothing is measured."""

    def __init__(self, errors: np.ndarray, tracks: Tracks) -> None:
        self.errors, self.tracks = errors, tracks
        known = np.nan_to_num(errors)
        self.variances = np.nan_to_num(column_means(errors**2))
        size, count = len(known) + MOST_LAGS, min(MOST_LAGS, len(known) - 1)
        sums = np.fft.irfft(np.abs(np.fft.rfft(known, size, 0)) ** 2, size, 0)[: count + 1]
        self.correlations = sums[1:] / (sums[0] + 1e-300)  # (lags, outputs), from lag 1

    @property
    def duration(self) -> float:
        """The rows that are worth one independent error: the sum of the correlations up to their first zero."""
        mean = self.correlations @ self.variances / (self.variances.sum() + 1e-300)
        return 1 + 2 * float(mean[np.cumprod(mean > 0) > 0].sum())

    @property
    def independent(self) -> float:
        """The number of independent errors that all are worth."""
        return self.tracks.cells / self.duration

    def are_noise(self, rows: float) -> bool:
        """Whether each output's errors are white and unrelated to the inputs. `rows` are those of a time unit."""
        cells, lags = (~np.isnan(self.errors)).sum(0), max(min(round(rows), len(self.correlations)), 1)
        scores = np.maximum(*(self.correlations[:n].sum(0) * np.sqrt(cells / n) for n in (1, lags)))
        largest = np.abs(self.correlations[:HUM_LAGS]).max(0, initial=0)
        is_white = (scores < SIGNIFICANT) & ((largest < HUM) | (largest * np.sqrt(cells) < 2 * SIGNIFICANT))
        rough = np.flatnonzero(self.variances >= EXACT).tolist()
        return bool(is_white[rough].all()) and not any(self._follow_inputs(output, lags) for output in rough)

    def _follow_inputs(self, output: int, lags: int) -> bool:
        """By the F test of a regression on the inputs, their squares, and their past."""
        inputs, rows = self.tracks.inputs, np.flatnonzero(~np.isnan(self.errors[:, output]))
        past = (inputs[np.maximum(rows - lag, 0)] for lag in sorted({0, 1, 2, lags, 2 * lags}))
        known, errors = (
            np.column_stack([np.ones(len(rows)), inputs[rows] ** 2, *past]),
            self.errors[rows, output],
        )
        gains, _, rank, _ = np.linalg.lstsq(known, errors, rcond=1e-6)
        if not 1 < rank < len(rows) / 2:
            return False
        left = np.mean((errors - known @ gains) ** 2) + 1e-300
        return bool(
            fdtrc(rank - 1, len(rows) - rank, (errors.var() / left - 1) * (len(rows) - rank) / (rank - 1))
            < BY_CHANCE
        )

    def redrawn(self, rng: np.random.Generator) -> Tracks:
        """The fitted outputs plus these errors, with a random sign for each block: the wild bootstrap."""
        tracks = self.tracks
        block = max(min(math.ceil(2 * self.duration) - 1, len(tracks) // 8), 1)
        signs = rng.choice([-1, 1], len(tracks))[
            (np.arange(len(tracks)) + rng.integers(block)) // block % len(tracks)
        ]
        is_free = (tracks.outputs > tracks.limits[0]) & (tracks.outputs < tracks.limits[1])
        outputs = np.split(tracks.outputs + self.errors * (1 - signs[:, None]) * is_free, tracks.firsts[1:])
        return Tracks(
            (replace(x, outputs=own) for x, own in zip(tracks.each, outputs, strict=True)), tracks.like
        )
