"""Simulations with their uncertainty, for training records and for new ones."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.special import chdtri

from relode.identification.doubts import Warn
from relode.identification.mechanistic.likelihood import LeastSquares
from relode.identification.mechanistic.parameters import measured_starts
from relode.identification.mechanistic.problem import Problem
from relode.identification.mechanistic.simulator import KernelSimulator
from relode.identification.mechanistic.wild import leaps
from relode.optim.least_squares.blocks import Normal, vecdot
from relode.optim.least_squares.side_by_side import minimise

VAGUE = 100.0  # the variance, in coordinates, of a start that is estimated afresh
# Few records cannot show how their unknowns go together, so this share of their covariance is dropped.
SHRINKAGE = 0.1
TRIALS, TOLERANCE = 200, 1e-14
LEAST_NOISE = 1e-8  # of the outputs' size, for a fit that was exact
# The chance that a training record's warm-up is taken for another's. Its own estimates err too, which doubles the
# scatter.
MISTAKEN, SCATTER = 1e-3, 2.0


class Fitted(NamedTuple):
    """For each of some records: its coordinates, their covariance, and each output's factor on the noise's variance."""

    points: np.ndarray
    covariance: np.ndarray
    noise: np.ndarray

    def take(self, records: Sequence[int] | np.ndarray) -> "Fitted":
        return Fitted(*(part[records] for part in self))

    def put(self, records: np.ndarray, other: "Fitted") -> None:
        for part, new in zip(self, other, strict=True):
            part[records] = new

    def with_typical(self, shared: int) -> "Fitted":
        """And after them a record about which nothing is known."""
        covariance, others = self.covariance.mean(0), self.points[:, shared:]
        if len(others) > 1 and others.size:
            spread = np.atleast_2d(np.cov(others.T)) * (1 + 1 / len(others))
            covariance[shared:], covariance[:, shared:] = 0, 0
            covariance[:shared, :shared] = self.covariance[0, :shared, :shared]
            covariance[shared:, shared:] = (1 - SHRINKAGE) * spread + np.diag(
                SHRINKAGE * spread.diagonal() + 1e-12
            )
        typical = self.points.mean(0), covariance, self.noise.mean(0)
        return Fitted(*(np.concatenate([part, new[None]]) for part, new in zip(self, typical, strict=True)))


class Bands(NamedTuple):
    """(the simulator's rows, what it observes). An output's `deviations` include the noise, unlike `of_curves`."""

    values: np.ndarray
    deviations: np.ndarray
    of_curves: np.ndarray


@np.errstate(all="ignore")
def bands(problem: Problem, fitted: Fitted) -> Bands:
    """By the delta method."""
    observed, simulator = problem.observe(fitted.points), problem.simulator
    values, of_curves = observed[..., 0], np.empty(observed.shape[:2])
    for first, last, covariance in zip(simulator.firsts, simulator.lasts, fitted.covariance, strict=True):
        slopes = observed[first:last, :, 1:]
        of_curves[first:last] = np.abs(vecdot(slopes @ covariance, slopes))
    variances = of_curves.copy()
    factors = fitted.noise.repeat(simulator.lasts - simulator.firsts, 0)
    variances[:, : len(problem.outputs)] += factors * problem.likelihood.variances(values)
    return Bands(values=values, deviations=np.sqrt(variances), of_curves=np.sqrt(of_curves))


def fitted_to_warmups(
    problem: Problem[KernelSimulator],
    training: Fitted,
    known: Sequence[int | None],
    notes: list[str],
    warn: Warn,
) -> Fitted:
    """For the problem's records, which are these training records, or new where `known` is None.

    Their measurements give them new starts, and a new record its own unknowns, held back by the training records'.
    """
    parameters, new = problem.parameters, len(training.points)
    priors, sources = (
        training.with_typical(parameters.shared),
        np.array([new if x is None else x for x in known]),
    )
    is_measured, is_own = np.diff(problem.edges) > 0, np.arange(len(parameters)) >= parameters.shared
    names = [parameter.name for parameter in parameters.each if parameter.scope == "record"]
    if names and len(unseen := np.flatnonzero((sources == new) & ~is_measured)):
        notes.append(
            f"{len(unseen)} record(s), first {problem.records[unseen[0]].name}, are new and have no measurement. They "
            f"get the training records' typical {', '.join(map(str, names))}, and the band includes how those differ."
        )
    fitted, chosen = priors.take(sources), np.flatnonzero(is_measured)
    if not len(chosen) or not is_own.any():
        return fitted

    def updated(records: np.ndarray, sources: np.ndarray) -> _Update:
        is_free = np.where(sources[:, None] == new, is_own, parameters.is_start)
        return _update(problem, records, priors.take(sources), is_free)

    update = updated(chosen, sources[chosen])
    if names and new > 1 and len(named := np.flatnonzero(sources[chosen] < new)):
        other = updated(chosen[named], np.full(len(named), new))
        is_new = update.losses[named] - other.losses > SCATTER * chdtri(len(names), MISTAKEN)
        update.fitted.put(named[is_new], other.fitted.take(is_new))
        update.converged[named[is_new]] = other.converged[is_new]
        if is_new.any():
            notes.append(
                f"The warm-up of {is_new.sum()} record(s), first {problem.records[chosen[named[is_new]][0]].name}, does "
                f"not fit the training record of that name, so each got its own {', '.join(map(str, names))}."
            )
    fitted.put(chosen, update.fitted)
    if not update.converged.all():
        name = problem.records[chosen[update.converged.argmin()]].name
        warn(f"The estimates from the warm-up of {name} did not converge, so its prediction is doubtful.")
    return fitted


def wild_in_warmups(problem: Problem, points: np.ndarray) -> np.ndarray:
    """Readings that leap away from their neighbours and back, while the curve does not."""
    residuals = np.nan_to_num(problem.linearised(points).terms.residuals)
    return leaps(problem.cells, problem.cells.values) & leaps(problem.cells, residuals)


class _Update(NamedTuple):
    fitted: Fitted
    losses: np.ndarray
    converged: np.ndarray


def _update(
    problem: Problem[KernelSimulator], records: np.ndarray, before: Fitted, is_free: np.ndarray
) -> _Update:
    """The most probable free coordinates of these records, and the covariance of all."""
    parameters, cells, count = problem.parameters, problem.cells, len(records)
    if isinstance(problem.likelihood, LeastSquares):
        noise = np.ones((len(problem.records), len(problem.outputs)))
        noise[records] = before.noise
        size = np.sqrt(np.mean(problem.likelihood.scaled(cells.values, cells.outputs)[0] ** 2))
        deviations = np.maximum(np.sqrt(noise), LEAST_NOISE * size + 1e-100)
        problem = replace(problem, cells=cells._replace(weights=1 / deviations[cells.records, cells.outputs]))
    identity, has_prior = np.eye(len(parameters)), is_free & ~parameters.is_start
    prior = np.linalg.inv(
        np.where(has_prior[:, None] & has_prior[:, :, None], before.covariance, VAGUE * identity)
    )

    def linearise(problems: np.ndarray, points: np.ndarray) -> Normal:
        which = problems % count
        normal = problem.normal(records[which, None], points)
        return normal.with_prior(prior[which], 0.0, points[:, 0] - before.points[which])

    shown, compiled = np.full(before.points.shape, np.nan), problem.simulator.compiled
    shown[:, parameters.is_start] = [
        measured_starts(compiled, problem.outputs, problem.records[i]) for i in records
    ]
    starts = np.concatenate(
        [before.points, np.where(np.isnan(shown), before.points, parameters.coordinates(shown))]
    )
    found = minimise(
        linearise,
        starts[:, None],
        bounds=[
            np.tile(np.where(is_free, bound, before.points), (2, 1))[:, None] for bound in parameters.bounds
        ],
        shared=len(parameters),
        trials=TRIALS,
        tolerance=TOLERANCE,
    )
    best = found.losses.reshape(2, -1).argmin(0) * count + np.arange(count)
    # The free coordinates have an error of their own, and follow those of the fixed ones.
    matrices = np.nan_to_num(found.normal.matrices[best, 0], posinf=0, neginf=0)
    inverse = np.linalg.pinv(
        np.where(is_free[:, None] & is_free[:, :, None], matrices, 0), rcond=1e-15, hermitian=True
    )
    follows = (identity - inverse @ matrices) * ~is_free[:, None]
    covariance = inverse + follows @ before.covariance @ follows.swapaxes(-1, -2)
    return _Update(
        fitted=Fitted(points=found.points[best, 0], covariance=covariance, noise=before.noise),
        losses=found.losses[best],
        converged=found.converged[best],
    )
