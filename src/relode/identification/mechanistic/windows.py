"""Multiple shooting, which brings a start that is far off near enough for whole simulations."""

from collections.abc import Callable, Sequence

import numpy as np

from relode.identification.mechanistic.simulator import Simulator
from relode.optim.least_squares.side_by_side import minimise

# A record's nodes are solved for densely, so they have at most this many coordinates, or else the least windows.
MOST_COORDINATES, LEAST_WINDOWS = 48, 4
GROWTH = 4  # of the windows from one level to the next
TRIALS, TOLERANCE = 25, 1e-2  # a level only has to find the right valley


class Windows:
    """The first level has windows so short that the outputs change little, over as many rows as they reach."""

    def __init__(self, simulator: Simulator, outputs: Sequence[str]) -> None:
        self.simulator, rows, states = simulator, simulator.rows, simulator.compiled.system.states
        self.most = max(MOST_COORDINATES // len(states), LEAST_WINDOWS)
        self.shown = np.full((len(rows.times), len(states)), np.nan)
        for first, last, own in zip(rows.firsts, rows.lasts, simulator.experiments, strict=True):
            for name, values in zip(outputs, own.outputs.T, strict=True):
                if name in states and (known := ~np.isnan(values)).any():
                    self.shown[first:last, states.index(name)] = np.interp(
                        own.times, own.times[known], values[known]
                    )
        self.spread = float(np.sqrt(np.mean(np.nanvar(rows.targets * rows.weights, 0)))) or 1.0
        longest = max(simulator.experiments, key=len)
        whole = -(-(len(longest) - 1) // self.most)
        self.lengths = [max(min(_memory(longest.outputs), whole), 1)]
        while self.lengths[-1] < whole:
            self.lengths.append(min(GROWTH * self.lengths[-1], whole))

    def level(self, length: int, records: np.ndarray, points: np.ndarray) -> tuple[Simulator, np.ndarray]:
        """Its simulator, and the points with their nodes: the data where a state is measured, else its simulation."""
        rows, count = self.simulator.rows, points.shape[-1]
        sizes = rows.lasts - rows.firsts
        index = np.arange(len(rows.times)) - np.repeat(rows.firsts, sizes)
        is_node = (index % length == 0) & (index > 0) & (index < np.repeat(sizes, sizes) - 1)
        rows = rows._replace(
            lasts=np.minimum(rows.lasts, rows.firsts + self.most * length + 1),
            nodes=np.where(is_node & (index < self.most * length), index // length - 1, -1),
        )
        places = rows.firsts[records][..., None] + length * np.arange(1, rows.nodes.max() + 2)
        nodes = self.shown[np.minimum(places, rows.lasts[records][..., None] - 1)].reshape(records.size, -1)
        flat = np.concatenate([points.reshape(-1, count), nodes], 1)
        nodes = self.simulator.changed(rows=rows).run(records.reshape(-1), flat).nodes
        known = np.ma.masked_invalid(nodes)
        # The median over the jobs keeps a start that has run away from setting a state's size.
        spreads, levels = (np.ma.median(x, 0).filled(0) for x in (known.std(1), np.abs(known).mean(1)))
        sizes = np.where(spreads > 1e-3 * levels, spreads, np.where(levels > 0, levels, 1))
        rows = rows._replace(sizes=sizes, continuity=self.spread * length**0.5)
        nodes = (known / sizes).filled(0).reshape(*records.shape, -1)
        return self.simulator.changed(rows=rows), np.concatenate([points, nodes], -1)

    def descend(
        self,
        records: np.ndarray,
        points: np.ndarray,
        bounds: Sequence[np.ndarray],
        stiffenings: Sequence[float],
        may_go_on: Callable[[], bool],
    ) -> np.ndarray:
        """Through all levels. The last is repeated with its continuity multiplied by each of the `stiffenings`."""
        count, shared = points.shape[-1], self.simulator.compiled.shared
        for length in self.lengths:
            level, points = self.level(length, records, points[..., :count])
            low, high = (np.full(points.shape, side) for side in (-np.inf, np.inf))
            low[..., :count], high[..., :count] = bounds
            for factor in (1, *stiffenings) if length == self.lengths[-1] else (1,):
                own = level.changed(rows=level.rows._replace(continuity=factor * level.rows.continuity))
                points = minimise(
                    lambda problems, at, own=own: own.normal(records[problems], at),  # type: ignore[misc]
                    *(points, (low, high), shared, TRIALS, TOLERANCE),
                    may_go_on=may_go_on,
                ).points
        return points[..., :count]


def _memory(outputs: np.ndarray) -> int:
    """The rows after which some output has moved by about its deviation: a sixth of an oscillation."""
    values, lag = np.ma.masked_invalid(outputs), 1
    while 2 * lag < len(values):
        if (((values[2 * lag :] - values[: -2 * lag]) ** 2).mean(0) > values.var(0)).filled(False).any():
            break
        lag *= 2
    return lag
