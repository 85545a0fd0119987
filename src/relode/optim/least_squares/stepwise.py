"""Stepwise selection of the terms of a least-squares problem, from its normal equations."""

import math

import numpy as np


def _sweep(table: np.ndarray, index: int) -> None:
    """Take a term into the regression, or out of it again (Goodnight 1979)."""
    pivot, column, row = table[index, index], table[:, index].copy(), table[index] / table[index, index]
    table -= np.outer(column, row)
    table[:, index], table[index] = -column / pivot, row
    table[index, index] = 1 / pivot


def stepwise(
    gram: np.ndarray,
    moments: np.ndarray,
    total: float,
    first: np.ndarray,
    is_open: np.ndarray,
    price: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, float]:
    """Minimise log(total − 2·momentsᵀθ + θᵀ·gram·θ) + the terms' `price`, by adding or dropping the best term at a time.

    It begins with the terms `first`, and moves only those that are open. Returns the terms, θ and that minimum.
    """
    sizes = np.sqrt(gram.diagonal()) + 1e-150
    table = np.block([[gram / sizes / sizes[:, None], (moments / sizes)[:, None]], [moments / sizes, total]])
    # The sum of squares is a difference of large numbers, and means nothing below their round-off.
    table[np.diag_indices(len(gram))] += 1e-12
    floor, chosen = 1e-11 * total + 1e-300, first.copy()
    for index in np.flatnonzero(first).tolist():
        _sweep(table, index)
    for _ in range(4 * len(gram)):
        left = max(table[-1, -1], 0) + floor
        changes = table[:-1, -1] ** 2 / np.abs(table.diagonal()[:-1])
        after = np.maximum(left + np.where(chosen, changes, -changes), floor)
        gains = np.where(is_open, np.log(left / after) + np.where(chosen, price, -price), 0)
        if gains.max() <= 1e-9:
            break
        _sweep(table, index := int(gains.argmax()))
        chosen[index] ^= True
    value = math.log(max(table[-1, -1], 0) + floor) + price @ chosen
    return chosen, np.where(chosen, table[:-1, -1] / sizes, 0), value
