"""Solving small linear systems inside a kernel, in place."""

import numpy as np

from relode.ode.cpu.compiling import part


@part
def factorise(matrix: np.ndarray, pivots: np.ndarray, count: int) -> None:
    """LU with row pivoting, of the leading block. LAPACK's calls would cost more than these small sums."""
    for k in range(count):
        best = k
        for i in range(k + 1, count):
            if abs(matrix[i, k]) > abs(matrix[best, k]):
                best = i
        pivots[k] = best
        for j in range(count if best != k else 0):
            matrix[k, j], matrix[best, j] = matrix[best, j], matrix[k, j]
        for i in range(k + 1, count):
            if matrix[i, k] != 0:
                factor = matrix[i, k] / matrix[k, k]
                matrix[i, k] = factor
                for j in range(k + 1, count):
                    matrix[i, j] -= factor * matrix[k, j]


@part
def substitute(matrix: np.ndarray, pivots: np.ndarray, count: int, right: np.ndarray, width: int) -> None:
    for k in range(count):
        for column in range(width):
            right[k, column], right[pivots[k], column] = right[pivots[k], column], right[k, column]
    for i in range(count):
        for k in range(i):
            factor = matrix[i, k]
            if factor != 0:
                for column in range(width):
                    right[i, column] -= factor * right[k, column]
    for i in range(count - 1, -1, -1):
        for k in range(i + 1, count):
            factor = matrix[i, k]
            if factor != 0:
                for column in range(width):
                    right[i, column] -= factor * right[k, column]
        for column in range(width):
            right[i, column] /= matrix[i, i]
