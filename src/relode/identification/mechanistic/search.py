"""The search for the best optimum, from several starts."""

import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from relode.identification.mechanistic.simulator import Simulator
from relode.identification.mechanistic.windows import Windows
from relode.optim.least_squares.side_by_side import FIRST_DAMPING, Minima, minimise

# Starts lie within a factor of 30 of the guess, so that they surround the truth when that is ten times off.
REACH = np.log(30)
MOST_STARTS, LEAST_STARTS, NET_STARTS, ROUNDS = 16, 2, 4, 4
# Another round follows unless so many starts agree on a fit that leaves at most this share of the variance.
AGREEING, GOOD_FIT = 3, 0.03
NO_FIT = 0.5  # while more is left, agreement counts for nothing, and the starts reach ever further
# Every start descends roughly, with the first accuracy and tolerance. The promising ones go on with the second.
ROUGH, FINE, TRIALS = (1e-4, 1e-3), (1e-7, 1e-6), 60
ROUGH_DEPTH = 1e-3
PROMISING, ROUGH_FLOOR = (
    2.0,
    1e-5,
)  # up to this many times the best loss, plus this share of the data's variance
SAME_LOSS, EXACT = 1e-4, 1e-10  # shares of the loss and of the data's variance that are within that accuracy
# Multiplications: some seconds' worth, after which no round begins, and three times as many, which end the search.
WORK, MOST_WORK = 1e10, 3e10
SAMPLE = 24  # records that get the whole search; the others start from what these have found
DOUBTFUL_SHARE = 0.05  # of the records: those that fit worst get the whole search as well
# A start's simulation may take this many times the steps of the guess's, and at least the second number.
MOST_SLOWDOWN, LEAST_BUDGET = 10, 2000.0
NEARLY_CONTINUOUS = (10.0, 100.0)


class Optimum(NamedTuple):
    """Another local optimum for some `records`, whose loss is higher by `excess`."""

    records: np.ndarray
    points: np.ndarray
    excess: float


class Search:
    """`guess` is (records, unknowns). `starts` counts those tried for one problem, and `agreeing` the best of them."""

    def __init__(
        self,
        simulator: Simulator,
        outputs: Sequence[str],
        guess: np.ndarray,
        varied: np.ndarray,
        seed: int,
        end: float,
    ) -> None:
        self.guess, self.varied, self.end, self.rng = guess, varied, end, np.random.default_rng(seed)
        self.shared, self.coordinates = simulator.compiled.shared, simulator.coordinates
        method, rows = simulator.method._replace(rtol=max(simulator.method.rtol, FINE[0])), simulator.rows
        self._counts, before = simulator.counts, simulator.counts.work
        endings = simulator.changed(method=method).run(np.arange(len(guess)), guess).endings
        self._begun, self._work = before, (self._counts.work - before) / len(guess)
        self.fine = simulator.changed(method=method)
        if len(method.error):
            steps = endings[endings[:, 0] == 0, 2:].sum(1).max(initial=0)
            method = method._replace(record_budget=max(LEAST_BUDGET, MOST_SLOWDOWN * float(steps)))
        depth = method.depth if rows.is_log else ROUGH_DEPTH
        self.rough = simulator.changed(method=method._replace(rtol=max(method.rtol, ROUGH[0]), depth=depth))
        self.windows = Windows(self.rough, outputs)
        deviations = (rows.targets - np.nanmean(rows.targets, 0)) * rows.weights
        self.variances = np.add.reduceat(np.nansum(deviations**2, 1), rows.firsts)
        self.resolution = EXACT * float(self.variances.sum())
        self.others: list[Optimum] = []
        self.starts = self.agreeing = 0

    def may_go_on(self) -> bool:
        return self._counts.work - self._begun < MOST_WORK and time.perf_counter() < self.end

    def best(self) -> np.ndarray:
        points, (count, unknowns), shared = self.guess.copy(), self.guess.shape, self.shared
        sample = np.unique(np.linspace(0, count - 1, SAMPLE).round().astype(int))
        records = sample[None] if shared else sample[:, None]
        points[records] = self._explore(records, points[records], self.coordinates.bounds, is_first=True)
        points[:, :shared] = points[sample[0], :shared]
        if count == 1 or shared == unknowns or (not shared and count == len(sample)):
            return points
        # With the shared unknowns held, each record is a problem of its own.
        self.rough.decay = self.fine.decay = 0.0
        each = np.arange(count)[:, None]
        is_held = np.arange(unknowns) < shared
        bounds = [np.where(is_held, points[0], bound) for bound in self.coordinates.bounds]
        typical = np.where(self.varied, np.median(points[sample], 0), points)
        starts = np.concatenate([points, typical])[:, None]
        points, losses = self._choose(each, self._descend(each, starts, bounds, np.inf, is_limited=False))[:2]
        rows = self.fine.rows
        doubtful = np.argsort(-losses / (rows.lasts - rows.firsts))[
            : max(SAMPLE, int(DOUBTFUL_SHARE * count))
        ]
        points[doubtful] = self._explore(each[doubtful], points[doubtful], bounds, is_first=False)
        return points[:, 0]

    def _explore(
        self, records: np.ndarray, first: np.ndarray, bounds: Sequence[np.ndarray], is_first: bool
    ) -> np.ndarray:
        """The best points of the problems in `records`, from `first` and from random starts."""
        has_net = not self.coordinates.is_named.all()
        affordable = WORK / max(self._work * records.size * 2 * TRIALS, 1)
        count = int(np.clip(affordable, LEAST_STARTS, NET_STARTS if has_net else MOST_STARTS))
        rounds: list[Minima] = []
        going, losses = np.arange(len(records)), np.full(len(records), np.inf)
        reach = REACH / 4 if has_net else REACH
        for number in range(1 if has_net else ROUNDS):
            own = records[going]
            starts = self._starts(count, self.guess[own], bounds, reach)
            if not number:
                starts[:2] = first
            flat, tiled = starts.reshape(-1, *own.shape[1:], starts.shape[-1]), np.tile(own, (count, 1))
            shoots = np.repeat(np.arange(count) % (4 if number or has_net else 2) > 0, len(own))
            stiffenings = NEARLY_CONTINUOUS if number or has_net else ()
            flat[shoots] = self.windows.descend(
                tiled[shoots], flat[shoots], bounds, stiffenings, self.may_go_on
            )
            shape = count, len(records)
            rounds.append(
                Minima(np.zeros((count, *first.shape)), np.full(shape, np.inf), np.zeros(shape, bool))
            )
            for kept, new in zip(rounds[-1], self._descend(own, flat, bounds, losses[going]), strict=True):
                kept[:, going] = new
            found = Minima(*map(np.concatenate, zip(*rounds, strict=True)))
            best, losses, agreeing = self._choose(records, found)
            left = losses / np.maximum(self.variances[records].sum(1), 1e-300)
            needed = np.where(left <= GOOD_FIT, AGREEING, max(AGREEING, count // 2))
            going = np.flatnonzero((agreeing < needed) | (left > NO_FIT))
            reach *= 2 if number and (left[going] > NO_FIT).all() else 1
            if not len(going) or self._counts.work - self._begun > WORK or not self.may_go_on():
                break
        if is_first:
            self.starts, self.agreeing = len(found.losses), int(agreeing.min())
            for start, problem in np.argwhere(found.converged & (not has_net)):
                excess = found.losses[start, problem] - losses[problem]
                self.others.append(Optimum(records[problem], found.points[start, problem], excess))
        return best

    def _starts(
        self, count: int, guess: np.ndarray, bounds: Sequence[np.ndarray], reach: float
    ) -> np.ndarray:
        """A Latin hypercube. All records move alike, and networks get fresh hidden weights."""
        unknowns, is_named = guess.shape[-1], self.coordinates.is_named
        shares = self.rng.permuted(np.tile(np.arange(count), (unknowns, 1)), axis=1).T + self.rng.random(
            (count, unknowns)
        )
        each = reach * (self.varied & is_named)
        low, high = np.maximum(guess - each, bounds[0]), np.minimum(guess + each, bounds[1])
        starts = low + (high - low) * shares[:, None, None] / count
        if (
            reach > REACH
        ):  # the coordinates are no logarithms so far down, so the values themselves are scaled
            factors = np.exp(each * (2 * shares[:, None, None] / count - 1))
            starts = self.coordinates.of(factors * np.where(guess == 0, 1, self.coordinates.values(guess)))
        fresh = self.rng.normal(size=(count, 1, 1, unknowns)) * (guess != 0)
        return np.where(is_named, starts, fresh).clip(*bounds)

    def _descend(
        self,
        records: np.ndarray,
        points: np.ndarray,
        bounds: Sequence[np.ndarray],
        known: np.ndarray | float,
        is_limited: bool = True,
    ) -> Minima:
        """(starts, problems), from `points` that list all problems for each start. `known` are losses to beat."""
        tiled = np.tile(records, (len(points) // len(records), 1))

        def descend(simulator: Simulator, chosen: np.ndarray, tolerance: float, damping: float) -> Minima:
            return minimise(
                lambda problems, at: simulator.normal(tiled[chosen[problems]], at),
                *(points[chosen], (bounds[0], bounds[1]), self.shared, TRIALS, tolerance),
                goal=simulator.method.rtol**2 * float(self.variances.min()),
                first_damping=damping,
                may_go_on=self.may_go_on if is_limited else lambda: time.perf_counter() < self.end,
            )

        points, losses, converged = descend(self.rough, np.arange(len(points)), ROUGH[1], FIRST_DAMPING)
        each = losses.reshape(-1, len(records))
        limit = PROMISING * np.minimum(each.min(0), known) + ROUGH_FLOOR * self.variances[records].sum(1)
        chosen, converged[:] = np.flatnonzero((each <= limit) & (each < np.inf)), False
        if len(chosen):
            points[chosen], losses[chosen], converged[chosen] = descend(
                self.fine, chosen, FINE[1], ROUGH[1] ** 2
            )
        return Minima(*(x.reshape(-1, len(records), *x.shape[1:]) for x in (points, losses, converged)))

    def _choose(self, records: np.ndarray, found: Minima) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Of (starts, problems): the best point and loss, and how many are as good. Ties go to that nearest the guess."""
        losses = found.losses.min(0)
        is_best = found.losses <= losses * (1 + SAME_LOSS) + EXACT * self.variances[records].sum(1)
        distances = np.abs((found.points - self.guess[records]) * self.coordinates.is_named).sum((2, 3))
        chosen = np.where(is_best, distances, np.inf).argmin(0)
        return found.points[chosen, np.arange(len(records))], losses, is_best.sum(0) * np.isfinite(losses)
