"""Following profiles: the least loss that any unknowns have, as one quantity is moved away from its estimate."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from relode.optim.least_squares.blocks import Normal, bounded_step
from relode.optim.least_squares.side_by_side import Minima, minimise, step_within

POINTS, TRIALS = 40, 25  # of a profile, and of the refit at each
ACCURACY = 5e-3  # of a height. The last secant improves on it.
REFIT_ACCURACY = 1e-4  # of the rise at which an interval ends
GROWTH, LONGEST_STRIDE = 2.5, 1.5  # of the distance from one point to the next
FLAT = 0.1  # a height below which strides may double
STEEP = 3.0  # a height too far up for a secant, so that its bracket is halved instead
STALE = 4.0  # a point that was too high gets another try once it can be reached from so many times nearer
NARROW = 1e-3  # of the distance, or of 1: a bracket that still holds a jump is the edge of what can be solved
# What moving another unknown by 1 is taken to cost when the next point is foreseen, as a share of the limit's rise.
INERTIA = 0.01
UNSETTLED = (
    0.25  # of that rise: a refit that promises to fall by more shows no end. At a kink it promises a little.
)

# From the numbers of some profiles and their points (profiles, records, unknowns): the loss with its derivatives,
Loss = Callable[[np.ndarray, np.ndarray], Normal]
# and each one's quantity with its gradient by the unknowns of the first record.
Quantity = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]


class Plan(NamedTuple):
    """For each profile. A height is the root of the loss's rise over `limits`, so that the interval ends at 1.

    It begins at `points`, where the quantity may be off its estimate `centres` already, and goes `signs`·`rooms` at
    most. `reaches` are where a linear model would end it. The quantity is held by a spring that gives `gives` under a
    height of 1. `slots` say which record's unknowns it reads.
    """

    points: np.ndarray
    slots: np.ndarray
    losses: np.ndarray
    limits: np.ndarray
    centres: np.ndarray
    signs: np.ndarray
    rooms: np.ndarray
    reaches: np.ndarray
    gives: np.ndarray


class Traces(NamedTuple):
    """For each profile: the distance at which it `ends`, inf if it is open, and NaN if it was not finished.

    Then the farthest that it `reached` within the limit, and its points there; the `distances` and `heights` that it
    met, NaN past the last; and the points with the lowest loss, which is below the estimate's by `gains`.
    """

    ends: np.ndarray
    reached: np.ndarray
    distances: np.ndarray
    heights: np.ndarray
    within: np.ndarray
    best: np.ndarray
    gains: np.ndarray


class Tracer:
    """Each profile walks outward, and then closes in on the limit. All take their steps together.

    A point that is too high or cannot be solved may only have been started too far off. So it ends nothing until it
    has been tried from nearby.
    """

    def __init__(
        self, plan: Plan, loss: Loss, quantity: Quantity, bounds: list[np.ndarray], shared: int
    ) -> None:
        self.plan, self.loss, self.quantity, self.bounds, self.shared = plan, loss, quantity, bounds, shared
        self.stiffness, every = plan.limits / plan.gives, np.arange(len(plan.signs))
        # The last point within the limit, the distance at which it was held, and its loss with that spring.
        self.last = plan.points.copy()
        self.held = plan.signs * (quantity(every, self.last)[0] - plan.centres)
        self.normal = self._with_spring(every, self.last, self.held)
        # The bracket: its distances and heights, and from how far away its outer end was tried.
        self.near, self.below = np.zeros((2, len(every)))
        self.far, self.above, self.tried_from = np.full((3, len(every)), np.inf)
        self.slopes = 1 / np.minimum(plan.reaches, 1)

    @np.errstate(all="ignore")
    def run(self, may_go_on: Callable[[np.ndarray], bool]) -> Traces:
        """`may_go_on` is shown the gains."""
        plan, count = self.plan, len(self.held)
        distances, heights = np.full((2, count, POINTS), np.nan)
        ends, best, gains = np.where(plan.rooms > 0, np.nan, np.inf), self.last.copy(), np.zeros(count)
        wanted = np.minimum(np.where(self.held > 0, self.held, 1 / self.slopes), plan.rooms)
        is_stuck = np.zeros(count, bool)
        for number in range(POINTS):
            going = np.flatnonzero(np.isnan(ends) & ~is_stuck)
            if not len(going) or not may_go_on(gains):
                break
            here = wanted[going]
            points, normal, _ = self._refit(going, here)
            reached = plan.signs[going] * (self.quantity(going, points)[0] - plan.centres[going])
            losses, pull = normal.losses.sum(1), (self.stiffness[going] * (reached - here)) ** 2
            rise = np.where(losses < np.inf, losses - plan.losses[going], np.inf)
            gain = np.nan_to_num(pull - rise, nan=0)
            is_better = gain > gains[going]
            best[going[is_better]], gains[going[is_better]] = points[is_better], gain[is_better]
            # Against a bound the spring stretches, and so ends the interval there.
            height = np.sqrt(np.maximum(rise, 0)) / plan.limits[going]
            distances[going, number], heights[going, number] = here, height
            is_found = np.abs(height - 1) < ACCURACY
            is_found[is_found] = self._is_settled(going[is_found], points[is_found], normal.take(is_found))
            slopes = np.abs((height - self.below[going]) / (here - self.near[going]))
            ends[going[is_found]] = (reached + (1 - height) / np.maximum(slopes, 1 / here / GROWTH))[is_found]
            stride = here - self.near[going]
            self._bracket(going, here, height, points, normal)
            going, stride = going[~is_found], stride[~is_found]
            is_halved = number > 3 and number % 2 == 1
            wanted[going], ends[going], is_stuck[going] = self._next(going, stride, is_halved)
        return Traces(
            ends=ends,
            reached=self.near,
            distances=distances,
            heights=heights,
            within=self.last,
            best=best,
            gains=gains,
        )

    def _with_spring(self, profiles: np.ndarray, points: np.ndarray, distances: np.ndarray) -> Normal:
        plan, normal, stiffness = self.plan, self.loss(profiles, points), self.stiffness[profiles]
        values, gradients = self.quantity(profiles, points)
        stretch = stiffness * (values - plan.centres[profiles] - plan.signs[profiles] * distances)
        slopes, place = stiffness[:, None] * gradients, (np.arange(len(profiles)), plan.slots[profiles])
        normal.losses[place] += np.where(np.isfinite(stretch + slopes.sum(1)), stretch**2, np.inf)
        normal.gradients[place] += stretch[:, None] * slopes
        normal.matrices[place] += slopes[:, :, None] * slopes[:, None]
        return normal

    def _refit(self, going: np.ndarray, distances: np.ndarray) -> Minima:
        """From where the last point's linear model goes when the spring is moved."""
        plan, last, normal = self.plan, self.last[going], self.normal.take(going)
        moves = plan.signs[going] * (distances - self.held[going])
        pulls = (self.stiffness[going] ** 2 * moves)[:, None] * self.quantity(going, last)[1]
        # Only an unknown at its bound keeps its slope, which holds it there.
        normal.gradients[(self.bounds[0] < last) & (last < self.bounds[1])] = 0
        normal.gradients[np.arange(len(going)), plan.slots[going]] -= pulls
        room = 2 * (1 + np.abs(moves))[:, None, None]
        low, high = np.maximum(self.bounds[0] - last, -room), np.minimum(self.bounds[1] - last, room)
        change = bounded_step(normal, self.shared, INERTIA * plan.limits[going] ** 2, low, high)[0]
        squares = np.maximum(normal.squares.sum(1), 1e-300)
        tolerance = float(np.median(REFIT_ACCURACY * plan.limits[going] ** 2 / squares))
        return minimise(
            lambda problems, points: self._with_spring(going[problems], points, distances[problems]),
            last + np.nan_to_num(change),
            bounds=self.bounds,
            shared=self.shared,
            trials=TRIALS,
            tolerance=tolerance,
            first_damping=tolerance,
        )

    def _is_settled(self, going: np.ndarray, points: np.ndarray, normal: Normal) -> np.ndarray:
        """In a narrow valley that bends, a refit can stall far above the floor. Its linear model then still sees it."""
        if not len(going):
            return np.zeros(0, bool)
        rises = self.plan.limits[going] ** 2
        return step_within(normal, self.shared, INERTIA * rises, points, *self.bounds)[1] < UNSETTLED * rises

    def _bracket(
        self, going: np.ndarray, here: np.ndarray, height: np.ndarray, points: np.ndarray, normal: Normal
    ) -> None:
        is_within = height < 1 + ACCURACY
        inner, outer = going[is_within], going[~is_within]
        self.slopes[inner] = (height[is_within] - self.below[inner]) / (here[is_within] - self.near[inner])
        self.near[inner] = self.held[inner] = here[is_within]
        self.below[inner], self.last[inner] = height[is_within], points[is_within]
        self.normal.put(inner, normal.take(is_within))
        self.far[inner[self.near[inner] >= self.far[inner]]] = np.inf
        self.far[outer], self.above[outer] = here[~is_within], height[~is_within]
        self.tried_from[outer] = self.far[outer] - self.near[outer]

    def _next(self, going: np.ndarray, stride: np.ndarray, is_halved: bool) -> tuple[np.ndarray, ...]:
        """The distances to try, the ends that are now known, and which profiles can go no further.

        Halving ends a slow approach from one side.
        """
        near, below, far, above = (part[going] for part in (self.near, self.below, self.far, self.above))
        rooms, width = self.plan.rooms[going], far - near
        ahead = np.maximum(1 - below, FLAT * ACCURACY) / np.maximum(self.slopes[going], 1e-300)
        longest = np.where(below < FLAT, np.maximum(LONGEST_STRIDE, 2 * stride), LONGEST_STRIDE)
        outward = np.minimum(near + np.minimum(np.minimum(ahead, GROWTH * stride), longest), rooms)
        share = np.where((above > STEEP) | is_halved, 0.5, (1 - below) / (above - below))
        is_stale = (STALE * width <= self.tried_from[going]) & (ahead > 2 * width)
        wanted = np.where(far == np.inf, outward, np.where(is_stale, far, near + share * width))

        is_edge = ~is_stale & (width < NARROW * np.minimum(far, np.minimum(self.plan.reaches[going], 1)))
        # A flat valley that ends in a cliff has only outrun the solver.
        is_valley = is_edge & np.isinf(self.plan.reaches[going]) & (below < FLAT) & (near > 1)
        is_open = is_valley | (near >= rooms)
        is_jump = is_edge & (above < np.inf) & (below < 1 - ACCURACY)
        is_jump[is_jump] = self._is_settled(
            going[is_jump], self.last[going[is_jump]], self.normal.take(going[is_jump])
        )
        return wanted, np.where(is_open, np.inf, np.where(is_jump, near, np.nan)), is_edge
