"""A model's loss on some records, as a function of its unknowns: a simulator's values under a likelihood."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Generic, NamedTuple, Self, TypeVar

import numpy as np

from relode.errors import SolveError
from relode.identification.mechanistic.cells import Cells, spans
from relode.identification.mechanistic.likelihood import Likelihood, Terms
from relode.identification.mechanistic.parameters import Parameters
from relode.identification.mechanistic.simulator import FAILURES, Simulator
from relode.identification.records.record import Record
from relode.ode.cpu.normal_equations import accumulate
from relode.ode.cpu.records import Jobs, Readout
from relode.ode.methods.step_control import DONE
from relode.optim.least_squares.blocks import Normal
from relode.optim.least_squares.side_by_side import Minima, minimise

S = TypeVar("S", bound=Simulator)
AT_ONCE = 2**23  # values and derivatives: 64 MB
REFIT_TRIALS, REFIT_TOLERANCE, NEAR_DAMPING = 100, 1e-6, 1e-3


class Prior(NamedTuple):
    """Σ precisions·(coordinate − centre)² over the shared unknowns, which holds back a network's weights."""

    precisions: np.ndarray
    centres: np.ndarray


class Nodes(NamedTuple):
    """Of multiple shooting: each of the simulator's rows' node or -1, and each state's size.

    A record is simulated up to its `lasts`. The gaps are cells of one more output, and have no row.
    """

    rows: np.ndarray
    sizes: np.ndarray
    lasts: np.ndarray


class Run(NamedTuple):
    """The `jobs` with their endings and nodes, and for each wanted value a row: it, and its derivatives."""

    jobs: Jobs
    results: np.ndarray


class Linearised(NamedTuple):
    """At all cells: the (cells, channels, 1 + unknowns) that were `simulated`, and the likelihood's terms."""

    simulated: np.ndarray
    terms: Terms

    @property
    def fitted(self) -> np.ndarray:
        return self.simulated[:, 0, 0]

    def jacobian(self) -> np.ndarray:
        """Of the residuals, as far as they move with the curve."""
        return np.sqrt(self.terms.informations[:, 0, :1]) * self.simulated[:, 0, 1:]


@dataclass(frozen=True, eq=False, kw_only=True)
class Problem(Generic[S]):
    """`outputs` are the names of the first values that the simulator observes."""

    simulator: S
    parameters: Parameters
    likelihood: Likelihood
    records: Sequence[Record]
    outputs: Sequence[str]
    cells: Cells
    prior: Prior | None = None
    nodes: Nodes | None = None

    @property
    def every(self) -> np.ndarray:
        """All records, as one problem for `normal`."""
        return np.arange(len(self.records))[None]

    @property
    def is_separable(self) -> bool:
        """Whether the records share no unknown, and so are fits of their own."""
        return len(self.records) > 1 and len(self.parameters) > 0 and not self.parameters.shared

    @cached_property
    def edges(self) -> np.ndarray:
        return self.cells.edges(len(self.records))

    def loosened(self, rtol: float) -> Self:
        return replace(self, simulator=self.simulator.loosened(rtol))

    def without(self, is_left_out: np.ndarray) -> Self:
        """Without these cells."""
        records, gone = list(self.records), self.cells.take(is_left_out)
        for cell in range(gone.size):
            record = records[gone.records[cell]]
            outputs = record.outputs.copy()
            outputs[self.row_in_record(gone, cell), gone.outputs[cell]] = np.nan
            records[gone.records[cell]] = replace(record, outputs=outputs)
        return replace(self, records=records, cells=self.cells.take(~is_left_out))

    def row_in_record(self, cells: Cells, cell: int) -> int:
        return int(cells.rows[cell] - self._first_rows[cells.records[cell]])

    def normal(self, records: np.ndarray, points: np.ndarray) -> Normal:
        """For `records` (problems, records), at `points`, whose coordinates past the unknowns are nodes."""
        counts, shape = self._counts[records.reshape(-1)], points.shape
        if len(records) > 1 and counts.sum() * self.likelihood.channels * shape[-1] > AT_ONCE:
            halves = (
                self.normal(records[half], points[half]) for half in np.array_split(range(len(records)), 2)
            )
            return Normal(*map(np.concatenate, zip(*halves, strict=True)))
        run = self.run(self.readout, records.reshape(-1), points.reshape(records.size, shape[-1]))
        simulated = run.results.reshape(-1, self.likelihood.channels, 1 + shape[-1])
        with np.errstate(all="ignore"):
            terms = self.likelihood.terms(self._cells_of(records, counts), simulated[..., 0])
            flat = summed(Linearised(simulated, terms), counts, is_sound=run.jobs.endings[:, 0] == DONE)
        normal = Normal(*(part.reshape(*records.shape, *part.shape[1:]) for part in flat))
        if self.prior:
            offsets = points[:, 0, : self.parameters.shared] - self.prior.centres
            normal.with_prior(np.diag(self.prior.precisions), 0.0, offsets)
        return normal

    def loss(self, points: np.ndarray) -> float:
        """Of all records, at their `points`."""
        return float(self.normal(self.every, points[None]).losses.sum())

    def refit(self, *starts: np.ndarray, tolerance: float = REFIT_TOLERANCE) -> tuple[np.ndarray, float]:
        """The best points that Gauss-Newton reaches from any of these, and their loss."""
        records = self.every.T if self.is_separable else self.every
        tiled = np.tile(records, (len(starts), 1))
        found: Minima = minimise(
            lambda problems, points: self.normal(tiled[problems], points),
            np.array(starts).reshape(*tiled.shape, len(self.parameters)),
            bounds=self.parameters.bounds,
            shared=self.parameters.shared,
            trials=REFIT_TRIALS if len(self.parameters) else 0,
            tolerance=tolerance,
            first_damping=NEAR_DAMPING,
        )
        best = found.losses.reshape(len(starts), -1).argmin(0) * len(records) + np.arange(len(records))
        return found.points[best].reshape(starts[0].shape), float(found.losses[best].sum())

    def linearised(self, points: np.ndarray) -> Linearised:
        """For all records at their `points`. A failure is an error."""
        run = self.run(self.readout, self.every[0], points)
        self.check_endings(run)
        simulated = run.results.reshape(-1, self.likelihood.channels, 1 + points.shape[1])
        with np.errstate(all="ignore"):
            return Linearised(simulated, self.likelihood.terms(self.cells, simulated[..., 0]))

    def observe(self, points: np.ndarray) -> np.ndarray:
        """(the simulator's rows, what it observes, the value and its derivatives), for all records."""
        run = self.run_whole(points)
        self.check_endings(run)
        return run.results.reshape(-1, self.simulator.observed, 1 + points.shape[1])

    def observe_windows(self, points: np.ndarray) -> np.ndarray:
        """The values alone, in the rows that multiple shooting reaches. What a failure leaves out is NaN."""
        assert self.nodes is not None
        plain, edges = self._whole(self.nodes.lasts), self.edges
        gaps = np.diff(edges) - self.readout.gaps
        readout = plain._replace(
            counts=plain.counts + gaps, nodes=self.nodes.rows, gaps=plain.counts, sizes=self.nodes.sizes
        )
        run = self.run(readout, self.every[0], points)
        is_done = np.repeat(run.jobs.endings[:, 0] == DONE, plain.counts)
        values = np.where(is_done, run.results[spans(run.jobs.offsets, plain.counts), 0], np.nan)
        return values.reshape(-1, self.simulator.observed)

    def run_whole(self, points: np.ndarray) -> Run:
        return self.run(self._whole(self.simulator.lasts), self.every[0], points)

    def at_the_start(self, points: np.ndarray) -> np.ndarray:
        """As `observe`, but in the first record's first row alone, for each of the `points`."""
        run = self.run(self._start, np.zeros(len(points), int), points)
        return run.results.reshape(len(points), self.simulator.observed, -1)

    def run(self, readout: Readout, records: np.ndarray, points: np.ndarray) -> Run:
        """What a failed job does not reach is NaN, or with nodes 0."""
        counts, unknowns, states = readout.counts[records], len(self.parameters), len(readout.sizes)
        nodes = np.array(points[:, unknowns:], order="C")
        jobs = Jobs(
            records=np.ascontiguousarray(records),
            values=np.ascontiguousarray(self.parameters.values(points[:, :unknowns])),
            scales=np.ascontiguousarray(self.parameters.slopes(points[:, :unknowns])),
            nodes=nodes.reshape(len(records), nodes.shape[1] // states, states),
            offsets=counts.cumsum() - counts,
            endings=np.zeros((len(records), 4)),
        )
        results = np.full((counts.sum(), 1 + points.shape[1]), 0.0 if nodes.size else math.nan)
        self.simulator.run(readout, jobs, results)
        return Run(jobs, results)

    def check_endings(self, run: Run) -> None:
        for job in np.flatnonzero(run.jobs.endings[:, 0] != DONE)[:1]:
            (status, time), name = run.jobs.endings[job, :2], self.records[run.jobs.records[job]].name
            reason, cause = FAILURES[int(status)]
            raise SolveError(f"In {name}, at the time {time:.6g}, {cause}.", reason, float(time))

    @cached_property
    def readout(self) -> Readout:
        """Of the cells. A record is simulated no further than its last."""
        cells, simulator, channels, count = (
            self.cells,
            self.simulator,
            self.likelihood.channels,
            len(self.outputs),
        )
        is_read = cells.outputs < count
        rows, owners = simulator.positions[cells.rows[is_read]], cells.records[is_read]
        places = np.full((simulator.lasts[-1], channels * count), -1)
        for channel in range(channels):
            within = channels * (np.flatnonzero(is_read) - self.edges[owners]) + channel
            places[rows, channel * count + cells.outputs[is_read]] = within
        lasts = simulator.firsts + 1
        np.maximum.at(lasts, owners, rows + 1)
        nodes = self.nodes or Nodes(rows=np.full(len(places), -1), sizes=np.ones(1), lasts=lasts)
        return Readout(
            lasts=nodes.lasts,
            places=places,
            counts=channels * self._counts,
            nodes=nodes.rows,
            gaps=np.bincount(owners, minlength=len(self.records)),
            sizes=nodes.sizes,
        )

    def _whole(self, lasts: np.ndarray) -> Readout:
        firsts, observed = self.simulator.firsts, self.simulator.observed
        within = spans(0 * firsts, self.simulator.lasts - firsts)
        return Readout(
            lasts=lasts,
            places=observed * within[:, None] + np.arange(observed),
            counts=observed * (lasts - firsts),
            nodes=np.full(len(within), -1),
            gaps=0 * firsts,
            sizes=np.ones(1),
        )

    @cached_property
    def _start(self) -> Readout:
        return self._whole(self.simulator.firsts + 1)

    @cached_property
    def _counts(self) -> np.ndarray:
        return np.diff(self.edges)

    @cached_property
    def _first_rows(self) -> np.ndarray:
        return np.cumsum([0, *map(len, self.records)])

    @cached_property
    def _latest(self) -> dict[bytes, Cells]:
        return {}

    def _cells_of(self, records: np.ndarray, counts: np.ndarray) -> Cells:
        """End to end. An iteration mostly asks for the same records as the one before."""
        if (key := records.tobytes()) not in self._latest:
            self._latest.clear()
            self._latest[key] = self.cells.take(spans(self.edges[records.reshape(-1)], counts))
        return self._latest[key]


def summed(linearised: Linearised, counts: np.ndarray, is_sound: np.ndarray) -> Normal:
    """For each run of so many cells. One that is not sound, or whose sums are not finite, gets the loss inf."""
    simulated, terms = linearised
    jobs, size = len(counts), simulated.shape[2] - 1
    owners, edges = np.repeat(np.arange(jobs), counts), np.zeros(jobs + 1, int)
    counts.cumsum(out=edges[1:])
    losses, squares = np.bincount(owners, terms.losses, jobs), np.bincount(owners, terms.residuals**2, jobs)
    is_sound = is_sound & np.isfinite(1e20 * losses)
    gradients, matrices = np.zeros((jobs, size)), np.zeros((jobs, size, size))
    accumulate(simulated, terms.scores, terms.informations, edges, is_sound, gradients, matrices)
    if not is_sound.all():
        losses[~is_sound] = squares[~is_sound] = np.inf
    return Normal(losses=losses, squares=squares, gradients=gradients, matrices=matrices)
