"""The steps of a solve, or the segments that an adaptive solve divides into steps."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from relode import limits
from relode.errors import InputError
from relode.ode.controls import SLACK
from relode.ode.methods.tableaus import Tableau

MOST_CACHED_STEPS = 8192
# Without this slack, 0.3 / 0.1 could ask for a fourth step.
ROUNDING = 1 - 1e-6


class Knots(NamedTuple):
    """Where steps end: in which segment, and how far through it.

    If each sample takes its own, `ends` has a column for each, and repeats where that sample does not move.
    """

    segments: np.ndarray
    ends: np.ndarray

    @classmethod
    def of_samples(cls, ends: np.ndarray, counts: np.ndarray) -> "Knots":
        """Each column of `ends` lists a sample's, of which `counts` (segments, samples) are in each segment."""
        most = counts.max(axis=1)
        segments = np.repeat(np.arange(len(counts)), most)
        within = (np.arange(len(segments)) - (most.cumsum() - most)[segments])[:, None]
        lasts = counts.cumsum(axis=0)
        rows = np.minimum((lasts - counts)[segments] + within, (lasts - 1)[segments])
        return cls(segments, np.take_along_axis(ends, rows, axis=0))

    @classmethod
    def side_by_side(cls, samples: Sequence["Knots"]) -> "Knots":
        ends = np.ones((max(len(each.ends) for each in samples), len(samples)))
        for column, each in zip(ends.T, samples, strict=True):
            column[: len(each.ends)] = each.ends
        return cls.of_samples(ends, np.stack([np.bincount(each.segments) for each in samples], axis=1))

    def of_sample(self, index: int) -> "Knots":
        # Complex numbers are ordered by their real part first.
        distinct = np.unique(self.segments + 1j * self.ends[:, index])
        distinct = distinct[distinct.imag > 0]
        return Knots(distinct.real.astype(np.int64), distinct.imag)


@dataclass(eq=False)
class Grid:
    """Step j goes from points[j] to points[j + 1], and output i is the state after outputs[i] steps.

    With `places`, an output lies only that far through the last of them. The step lies in `intervals[j]`, of which
    it covers the fractions from `offsets[j]` to `offsets[j]` + `shares[j]`. The last axis of these and of `points`
    and `sizes` has one entry, or one for each trajectory; a trajectory that needs fewer steps than the others takes
    steps of size zero. Where the field jumps between steps, a `margin` keeps the times that it sees clear of their
    ends, by that share of themselves.
    """

    points: np.ndarray
    sizes: np.ndarray
    outputs: np.ndarray
    intervals: np.ndarray
    offsets: np.ndarray
    shares: np.ndarray
    places: np.ndarray | None = None
    margin: float = 0.0
    tables: dict[Any, Any] = field(default_factory=dict, init=False)

    def __len__(self) -> int:
        return len(self.intervals)

    def evaluations(self, tableau: Tableau) -> int:
        return len(self) * tableau.stages

    def times_at(self, step: int, place: float, inside: bool) -> np.ndarray:
        """`step_control.time_at` for each trajectory."""
        start, end = self.points[step], self.points[step + 1]
        times = (
            end - inside * np.copysign(end * 2.0**-52, end - start)
            if place >= 1
            else start + place * (end - start)
        )
        return times.clip(np.minimum(start, end), np.maximum(start, end))

    def section(self, first: int, last: int, outputs: np.ndarray, places: np.ndarray | None = None) -> "Grid":
        """The steps from `first` up to `last`, with other outputs, counted from the whole grid's start."""
        own = slice(first, last)
        where = self.intervals[own], self.offsets[own], self.shares[own]
        return Grid(
            self.points[first : last + 1], self.sizes[own], outputs - first, *where, places, self.margin
        )

    def trajectory(self, index: int) -> "Grid":
        own = [index] if self.points.shape[1] > 1 else [0]
        return replace(
            self, **{name: getattr(self, name)[:, own] for name in ("points", "sizes", "offsets", "shares")}
        )

    def with_outputs_at(self, times: np.ndarray) -> "Grid":
        """For `times` (outputs,) that all trajectories share, and that may lie within steps."""
        points = self.points[:, 0]
        sign = np.sign(points[-1] - points[0])
        outputs = np.searchsorted(sign * points, sign * times)
        within = points[outputs] != times
        places, steps = np.ones(len(times)), outputs[within] - 1
        places[within] = (times[within] - points[steps]) / self.sizes[steps, 0]
        return replace(self, outputs=outputs, places=places if within.any() else None)

    def with_all_outputs(self) -> "Grid":
        if "all outputs" not in self.tables:
            self.tables["all outputs"] = replace(self, outputs=np.arange(len(self) + 1), places=None)
        return self.tables["all outputs"]

    def split(self, counts: np.ndarray) -> "Grid":
        """Each step in so many equal parts."""
        counts = counts.astype(np.int64)
        parents = np.repeat(np.arange(len(self)), counts)
        return self.divided(
            Knots(
                parents, (np.arange(len(parents)) + 1 - (counts.cumsum() - counts)[parents]) / counts[parents]
            )
        )

    def divided(self, knots: Knots) -> "Grid":
        """Each step in parts, the last of which ends at 1."""
        parents, ends = knots
        by_trajectory = ends.reshape(len(ends), -1)
        outputs, places = parents.searchsorted(self.outputs), None
        starts = np.concatenate([by_trajectory[:1], by_trajectory[:-1]])
        starts[parents.searchsorted(np.arange(len(self)))] = 0
        parts, sizes, shares = (
            by_trajectory - starts,
            self.sizes.take(parents, 0),
            self.shares.take(parents, 0),
        )
        points = np.empty((len(ends) + 1, max(parts.shape[1], sizes.shape[1])))
        points[:-1], points[-1] = self.points.take(parents, 0) + starts * sizes, self.points[-1]
        if self.places is not None:
            # Complex numbers are ordered by their real part first.
            last = (parents + 1j * ends).searchsorted(self.outputs - 1 + 1j * self.places)
            outputs, places = last + 1, (self.places - starts.take(last)) / parts.take(last)
            is_start = self.outputs == 0
            outputs[is_start], places[is_start] = 0, 1
        where = self.intervals[parents], self.offsets.take(parents, 0) + starts * shares, parts * shares
        return Grid(points, parts * sizes, outputs, *where, places, self.margin)

    def within(self, step: int, start: np.ndarray, end: np.ndarray) -> "Grid":
        """One step, from `start` to `end` of the way through this one. Each has an entry for each trajectory."""
        size, share, parts = self.sizes[step], self.shares[step], end - start
        last = np.where(end == 1, self.points[step + 1], self.points[step] + end * size)
        return Grid(
            points=np.stack([self.points[step] + start * size, last]),
            sizes=(parts * size)[None],
            outputs=np.arange(2),
            intervals=self.intervals[step : step + 1],
            offsets=(self.offsets[step] + start * share)[None],
            shares=(parts * share)[None],
        )

    def merged(self, stops: np.ndarray) -> "Grid":
        """One step from each of these points to the next. They include the outputs."""
        firsts, points = stops[:-1], self.points[stops]
        where = self.intervals[firsts], self.offsets[firsts], np.add.reduceat(self.shares, firsts)
        return Grid(
            points, np.diff(points, axis=0), np.searchsorted(stops, self.outputs), *where, margin=self.margin
        )

    def reversed(self) -> "Grid":
        """The same steps from the end to the start. No output may lie within one."""
        if "reversed" not in self.tables:
            where = self.intervals[::-1], (self.offsets + self.shares)[::-1], -self.shares[::-1]
            self.tables["reversed"] = Grid(
                self.points[::-1],
                -self.sizes[::-1],
                len(self) - self.outputs[::-1],
                *where,
                margin=self.margin,
            )
        return self.tables["reversed"]


def make_grid(times: np.ndarray, steps: int = 1, max_step: float | None = None) -> Grid:
    """Equal steps between `times` of shape (outputs, 1 or trajectories)."""
    further = np.abs(times[-1] - times[0]).sum() / max_step if max_step else 0
    if times.size * steps + further <= MOST_CACHED_STEPS:
        return _small_grid(times.tobytes(), times.shape, steps, max_step)
    return _grid(times, steps, max_step)


def make_segments(times: np.ndarray, breaks: np.ndarray, at_outputs: bool) -> Grid:
    """Segments that end at `breaks`, and `at_outputs` also at `times`. Times of their own end them always."""
    if times.shape[1] > 1 or len(times) == 1 or (at_outputs and not len(breaks)):
        return make_grid(times)
    build = _segments if len(times) + len(breaks) > MOST_CACHED_STEPS else _small_segments
    return build(times.tobytes(), breaks.tobytes(), at_outputs)


def check_times(times: np.ndarray) -> None:
    if not np.isfinite(times).all():
        raise InputError("times must be finite.")
    gaps = np.diff(times, axis=0)
    if ((gaps > 0).any(axis=0) & (gaps < 0).any(axis=0)).any():
        raise InputError("times must run in one direction. Sort them.")


def _segments(time_bytes: bytes, break_bytes: bytes, at_outputs: bool) -> Grid:
    times, breaks = np.frombuffer(time_bytes), np.frombuffer(break_bytes)
    check_times(times)
    if not at_outputs and np.diff(times).all():
        return _segments(times[[0, -1]].tobytes(), break_bytes, True).with_outputs_at(times)
    ordered = np.sort(times)
    after = np.searchsorted(ordered, breaks).clip(1, len(times) - 1)
    is_apart = np.minimum(breaks - ordered[after - 1], ordered[after] - breaks) > SLACK * np.abs(breaks).max(
        initial=0
    )
    points = np.concatenate([times, breaks[is_apart]])
    order = np.argsort(np.sign(times[-1] - times[0]) * points, kind="stable")
    points, is_output = points[order, None], order < len(times)
    intervals, sizes = is_output.cumsum()[:-1] - 1, np.diff(points, axis=0)
    gaps = np.diff(times)[intervals, None]
    offsets, shares = (
        part / np.where(gaps, gaps, 1) for part in (points[:-1] - times[intervals, None], sizes)
    )
    return Grid(points, sizes, np.flatnonzero(is_output), intervals, offsets, np.where(gaps, shares, 1))


_small_segments = lru_cache(maxsize=32)(_segments)


@lru_cache(maxsize=32)
def _small_grid(times: bytes, shape: tuple[int, ...], steps: int, max_step: float | None) -> Grid:
    return _grid(np.frombuffer(times).reshape(shape), steps, max_step)


def _grid(times: np.ndarray, steps: int, max_step: float | None) -> Grid:
    check_times(times)
    gaps = np.diff(times, axis=0)
    counts = np.full(gaps.shape, float(steps))
    if max_step is not None:
        counts = np.maximum(counts, np.ceil(np.abs(gaps) / max_step * ROUNDING))
    most = counts.max(axis=1)
    if most.sum() * times.shape[1] > limits.GRID or most.max(initial=0) > limits.STEPS * 10:
        raise InputError(
            f"The solve would take {most.sum() * times.shape[1]:.3g} steps, up to {most.max():.3g} between two "
            f"output times; the limits are {limits.GRID:,} and {limits.STEPS * 10:,}. Take longer steps."
        )
    outputs = np.concatenate([[0], most.cumsum()]).astype(np.int64)
    intervals = np.repeat(np.arange(len(gaps)), most.astype(np.int64))
    taken = (np.arange(outputs[-1]) - outputs[intervals])[:, None]
    offsets = np.minimum(taken / counts[intervals], 1)
    starts = np.where(offsets == 1, times[intervals + 1], times[intervals] + offsets * gaps[intervals])
    points = np.concatenate([starts, times[-1:]])
    return Grid(
        points, np.diff(points, axis=0), outputs, intervals, offsets, (offsets < 1) / counts[intervals]
    )
