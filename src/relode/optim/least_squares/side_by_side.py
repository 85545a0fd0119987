"""Gauss-Newton's iteration for many small problems at once, under bounds: the starts of a search, or profiles."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from relode.optim.least_squares.blocks import Normal, bounded_step
from relode.optim.least_squares.gauss_newton import damping_factor

# Coordinates are about logarithms, and no linear model holds for more than a factor of e² in a parameter.
LONGEST_STEP = 2.0
# The first damping, as a share of the loss: unknowns that can change the loss by less are held back at first.
FIRST_DAMPING = 0.1
TINY = 1e-150


class Minima(NamedTuple):
    """`points` are (problems, records, unknowns). A loss is inf if the problem's start could not be solved."""

    points: np.ndarray
    losses: np.ndarray
    converged: np.ndarray


def step_within(
    normal: Normal, shared: int, damping: np.ndarray, points: np.ndarray, low: np.ndarray, high: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    room = np.maximum(low - points, -LONGEST_STEP), np.minimum(high - points, LONGEST_STEP)
    return bounded_step(normal, shared, np.maximum(damping, TINY), *room)


@np.errstate(all="ignore")
def minimise(
    linearise: Callable[[np.ndarray, np.ndarray], Normal],
    points: np.ndarray,
    bounds: tuple[np.ndarray, np.ndarray],
    shared: int,
    trials: int,
    tolerance: float,
    goal: float = 0.0,
    first_damping: float = FIRST_DAMPING,
    may_go_on: Callable[[], bool] = lambda: True,
) -> Minima:
    """`linearise(problems, points)` is called for the problems that are still open.

    A problem has converged when its loss is at most `goal`, or a step changes it by less than the share `tolerance`.
    """
    low, high = (np.broadcast_to(bound, points.shape) for bound in bounds)
    points, going = points.clip(low, high), np.arange(len(points))
    normal = linearise(going, points)
    losses, converged = normal.losses.sum(1), np.zeros(len(points), bool)
    damping, growth = first_damping * losses, np.full(len(points), 2.0)
    going = going[np.isfinite(losses)]
    for _ in range(trials):
        if not len(going) or not may_go_on():
            break
        here, before, own = points[going], losses[going], (low[going], high[going])
        try:
            change, predicted = step_within(normal.take(going), shared, damping[going], here, *own)
        except np.linalg.LinAlgError:
            damping[going] *= 100
            continue
        tried = (here + change).clip(*own)
        found = linearise(going, tried)
        after = found.losses.sum(1)
        is_better = (after < before) & (predicted > 0)
        damping[going] *= np.where(is_better, damping_factor(before - after, predicted), growth[going])
        growth[going] = np.where(is_better, 2, 2 * growth[going])
        moved = going[is_better]
        points[moved], losses[moved] = tried[is_better], after[is_better]
        for kept, new in zip(normal[1:], found[1:], strict=True):
            kept[moved] = new[is_better]
        # Far from the optimum the loss falls by orders of magnitude, and the damping must not lag behind it.
        damping[moved] *= np.maximum(after / before, 1e-3)[is_better]
        is_flat = (predicted >= 0) & (np.maximum(predicted, before - after) <= tolerance * before)
        converged[going] = is_flat | (losses[going] <= goal) | (damping[going] > before / tolerance**2)
        going = going[~converged[going]]
    return Minima(points, losses, converged)
