"""Profile-likelihood intervals: how far an estimate can move before no choice of the others fits well enough."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from relode.identification.mechanistic.parameters import LINEAR_SHARE
from relode.identification.mechanistic.problem import Problem
from relode.identification.mechanistic.tracing import POINTS, Loss, Plan, Tracer, Traces
from relode.identification.mechanistic.uncertainty import Uncertainty, errors_of
from relode.optim.least_squares.blocks import Normal

# With more records, those other than an unknown's own enter by their quadratic model, which keeps the cost linear.
MOST_REFITTED = 16
FARTHEST = 12.0  # in coordinates, past the estimate and the guess: a factor of 160,000, where an interval counts as open
RTOL = 1e-7
# How far the spring gives, as a share of the interval. One that holds a derived quantity must let it bend.
UNKNOWN_GIVES, DERIVED_GIVES = 1e-3, 2e-2
RIDGE_STARTS = 2  # the points farthest from the estimates
BETTER_FIT = 0.05  # in variances of the noise: a smaller gain moves no estimate by a quarter of its error
# Problems are solved side by side up to so many numbers in their matrices, and multiplications for one trial.
AT_ONCE, WORK_AT_ONCE = 2**24, 2e8
MOST_WORK, WORK_PER_RECORD = 4e10, 4e7  # about half a minute's, after which profiles are given up
LINE_POINTS = 201  # at which a derived quantity is looked at, so that a kink is found to 1 % of its interval
SIGNS = np.array([-1.0, 1.0])


class Derived(NamedTuple):
    """A quantity of shared unknowns, with its error by the delta method, and the ends of its interval.

    Unless it `is_regular`, one of its unknowns is not determined, and that error says nothing.
    """

    value: float
    error: float
    ends: np.ndarray
    quantile: float
    is_regular: bool


class Profiles:
    """Arrays of (records, unknowns, the two sides, …), in coordinates. A shared unknown's are in the first record.

    `heights` are the root of the loss's rise at `places`, where 1 is the interval's end. A profile that `is_skipped`,
    for want of time or at a blow-up, has the end of the linear model, or the farthest that it reached.
    `better` are points with a clearly lower loss, if any were met.
    """

    def __init__(
        self, problem: Problem, points: np.ndarray, uncertainty: Uncertainty, guess: np.ndarray
    ) -> None:
        self.problem, self.points, self.uncertainty, self.guess = (
            problem.loosened(RTOL),
            points,
            uncertainty,
            guess,
        )
        parameters, shape = problem.parameters, (*points.shape, 2)
        errors = np.where(uncertainty.is_determined, errors_of(uncertainty.classical), np.inf)
        self.reaches = uncertainty.quantiles * uncertainty.widening * errors
        self.limits = uncertainty.quantiles * uncertainty.widening * np.sqrt(uncertainty.variance)[:, None]
        values, halves = parameters.values(points), self.reaches * parameters.slopes(points)
        sides = (parameters.coordinates(values + sign * halves).clip(*parameters.bounds) for sign in SIGNS)
        self.ends, self.is_skipped = np.stack(list(sides), -1), np.zeros(shape, bool)
        self.places, self.heights = np.full((2, *shape, POINTS), np.nan)
        self.better: np.ndarray | None = None
        # Where the solver's own error would swamp the rise, there is nothing to trace.
        self.can_trace = not uncertainty.is_exact and bool(
            np.isfinite(self.limits).all() and self.limits.all()
        )
        self._within = [points]
        self._last_work = problem.simulator.counts.work + MOST_WORK + WORK_PER_RECORD * len(points)
        self._is_traced = False

    def trace(self, stops_at_better: bool) -> None:
        """The unknowns'. If it `stops_at_better`, the profiles are of no use once there are better points."""
        if not self.can_trace:
            return
        problem, counts, self._is_traced = self.problem, self.problem.simulator.counts, True
        before = counts.work
        self._normal = replace(problem, prior=None).normal(problem.every, self.points[None])
        self._loss = problem.loss(self.points) if problem.prior else float(self._normal.losses.sum())
        for wanted, is_alone in self._batches(work=(counts.work - before) / len(self.points)):
            if stops_at_better and self.better is not None and not is_alone:
                return
            self._trace_unknowns(wanted, is_alone, stops_at_better and not is_alone)

    def derived(self, positions: Mapping[str, int]) -> dict[str, Derived]:
        """The quantities that the simulator observes at these positions, as far as they are finite."""
        if not positions:
            return {}
        uncertainty, found = self.uncertainty, {}
        observed = self.problem.at_the_start(np.array([points[0] for points in self._within]))
        is_open = (np.abs(self.ends[0]) >= np.abs(self.problem.parameters.bounds).max()).any(1)
        for name, position in positions.items():
            value, gradient = float(observed[0, position, 0]), observed[0, position, 1:]
            classical, error = (
                float(np.sqrt(np.abs(gradient @ covariance[0] @ gradient)))
                for covariance in (uncertainty.classical, uncertainty.covariance)
            )
            if not np.isfinite(value + gradient.sum()):
                continue
            is_read = gradient != 0
            is_regular = bool((uncertainty.is_determined[0] & ~is_open)[is_read].all())
            widenings, quantiles = uncertainty.widening[0, is_read], uncertainty.quantiles[0, is_read]
            widening = np.clip(error / classical, 1, widenings.max(initial=1)) if classical > 0 else 1.0
            if not is_regular:
                widening = uncertainty.widening[0, uncertainty.is_determined[0]].max(initial=1)
            quantile = float(quantiles.max() if len(quantiles) else uncertainty.quantiles.min(initial=0))
            error = widening * classical
            linear = Derived(value, error, value + SIGNS * quantile * error, quantile, is_regular)
            met = observed[:, position, 0]
            if not is_read.any() and np.nanmin(met) < np.nanmax(met):  # flat here, as a comparison is
                linear = linear._replace(ends=np.array([np.nanmin(met), np.nanmax(met)]), is_regular=False)
            elif is_regular and classical > 0:
                reach = quantile * widening * uncertainty.classical[0] @ gradient / classical
                linear = self._along(position, linear, reach)
            if self._is_traced and is_read.any() and np.isfinite(linear.ends).all():
                limit = quantile * widening * uncertainty.variance[0] ** 0.5
                linear = linear._replace(ends=self._trace_derived(position, linear, limit, met))
            found[name] = linear
        return found

    def _along(self, position: int, linear: Derived, reach: np.ndarray) -> Derived:
        """With the ends that it takes within the `reach` of the estimates, to either side, as it may have a kink there.

        Across a pole, where it changes its sign by falling or rising against its slopes, it takes any value.
        """
        line = (self.points[0] + np.linspace(-1, 1, LINE_POINTS)[:, None] * reach).clip(
            *self.problem.parameters.bounds
        )
        observed = self.problem.at_the_start(line)[:, position]
        values, slopes = observed[:, 0], observed[:, 1:] @ reach
        changes = np.diff(values)
        if ((values[1:] * values[:-1] < 0) & (changes * slopes[1:] < 0) & (changes * slopes[:-1] < 0)).any():
            return linear._replace(ends=SIGNS * np.inf, is_regular=False)
        return linear._replace(ends=np.array([np.nanmin(values), np.nanmax(values)]))

    def _has_time(self) -> bool:
        return self.problem.simulator.counts.work < self._last_work

    def _batches(self, work: float) -> Iterator[tuple[np.ndarray, bool]]:
        """Rows of (record, unknown, side), and whether only that record is simulated. `work` is one record's."""
        parameters, (records, count) = self.problem.parameters, self.points.shape
        every = np.argwhere(np.broadcast_to(parameters.is_named[:, None], (records, count, 2)))
        every = every[(every[:, 0] == 0) | (every[:, 1] >= parameters.shared)]
        alone = (every[:, 1] >= parameters.shared) & (self.problem.is_separable or records > MOST_REFITTED)
        jobs = min(AT_ONCE / max(count, 1) ** 2, WORK_AT_ONCE / max(work, 1))
        for is_alone in (False, True):
            wanted, size = every[alone == is_alone], max(int(jobs / (1 if is_alone else records)), 1)
            for first in range(0, len(wanted), size):
                yield wanted[first : first + size], is_alone

    def _trace_unknowns(self, wanted: np.ndarray, is_alone: bool, stops_at_better: bool) -> None:
        (record, unknown, side), parameters = wanted.T, self.problem.parameters
        if not self._has_time():
            self.is_skipped[record, unknown, side] = True
            return
        records = record[:, None] if is_alone else np.tile(self.problem.every, (len(wanted), 1))
        signs, centres, bounds = (
            SIGNS[side],
            self.points[record, unknown],
            np.array(parameters.bounds)[side, unknown],
        )
        to_guess = np.maximum(signs * (self.guess[record, unknown] - centres), 0)
        plan = Plan(
            points=self.points[records],
            slots=0 * record if is_alone else record,
            losses=self._normal.losses[0, record] if is_alone else np.full(len(wanted), self._loss),
            limits=self.limits[record, unknown],
            centres=centres,
            signs=signs,
            rooms=np.minimum(np.abs(bounds - centres), to_guess + FARTHEST),
            reaches=self.reaches[record, unknown],
            gives=UNKNOWN_GIVES * np.minimum(self.reaches[record, unknown], 1),
        )
        units = np.eye(len(parameters))[unknown]

        def coordinate(profiles: np.ndarray, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            return points[np.arange(len(profiles)), plan.slots[profiles], unknown[profiles]], units[profiles]

        least_gains = BETTER_FIT * self.uncertainty.variance[record]
        loss = (
            self._alone(record)
            if is_alone
            else lambda profiles, at: self.problem.normal(records[profiles], at)
        )
        traces = Tracer(plan, loss, coordinate, parameters.bounds, parameters.shared).run(
            lambda gains: self._has_time() and not (stops_at_better and (gains > least_gains).any())
        )
        place, is_unfinished = (record, unknown, side), np.isnan(traces.ends)
        linear = np.maximum(signs * (self.ends[place] - centres), traces.reached)
        ends = centres + signs * np.where(is_unfinished, linear, traces.ends)
        self.ends[place] = ends.clip(*np.array(parameters.bounds)[:, unknown])
        self.places[place], self.heights[place] = (
            centres[:, None] + signs[:, None] * traces.distances,
            traces.heights,
        )
        self.is_skipped[place] = is_unfinished
        # Far out along an open side, a formula has lost its digits.
        is_telling = (unknown < parameters.shared) & (np.isfinite(traces.ends) | (plan.rooms < FARTHEST))
        self._within += [] if is_alone else list(traces.within[is_telling])
        self._keep_better(traces, records, is_better=traces.gains > least_gains)

    def _alone(self, record: np.ndarray) -> Loss:
        """Each profile's record, with what the others know of the shared unknowns as a prior."""
        problem, shared = replace(self.problem, prior=None), self.problem.parameters.shared
        if not shared:
            return lambda profiles, points: problem.normal(record[profiles, None], points)
        matrices, pulls = self.uncertainty.inverse.others(), -self._normal.gradients[0, :, :shared]

        def loss(profiles: np.ndarray, points: np.ndarray) -> Normal:
            records, offsets = record[profiles], points[:, 0, :shared] - self.points[0, :shared]
            return problem.normal(records[:, None], points).with_prior(
                matrices[records], pulls[records], offsets
            )

        return loss

    def _keep_better(self, traces: Traces, records: np.ndarray, is_better: np.ndarray) -> None:
        """A record that was refitted alone keeps the shared unknowns as they are."""
        first = self.problem.parameters.shared if records.shape[1] < len(self.points) else 0
        for profile in sorted(np.flatnonzero(is_better), key=traces.gains.__getitem__):
            self.better = self.points.copy() if self.better is None else self.better
            self.better[records[profile], first:] = traces.best[profile, :, first:]

    def _trace_derived(self, position: int, linear: Derived, limit: float, met: np.ndarray) -> np.ndarray:
        """From the most extreme values that the unknowns' profiles have `met`.

        An estimate far out on a ridge does not show that it bends, so then their other ends are started from as well.
        """
        problem, has_error = self.problem, linear.is_regular and linear.error > 0
        unit = LINEAR_SHARE * max(abs(linear.value), linear.error if has_error else 0) or 1.0
        centre = np.arcsinh(linear.value / unit)
        distances = np.nan_to_num(SIGNS[:, None] * (np.arcsinh(met / unit) - centre), nan=0)
        extremes, starts = distances.max(1), [distances.argmax(1)]
        if not linear.is_regular:
            remoteness = [np.abs(points - self.points).max() for points in self._within]
            starts += [np.full(2, index) for index in np.argsort(remoteness)[::-1][:RIDGE_STARTS]]
        sides, is_open = np.tile([0, 1], len(starts)), extremes >= FARTHEST
        reach = linear.quantile * linear.error / np.hypot(unit, linear.value) if has_error else np.inf
        scales = np.where(extremes > 0, np.minimum(extremes, reach), reach)
        plan = Plan(
            points=np.array(
                [self._within[index] for index in np.where(is_open[sides], 0, np.concatenate(starts))]
            ),
            slots=0 * sides,
            losses=np.full(len(sides), self._loss),
            limits=np.full(len(sides), limit),
            centres=np.full(len(sides), centre),
            signs=SIGNS[sides],
            rooms=np.where(is_open, 0, FARTHEST)[sides],
            reaches=scales[sides],
            gives=DERIVED_GIVES * scales.clip(1e-3 * min(reach, 1), 1)[sides],
        )

        def coordinate(profiles: np.ndarray, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            observed = problem.at_the_start(points[:, 0])[:, position]
            return np.arcsinh(observed[:, 0] / unit), observed[:, 1:] / np.hypot(unit, observed[:, :1])

        def loss(profiles: np.ndarray, points: np.ndarray) -> Normal:
            return problem.normal(problem.every.repeat(len(profiles), 0), points)

        tracer = Tracer(plan, loss, coordinate, problem.parameters.bounds, problem.parameters.shared)
        traces = tracer.run(lambda gains: self._has_time())
        by_error = SIGNS * (np.arcsinh(linear.ends / unit) - centre) if has_error else np.inf
        ends, reached = (part.reshape(-1, 2) for part in (traces.ends, traces.reached))
        ends = np.where(np.isnan(ends).all(0), by_error, np.nan_to_num(ends, nan=0, posinf=np.inf).max(0))
        return unit * np.sinh(centre + SIGNS * np.max([ends, reached.max(0), extremes], axis=0))
