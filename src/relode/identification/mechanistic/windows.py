"""Multiple shooting, which brings a start that is far off near enough for whole simulations."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from relode.identification.linear_algebra import column_means
from relode.identification.mechanistic.cells import Cells, spans
from relode.identification.mechanistic.likelihood import LeastSquares
from relode.identification.mechanistic.problem import Nodes, Problem
from relode.identification.mechanistic.simulator import KernelSimulator
from relode.optim.least_squares.side_by_side import minimise

# A record's nodes are solved for densely, so they have at most this many coordinates, or else the least windows.
MOST_COORDINATES, LEAST_WINDOWS = 48, 4
GROWTH = 4  # of the windows from one level to the next
TRIALS, TOLERANCE = 25, 1e-2  # a level only has to find the right valley


class Windows:
    """The first level has windows so short that the outputs change little, over as many rows as they reach.

    Its loss is one of least squares, since windows that follow the data closely would make light of the noise.
    """

    def __init__(self, problem: Problem[KernelSimulator]) -> None:
        self.squares = problem.likelihood.least_squares(problem.cells)
        self.problem, simulator = replace(problem, likelihood=self.squares), problem.simulator
        states, times = simulator.compiled.system.states, simulator.rows.times
        self.most = max(MOST_COORDINATES // len(states), LEAST_WINDOWS)
        self.shown = np.full((len(times), len(states)), np.nan)
        for output, name in enumerate(problem.outputs):
            for first, last, record in zip(simulator.firsts, simulator.lasts, problem.records, strict=True):
                if name in states and (known := ~np.isnan(values := record.outputs[:, output])).any():
                    self.shown[first:last, states.index(name)] = np.interp(
                        times[first:last], record.times[known], values[known]
                    )
        self.spread = float(np.sqrt(self.squares.total_squares(problem.cells).mean())) or 1.0
        longest = int((simulator.lasts - simulator.firsts).argmax())
        rows, record = int(simulator.lasts[longest] - simulator.firsts[longest]), problem.records[longest]
        whole = -(-(rows - 1) // self.most)
        self.lengths = [max(min(_memory(record.outputs) * (rows // len(record)), whole), 1)]
        while self.lengths[-1] < whole:
            self.lengths.append(min(GROWTH * self.lengths[-1], whole))

    def level(
        self, length: int, records: np.ndarray, points: np.ndarray
    ) -> tuple[Problem[KernelSimulator], np.ndarray]:
        """Its problem, and the points with their nodes: the data where a state is measured, else its simulation."""
        problem, simulator, states = self.problem, self.problem.simulator, self.shown.shape[1]
        sizes = simulator.lasts - simulator.firsts
        index = spans(0 * sizes, sizes)
        is_node = (
            (index % length == 0)
            & (index > 0)
            & (index < np.minimum(sizes - 1, self.most * length).repeat(sizes))
        )
        nodes = Nodes(
            rows=np.where(is_node, index // length - 1, -1),
            sizes=np.ones(states),
            lasts=np.minimum(simulator.lasts, simulator.firsts + self.most * length + 1),
        )
        level = replace(problem, nodes=nodes, cells=self._with_gaps(nodes))
        places = simulator.firsts[records][..., None] + length * np.arange(1, nodes.rows.max() + 2)
        shown = self.shown[np.minimum(places, nodes.lasts[records][..., None] - 1)].reshape(records.size, -1)
        flat = np.concatenate([points.reshape(records.size, -1), shown], 1)
        found = level.run(level.readout, records.reshape(-1), flat).jobs.nodes
        nodes = nodes._replace(sizes=_sizes(found))
        found = np.nan_to_num(found / nodes.sizes, nan=0, posinf=0, neginf=0).reshape(*records.shape, -1)
        level = replace(level, nodes=nodes, likelihood=self._tied(self.spread * length**0.5))
        return level, np.concatenate([points, found], -1)

    def descend(
        self,
        records: np.ndarray,
        points: np.ndarray,
        bounds: Sequence[np.ndarray],
        stiffenings: Sequence[float],
        may_go_on: Callable[[], bool],
    ) -> np.ndarray:
        """Through all levels. The last is repeated with its continuity multiplied by each of the `stiffenings`."""
        count = points.shape[-1]
        for length in self.lengths:
            level, points = self.level(length, records, points[..., :count])
            low, high = (np.full(points.shape, side) for side in (-np.inf, np.inf))
            low[..., :count], high[..., :count] = bounds
            for factor in (1, *stiffenings) if length == self.lengths[-1] else (1,):
                tied = replace(level, likelihood=self._tied(factor * self.spread * length**0.5))
                points = minimise(
                    lambda problems, at, tied=tied: tied.normal(records[problems], at),  # type: ignore[misc]
                    points,
                    bounds=(low, high),
                    shared=self.problem.parameters.shared,
                    trials=TRIALS,
                    tolerance=TOLERANCE,
                    may_go_on=may_go_on,
                ).points
        return points[..., :count]

    def _tied(self, continuity: float) -> LeastSquares:
        """With this weight for the gaps."""
        return LeastSquares(np.append(self.squares.weights, continuity), [*self.squares.scales, "plain"])

    def _with_gaps(self, nodes: Nodes) -> Cells:
        """The cells that the windows reach, and after each record's a cell for each state at each node."""
        cells, simulator = self.problem.cells, self.problem.simulator
        reached = cells.take(simulator.positions[cells.rows] < nodes.lasts[cells.records])
        owners = np.searchsorted(simulator.lasts, np.flatnonzero(nodes.rows >= 0), "right").repeat(
            len(nodes.sizes)
        )
        zeros = np.zeros(len(owners), int)
        gaps = Cells(
            records=owners,
            outputs=zeros + len(self.problem.outputs),
            rows=zeros - 1,
            values=0.0 * zeros,
            sides=zeros,
            weights=1.0 + zeros,
        )
        both = Cells(*map(np.concatenate, zip(reached, gaps, strict=True)))
        return both.take(np.argsort(both.records, kind="stable"))


@np.errstate(all="ignore")
def _sizes(nodes: np.ndarray) -> np.ndarray:
    """Of each state, from (jobs, nodes, states). The median over the jobs keeps out a start that has run away."""
    sizes = np.ones(nodes.shape[2])
    for state, values in enumerate(np.moveaxis(nodes, 2, 0)):
        is_known = np.isfinite(values)
        counts, values = is_known.sum(1), np.where(is_known, values, 0)
        if counts.any():
            deviations = (values - (values.sum(1) / counts)[:, None]) * is_known
            spread = np.median(np.sqrt((deviations**2).sum(1) / counts)[counts > 0])
            level = np.median((np.abs(values).sum(1) / counts)[counts > 0])
            sizes[state] = spread if spread > 1e-3 * level else level or 1.0
    return sizes


def _memory(outputs: np.ndarray) -> int:
    """The rows after which some output has moved by about its deviation: a sixth of an oscillation."""
    variances, lag = column_means((outputs - column_means(outputs)) ** 2), 1
    while 2 * lag < len(outputs):
        if (column_means((outputs[2 * lag :] - outputs[: -2 * lag]) ** 2) > variances).any():
            break
        lag *= 2
    return lag
