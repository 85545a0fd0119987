"""What gives a fit its outputs and their sensitivities, and the kernel that does so for typed equations."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
import torch

from relode.equations.compiled import Compiled
from relode.identification.mechanistic.timeline import Timeline
from relode.ode.cpu import records as kernel
from relode.ode.cpu.record_slopes import Work
from relode.ode.cpu.record_steps import Method
from relode.ode.cpu.record_switches import Switches
from relode.ode.cpu.records import Jobs, Readout
from relode.ode.cpu.threads import side_by_side
from relode.ode.methods.pairs import PAIRS
from relode.ode.methods.tableaus import TABLEAUS

RTOL = 1e-9  # of the default solver: estimates then keep about seven digits
# A state keeps its relative accuracy down to this share of its largest value, from where it may well grow again.
DEPTH = 1e-6
BUDGET = 100_000.0  # steps between two rows, and in a record: some hundredths of a second for a small system
SHARED_WORK = (
    3e5  # multiplications, about a fifth of a millisecond's: less does not repay waking other threads
)
SHARES_PER_THREAD = 4  # so that a thread with quick jobs takes more
FAILURES = {
    kernel.NO_START: ("non-finite", "a starting value is not finite"),
    kernel.NO_SLOPE: ("non-finite", "a slope is not finite"),
    kernel.STALLED: (
        "blow-up",
        "the solution blows up, or a root or a logarithm gets a negative argument, which max(x, 0) prevents",
    ),
    kernel.SPENT: ("step budget", "the step budget is spent"),
    kernel.SLIDING: (
        "step budget",
        "a condition switches back and forth without end; smooth it, as with tanh",
    ),
}


def method_of(solver: dict[str, Any]) -> Method:
    """From the keys of a solver's config."""
    kind = solver["kind"]
    tableau = PAIRS["dopri5"] if kind in ("auto", "radau5") else PAIRS.get(kind) or TABLEAUS[kind]
    return Method(
        rows=tableau.halves[0].copy(),
        fractions=np.array(tableau.fractions, float),
        error=np.array(tableau.error, float),
        order=tableau.order,
        is_fsal=tableau.is_fsal,
        is_implicit=kind == "radau5",
        may_turn_implicit=kind == "auto",
        rtol=float(solver.get("rtol", RTOL)),
        atol=float(solver.get("atol", math.inf)),
        depth=DEPTH,
        max_step=float(solver.get("max_step", math.inf)),
        steps=solver.get("steps", 1),
        budget=float(solver.get("budget", BUDGET)),
        record_budget=float(max(solver.get("budget", 0), BUDGET)) if kind == "auto" else math.inf,
    )


@dataclass
class Counts:
    """Shared by the copies of a simulator. `work` is about the number of multiplications."""

    jobs: int = 0
    steps: float = 0.0
    implicit_steps: float = 0.0
    work: float = 0.0


class Simulator(Protocol):
    """The rows of all records lie end to end, each record's from `firsts` up to `lasts`.

    `positions` says where among them the rows of the records' tables are. `observed` counts what it gives at a row.
    """

    firsts: np.ndarray
    lasts: np.ndarray
    positions: np.ndarray
    observed: int
    counts: Counts

    def run(self, readout: Readout, jobs: Jobs, results: np.ndarray) -> None:
        """As `kernel.simulate`."""
        ...

    def loosened(self, rtol: float) -> Self:
        """One that is no more exact than this, if it chooses its steps."""
        ...


class _Memory(NamedTuple):
    work: Work
    switches: Switches
    readings: kernel.Readings


class KernelSimulator:
    """`constants` are the networks' scales."""

    def __init__(
        self, compiled: Compiled, timelines: Sequence[Timeline], method: Method, constants: np.ndarray
    ) -> None:
        self.compiled, self.method, self.constants, self.counts = compiled, method, constants, Counts()
        sizes = np.array([len(timeline.times) for timeline in timelines])
        self.lasts, self.observed = sizes.cumsum(), compiled.code.observed
        self.firsts = self.lasts - sizes
        self.positions = np.concatenate(
            [x.rows + first for x, first in zip(timelines, self.firsts, strict=True)]
        )
        times, drives, jumps = (
            np.ascontiguousarray(np.concatenate([timeline[part] for timeline in timelines]), float)
            for part in range(3)
        )
        self.rows = kernel.Rows(firsts=self.firsts, times=times, drives=drives, doses=jumps)
        self._memories: dict[tuple[int, int], _Memory] = {}

    def with_method(self, method: Method) -> Self:
        other = copy.copy(self)
        other.method = method
        other._memories = self._memories if len(method.fractions) == len(self.method.fractions) else {}
        return other

    def observing(self, compiled: Compiled) -> Self:
        """With other code for the same system."""
        other = copy.copy(self)
        other.compiled, other.observed, other._memories = compiled, compiled.code.observed, {}
        return other

    def loosened(self, rtol: float) -> Self:
        return self.with_method(self.method._replace(rtol=max(self.method.rtol, rtol)))

    def run(self, readout: Readout, jobs: Jobs, results: np.ndarray) -> None:
        """Each job's result is its own, so the number of threads changes no bit."""
        code, counts, count = self.compiled.code, self.counts, len(jobs.records)
        width = 1 + code.parameters + (code.states if jobs.nodes.size else 0)
        threads = torch.get_num_threads()
        is_shared = threads > 1 and count * counts.work > SHARED_WORK * counts.jobs
        shares = min(SHARES_PER_THREAD * threads, count) if is_shared else 1

        def simulate(share: int) -> None:
            chosen = slice(share * count // shares, (share + 1) * count // shares)
            part = Jobs(*(values[chosen] for values in jobs))
            kernel.simulate(code, self.method, self.rows, readout, *self._memory(width, share), part, results)

        if shares > 1:
            side_by_side(simulate, shares)
        else:
            simulate(0)
        explicit, implicit = jobs.endings[:, 2:].sum(0).tolist()
        evaluation = self.compiled.operations + 10 * code.states * width + 60
        counts.jobs += count
        counts.steps += explicit + implicit
        counts.implicit_steps += implicit
        counts.work += 6 * evaluation * explicit + (12 * evaluation + 30 * code.states**3) * implicit

    def _memory(self, width: int, share: int) -> _Memory:
        if (width, share) not in self._memories:
            code = self.compiled.code
            work = Work.of(code, self.constants, len(self.method.fractions), self.rows.drives.shape[1], width)
            self._memories[width, share] = _Memory(work, Switches.of(code), kernel.Readings.of(code, width))
        return self._memories[width, share]
