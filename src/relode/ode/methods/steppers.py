"""How a solve gets from its first time to its last, whichever engine takes the steps.

A stepper knows its method and what can go wrong with it. An engine, PyTorch's or the kernels', knows the field.
"""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from relode.compiler.internals import is_traced
from relode.errors import InputError, SolveError
from relode.ode.methods import failures
from relode.ode.methods.failures import largest
from relode.ode.methods.grid import Grid, Knots, make_segments
from relode.ode.methods.pairs import PAIRS
from relode.ode.methods.step_control import StepControl
from relode.ode.methods.tableaus import Tableau

# Fixed steps that end with a state this many times larger than it began are taken again, twice as fine. They were
# unstable if that changes its size by the second factor.
SUSPECT_GROWTH, UNSTABLE_RATIO = 30.0, 3.0
# A state is too small for atol if that is more than this share of it, and more than ten times rtol's.
UNRESOLVED = 0.01
# Entries at rest are moved by NUDGE tolerances, but by no more than the share MOST_NUDGE of 1 or of themselves. They
# are at rest if they move by less than the share RESTING of that. The nudged solve's steps are used if they are
# FINER times as many.
NUDGE, MOST_NUDGE, RESTING, FINER = 1e5, 0.1, 1e-3, 1.5
# A low order spends its budget on the way into a singularity, which dopri5 with this control can reach.
SCOUT = StepControl(rtol=1e-5, atol=1e-7, budget=600.0, gives_up_early=True)


class Solution(NamedTuple):
    """The `states` at the outputs, and how they were reached: by the steps of `grid`, divided at `knots` if given."""

    states: Tensor
    grid: Grid
    tableau: Tableau
    knots: Knots | None = None

    def steps(self) -> Grid:
        return self.grid if self.knots is None else self.grid.divided(self.knots)

    @property
    def stages(self) -> int:
        """Of all accepted steps. Within a segment, an adaptive step's last stage is the next one's first."""
        if self.knots is None:
            return len(self.grid) * self.tableau.stages
        return len(self.knots.ends) * (self.tableau.stages - 1) + len(self.grid)


@dataclass
class StepsTaken:
    """The `knots` of a series of adaptive solves, by each one's place in it and its number of segments."""

    knots: dict[tuple[int, int], Knots] = field(default_factory=dict)
    solves: int = 0

    def next_key(self, segments: Grid) -> tuple[int, int]:
        self.solves += 1
        return self.solves, len(segments)


class Adapted(NamedTuple):
    states: Tensor
    knots: Knots
    after_first_step: Tensor


class Engine(Protocol):
    @property
    def reads_time(self) -> bool: ...

    def march(self, grid: Grid, tableau: Tableau, y0: Tensor) -> Tensor:
        """The states at the outputs, by given steps."""

    def adapt(self, segments: Grid, tableau: Tableau, control: StepControl, y0: Tensor) -> Adapted: ...

    def aside(self) -> AbstractContextManager[Any]:
        """For solves that only check another: they keep nothing, and leave no trace in the field."""


class Stepper(Protocol):
    """`grid` holds the steps, or the segments to be divided under `control`."""

    @property
    def grid(self) -> Grid: ...

    @property
    def tableau(self) -> Tableau: ...

    @property
    def control(self) -> StepControl | None: ...

    def run(self, engine: Engine, y0: Tensor, is_differentiated: bool) -> Solution:
        """`is_differentiated` says that the gradient will be that of these very steps."""

    def with_stops(self, times: np.ndarray, breaks: np.ndarray) -> "tuple[Stepper, Grid]":
        """The same steps with an output also at each of `breaks`, and the segments between all those outputs."""

    def as_layers(self) -> "Stepper":
        """For steps that are the model itself, as a network's layers are, and so cannot be too long."""


class Retracing(NamedTuple):
    """The adjoint's backward solve. `stepper.grid` runs forward, with an output wherever a state is stored;
    `outputs` says which of those the caller sees. A `seminorm` leaves the weights' gradient out of the error."""

    stepper: Stepper
    outputs: np.ndarray
    seminorm: bool = False

    def events(self) -> tuple[Grid, np.ndarray, np.ndarray]:
        """The steps from the end to the start. Before each, y becomes the stored state of that index, and z jumps
        by the cotangent of that index, unless it is negative."""
        grid = self.stepper.grid
        resets, jumps = np.full((2, len(grid) + 1), -1)
        resets[len(grid) - grid.outputs] = np.arange(len(grid.outputs))
        jumps[len(grid) - grid.outputs[self.outputs]] = np.arange(len(self.outputs))
        return grid.reversed(), resets, jumps


@dataclass(frozen=True)
class FixedStepper:
    """One that `returns_nan` warns of a non-finite state, where another raises."""

    grid: Grid
    tableau: Tableau
    checks_stability: bool = True
    returns_nan: bool = False
    control = None

    def run(self, engine: Engine, y0: Tensor, is_differentiated: bool) -> Solution:
        states = engine.march(self.grid, self.tableau, y0)
        if not is_traced():
            self._check(states, engine, lambda grid, start: engine.march(grid, self.tableau, start))
        return Solution(states, self.grid, self.tableau)

    def with_stops(self, times: np.ndarray, breaks: np.ndarray) -> tuple[Stepper, Grid]:
        grid = self.grid
        nearest = (
            [np.abs(grid.points[:, 0] - time).argmin() for time in breaks] if times.shape[1] == 1 else []
        )
        stops = np.union1d(grid.outputs, np.array(nearest, dtype=np.int64))
        return replace(self, grid=grid.section(0, len(grid), stops)), grid.merged(stops)

    def as_layers(self) -> Stepper:
        return FixedStepper(self.grid, self.tableau, False, self.returns_nan)

    def _check(self, states: Tensor, engine: Engine, march: Callable[[Grid, Tensor], Tensor]) -> None:
        start, end = largest(states, 0), largest(states, -1)
        if not math.isfinite(end):
            try:
                with engine.aside():
                    failures.check_states(self.grid, states, march)
            except SolveError as error:
                if not self.returns_nan:
                    raise
                failures.warn(str(error))
        elif self.checks_stability and end > SUSPECT_GROWTH * (
            start or (len(states) > 2 and largest(states, 1)) or 1
        ):
            with engine.aside():
                finer = largest(march(self.grid.split(np.full(len(self.grid), 2)), states[0].detach())[-1])
            if not end / UNSTABLE_RATIO < finer < end * UNSTABLE_RATIO:
                failures.warn(
                    f"The fixed steps are too long for this field: the state ends at a size of {end:.3g}, and with "
                    f"twice as many at {finer:.3g}. Take more steps, or use an adaptive solver."
                )


@dataclass(frozen=True)
class AdaptiveStepper:
    """With `replayed`, a solve repeats the steps that are kept there for it, or else keeps its own."""

    grid: Grid
    tableau: Tableau
    control: StepControl
    replayed: StepsTaken | None = None

    def run(self, engine: Engine, y0: Tensor, is_differentiated: bool) -> Solution:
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
        if max(control.rtol, control.atol) < torch.finfo(y0.dtype).eps / 4:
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
        solution = Solution(found.states, self.grid, self.tableau, found.knots)
        if is_differentiated and (knots := self._knots_beside_rest(engine, control, found)) is not None:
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

    def as_layers(self) -> Stepper:
        return self

    def _repeat(self, engine: Engine, y0: Tensor, knots: Knots) -> Solution:
        steps = FixedStepper(self.grid.divided(knots), self.tableau, checks_stability=False)
        return Solution(steps.run(engine, y0, True).states, self.grid, self.tableau, knots)

    def _adapt(self, engine: Engine, control: StepControl, y0: Tensor) -> Adapted:
        try:
            return engine.adapt(self.grid, self.tableau, control, y0)
        except SolveError as error:
            if error.reason != "step budget" or isinstance(error, failures.Stiff):
                raise
            spent = error
        try:
            with engine.aside():
                engine.adapt(self.grid, PAIRS["dopri5"], SCOUT, y0)
        except SolveError as error:
            if error.reason == "blow-up":
                raise
        raise spent

    def _knots_beside_rest(self, engine: Engine, control: StepControl, found: Adapted) -> Knots | None:
        """An entry at rest has no error to control, so its steps can be far too long for its gradient, which moves
        as a neighbouring solution does. These are the steps of such a neighbour, if it needs many more."""
        states = failures.as_array(found.states)
        is_still = failures.as_array(found.after_first_step) == states[0]
        size, moved = np.abs(states[0]), np.abs(states[-1] - states[0])
        if moved.min() >= RESTING * NUDGE * (control.atol + control.rtol * size.max()) and not is_still.any():
            return None
        nudge = np.minimum(NUDGE * (control.atol + control.rtol * size), MOST_NUDGE * np.maximum(size, 1))
        is_resting = is_still | (np.abs(states - states[0]).max(axis=0) < RESTING * nudge)
        if not is_resting.any():
            return None
        # Unequal, so that no symmetry of the field keeps the neighbour at rest too.
        pattern = 1 - 0.5 * (np.arange(size.size).reshape(size.shape) * math.sqrt(0.5) % 1)
        try:
            with engine.aside():
                start = found.states.new_tensor(states[0] + is_resting * nudge * pattern)
                knots = engine.adapt(self.grid, self.tableau, control, start).knots
        except SolveError as error:
            if error.reason == "step budget":
                failures.warn(
                    f"The state is at rest, and its gradient could not be resolved. Beside it: {error}"
                )
            return None
        if len(knots.ends) < FINER * len(found.knots.ends):
            return None
        both = np.union1d(*(each.segments + 1j * each.ends for each in (knots, found.knots)))
        return Knots(both.real.astype(np.int64), both.imag)


def check_resolved(states: Tensor, rtol: float, atol: float) -> None:
    least = atol / max(UNRESOLVED, 10 * rtol)
    if largest(states, 0) < least and 0 < (size := largest(states)) < least:
        failures.warn(
            f"The state is never larger than {size:.3g}, so atol={atol:g} leaves its error uncontrolled. Lower atol, "
            "or scale the state."
        )
