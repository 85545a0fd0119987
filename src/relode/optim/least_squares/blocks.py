"""Normal equations of records that share their first unknowns, at a cost that is linear in the records.

Each record has a block over all its unknowns. The whole matrix is the sum of the blocks, laid over each other in
their first `shared` rows and columns. Arrays may have leading axes for separate problems.
"""

from typing import NamedTuple

import numpy as np

# Bounds that a step runs into are fixed, and the other unknowns solved for again, at most this many times.
PASSES = 3
ROUNDING = 1e-14  # of the diagonal: damping that keeps a singular matrix invertible


def matvec(matrices: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """NumPy has this from 2.2 on, and `vecdot` from 2.0."""
    return (matrices @ vectors[..., None])[..., 0]


def vecdot(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return np.einsum("...i,...i", left, right)


class Normal(NamedTuple):
    """For (problems, records): the loss, which is inf for a record that cannot be solved; the sum of the squared
    residuals, which is the loss's unit; and half of its gradient and curvature. Those of ‖r‖² are Jᵀr and JᵀJ."""

    losses: np.ndarray
    squares: np.ndarray
    gradients: np.ndarray
    matrices: np.ndarray

    def take(self, problems: np.ndarray) -> "Normal":
        return Normal(*(part[problems] for part in self))

    def put(self, problems: np.ndarray, other: "Normal") -> None:
        for part, new in zip(self, other, strict=True):
            part[problems] = new

    def with_prior(
        self, matrices: np.ndarray, gradients: np.ndarray | float, offsets: np.ndarray
    ) -> "Normal":
        """Adds dᵀ·matrices·d + 2·gradientsᵀd in place, where the `offsets` d are of the first unknowns."""
        count, pull = offsets.shape[-1], matvec(matrices, offsets)
        self.losses[:, 0] += vecdot(offsets, pull + 2 * gradients)
        self.squares[:, 0] += vecdot(offsets, pull)
        self.gradients[:, 0, :count] += pull + gradients
        self.matrices[:, 0, :count, :count] += matrices
        return self


def bounded_step(
    normal: Normal, shared: int, damping: np.ndarray, low: np.ndarray, high: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The damped Gauss-Newton step within [low, high], and the decrease that it predicts."""
    gradients, matrices = normal.gradients, normal.matrices
    slopes = gradients.copy()
    slopes[..., :shared] = gradients[..., :shared].sum(1, keepdims=True)
    is_free = np.where(slopes > 0, low < 0, high > 0)
    change = np.zeros_like(gradients)
    for _ in range(PASSES):
        if is_free.all():
            wanted = _solve(matrices.copy(), -gradients, shared, damping)
        else:
            fixed = np.where(is_free, 0, change)
            right = -(gradients + matvec(matrices, fixed)) * is_free
            free = matrices * (is_free[..., None] & is_free[..., None, :])
            wanted = fixed + _solve(free, right, shared, damping)
        change = wanted.clip(low, high)
        if (is_within := change == wanted).all():
            break
        is_free &= is_within
    return change, -vecdot(change, 2 * gradients + matvec(matrices, change)).sum(1)


def _solve(matrices: np.ndarray, right: np.ndarray, shared: int, damping: np.ndarray) -> np.ndarray:
    records, count = right.shape[1:]
    diagonal = np.einsum("...ii->...i", matrices)
    diagonal += ROUNDING * diagonal + damping[:, None, None] / np.where(np.arange(count) < shared, records, 1)
    if records == 1 or not shared:
        return np.linalg.solve(matrices, right[..., None])[..., 0]
    both = np.concatenate([matrices[..., :shared], right[..., None]], -1)
    own = np.linalg.solve(matrices[..., shared:, shared:], both[..., shared:, :])
    schur = (both[..., :shared, :] - matrices[..., :shared, shared:] @ own).sum(1, keepdims=True)
    common = np.linalg.solve(schur[..., :-1], schur[..., -1:])[..., 0]
    return np.concatenate([common.repeat(records, 1), own[..., -1] - matvec(own[..., :-1], common)], -1)


class Inverse:
    """Of one problem's matrix (records, unknowns, unknowns), with `ridge` times its diagonal added."""

    def __init__(self, matrices: np.ndarray, shared: int, ridge: float) -> None:
        records, count = matrices.shape[:2]
        diagonal = np.einsum("rii->ri", matrices).copy()
        diagonal[:, :shared] = diagonal[:, :shared].sum(0)
        sizes = np.sqrt(np.where(diagonal > 1e-200, diagonal, 1.0))
        self._sizes, self._outer = sizes, sizes[:, :, None] * sizes[:, None]
        shares = np.where(np.arange(count) < shared, 1 / records, 1)
        scaled = matrices / self._outer + np.diag(ridge * shares)
        self._own = np.zeros_like(scaled)
        self._own[:, shared:, shared:] = np.linalg.inv(scaled[:, shared:, shared:])
        # What a record's gradient says about the shared unknowns, once its own have followed.
        self._reduce = np.eye(count)[:shared] - scaled[:, :shared] @ self._own
        self._schurs = self._reduce @ scaled[:, :, :shared]
        self._common = np.linalg.inv(schur := self._schurs.sum(0))
        own = np.linalg.slogdet(scaled[:, shared:, shared:])[1].sum() + 2 * np.log(sizes[:, shared:]).sum()
        self.log_determinant = own + np.linalg.slogdet(schur)[1] + 2 * np.log(sizes[0, :shared]).sum()

    def blocks(self) -> np.ndarray:
        """The inverse's block for each record's unknowns."""
        return (self._reduce.swapaxes(-1, -2) @ self._common @ self._reduce + self._own) / self._outer

    def sandwich(self, middle: np.ndarray) -> np.ndarray:
        """The blocks of inverse·middle·inverse."""
        middle, spread = middle / self._outer, self._reduce.swapaxes(-1, -2) @ self._common
        cross = spread @ self._reduce @ middle @ self._own
        common = (
            spread @ (self._reduce @ middle @ self._reduce.swapaxes(-1, -2)).sum(0) @ spread.swapaxes(-1, -2)
        )
        return (common + cross + cross.swapaxes(-1, -2) + self._own @ middle @ self._own) / self._outer

    def quadratic(self, vectors: np.ndarray) -> float:
        """vᵀ·inverse·v, for v as each record's part."""
        vectors = vectors / self._sizes
        reduced = matvec(self._reduce, vectors).sum(0)
        return float(reduced @ self._common @ reduced + vecdot(vectors, matvec(self._own, vectors)).sum())

    def others(self) -> np.ndarray:
        """For each record, what all the others know about the shared unknowns."""
        shared = len(self._common)
        return (self._schurs.sum(0) - self._schurs) * self._outer[:, :shared, :shared]

    def influences(self, gradients: np.ndarray) -> np.ndarray:
        """(records, shared): the step in the shared unknowns that each record's gradient asks for."""
        shared = len(self._common)
        return matvec(self._reduce, gradients / self._sizes) @ self._common / self._sizes[:, :shared]

    def shares(self) -> np.ndarray:
        """(records, shared): each record's share of a shared unknown's variance."""
        return np.einsum("ij,rjk,ki->ri", self._common, self._schurs, self._common) / self._common.diagonal()
