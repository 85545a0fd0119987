"""What a caller chooses about a solve, and what the solve reports back."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import ClassVar

import numpy as np

from relode import limits
from relode.errors import InputError, suggest
from relode.ode.methods import radau
from relode.ode.methods.grid import ROUNDING, Grid, make_grid, make_segments
from relode.ode.methods.pairs import PAIRS
from relode.ode.methods.step_control import StepControl, Tolerance
from relode.ode.methods.steppers import AdaptiveStepper, FixedStepper, StepsTaken
from relode.ode.methods.tableaus import TABLEAUS, Tableau
from relode.ode.tolerances import StateShape, Tolerances, read_tolerances, strictest

ADAPTIVE = PAIRS | {"radau5": radau.TABLEAU}
ADAPTIVE_METHODS = tuple(ADAPTIVE)
# Within the steps of these methods, interpolation misses the tolerance by far.
STOPPING_AT_OUTPUTS = ("dopri8", "bosh3", "radau5")


def _check_positive(name: str, value: object) -> None:
    if not (isinstance(value, Real) and 0 < float(value) < math.inf):
        raise InputError(f"{name} must be a positive number, not {value!r}.")


@dataclass(frozen=True)
class FixedStep:
    """`steps` equal steps between consecutive output times, and more where `max_step` needs them."""

    method: str = "rk4"
    steps: int = 1
    max_step: float | None = None
    per_sample: ClassVar[bool] = False

    def __post_init__(self) -> None:
        if self.method not in TABLEAUS:
            raise InputError(f"'{self.method}' is not a fixed-step method. {suggest(self.method, TABLEAUS)}")
        limits.check_count("steps", self.steps, limits.STEPS)
        if self.max_step is not None:
            _check_positive("max_step", self.max_step)

    @property
    def tableau(self) -> Tableau:
        return TABLEAUS[self.method]

    @property
    def backward(self) -> "FixedStep":
        """The adjoint's solver by default. Leapfrog cannot be that; the midpoint rule has the same order."""
        return replace(self, method="midpoint") if self.tableau.second_half else self

    def stepper(
        self, times: np.ndarray, breaks: Callable[[], np.ndarray], has_inputs: bool, state: StateShape
    ) -> FixedStepper:
        return FixedStepper(make_grid(times, self.steps, self.max_step), self.tableau)

    def stepper_over(self, segments: Grid) -> FixedStepper:
        """With an output at the end of each segment, which gets its share of an interval's steps."""
        lengths = np.abs(segments.sizes).max(axis=1) / (self.max_step or math.inf)
        wanted = np.maximum(self.steps * segments.shares[:, 0], lengths)
        return FixedStepper(
            segments.with_all_outputs().split(np.ceil(wanted * ROUNDING).clip(1)), self.tableau
        )


@dataclass(frozen=True)
class Adaptive:
    """Steps chosen so that the local error stays under atol + rtol·|y|.

    `budget` is the number of steps, rejected ones included, that may be tried between two
    consecutive output times. A tolerance is one number, or numbers that broadcast to the state; for a tuple as the state
    it may have an entry for each part. With `per_sample`, each row of the state takes its own steps.
    """

    method: str = "dopri5"
    rtol: Tolerances = 1e-7
    atol: Tolerances = 1e-9
    max_step: float | None = None
    budget: int | None = None
    per_sample: bool = False

    def __post_init__(self) -> None:
        if self.method not in ADAPTIVE_METHODS:
            raise InputError(
                f"'{self.method}' is not an adaptive method. {suggest(self.method, ADAPTIVE_METHODS)}"
            )
        for name in ("rtol", "atol"):
            object.__setattr__(self, name, read_tolerances(name, getattr(self, name)))
        if not isinstance(self.per_sample, bool):
            raise InputError(f"per_sample must be True or False, not {self.per_sample!r}.")
        if self.max_step is not None:
            _check_positive("max_step", self.max_step)
        if self.budget is not None:
            limits.check_count("budget", self.budget, limits.GRID)

    @property
    def step_budget(self) -> int:
        """By default a few seconds' worth on a small field. Low orders take more steps, and cheaper."""
        return self.budget or {"dopri8": 2000, "dopri5": 4000}.get(self.method, 10_000)

    @property
    def backward(self) -> "Adaptive":
        return self

    def stepper(
        self, times: np.ndarray, breaks: Callable[[], np.ndarray], has_inputs: bool, state: StateShape
    ) -> AdaptiveStepper:
        """No step crosses one of `breaks()`, nor an output time if there are inputs."""
        if self.max_step and (np.abs(np.diff(times, axis=0)) > self.max_step * limits.STEPS).any():
            raise InputError(
                f"solver.max_step={self.max_step:g} needs more than {limits.STEPS:,} steps between two output "
                "times. Raise it."
            )
        stops_at_outputs = has_inputs or self.per_sample or self.method in STOPPING_AT_OUTPUTS
        tolerances = (state.spread(name, getattr(self, name)) for name in ("rtol", "atol"))
        return self._stepper(make_segments(times, breaks(), stops_at_outputs), *tolerances)

    def stepper_over(self, segments: Grid) -> AdaptiveStepper:
        """For the adjoint, whose unknowns are not the state's alone, and so take the strictest tolerances."""
        return self._stepper(segments.with_all_outputs(), strictest(self.rtol), strictest(self.atol))

    def _stepper(self, segments: Grid, rtol: Tolerance, atol: Tolerance) -> AdaptiveStepper:
        control = StepControl.of(
            rtol,
            atol,
            max_step=float(self.max_step or math.inf),
            budget=float(self.step_budget),
            gives_up_early=not self.budget and self.method in PAIRS,
            per_sample=self.per_sample,
        )
        return AdaptiveStepper(segments, ADAPTIVE[self.method], control)


@dataclass(frozen=True)
class Replay(Adaptive):
    """An adaptive solver that keeps the steps of its solves, and repeats them in order after each `rewind`.

    That makes a loss smooth in the weights. It is the function whose exact gradient `gradient="direct"` gives.
    """

    steps_taken: StepsTaken = field(default_factory=StepsTaken, compare=False, repr=False)

    def rewind(self) -> None:
        self.steps_taken.solves = 0

    def _stepper(self, segments: Grid, rtol: Tolerance, atol: Tolerance) -> AdaptiveStepper:
        return replace(super()._stepper(segments, rtol, atol), replayed=self.steps_taken)


Solver = FixedStep | Adaptive


@dataclass
class Stats:
    """Evaluation counts, added to by every solve that is given this object, and the last backend used.

    A forward evaluation is one value of the field for the whole batch, in an accepted or a rejected step. A backward
    evaluation is one product with the field's Jacobian that the gradient needs: one for each stage of the accepted
    steps, or of the adjoint's own solve. Values that are computed again for a product, and solves that only check
    another, do not count. `reason` says why the last solve did not run on the kernels, and is None if it did.
    """

    forward_evaluations: int = 0
    backward_evaluations: int = 0
    backend: str | None = None
    reason: str | None = None
