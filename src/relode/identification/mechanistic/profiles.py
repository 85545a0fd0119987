"""Profile-likelihood intervals: how far an unknown can move before no choice of the others fits well enough."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from relode.identification.mechanistic.simulator import Simulator
from relode.identification.mechanistic.uncertainty import Uncertainty
from relode.optim.least_squares.blocks import Normal
from relode.optim.least_squares.side_by_side import minimise

# With more records, those other than an unknown's own enter by their quadratic model, which keeps the cost linear.
MOST_REFITTED = 16
POINTS, TRIALS, ACCURACY = 30, 40, 2e-3
FIRST_SHARE, GROWTH, LONGEST_STRIDE = 0.5, 2.5, 1.5
FARTHEST = 12.0  # in coordinates: a factor of 160,000, past which an interval counts as open
CLIFF, MOST_TRIES = 0.05, 2  # a bracket this narrow, whose inner end is still low, holds a jump
RTOL = 1e-8
# Problems are solved side by side up to so many numbers in their matrices, and multiplications for one trial.
AT_ONCE, WORK_AT_ONCE = 2**24, 2e8
MOST_WORK, WORK_PER_RECORD = 4e10, 4e7  # about half a minute's, after which no more profiles are begun


class Profiles(NamedTuple):
    """Arrays of (records, unknowns, the two sides, …), in coordinates. A shared unknown's are in the first record.

    `heights` are the square root of the loss's rise at `places`, where 1 is the interval's end.
    """

    ends: np.ndarray
    places: np.ndarray
    heights: np.ndarray
    gain: float  # by which the best point that was met lies below the fit, in variances of the noise
    is_skipped: np.ndarray  # for want of time: such an end is that of the linear model


def profiles_of(simulator: Simulator, points: np.ndarray, uncertainty: Uncertainty) -> Profiles:
    simulator = simulator.changed(method=simulator.method._replace(rtol=max(simulator.method.rtol, RTOL)))
    shape, gain, counts, coordinates = (*points.shape, 2), 0.0, simulator.counts, simulator.coordinates
    errors = np.where(uncertainty.is_determined, uncertainty.errors(uncertainty.classical), np.inf)
    reach = uncertainty.quantile * uncertainty.widening * errors * coordinates.slopes(points)
    sides = [coordinates.of(coordinates.values(points) + sign * reach) for sign in (-1, 1)]
    ends = np.stack([side.clip(*coordinates.bounds) for side in sides], -1)
    found, is_skipped = (ends, *np.full((2, *shape, POINTS), np.nan)), np.zeros(shape, bool)
    if uncertainty.is_exact or not uncertainty.freedom > 0:  # the solver's own error would swamp the rise
        return Profiles(found[0], found[1], found[2], gain, is_skipped)
    begun = counts.work
    simulator.run(np.arange(len(points)), points)
    for wanted, is_alone in _batches(simulator, points, (counts.work - begun) / len(points)):
        if counts.work - begun > MOST_WORK + WORK_PER_RECORD * len(points):
            is_skipped[tuple(wanted.T)] = True
            continue
        *parts, own = _Tracing(simulator, points, uncertainty, wanted, is_alone).run()
        for kept, part in zip(found, parts, strict=True):
            kept[tuple(wanted.T)] = part
        gain = max(gain, own)
    return Profiles(found[0], found[1], found[2], gain, is_skipped)


def _batches(simulator: Simulator, points: np.ndarray, work: float) -> Iterator[tuple[np.ndarray, bool]]:
    """Rows of (record, unknown, side), and whether only that record is simulated. `work` is one record's."""
    shared, (records, count) = simulator.compiled.shared, points.shape
    every = np.argwhere(np.broadcast_to(simulator.coordinates.is_named[:, None], (records, count, 2)))
    every = every[(every[:, 0] == 0) | (every[:, 1] >= shared)]
    alone = (every[:, 1] >= shared) & (not shared or records > MOST_REFITTED)
    for is_alone in (False, True):
        jobs = min(AT_ONCE / count**2, WORK_AT_ONCE / max(work, 1))
        wanted, size = every[alone == is_alone], max(int(jobs / (1 if is_alone else records)), 1)
        for first in range(0, len(wanted), size):
            yield wanted[first : first + size], is_alone


class _Tracing:
    def __init__(
        self,
        simulator: Simulator,
        points: np.ndarray,
        uncertainty: Uncertainty,
        wanted: np.ndarray,
        is_alone: bool,
    ) -> None:
        (record, unknown, side), shared = wanted.T, simulator.compiled.shared
        self.shared, self.uncertainty, self.prior = shared, uncertainty, None
        self.records = record[:, None] if is_alone else np.tile(np.arange(len(points)), (len(wanted), 1))
        self.simulator, self.points = (
            simulator.changed(decay=0.0) if is_alone else simulator,
            points[self.records],
        )
        self.sign, self.centre = 2.0 * side - 1, points[record, unknown]
        is_own = (self.records == record[:, None]) | (unknown < shared)[:, None]
        self.is_fixed = is_own[..., None] & (np.arange(points.shape[1]) == unknown[:, None, None])
        self.bound = np.array(simulator.coordinates.bounds)[side, unknown]
        self.limit = uncertainty.quantile * uncertainty.widening[record, unknown] * uncertainty.variance**0.5
        errors = uncertainty.errors(uncertainty.covariance)[record, unknown]
        self.linear = np.where(
            uncertainty.is_determined[record, unknown], uncertainty.quantile * errors, np.inf
        )
        normal = self.simulator.normal(self.records, self.points)
        self.loss = normal.losses.sum(1)
        if is_alone and shared:
            self.prior = uncertainty.inverse.others()[record], -normal.gradients[:, 0, :shared]

    def _refit(
        self, going: np.ndarray, starts: np.ndarray, distances: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        def linearise(problems: np.ndarray, at: np.ndarray) -> Normal:
            normal = self.simulator.normal(self.records[own := going[problems]], at)
            if self.prior is None:
                return normal
            offsets = (at - self.points[own])[:, 0, : self.shared]
            return normal.with_prior(self.prior[0][own], self.prior[1][own], offsets)

        place = (self.centre[going] + self.sign[going] * distances)[:, None, None]
        low, high = (
            np.where(self.is_fixed[going], place, bound) for bound in self.simulator.coordinates.bounds
        )
        # Of the two starts, the extrapolated one can overshoot where the valley bends.
        every = np.arange(len(going))
        losses = [linearise(every, own.clip(low, high)).losses.sum(1) for own in starts]
        starts = starts[np.argmin(losses, 0), every]
        tolerance = ACCURACY / 10 / self.uncertainty.freedom
        return minimise(
            linearise, starts, (low, high), self.shared, TRIALS, tolerance, first_damping=tolerance
        )[:2]

    @np.errstate(all="ignore")
    def run(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, float]:
        """Each profile walks outward from the estimate, and then closes in on the limit."""
        count, gain = len(self.records), 0.0
        places, heights = np.full((2, count, POINTS), np.nan)
        room = np.minimum(np.abs(self.bound - self.centre), FARTHEST)
        inner, outer = np.zeros((2, count)), np.full((2, count), np.inf)  # a distance, and its height
        last, direction, ends = self.points.copy(), np.zeros_like(self.points), self.bound.copy()
        distances, going = (
            np.minimum(FIRST_SHARE * np.minimum(self.linear, 1), room),
            np.flatnonzero(room > 0),
        )
        tries = np.zeros(count, int)
        for number in range(POINTS):
            if not len(going):
                break
            here = distances[going]
            ahead = direction[going] * (here - inner[0, going])[:, None, None]
            starts = np.array([last[going], last[going] + ahead])
            found, losses = self._refit(going, starts, here)
            gain = max(gain, (self.loss[going] - losses).max() / self.uncertainty.variance)
            height = np.sqrt(np.maximum(losses - self.loss[going], 0)) / self.limit[going]
            places[going, number], heights[going, number] = (
                self.centre[going] + self.sign[going] * here,
                height,
            )
            within = going[is_within := height < 1]
            direction[within] = (found - last[going])[is_within] / (here - inner[0, going])[
                is_within, None, None
            ]
            last[within], inner[:, within] = found[is_within], (here[is_within], height[is_within])
            outer[:, going[~is_within]] = here[~is_within], height[~is_within]
            # A point that was too high may have been started too far off. From nearby it gets another try.
            is_cliff = (
                (outer[0] - inner[0] < CLIFF * np.minimum(outer[0], 1))
                & (inner[1] < 1 - 4 * CLIFF)
                & (tries < MOST_TRIES)
            )
            outer[:, is_cliff], tries = np.inf, tries + is_cliff
            (near, below), (far, above) = inner[:, going], outer[:, going]
            share = np.where(above < np.inf, (1 - below) / (above - below), 0.5)
            outward = np.minimum(here * np.clip(1 / height, 1 + ACCURACY, GROWTH), here + LONGEST_STRIDE)
            # Halving now and then ends the slow approach from one side.
            between = near + (far - near) * (0.5 if number > 5 and number % 2 else share)
            distances[going] = np.where(far < np.inf, between, np.minimum(outward, room[going]))
            is_found = np.abs(height - 1) < ACCURACY
            end = np.where(
                above < np.inf, near + (far - near) * share, np.where(is_found, here / height, np.nan)
            )
            ends[going] = np.where(np.isnan(end), ends[going], self.centre[going] + self.sign[going] * end)
            going = going[~is_found & (near < room[going]) & (near < (1 - ACCURACY) * far)]
        # A flat valley that ends in a cliff has only outrun the solver or the fit.
        return (
            np.where(np.isinf(self.linear) & (inner[1] < 2 * CLIFF), self.bound, ends),
            places,
            heights,
            gain,
        )
