"""Dead times: the inputs as they act, and a first guess of how late that is."""

from collections.abc import Sequence

import numpy as np

from relode.optim.least_squares.shooting import Track

LONGEST = 200  # rows that are tried, and at most a fifth of a record
ORDER = 4  # past outputs in the regression: enough to filter noise and to ring
# A delay must explain this many rows' worth of the error more than none does, which chance does not.
EVIDENCE = 20


def shifted(
    times: np.ndarray, inputs: np.ndarray, delays: Sequence[float], holds: Sequence[str]
) -> np.ndarray:
    """Before the first row an input is taken to be as it is there. A held one is averaged over each interval."""
    result = inputs.copy()
    for column in np.flatnonzero(delays).tolist():
        values, earlier = inputs[:, column], times - delays[column]
        if holds[column] != "zoh":
            result[:, column] = np.interp(earlier, times, values)
            continue
        gaps = np.diff(times)
        integral = np.interp(earlier, times, np.append(0, np.cumsum((values[:-1] - values[0]) * gaps)))
        result[:, column] = values[np.maximum(np.searchsorted(times, earlier, "right") - 1, 0)]
        rows = np.flatnonzero(gaps > 0)
        result[rows, column] = values[0] + np.diff(integral)[rows] / gaps[rows]
    return result


def guess_delays(tracks: Sequence[Track], outputs: np.ndarray) -> np.ndarray:
    """For each input, the rows by which it is late in the best regression on the past of `outputs` and inputs.

    `outputs` are those of all tracks, with no cell missing.
    """
    sizes, inputs = (
        np.array([len(track) for track in tracks]),
        np.concatenate([x.drive[:, 0] for x in tracks]),
    )
    longest, delays = min(int(sizes.max()) // 5, LONGEST), np.zeros(inputs.shape[1], int)
    rows = np.flatnonzero(np.concatenate([np.arange(size) for size in sizes]) > longest + ORDER)
    if len(rows) < 10 * (ORDER * outputs.shape[1] + 2 * len(delays)):
        return delays
    past = [np.ones(len(rows)), *(outputs[rows - lag] for lag in range(1, ORDER + 1))]

    def acting(column: int, delay: int) -> np.ndarray:
        return inputs[rows[:, None] - delay - np.arange(1, 3), column]

    for column in range(len(delays)):
        others = [acting(other, delay) for other, delay in enumerate(delays) if other != column]
        known = np.linalg.qr(np.column_stack([*past, *others]))[0]
        left, losses = outputs[rows] - known @ (known.T @ outputs[rows]), []
        for delay in range(longest):
            own = acting(column, delay)
            own -= known @ (known.T @ own)
            errors = left - own @ np.linalg.lstsq(own, left, rcond=1e-8)[0]
            losses.append(len(rows) * np.log((errors**2).mean(0) + 1e-20).sum())
        if losses and min(losses) < losses[0] - EVIDENCE:
            delays[column] = np.argmin(losses)
    return delays
