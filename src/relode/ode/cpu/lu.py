"""Solving small linear systems, real or complex, inside a kernel and in place."""

import numpy as np

from relode.ode.cpu.compiling import inlined, part


@inlined
def _size(x: complex) -> float:
    return abs(x.real) + abs(x.imag)


@inlined
def _reciprocal(x: complex) -> complex:
    """Numba's division of complex numbers would raise for a zero."""
    scale = 1 / _size(x)
    unit = x * scale
    return unit.conjugate() * (scale / (unit.real * unit.real + unit.imag * unit.imag))


@part
def factorise(matrix: np.ndarray, pivots: np.ndarray) -> None:
    """LU with row pivoting, whose diagonal holds reciprocals. LAPACK's calls would cost more than these small sums."""
    count = len(matrix)
    for k in range(count):
        best = k
        for i in range(k + 1, count):
            if _size(matrix[i, k]) > _size(matrix[best, k]):
                best = i
        pivots[k] = best
        for j in range(count if best != k else 0):
            matrix[k, j], matrix[best, j] = matrix[best, j], matrix[k, j]
        matrix[k, k] = _reciprocal(matrix[k, k])
        pivot_row = matrix[k, k + 1 :]
        for i in range(k + 1, count):
            if matrix[i, k] != 0:
                matrix[i, k] *= matrix[k, k]
                factor, row = matrix[i, k], matrix[i, k + 1 :]
                for j in range(len(row)):
                    row[j] -= factor * pivot_row[j]


@part
def substitute(matrix: np.ndarray, pivots: np.ndarray, right: np.ndarray) -> None:
    """For each column of `right`."""
    count, width = right.shape
    for k in range(count):
        for column in range(width if pivots[k] != k else 0):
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
            right[i, column] *= matrix[i, i]
