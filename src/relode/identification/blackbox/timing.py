"""How the inputs run between rows and how late they act, as the linear ODE shows it."""

from collections.abc import Callable
from functools import cache

import numpy as np

from relode.identification.blackbox.candidates import CLEAR_MARGIN, LINEAR_MARGIN, Candidates, Choice
from relode.identification.blackbox.delays import guess_delays
from relode.identification.blackbox.preparation import Preparation, Timing
from relode.identification.blackbox.spec import Size
from relode.identification.blackbox.validation import MOSTLY_NOISE

LEAST_DELAY = 2  # rows; a hidden state does as well for less, and feedback feigns as much
MOST_SHIFTS = 6  # rows by which a guessed dead time is moved
MATTERS = 0.03  # of a fit's squared error: a hold that changes the scaled inputs by less cannot be told from another
MOST_SINGLE = 2  # inputs whose holds are tried one by one. Those of more are changed all at once.


class Timings:
    """`candidates` gives those of any timing."""

    def __init__(self, data: Preparation, candidates: Callable[[Timing], Candidates]) -> None:
        self.data, self.candidates = data, cache(candidates)
        # No dead times and those that were found, if the linear ODE cannot decide between them.
        self.doubtful_delays: list[tuple[float, ...]] = []

    def best_linear(self, first: Timing) -> Choice:
        """Another timing is kept if it makes the linear ODE clearly better, or about as good with less."""
        best = self.candidates(first).best_linear()
        for source in self.others(best.source, best.variance):
            other = source.nearest_linear(
                Size.linear(best.size.latent, has_feedthrough=False), may_grow=False
            )
            best = other if other.is_better(best, _margin(other, best)) else best
        return self._delayed(best) if self.data.facts.finds_delays and self.data.units.acting else best

    def others(self, source: Candidates, variance: float) -> list[Candidates]:
        """With one thing changed that is in doubt: the dead times, or a hold that could matter beside this error."""
        doubtful, timing = self.data.doubtful_holds, source.timing
        groups = [[column] for column in doubtful] if len(doubtful) <= MOST_SINGLE else [list(doubtful)]
        changed = (
            tuple(hold if column in group else own for column, own in enumerate(timing.holds))
            for group in groups
            for hold in doubtful[group[0]]
        )
        others = [self.candidates(timing._replace(holds=holds)) for holds in changed if holds != timing.holds]
        others = [
            x
            for x in others
            if np.mean((x.tracks.mean_inputs - source.tracks.mean_inputs) ** 2) > MATTERS * variance
        ]
        return others + [
            self.candidates(timing._replace(delays=x)) for x in self.doubtful_delays if x != timing.delays
        ]

    def _delayed(self, linear: Choice) -> Choice:
        """Dead times that are only about as good stay in doubt, since what is nonlinear may hide most of their gain."""
        plain, gap = linear.source, self.data.facts.gap or 0
        stride, rows = plain.sample.stride, np.zeros(len(self.data.facts.inputs))
        rows[self.data.units.acting] = stride * guess_delays(plain.tracks.each, plain.tracks.bridged())
        if rows.max() < LEAST_DELAY * stride:
            return linear

        def delayed(rows: np.ndarray) -> Candidates:
            return self.candidates(plain.timing._replace(delays=tuple((rows * gap).tolist())))

        def error(rows: np.ndarray) -> float:
            source = delayed(rows)
            return source.linear(source.tracks, size.latent, size.starts_with_feedthrough).variance

        size, direct_rows = delayed(rows).nearest_linear(linear.size).size, rows + stride * (rows > 0)
        for column in np.flatnonzero(rows):
            for shift in stride * np.outer([-1, 1], np.arange(len(rows)) == column):
                for _ in range(MOST_SHIFTS):
                    if (rows + shift).min() < 0 or error(rows + shift) >= error(rows):
                        break
                    rows = rows + shift
        other = delayed(rows).nearest_linear(size)
        if plain.may_feed_through and (other.size.latent or other.size.starts_with_feedthrough):
            # What acts at once was taken by the guess for a quick lag, one row earlier.
            direct = delayed(direct_rows).nearest_linear(
                Size.linear(other.size.latent, has_feedthrough=True), may_grow=False
            )
            if direct.is_better(other, _margin(direct, other)):
                rows, other = direct_rows, direct
        if rows.any() and other.is_better(linear, _margin(other, linear)):
            return other
        if rows.max() > LEAST_DELAY * stride and other.variance < linear.variance:
            self.doubtful_delays = [plain.timing.delays, other.source.timing.delays]
        return linear


def _margin(other: Choice, best: Choice) -> float:
    """About as good on validation rows will do with less, or for a clearly closer fit of the same size."""
    other_size, best_size = ((x.size.latent, x.size.starts_with_feedthrough) for x in (other, best))
    is_simpler = other_size < best_size and other.errors.score < MOSTLY_NOISE
    fits_closer_at_same_size = other_size == best_size and other.leaves_noise and other.is_closer(best)
    return -LINEAR_MARGIN if is_simpler or fits_closer_at_same_size else CLEAR_MARGIN
