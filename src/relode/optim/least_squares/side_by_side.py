"""Gauss-Newton's iteration for many small problems at once, under bounds: the starts of a search, or profiles."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from relode.optim.least_squares.blocks import Normal, bounded_step
from relode.optim.least_squares.gauss_newton import FIRST_GROWTH, next_damping

# Coordinates are about logarithms, and no linear model holds for more than a factor of e² in a parameter.
LONGEST_STEP = 2.0
# The first damping, as a share of the loss: unknowns that can change the loss by less are held back at first.
FIRST_DAMPING = 0.1
TINY = 1e-150


class Minima(NamedTuple):
    """`points` are (problems, records, unknowns). A loss is inf if the problem's start could not be solved."""

    points: np.ndarray
    normal: Normal
    converged: np.ndarray

    @property
    def losses(self) -> np.ndarray:
        return self.normal.losses.sum(1)

    @property
    def squares(self) -> np.ndarray:
        return self.normal.squares.sum(1)


def step_within(
    normal: Normal, shared: int, damping: np.ndarray, points: np.ndarray, low: np.ndarray, high: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    room = np.maximum(low - points, -LONGEST_STEP), np.minimum(high - points, LONGEST_STEP)
    return bounded_step(normal, shared, np.maximum(damping, TINY), *room)


@np.errstate(all="ignore")
def minimise(
    linearise: Callable[[np.ndarray, np.ndarray], Normal],
    points: np.ndarray,
    *,
    bounds: Sequence[np.ndarray],
    shared: int,
    trials: int,
    tolerance: float,
    goal: float = 0.0,
    first_damping: float = FIRST_DAMPING,
    may_go_on: Callable[[], bool] = lambda: True,
) -> Minima:
    """`linearise(problems, points)` is called for the problems that are still open.

    A problem has converged when its squares are at most `goal`, or when a step promises to lower its loss by less than
    the share `tolerance` of them.
    """
    low, high = (np.broadcast_to(bound, points.shape) for bound in bounds)
    points, going = points.clip(low, high), np.arange(len(points))
    normal = linearise(going, points)
    losses, squares, converged = normal.losses.sum(1), normal.squares.sum(1), np.zeros(len(points), bool)
    damping, growth = first_damping * squares, np.full(len(points), FIRST_GROWTH)
    going = going[np.isfinite(losses)]
    for _ in range(trials):
        if not len(going) or not may_go_on():
            break
        here, lowest, highest = points[going], low[going], high[going]
        try:
            change, predicted = step_within(normal.take(going), shared, damping[going], here, lowest, highest)
        except np.linalg.LinAlgError:
            damping[going] *= 100
            continue
        tried = (here + change).clip(lowest, highest)
        is_flat = (predicted >= 0) & (predicted <= tolerance * squares[going])
        if is_flat.any():
            converged[going[is_flat]] = True
            going, tried, predicted = going[~is_flat], tried[~is_flat], predicted[~is_flat]
            if not len(going):
                break
        found = linearise(going, tried)
        after = found.losses.sum(1)
        decrease = losses[going] - after
        is_better = (decrease > 0) & (predicted > 0)
        damping[going], growth[going] = next_damping(damping[going], growth[going], decrease, predicted)
        moved, found = going[is_better], found.take(is_better)
        # Far from the optimum the loss falls by orders of magnitude, and the damping must not lag behind it.
        left = found.squares.sum(1)
        damping[moved] *= (left / squares[moved]).clip(1e-3, 1)
        points[moved], losses[moved], squares[moved] = tried[is_better], after[is_better], left
        normal.put(moved, found)
        converged[going] = (squares[going] <= goal) | (damping[going] > squares[going] / tolerance**2)
        going = going[~converged[going]]
    return Minima(points, normal, converged)
