"""The search for the best optimum, from several starts."""

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from relode.identification.mechanistic.problem import Problem
from relode.identification.mechanistic.simulator import KernelSimulator
from relode.identification.mechanistic.windows import Windows
from relode.optim.least_squares.side_by_side import FIRST_DAMPING, minimise

# Starts lie within a factor of 30 of the guess, so that they surround the truth when that is ten times off.
REACH = np.log(30)
MOST_STARTS, LEAST_STARTS, NET_STARTS, ROUNDS = 16, 2, 4, 4
# Another round follows unless so many starts agree on a fit that leaves at most this share of the variance.
AGREEING, GOOD_FIT = 3, 0.03
# Where even so few do not agree, more rounds follow, of which every other lies around the best fit so far.
MOST_ROUNDS, NEAR_REACH = 20, np.log(5)
NO_FIT = 0.5  # while more is left, agreement counts for nothing, and the starts reach ever further
# Every start descends roughly. The promising ones go on finely.
ROUGH_RTOL, ROUGH_TOLERANCE, ROUGH_DEPTH = 1e-4, 1e-3, 1e-3
FINE_RTOL, FINE_TOLERANCE, TRIALS = 1e-7, 1e-6, 60
# A promising loss is above the best by at most that one's squares, plus this share of the data's variance.
ROUGH_FLOOR = 1e-5
# Shares of the squares and of the data's variance that are within the fine accuracy.
SAME_LOSS, EXACT = 1e-4, 1e-10
# Multiplications: some seconds' worth, after which no round begins, and three times as many, which end the search.
WORK, MOST_WORK = 1e10, 3e10
SAMPLE = 24  # records that get the whole search; the others start from what these have found
RIVALS = 8  # of the sample's optima, which are tried on all records
DOUBTFUL_SHARE = 0.05  # of the records: those that fit worst get the whole search as well
# A start's simulation may take this many times the steps of the guess's, and at least the second number.
MOST_SLOWDOWN, LEAST_BUDGET = 10, 2000.0
NEARLY_CONTINUOUS = (10.0, 100.0)


class Optimum(NamedTuple):
    """Another local optimum for some `records`, whose loss is higher by `excess`."""

    records: np.ndarray
    points: np.ndarray
    excess: float


class Descents(NamedTuple):
    """Where starts have ended. The first two axes are the starts and the problems."""

    points: np.ndarray
    losses: np.ndarray
    squares: np.ndarray
    converged: np.ndarray


class Search:
    """`guess` is (records, unknowns). `starts` counts those tried for one problem, and `agreeing` the best of them."""

    def __init__(
        self, problem: Problem[KernelSimulator], guess: np.ndarray, varied: np.ndarray, seed: int, end: float
    ) -> None:
        self.guess, self.varied, self.end, self.rng = guess, varied, end, np.random.default_rng(seed)
        self.parameters, self.fine = problem.parameters, problem.loosened(FINE_RTOL)
        simulator, cells = self.fine.simulator, problem.cells
        self._counts, self._begun = simulator.counts, simulator.counts.work
        endings = self.fine.run(self.fine.readout, problem.every[0], guess).jobs.endings
        self._work = (self._counts.work - self._begun) / len(guess)
        self.stand_in = problem.likelihood.least_squares(cells)
        method = simulator.method._replace(rtol=max(simulator.method.rtol, ROUGH_RTOL))
        if len(method.error):
            steps = endings[endings[:, 0] == 0, 2:].sum(1).max(initial=0)
            method = method._replace(record_budget=max(LEAST_BUDGET, MOST_SLOWDOWN * float(steps)))
        if self.stand_in is problem.likelihood and "log" not in self.stand_in.scales:
            method = method._replace(depth=ROUGH_DEPTH)
        self.rough = replace(problem, simulator=simulator.with_method(method))
        self.windows = Windows(self.rough)
        self.variances = np.bincount(cells.records, self.stand_in.total_squares(cells), len(guess))
        self.resolution = EXACT * float(self.variances.sum())
        self.others: list[Optimum] = []
        self.starts = self.agreeing = 0
        self.is_complete = True

    def may_go_on(self) -> bool:
        self.is_complete &= self._counts.work - self._begun < MOST_WORK and time.perf_counter() < self.end
        return self.is_complete

    def outdone(self, by: float) -> None:
        """Takes note of a fit whose loss is lower by so much."""
        if not self.fine.is_separable:
            self.others = [other._replace(excess=other.excess + by) for other in self.others]
        self.agreeing = 0

    def best(self) -> np.ndarray:
        points, (count, unknowns), shared = self.guess.copy(), self.guess.shape, self.parameters.shared
        sample = self._sample()
        records = sample[None] if shared else sample[:, None]
        points[records] = self._explore(records, points[records], self.parameters.bounds, is_first=True)
        points[:, :shared] = points[sample[0], :shared]
        if count == len(sample) and (count == 1 or shared in (0, unknowns)):
            return points
        if shared == unknowns:
            return self._on_all_records(points)
        return self._each_on_its_own(points, typical=np.median(points[sample], 0))

    def _sample(self) -> np.ndarray:
        """Records from all over. With shared unknowns, half are those with the most cells, which may alone tell some."""
        count = len(self.guess)
        if count <= SAMPLE or not self.parameters.shared:
            return np.unique(np.linspace(0, count - 1, SAMPLE).round().astype(int))
        by_size = np.argsort(-np.diff(self.fine.edges), kind="stable")
        richest, others = by_size[: SAMPLE // 2], np.sort(by_size[SAMPLE // 2 :])
        return np.union1d(richest, others[np.linspace(0, len(others) - 1, SAMPLE // 2).round().astype(int)])

    def _on_all_records(self, points: np.ndarray) -> np.ndarray:
        """The sample's best optimum need not be that of all records, so its rivals are tried too."""
        excesses = np.array([other.excess for other in self.others])
        distinct = np.unique(np.round(excesses / (excesses.max(initial=0) + 1e-300), 3), return_index=True)[1]
        starts = [points[0], *(self.others[index].points[0] for index in distinct[:RIVALS])]
        tiled = np.repeat(np.array(starts)[:, None], len(points), 1)
        found = self._descend(self.fine.every, tiled, self.parameters.bounds, np.inf, is_limited=False)
        best, losses, _ = self._choose(self.fine.every, found)
        self.others = self._optima(self.fine.every, found, losses)
        return best[0]

    def _each_on_its_own(self, points: np.ndarray, typical: np.ndarray) -> np.ndarray:
        """With the shared unknowns held, each record is a problem of its own."""
        self.rough, self.fine = replace(self.rough, prior=None), replace(self.fine, prior=None)
        self.windows.problem = replace(self.windows.problem, prior=None)
        each, is_held = self.fine.every.T, np.arange(len(typical)) < self.parameters.shared
        bounds = [np.where(is_held, points[0], bound) for bound in self.parameters.bounds]
        starts = np.concatenate([points, np.where(self.varied, typical, points)])[:, None]
        found = self._descend(each, starts, bounds, np.inf, is_limited=False)
        points = self._choose(each, found)[0]
        misfits = found.squares.min(0) / np.maximum(np.diff(self.fine.edges), 1)
        doubtful = np.argsort(-misfits)[: max(SAMPLE, int(DOUBTFUL_SHARE * len(each)))]
        points[doubtful] = self._explore(each[doubtful], points[doubtful], bounds, is_first=False)
        return points[:, 0]

    def _explore(
        self, records: np.ndarray, first: np.ndarray, bounds: Sequence[np.ndarray], is_first: bool
    ) -> np.ndarray:
        """The best points of the problems in `records`, from `first` and from random starts."""
        has_net = self.parameters.has_weights
        affordable = WORK / max(self._work * records.size * 2 * TRIALS, 1)
        count = int(np.clip(affordable, LEAST_STARTS, NET_STARTS if has_net else MOST_STARTS))
        rounds: list[Descents] = []
        going, losses = np.arange(len(records)), np.full(len(records), np.inf)
        reach, shape = REACH / 4 if has_net else REACH, (count, len(records))
        best = first
        for number in range(1 if has_net else MOST_ROUNDS):
            chosen = records[going]
            if number >= ROUNDS and number % 2:
                starts = self._starts(count, best[going], bounds, NEAR_REACH)
            else:
                starts = self._starts(count, self.guess[chosen], bounds, reach if number < ROUNDS else REACH)
            if not number:
                starts[:2] = first
            flat, tiled = starts.reshape(-1, *starts.shape[2:]), np.tile(chosen, (count, 1))
            shoots = np.repeat(np.arange(count) % (4 if number or has_net else 2) > 0, len(chosen))
            stiffenings = NEARLY_CONTINUOUS if number or has_net else ()
            flat[shoots] = self.windows.descend(
                tiled[shoots], flat[shoots], bounds, stiffenings, self.may_go_on
            )
            untried = np.full((2, *shape), np.inf)
            rounds.append(
                Descents(np.zeros((count, *first.shape)), untried[0], untried[1], np.zeros(shape, bool))
            )
            for kept, new in zip(rounds[-1], self._descend(chosen, flat, bounds, losses[going]), strict=True):
                kept[:, going] = new
            found = Descents(*map(np.concatenate, zip(*rounds, strict=True)))
            best, losses, agreeing = self._choose(records, found)
            left = self._unexplained(records, best, losses)
            needed = np.where(left <= GOOD_FIT, AGREEING, max(AGREEING, count // 2))
            is_open = (agreeing < needed) | (left > NO_FIT) if number + 1 < ROUNDS else agreeing < AGREEING
            going = np.flatnonzero(is_open & (np.isfinite(losses) | (number + 1 < ROUNDS)))
            reach *= 2 if number and (left[going] > NO_FIT).all() else 1
            if not len(going) or self._counts.work - self._begun > WORK or not self.may_go_on():
                break
        if is_first:
            self.starts, self.agreeing = len(found.losses), int(agreeing.min())
            self.others = [] if has_net else self._optima(records, found, losses)
        return best

    def _optima(self, records: np.ndarray, found: Descents, losses: np.ndarray) -> list[Optimum]:
        return [
            Optimum(
                records[problem], found.points[start, problem], found.losses[start, problem] - losses[problem]
            )
            for start, problem in np.argwhere(found.converged)
        ]

    def _unexplained(self, records: np.ndarray, points: np.ndarray, losses: np.ndarray) -> np.ndarray:
        """The share of each problem's variance."""
        if self.stand_in is not self.fine.likelihood:
            losses = replace(self.rough, likelihood=self.stand_in).normal(records, points).losses.sum(1)
        return losses / np.maximum(self.variances[records].sum(1), 1e-300)

    def _starts(
        self, count: int, guess: np.ndarray, bounds: Sequence[np.ndarray], reach: float
    ) -> np.ndarray:
        """A Latin hypercube. All records move alike, and networks get fresh hidden weights."""
        unknowns, is_named = guess.shape[-1], self.parameters.is_named
        shares = self.rng.permuted(np.tile(np.arange(count), (unknowns, 1)), axis=1).T + self.rng.random(
            (count, unknowns)
        )
        each = reach * (self.varied & is_named)
        low, high = np.maximum(guess - each, bounds[0]), np.minimum(guess + each, bounds[1])
        starts = low + (high - low) * shares[:, None, None] / count
        if reach > REACH:
            # The coordinates are no logarithms so far down, so the values themselves are scaled.
            factors = np.exp(each * (2 * shares[:, None, None] / count - 1))
            starts = self.parameters.coordinates(
                factors * np.where(guess == 0, 1, self.parameters.values(guess))
            )
        fresh = self.rng.normal(size=(count, 1, 1, unknowns)) * (guess != 0)
        return np.where(is_named, starts, fresh).clip(*bounds)

    def _descend(
        self,
        records: np.ndarray,
        points: np.ndarray,
        bounds: Sequence[np.ndarray],
        known: np.ndarray | float,
        is_limited: bool = True,
    ) -> Descents:
        """From `points` that list all problems for each start. `known` are losses to beat."""
        tiled = np.tile(records, (len(points) // len(records), 1))

        def descend(
            problem: Problem[KernelSimulator], chosen: np.ndarray, tolerance: float, damping: float
        ) -> Descents:
            minima = minimise(
                lambda problems, at: problem.normal(tiled[chosen[problems]], at),
                points[chosen],
                bounds=bounds,
                shared=self.parameters.shared,
                trials=TRIALS,
                tolerance=tolerance,
                goal=problem.simulator.method.rtol**2 * float(self.variances.min()),
                first_damping=damping,
                may_go_on=self.may_go_on if is_limited else lambda: time.perf_counter() < self.end,
            )
            return Descents(minima.points, minima.losses, minima.squares, minima.converged)

        rough = descend(self.rough, np.arange(len(points)), ROUGH_TOLERANCE, FIRST_DAMPING)
        points, rough.converged[:] = rough.points, False
        losses, squares = (part.reshape(-1, len(records)) for part in (rough.losses, rough.squares))
        margin = _at_the_best(squares, losses)
        limit = np.minimum(losses.min(0), known) + margin + ROUGH_FLOOR * self.variances[records].sum(1)
        chosen = np.flatnonzero((losses <= limit) & (losses < np.inf))
        if len(chosen):
            for kept, new in zip(
                rough, descend(self.fine, chosen, FINE_TOLERANCE, ROUGH_TOLERANCE**2), strict=True
            ):
                kept[chosen] = new
        return Descents(*(part.reshape(-1, len(records), *part.shape[1:]) for part in rough))

    def _choose(self, records: np.ndarray, found: Descents) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each problem's best point and loss, and how many starts are as good. Ties go to that nearest the guess."""
        losses = found.losses.min(0)
        slack = SAME_LOSS * _at_the_best(found.squares, found.losses) + EXACT * self.variances[records].sum(1)
        is_best = found.losses <= losses + slack
        distances = np.abs((found.points - self.guess[records]) * self.parameters.is_named).sum((2, 3))
        chosen = np.where(is_best, distances, np.inf).argmin(0)
        return found.points[chosen, np.arange(len(records))], losses, is_best.sum(0) * np.isfinite(losses)


def _at_the_best(values: np.ndarray, losses: np.ndarray) -> np.ndarray:
    """For each problem, the value at the start with the lowest loss."""
    return values[losses.argmin(0), np.arange(losses.shape[1])]
