"""Inputs that move together in training, so that the data cannot tell which of them acts."""

from collections.abc import Sequence

import numpy as np

from relode.errors import enumerated

# A mixture of the standardised inputs is all but constant under this deviation, as of two that correlate by 0.99.
CONSTANT = 0.1
MARGIN = 0.25  # deviations by which such a mixture may pass its training range
PART = 0.2  # of the largest weight: an input with less is no part of the mixture

Relation = list[float]  # a mixture's lowest and highest allowed value, and then each input's weight in it


def relations(inputs: np.ndarray, acting: Sequence[int]) -> list[Relation]:
    """The mixtures of the `acting` inputs that hardly change, though each of those does."""
    moving = [column for column in acting if np.ptp(inputs[:, column]) > 0]
    if len(moving) < 2:
        return []
    variances, axes = np.linalg.eigh(np.corrcoef(inputs[:, moving].T))
    weights = np.zeros((int((variances < CONSTANT**2).sum()), inputs.shape[1]))
    weights[:, moving] = axes.T[: len(weights)] / inputs[:, moving].std(0)
    values = inputs @ weights.T
    return np.column_stack([values.min(0) - MARGIN, values.max(0) + MARGIN, weights]).tolist()


def is_broken(found: Sequence[Relation], inputs: np.ndarray) -> np.ndarray:
    """For each row of `inputs`, whether it leaves one of the relations."""
    table = np.reshape(found, (len(found), 2 + inputs.shape[1]))
    values = inputs @ table[:, 2:].T
    return ((values < table[:, 0]) | (values > table[:, 1])).any(1)


def collinear(found: Sequence[Relation], names: Sequence[str], ranges: Sequence[Sequence[float]]) -> str:
    """The names of the inputs that take part, as text."""
    sizes = np.abs(np.array(found)[:, 2:]) * np.ptp(ranges, axis=1)
    takes_part = (sizes > PART * sizes.max(1, keepdims=True)).any(0)
    return enumerated([f"'{name}'" for name, is_part in zip(names, takes_part, strict=True) if is_part])
