"""Whether the inputs act late, and by how much, as the linear ODE shows it."""

from collections.abc import Callable
from functools import cache

import numpy as np

from relode.identification.blackbox.delays import guess_delays
from relode.identification.blackbox.preparation import Preparation
from relode.identification.blackbox.search import LINEAR_MARGIN, Choice, Search
from relode.naming import setting

LEAST_DELAY = 2  # rows; a hidden state does as well for less, and feedback feigns as much
MOST_SHIFTS = 6  # rows by which a guessed dead time is moved


def with_delays(data: Preparation, plain: Search, new_search: Callable[[], Search]) -> tuple[Search, Choice]:
    """The search and its best linear ODE. `data` is left with the dead times that are kept.

    They are kept if they make that ODE clearly better. About as good will do if it then has fewer states, or if it
    fits more closely and leaves more than noise, since what is nonlinear may hide most of the gain.
    """
    linear, stride, acting = plain.best_linear(), plain.sample.stride, data.units.acting
    rows = np.zeros(len(data.facts.inputs))
    if data.facts.finds_delays and acting:
        rows[acting] = stride * guess_delays(plain.tracks.each, plain.tracks.bridged())
    if rows.max(initial=0) < LEAST_DELAY * stride:
        return plain, linear

    @cache
    def delayed(*rows: float) -> Search:
        data.delay([count * (data.facts.gap or 0) for count in rows])
        return new_search()

    def error(rows: np.ndarray) -> float:
        search = delayed(*rows)
        return search.linear(search.tracks, latent).variance

    latent = delayed(*rows).best_linear().size.latent
    for column in np.flatnonzero(rows):
        for shift in stride * np.outer([-1, 1], np.arange(len(rows)) == column):
            for _ in range(MOST_SHIFTS):
                if (rows + shift).min() < 0 or error(rows + shift) >= error(rows):
                    break
                rows = rows + shift
    other = delayed(*rows).best_linear()
    is_hidden = (
        rows.max() > LEAST_DELAY * stride
        and other.variance < linear.variance
        and not plain.is_settled(linear)
    )
    margin = -LINEAR_MARGIN if is_hidden or other.size.latent < linear.size.latent else 2 * LINEAR_MARGIN
    if not (rows.any() and other.errors.beats(linear.errors, margin)):
        data.delay(())
        return plain, linear
    data.delay(delays := (rows * (data.facts.gap or 0)).tolist())
    late = ", ".join(f"'{name}' by {x:.4g}" for name, x in zip(data.facts.inputs, delays, strict=True) if x)
    data.notes.append(
        f"The inputs act with a delay (dead time): {late}. {setting('data.delay')} sets another, or 0 none."
    )
    return delayed(*rows), other
