"""Tables with more columns than an ODE can use: the outputs' principal components, and the inputs that matter most."""

import math
from collections.abc import Sequence

import numpy as np

from relode.identification.records.record import Record

# Gauss-Newton's work grows with the third power of the outputs, and with the square of the inputs.
MOST_OUTPUTS, MOST_COMPONENTS, MOST_INPUTS = 12, 8, 16
REDUNDANT = (
    0.05  # of one output's variance: a mixture of outputs that is white and smaller is their sensors' noise
)
COMPLETE = 0.9  # the share of the rows that must have all outputs, since a row with few cannot be projected
LEAST_ROWS = 100  # in fewer, any component may look white
MOST_ROWS, BLOCK = 4096, 16  # that are looked at, and how many of them follow each other
EXACT = 1e-4  # of the first component: a smaller one is the rounding of a file's numbers
FILLINGS = 8  # each shrinks the error by about the share of the cells that are missing
CORRELATED = 4.0  # standard errors of a correlation from row to row, which white noise does not reach


def may_reduce(outputs: np.ndarray, is_open: bool) -> bool:
    """Redundant outputs give the state directions that no data constrain, and along which a simulation can run away.

    They are looked for only if the model `is_open`, which is when the user has not said what its state is.
    """
    known, count = ~np.isnan(outputs), outputs.shape[1]
    is_complete = known.all(1).sum() >= max(COMPLETE * known.any(1).sum(), LEAST_ROWS)
    return count > MOST_OUTPUTS or (is_open and count > 1 and is_complete)


def components(scaled: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The centre, and the basis (components, outputs) in which those above the noise have unit variance.

    For a wide table the noise's edge is that of Gavish and Donoho (2014), from the median singular value. In any
    table the last components go if they are white, and no larger than noise alone could make them.
    """
    known = scaled[~np.isnan(scaled).all(1)]
    known = known[np.arange(len(known)) // BLOCK % -(-len(known) // MOST_ROWS) == 0]
    rows, shape = np.nan_to_num(known), min(known.shape) / max(known.shape)
    is_wide = scaled.shape[1] > MOST_OUTPUTS
    # Missing cells are filled from the components, which are then found again.
    for _ in range(FILLINGS if np.isnan(known).any() else 1):
        scores, values, axes = np.linalg.svd(rows - (centre := rows.mean(0)), full_matrices=False)
        edge = max(np.polyval([0.56, -0.95, 1.82, 1.43], shape) * np.median(values), EXACT * values[0])
        # With no gap down to the noise, all components may be signal.
        count = min(int((values > edge).sum()) or len(values), MOST_COMPONENTS) if is_wide else len(values)
        largest = np.sqrt(rows.shape).sum() if is_wide else (REDUNDANT * len(rows)) ** 0.5
        is_noise = _is_white(scores[:, :count]) & (values[:count] < largest) | (
            values[:count] < EXACT * values[0]
        )
        count = np.flatnonzero(~is_noise).max(initial=0) + 1
        rows = np.where(np.isnan(known), centre + scores[:, :count] * values[:count] @ axes[:count], known)
    return centre, values[:count, None] * axes[:count] / len(rows) ** 0.5


def _is_white(columns: np.ndarray) -> np.ndarray:
    lagged = np.abs((columns[1:] * columns[:-1]).sum(0))
    return lagged < CORRELATED * (columns**2).sum(0) / len(columns) ** 0.5


def projected(scaled: np.ndarray, basis: np.ndarray) -> np.ndarray:
    """Each row's components, by least squares on its measured cells; NaN if those are too few."""
    known = ~np.isnan(scaled)
    grams = (known @ (basis[:, None] * basis).reshape(-1, basis.shape[1]).T).reshape(
        -1, len(basis), len(basis)
    )
    found = np.linalg.pinv(grams, hermitian=True) @ (np.nan_to_num(scaled) @ basis.T)[..., None]
    return np.where(known.sum(1)[:, None] >= len(basis), found[..., 0], np.nan)


def leading_inputs(records: Sequence[Record], unit: float) -> list[int]:
    """Chosen one by one, for how well their mean over half a time `unit` explains the outputs' change meanwhile."""
    parts = []
    for record in records:
        lag = int(np.searchsorted(record.times, record.times[0] + unit / 2)) or 1
        sums = np.cumsum(np.vstack([record.inputs[:1] * 0, record.inputs - record.inputs[0]]), 0)
        means = (sums[lag:-1] - sums[: -lag - 1]) / lag + record.inputs[0]
        parts.append((record.outputs[lag:], record.outputs[:-lag], means))
    later, earlier, inputs = (np.concatenate(part) for part in zip(*parts, strict=True))
    rows = np.flatnonzero(~np.isnan(later + earlier).any(1))
    rows = rows[:: -(-len(rows) // MOST_ROWS) or 1]
    known = np.linalg.qr(np.column_stack([earlier[rows], np.ones(len(rows))]))[0]
    targets, inputs = (x[rows] - known @ (known.T @ x[rows]) for x in (later, inputs))
    targets, inputs = (x / (np.linalg.norm(x, axis=0) + 1e-300) for x in (targets, inputs))
    chosen: list[int] = []
    while len(chosen) < MOST_INPUTS:
        gains = ((inputs.T @ targets) ** 2).sum(1) / ((inputs**2).sum(0) + 1e-10)
        best = int(gains.argmax())
        # The best of many unrelated inputs explains about 2·log(inputs) rows' worth.
        if chosen and gains[best] * len(rows) <= 4 * math.log(len(gains)) * (targets**2).sum():
            break
        chosen.append(best)
        axis = inputs[:, best] / (np.linalg.norm(inputs[:, best]) + 1e-300)
        targets, inputs = (x - np.outer(axis, axis @ x) for x in (targets, inputs))
    return sorted(chosen)
