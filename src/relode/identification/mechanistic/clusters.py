"""Whether records differ in what they are taken to share, and the errors that allow for it."""

from typing import NamedTuple

import numpy as np
from scipy.special import chdtrc

from relode.optim.least_squares.blocks import Inverse

# Of the effective number of records less one. With fewer, their scatter says nothing.
LEAST_FREEDOM = 1.5
# The chance that records which are alike count as different. It is generous, since that can only widen an interval.
FALSE_ALARMS = 0.05


class Clusters(NamedTuple):
    """The `covariance` of the shared `unknowns` by the records' scatter, and its degrees of freedom for each.

    The records `differ` if that is clearly more than the variances which are assumed.
    """

    unknowns: np.ndarray
    covariance: np.ndarray
    freedoms: np.ndarray
    differ: bool


def clusters_of(
    inverse: Inverse, gradients: np.ndarray, variances: np.ndarray, is_usable: np.ndarray
) -> Clusters | None:
    """The sandwich estimate with each record as a cluster, or None if the records are too few.

    Each record's pull is enlarged by what the fit has absorbed of it, and the degrees of freedom are Satterthwaite's,
    both after Bell and McCaffrey (2002).
    """
    shares = inverse.shares().clip(0, 1)
    freedoms = 1 / np.maximum((shares**2).sum(0), 1 / len(shares)) - 1
    unknowns = np.flatnonzero(is_usable & (freedoms >= LEAST_FREEDOM))
    if not len(unknowns):
        return None
    shares, freedoms, pulls = (
        shares[:, unknowns],
        freedoms[unknowns],
        inverse.influences(gradients)[:, unknowns],
    )
    pulls = (pulls - shares * pulls.sum(0)) / np.sqrt(1 - shares)
    covariance = pulls.T @ pulls
    chances = chdtrc(freedoms, freedoms * covariance.diagonal() / variances[unknowns])
    differ = bool(chances.min() * len(unknowns) < FALSE_ALARMS)
    return Clusters(unknowns=unknowns, covariance=covariance, freedoms=freedoms, differ=differ)


def with_clusters(covariance: np.ndarray, clusters: Clusters) -> np.ndarray:
    """Each record's covariance, grown in the directions in which the records scatter more than it allows."""
    across = covariance[:, :, clusters.unknowns]
    assumed = across[0, clusters.unknowns]
    errors = np.sqrt(assumed.diagonal())
    values, axes = np.linalg.eigh(assumed / np.outer(errors, errors))
    whitening = axes / np.sqrt(np.maximum(values, 1e-14)) / errors[:, None]
    ratios, directions = np.linalg.eigh(whitening.T @ clusters.covariance @ whitening)
    growth = across @ (whitening @ directions * np.sqrt(np.maximum(ratios - 1, 0)))
    return covariance + growth @ growth.swapaxes(1, 2)
