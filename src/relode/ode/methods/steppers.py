"""How a solve gets from its first time to its last, whichever engine takes the steps."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from relode.compiler.internals import is_traced, is_transformed
from relode.errors import InputError, SolveError
from relode.ode.methods import failures
from relode.ode.methods.engine import Adapted, Engine, Solution, Stepper
from relode.ode.methods.failures import largest
from relode.ode.methods.grid import ROUNDING, Grid, Knots, make_segments
from relode.ode.methods.pairs import PAIRS
from relode.ode.methods.rest import knots_beside_rest
from relode.ode.methods.step_control import StepControl
from relode.ode.methods.tableaus import Tableau

# Fixed steps that end with a state this many times larger than it began are taken again, twice as fine. They were
# unstable if that changes its size by the second factor.
SUSPECT_GROWTH, UNSTABLE_RATIO = 30.0, 3.0
# A state is too small for atol if that is more than this share of it, and more than ten times rtol's.
UNRESOLVED = 0.01
# A low order spends its budget on the way into a singularity, which dopri5 with this control can reach.
SCOUT = StepControl(rtol=1e-5, atol=1e-7, budget=600.0, gives_up_early=True)


@dataclass
class StepsTaken:
    """The `knots` of a series of adaptive solves, by each one's place in it and its number of segments."""

    knots: dict[tuple[int, int], Knots] = field(default_factory=dict)
    solves: int = 0

    def next_key(self, segments: Grid) -> tuple[int, int]:
        self.solves += 1
        return self.solves, len(segments)


@dataclass(frozen=True)
class FixedStepper:
    """One that `returns_nan` warns of a non-finite state, where another raises."""

    grid: Grid
    tableau: Tableau
    checks_stability: bool = True
    returns_nan: bool = False
    control = None

    def run(self, engine: Engine, y0: Tensor, is_differentiated: bool) -> Solution:
        solution = engine.march(self.grid, self.tableau, y0)
        if not is_traced():
            self._check(solution.states, engine)
        return solution

    def with_stops(self, times: np.ndarray, breaks: np.ndarray) -> tuple[Stepper, Grid]:
        grid = self.grid
        nearest = (
            [np.abs(grid.points[:, 0] - time).argmin() for time in breaks] if times.shape[1] == 1 else []
        )
        stops = np.union1d(grid.outputs, np.array(nearest, dtype=np.int64))
        return replace(self, grid=grid.section(0, len(grid), stops)), grid.merged(stops)

    def over(self, segments: Grid) -> Stepper:
        longest = np.abs(self.grid.sizes).max(initial=0) or 1.0
        counts = np.ceil(np.abs(segments.sizes).max(axis=1) / longest * ROUNDING).clip(1)
        return replace(self, grid=segments.with_all_outputs().split(counts))

    def as_layers(self) -> Stepper:
        return replace(self, checks_stability=False)

    def _check(self, states: Tensor, engine: Engine) -> None:
        def march(grid: Grid, start: Tensor) -> Tensor:
            with engine.aside() as again:
                return again.march(grid, self.tableau, start.detach()).states

        if not math.isfinite(end := largest(states, -1)):
            try:
                failures.check_states(self.grid, states, march)
            except SolveError as error:
                if not self.returns_nan:
                    raise
                failures.warn(str(error))
        elif self.checks_stability:
            check_stable(states, end, lambda: march(self.grid.split(np.full(len(self.grid), 2)), states[0]))


@dataclass(frozen=True)
class AdaptiveStepper:
    """With `replayed`, a solve repeats the steps that are kept there for it, or else keeps its own."""

    grid: Grid
    tableau: Tableau
    control: StepControl
    replayed: StepsTaken | None = None

    def run(self, engine: Engine, y0: Tensor, is_differentiated: bool) -> Solution:
        if is_transformed():
            raise failures.adaptive_under_transform()
        if self.replayed is None:
            return self._choose_steps(engine, y0, is_differentiated)
        if (key := self.replayed.next_key(self.grid)) in self.replayed.knots:
            return self._repeat(engine, y0, self.replayed.knots[key])
        solution = self._choose_steps(engine, y0, is_differentiated)
        if solution.knots is not None:
            self.replayed.knots[key] = solution.knots
        return solution

    def _choose_steps(self, engine: Engine, y0: Tensor, is_differentiated: bool) -> Solution:
        control = self.control
        if not control.is_resolved(torch.finfo(y0.dtype).eps):
            raise InputError(
                f"rtol={control.rtol:g} and atol={control.atol:g} are below what {y0.dtype} resolves."
            )
        if not math.isfinite(largest(y0)):
            raise failures.non_finite(float(self.grid.points[0, 0]), "It is so already in y0. ")
        if len(self.grid) == 0 or y0.numel() == 0:
            return Solution(y0.expand(len(self.grid.outputs), *y0.shape).clone(), self.grid, self.tableau)
        if engine.reads_time:
            control = control._replace(reads_time=True, estimates_first_step=True)
        found = self._adapt(engine, control, y0)
        solution = found.solution
        if is_differentiated and (knots := knots_beside_rest(engine, control, found)) is not None:
            solution = self._repeat(engine, y0, knots)
        check_resolved(solution.states, control.rtol, control.atol)
        return solution

    def with_stops(self, times: np.ndarray, breaks: np.ndarray) -> tuple[Stepper, Grid]:
        segments = make_segments(times, breaks, at_outputs=True)
        if len(segments) + 1 == len(times):
            return self, segments
        is_cut = len(self.grid) == len(segments) and self.grid.places is None
        grid = self.grid.with_all_outputs() if is_cut else self.grid.with_outputs_at(segments.points[:, 0])
        return replace(self, grid=grid), segments

    def over(self, segments: Grid) -> Stepper:
        return replace(self, grid=segments.with_all_outputs(), replayed=None)

    def as_layers(self) -> Stepper:
        return self

    def _repeat(self, engine: Engine, y0: Tensor, knots: Knots) -> Solution:
        steps = FixedStepper(self.grid.divided(knots), self.tableau, checks_stability=False)
        return steps.run(engine, y0, True)._replace(grid=self.grid, knots=knots)

    def _adapt(self, engine: Engine, control: StepControl, y0: Tensor) -> Adapted:
        try:
            return engine.adapt(self.grid, self.tableau, control, y0)
        except SolveError as error:
            if error.reason != "step budget" or isinstance(error, failures.Stiff):
                raise
            spent = error
        try:
            with engine.aside() as scout:
                scout.adapt(self.grid, PAIRS["dopri5"], SCOUT, y0)
        except SolveError as error:
            if error.reason == "blow-up":
                raise
        raise spent


def check_stable(states: Tensor, end: float, with_halved_steps: Callable[[], Tensor]) -> None:
    """Fixed steps under which the state has grown a lot are taken again, each as two. `end` is its last size."""
    start = largest(states, 0)
    if start == 0 and len(states) > 2:
        start = largest(states, 1)
    if end > SUSPECT_GROWTH * (start or 1):
        finer = largest(with_halved_steps(), -1)
        if not end / UNSTABLE_RATIO < finer < end * UNSTABLE_RATIO:
            failures.warn(
                f"The fixed steps are too long for this field: the state ends at a size of {end:.3g}, and with "
                f"twice as many at {finer:.3g}. Take more steps, or use an adaptive solver."
            )


def check_resolved(states: Tensor, rtol: float, atol: float) -> None:
    least = atol / max(UNRESOLVED, 10 * rtol)
    if largest(states, 0) < least and 0 < (size := largest(states)) < least:
        failures.warn(
            f"The state is never larger than {size:.3g}, so atol={atol:g} leaves its error uncontrolled. Lower atol, "
            "or scale the state."
        )
