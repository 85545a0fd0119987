"""Runs the kernel on experiments."""

import copy
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from relode.equations.compiled import Compiled
from relode.errors import SolveError
from relode.identification.mechanistic.coordinates import Coordinates
from relode.identification.mechanistic.experiments import Experiment
from relode.ode.cpu import records as kernel
from relode.ode.cpu.record_slopes import Work
from relode.ode.cpu.record_steps import Method
from relode.ode.cpu.record_switches import Switches
from relode.ode.drive import Drive
from relode.ode.methods.pairs import PAIRS
from relode.ode.methods.tableaus import TABLEAUS
from relode.optim.least_squares.blocks import Normal

RTOL = 1e-9  # of the default solver: estimates then keep about seven digits
# A state keeps its relative accuracy down to this share of its largest value, from where it may well grow again.
DEPTH = 1e-6
BUDGET = 100_000.0  # steps between two rows, and in a record: some hundredths of a second for a small system
FAILURES = {
    kernel.NO_START: ("non-finite", "a starting value is not finite"),
    kernel.NO_SLOPE: ("non-finite", "a slope is not finite"),
    kernel.NO_OUTPUT: ("non-finite", "an output is not finite, or has no logarithm for data.residuals=log"),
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


class Residuals(NamedTuple):
    """Each output's factor, and whether logarithms are compared."""

    weights: np.ndarray
    is_log: bool

    def transform(self, values: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            return np.log(values) if self.is_log else values


class Counts:
    """Shared by the copies of a simulator. `work` is about the number of multiplications."""

    steps = implicit_steps = work = 0.0


class Simulator:
    """`constants` are the networks' scales, and `decay` the penalty on the square of each of their weights."""

    def __init__(
        self,
        compiled: Compiled,
        coordinates: Coordinates,
        experiments: Sequence[Experiment],
        hold: str,
        residuals: Residuals,
        method: Method,
        constants: np.ndarray,
    ) -> None:
        self.compiled, self.coordinates, self.method, self.constants = (
            compiled,
            coordinates,
            method,
            constants,
        )
        self.experiments = [own.started_at(compiled.system.start_time) for own in experiments]
        self.decay, self.counts = 0.0, Counts()
        times, doses, outputs = (
            np.ascontiguousarray(np.concatenate([getattr(own, name) for own in self.experiments]), float)
            for name in ("times", "doses", "outputs")
        )
        sizes = np.array([len(own) for own in self.experiments])
        drives = np.ascontiguousarray(np.concatenate([drives_of(own, hold) for own in self.experiments]))
        self.rows = kernel.Rows(
            *(sizes.cumsum() - sizes, sizes.cumsum(), times, drives, doses, residuals.transform(outputs)),
            *(
                residuals.weights,
                residuals.is_log,
                np.full(len(times), -1),
                np.ones(compiled.code.states),
                0.0,
            ),
        )
        if (
            residuals.is_log and (measured := outputs[~np.isnan(outputs)]).size
        ):  # the smallest counts as much as any
            self.method = method._replace(
                depth=min(method.depth, 0.01 * float(measured.min() / measured.max()))
            )
        self._memory: dict[Any, tuple[Any, ...]] = {}

    def changed(self, **changes: Any) -> "Simulator":
        other = copy.copy(self)
        vars(other).update(changes, _memory={})
        return other

    def normal(self, records: np.ndarray, points: np.ndarray) -> Normal:
        """For `records` (problems, records), at `points`, whose coordinates past the unknowns are nodes."""
        jobs, shape = self.run(records.reshape(-1), points.reshape(records.size, -1)), points.shape
        losses = np.where(jobs.endings[:, 0] == kernel.DONE, jobs.losses, np.inf).reshape(shape[:2])
        normal = Normal(losses, jobs.gradients.reshape(shape), jobs.matrices.reshape(*shape, shape[-1]))
        if self.decay:
            shared = self.compiled.shared
            penalty = np.diag(self.decay * ~self.coordinates.is_named[:shared])
            normal.with_prior(penalty, 0.0, points[:, 0, :shared])
        return normal

    def observe(self, points: np.ndarray) -> np.ndarray:
        """(rows, what is observed, the value and its derivatives), for all records at their `points`."""
        jobs = self.run(np.arange(len(points)), points, keeps=True)
        for experiment, (status, time, *_) in zip(self.experiments, jobs.endings, strict=True):
            if status != kernel.DONE:
                reason, cause = FAILURES[int(status)]
                raise SolveError(
                    f"In {experiment.name}, at the time {time:.6g}, {cause}.", reason, float(time)
                )
        return jobs.kept

    def run(self, records: np.ndarray, points: np.ndarray, keeps: bool = False) -> kernel.Jobs:
        code, (count, size) = self.compiled.code, points.shape
        own, nodes = points[:, : code.parameters], points[:, code.parameters :]
        width = 1 + code.parameters + code.states * bool(nodes.size)
        if width not in self._memory:
            work = Work.of(code, self.constants, len(self.method.fractions), self.rows.drives.shape[1], width)
            self._memory[width] = work, Switches.of(code), kernel.Readings.of(code, width)
        jobs = kernel.Jobs(
            records=np.ascontiguousarray(records),
            values=np.ascontiguousarray(self.coordinates.values(own)),
            scales=np.ascontiguousarray(self.coordinates.slopes(own)),
            nodes=np.array(nodes, order="C").reshape(count, nodes.shape[1] // code.states, code.states),
            losses=np.zeros(count),
            gradients=np.zeros((count, size)),
            matrices=np.zeros((count, size, size)),
            endings=np.zeros((count, 4)),
            kept=np.full((len(self.rows.times) * keeps, code.observed, width), np.nan),
        )
        kernel.simulate(code, self.method, self.rows, *self._memory[width], jobs)
        explicit, implicit = jobs.endings[:, 2:].sum(0).tolist()
        evaluation = self.compiled.operations + 10 * code.states * width + 60
        self.counts.steps += explicit + implicit
        self.counts.implicit_steps += implicit
        self.counts.work += 6 * evaluation * explicit + (12 * evaluation + 30 * code.states**3) * implicit
        return jobs


def drives_of(experiment: Experiment, hold: str) -> np.ndarray:
    """(rows, degrees, inputs). Before the first row of the table, the inputs rest at its values."""
    inputs, lead = experiment.inputs, int(experiment.rows[0] < 0)
    drives = np.zeros((len(inputs), {"zoh": 1, "linear": 2, "cubic": 4}[hold], inputs.shape[1]))
    drives[:, 0] = inputs
    if hold != "zoh" and len(inputs) > lead + 1 and inputs.size:
        drive = Drive.through(experiment.times[lead:, None], torch.tensor(inputs[lead:]), hold)
        drives[lead:-1] = drive.coefficients.numpy()
    return drives
