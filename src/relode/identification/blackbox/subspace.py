"""A first linear model of any order, by the subspace method: the state is what the past says about the future."""

import math
from typing import NamedTuple

import numpy as np
from scipy.ndimage import uniform_filter1d

from relode.optim.least_squares.shooting import Tracks

PAST = 20  # cells of the outputs that stand for the past, and as many for the future: some times the highest order
LEAST_LAGS = 4
LAGS_PER_TIME_UNIT = 8  # denser rows are averaged, since they add more noise than news
ROWS_PER_REGRESSOR = 3
UNEVEN = 3  # the ratio of long to short gaps past which a number of rows is no lag
# Shares of the data's variance. The past and the future of a smooth input are too alike to be told apart more finely
# than the first, and the second only keeps a matrix regular.
RIDGE, TINY = 1e-5, 1e-8
DELAY = 0.7  # time units between the outputs that stand in for hidden states


class Realisation(NamedTuple):
    """x′ = matrix·(x, u, 1), with its `states` at all rows. The outputs are their leading components + feedthrough·u."""

    matrix: np.ndarray
    feedthrough: np.ndarray
    states: np.ndarray


def realisation(tracks: Tracks, latent: int, has_feedthrough: bool) -> Realisation:
    """N4SID, by Van Overschee and De Moor (1994). Tracks that are too short or uneven for it get `delayed` outputs."""
    count, inputs = tracks.outputs.shape[1], tracks.inputs
    width, gaps = count + latent, np.diff(tracks.times)[_continues(tracks)]
    short, usual, long = np.quantile(gaps, [0.1, 0.5, 0.9]) if len(gaps) else (0, 0, 0)
    lags, stride = _lags(tracks, usual) if long < UNEVEN * short else (0, 1)
    if lags * count <= width:
        return delay_realisation(tracks, latent)

    outputs, rows = tracks.bridged(), np.arange(len(tracks))
    firsts, lasts = tracks.firsts.repeat(tracks.sizes), tracks.lasts.repeat(tracks.sizes)
    is_inner = (rows - lags * stride >= firsts) & (rows + lags * stride <= lasts)
    parts = np.split(np.column_stack([outputs, inputs]), tracks.firsts[1:])
    means = np.concatenate(
        [uniform_filter1d(x, stride, 0, mode="nearest", origin=-(stride // 2)) for x in parts]
    )
    around = means[(rows[:, None] + stride * np.arange(-lags, lags)).clip(firsts[:, None], lasts[:, None])]
    past, future = around[:, :lags].reshape(len(rows), -1), around[:, lags:]
    known = np.column_stack([past, future[..., count:].reshape(len(rows), -1), np.ones(len(rows))])
    gains = _regression(known[is_inner], future[is_inner, :, :count].reshape(-1, lags * count), RIDGE)
    expected = past @ gains[: past.shape[1]]
    expected -= expected[is_inner].mean(0)
    _, sizes, axes = np.linalg.svd(expected[is_inner], full_matrices=False)
    states = expected @ axes[:width].T / (sizes[:width] / is_inner.sum() ** 0.5 + TINY)

    seen = np.column_stack([states, inputs * has_feedthrough, np.ones(len(rows))])
    shown = _regression(seen[is_inner], outputs[is_inner])
    unseen = np.linalg.svd(shown[:width])[0][:, count:]
    states = np.column_stack([states @ shown[:width] + shown[-1], states @ unseen])
    matrix = _by_steps(tracks, states, np.flatnonzero(is_inner), stride, stride * usual)
    return Realisation(matrix, shown[width:-1].T, states)


def delay_realisation(tracks: Tracks, latent: int) -> Realisation:
    """With `delayed` outputs as its states, and no feedthrough."""
    states, shape = delayed(tracks, latent), (tracks.outputs.shape[1], tracks.inputs.shape[1])
    return Realisation(_by_slopes(tracks, states), np.zeros(shape), states)


def delayed(tracks: Tracks, latent: int) -> np.ndarray:
    """A guess of the state at every row: the outputs, then their values a little later."""
    outputs = tracks.outputs.shape[1]
    copies = [tracks.bridged(DELAY * copy) for copy in range(-(-latent // outputs) + 1)]
    return np.concatenate(copies, axis=1)[:, : outputs + latent]


def _continues(tracks: Tracks) -> np.ndarray:
    """Whether each row but the last has a later one in its track."""
    return (np.diff(tracks.times) > 0) & ~np.isin(np.arange(len(tracks) - 1), tracks.lasts)


def _lags(tracks: Tracks, gap: float) -> tuple[int, int]:
    """As many as the tracks have room for, and the rows between them."""
    outputs, inputs = tracks.outputs.shape[1], tracks.inputs.shape[1]
    for lags in range(max(math.ceil(PAST / outputs), LEAST_LAGS), 0, -1):
        stride = max(min(round(1 / gap / LAGS_PER_TIME_UNIT), int(tracks.sizes.max()) // (8 * lags)), 1)
        inner = np.maximum(tracks.sizes - 2 * lags * stride, 0).sum()
        if inner >= max(ROWS_PER_REGRESSOR * lags * (outputs + 2 * inputs), 0.75 * len(tracks)):
            return lags, stride
    return 0, 1


def _regression(known: np.ndarray, wanted: np.ndarray, ridge: float = TINY) -> np.ndarray:
    return np.linalg.solve(known.T @ known + ridge * len(known) * np.eye(known.shape[1]), known.T @ wanted)


def _by_steps(tracks: Tracks, states: np.ndarray, rows: np.ndarray, stride: int, time: float) -> np.ndarray:
    """The ODE whose flow over that `time` is the regression of the state on that `stride` rows earlier."""
    acting = tracks.mean_inputs[rows[:, None] + np.arange(stride)].mean(1)
    known, width = np.column_stack([states[rows], acting, np.ones(len(rows))]), states.shape[1]
    step = _regression(known, states[rows + stride]).T
    factors, modes = np.linalg.eig(step[:, :width].astype(complex))
    # A factor below zero is no flow's. It belongs to noise, and becomes a quick decay.
    factors = np.where(np.abs(factors.imag) < TINY, np.maximum(factors.real, TINY), factors)
    rates = np.log(factors)
    driving = np.where(np.abs(rates) < TINY, 1, rates / (factors - 1 + TINY**2))
    inverse = np.linalg.pinv(modes)
    return np.column_stack([modes * rates @ inverse, modes * driving @ inverse @ step[:, width:]]).real / time


def _by_slopes(tracks: Tracks, states: np.ndarray) -> np.ndarray:
    """The ODE by least squares on the trapezoidal rule."""
    usable = _continues(tracks)
    gaps = np.diff(tracks.times)[usable, None]
    middle = np.column_stack([(states[1:] + states[:-1]) / 2, tracks.inputs[:-1], np.ones(len(usable))])[
        usable
    ]
    slopes, weights = np.diff(states, axis=0)[usable] / gaps, gaps / (1 + gaps**2)
    gram = middle.T @ (weights * middle)
    gram += 1e-4 * (weights.sum() + 1) * np.eye(len(gram))
    return np.linalg.solve(gram, middle.T @ (weights * slopes)).T
