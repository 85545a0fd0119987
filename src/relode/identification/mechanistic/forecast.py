"""Simulations with their uncertainty, for training records and for new ones."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from relode.identification.mechanistic.coordinates import measured_starts
from relode.identification.mechanistic.simulator import Simulator
from relode.optim.least_squares.blocks import Normal, vecdot
from relode.optim.least_squares.side_by_side import minimise

VAGUE = 100.0  # the variance, in coordinates, of a start that is estimated afresh
# Few records cannot show how their unknowns go together, so this share of their covariance is dropped.
SHRINKAGE = 0.1
TRIALS, TOLERANCE = 200, 1e-10


class Estimates(NamedTuple):
    """For each training record the coordinates and their covariance, and for each output the noise's variance."""

    points: np.ndarray
    covariance: np.ndarray
    noise: np.ndarray
    outputs: Sequence[str]

    def typical(self, shared: int) -> tuple[np.ndarray, np.ndarray]:
        """The point of a record about which nothing is known, and its covariance."""
        covariance, own = self.covariance.mean(0), self.points[:, shared:]
        if len(own) > 1 and own.size:
            spread = np.atleast_2d(np.cov(own.T)) * (1 + 1 / len(own))
            covariance[shared:], covariance[:, shared:] = 0, 0
            covariance[:shared, :shared] = self.covariance[0, :shared, :shared]
            covariance[shared:, shared:] = (1 - SHRINKAGE) * spread + np.diag(
                SHRINKAGE * spread.diagonal() + 1e-12
            )
        return self.points.mean(0), covariance


def bands(simulator: Simulator, estimates: Estimates) -> tuple[np.ndarray, np.ndarray]:
    """What is observed at each row, and its standard deviation by the delta method. An output's includes the noise."""
    observed, rows, count = simulator.observe(estimates.points), simulator.rows, len(estimates.noise)
    values, variances = observed[..., 0], np.empty(observed.shape[:2])
    with np.errstate(all="ignore"):
        for first, last, covariance in zip(rows.firsts, rows.lasts, estimates.covariance, strict=True):
            slopes = observed[first:last, :, 1:]
            variances[first:last] = np.abs(vecdot(slopes @ covariance, slopes))
        variances[:, :count] += (
            estimates.noise / rows.weights**2 * (values[:, :count] ** 2 if rows.is_log else 1)
        )
    return values, np.sqrt(variances)


def forecast(
    simulator: Simulator,
    estimates: Estimates,
    known: Sequence[int | None],
    notes: list[str],
    given: Sequence[np.ndarray | None] = (),
) -> tuple[np.ndarray, np.ndarray]:
    """`bands` for the simulator's experiments, which are these training records, or new where `known` is None.

    Their measurements give them new starts, and a new record its own unknowns, held back by the training records'.
    Or their starts are `given`.
    """
    compiled, count = simulator.compiled, estimates.points.shape[1]
    shared, typical = compiled.shared, estimates.typical(compiled.shared)
    priors = [
        typical if index is None else (estimates.points[index], estimates.covariance[index])
        for index in known
    ]
    points, covariance = map(np.array, zip(*priors, strict=True))
    is_measured = np.array([len(own.measured) > 0 for own in simulator.experiments])
    is_new, starts = np.array([index is None for index in known]), compiled.system.estimated_starts
    is_start, is_own = np.arange(count) >= count - len(starts), np.arange(count) >= shared
    for index, values in enumerate(given):
        if values is not None:
            points[index, is_start] = simulator.coordinates.of(np.pad(values, (count - len(starts), 0)))[
                is_start
            ]
            covariance[index] *= np.outer(~is_start, ~is_start)
    is_free = is_measured[:, None] & np.where(is_new[:, None], is_own, is_start)
    own = [name for name in compiled.names[shared:] if name]
    if own and (unseen := np.flatnonzero(is_new & ~is_measured)).size:
        notes.append(
            f"{len(unseen)} record(s), first {simulator.experiments[unseen[0]].name}, are new and have no measurement. "
            f"They get the training records' typical {', '.join(own)}, and the band includes how those differ."
        )
    if (chosen := np.flatnonzero(is_free.any(1))).size:
        parts = points[chosen], covariance[chosen], is_free[chosen]
        points[chosen], covariance[chosen] = _update(simulator, estimates, chosen, *parts, is_start, notes)
    return bands(simulator, estimates._replace(points=points, covariance=covariance))


def _update(
    simulator: Simulator,
    estimates: Estimates,
    records: np.ndarray,
    centres: np.ndarray,
    covariance: np.ndarray,
    is_free: np.ndarray,
    is_start: np.ndarray,
    notes: list[str],
) -> tuple[np.ndarray, np.ndarray]:
    """The most probable free coordinates of these records, and the covariance of all."""
    rows, count, experiments = simulator.rows, len(is_start), [simulator.experiments[i] for i in records]
    lasts = rows.lasts.copy()
    lasts[records] = rows.firsts[records] + [own.measured[-1] + 1 for own in experiments]
    size = np.sqrt(np.nanmean(rows.targets**2)) * rows.weights
    deviations = np.maximum(np.sqrt(estimates.noise), 1e-8 * size + 1e-100)
    warm = simulator.changed(rows=rows._replace(lasts=lasts, weights=rows.weights / deviations))
    identity, has_prior = np.eye(count), is_free & ~is_start
    prior = np.linalg.inv(np.where(has_prior[:, None] & has_prior[:, :, None], covariance, VAGUE * identity))

    def linearise(problems: np.ndarray, at: np.ndarray) -> Normal:
        own = problems % len(records)
        return warm.normal(records[own, None], at).with_prior(prior[own], 0.0, at[:, 0] - centres[own])

    shown = np.full(centres.shape, np.nan)
    shown[:, is_start] = [measured_starts(simulator.compiled, estimates.outputs, own) for own in experiments]
    starts = np.concatenate([centres, np.where(np.isnan(shown), centres, simulator.coordinates.of(shown))])
    low, high = (
        np.tile(np.where(is_free, x, centres), (2, 1))[:, None] for x in simulator.coordinates.bounds
    )
    found = minimise(linearise, starts[:, None], (low, high), count, TRIALS, TOLERANCE)
    best = found.losses.reshape(2, -1).argmin(0) * len(records) + np.arange(len(records))
    if not found.converged[best].all():
        name = experiments[int(found.converged[best].argmin())].name
        notes.append(
            f"The estimates from the warm-up of {name} did not converge, so its prediction is doubtful."
        )
    # The free coordinates have an error of their own, and follow those of the fixed ones.
    matrices, both = (
        linearise(best, found.points[best]).matrices[:, 0],
        is_free[:, None] & is_free[:, :, None],
    )
    inverse = np.linalg.pinv(np.where(both, matrices, 0), rcond=1e-15, hermitian=True)
    follows = (identity - inverse @ matrices) * ~is_free[:, None]
    return found.points[best, 0], inverse + follows @ covariance @ follows.swapaxes(-1, -2)
