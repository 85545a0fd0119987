"""What an engine and a stepper are to each other.

A stepper knows its method and what can go wrong with it. An engine, PyTorch's or the kernels', knows the field.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import numpy as np
from torch import Tensor

from relode.errors import SolveError
from relode.ode.methods.grid import Grid, Knots
from relode.ode.methods.step_control import StepControl
from relode.ode.methods.tableaus import Tableau

Nudge = Callable[[Tensor], Tensor]  # from a weight to one beside it


class Solution(NamedTuple):
    """The `states` at the outputs, and how they were reached: by the steps of `grid`, divided at `knots` if given.

    `tape` is what the engine has kept of them for its backward pass.
    """

    states: Tensor
    grid: Grid
    tableau: Tableau
    knots: Knots | None = None
    tape: Any = None

    def steps(self) -> Grid:
        return self.grid if self.knots is None else self.grid.divided(self.knots)

    @property
    def stages(self) -> int:
        """Of all accepted steps. Within a segment, an adaptive step's last stage is the next one's first."""
        if self.knots is None:
            return len(self.grid) * self.tableau.stages
        return len(self.knots.ends) * (self.tableau.stages - 1) + len(self.grid)


class Adapted(NamedTuple):
    solution: Solution
    after_first_step: Tensor


class Retraced(NamedTuple):
    """The adjoint's `gradients`, and y as its backward solve `arrived` at each stored state but the last."""

    gradients: list[Tensor]
    arrived: Tensor


class Stepper(Protocol):
    """`grid` holds the steps, or the segments to be divided under `control`."""

    @property
    def grid(self) -> Grid: ...

    @property
    def tableau(self) -> Tableau: ...

    @property
    def control(self) -> StepControl | None: ...

    def run(self, engine: "Engine", y0: Tensor, is_differentiated: bool) -> Solution:
        """`is_differentiated` says that the gradient will be that of these very steps."""

    def with_stops(self, times: np.ndarray, breaks: np.ndarray) -> "tuple[Stepper, Grid]":
        """The same steps with an output also at each of `breaks`, and the segments between all those outputs."""

    def over(self, segments: Grid) -> "Stepper":
        """With an output at the end of each of `segments`, and steps no longer than before."""

    def as_layers(self) -> "Stepper":
        """For steps that are the model itself, as a network's layers are, and so cannot be too long."""


class Retracing(NamedTuple):
    """The adjoint's backward solve. `stepper.grid` runs forward, with an output wherever a state is stored;
    `outputs` says which of those the caller sees. A `seminorm` leaves the weights' gradient out of the error."""

    stepper: Stepper
    outputs: np.ndarray
    seminorm: bool = False

    @property
    def is_per_sample(self) -> bool:
        return self.stepper.control is not None and self.stepper.control.per_sample

    def events(self) -> tuple[Grid, np.ndarray, np.ndarray]:
        """The steps from the end to the start. Before each, y becomes the stored state of that index, and z jumps
        by the cotangent of that index, unless it is negative."""
        grid = self.stepper.grid
        resets, jumps = np.full((2, len(grid) + 1), -1)
        resets[len(grid) - grid.outputs] = np.arange(len(grid.outputs))
        jumps[len(grid) - grid.outputs[self.outputs]] = np.arange(len(self.outputs))
        return grid.reversed(), resets, jumps

    def seen(self, stored: Tensor) -> Tensor:
        """Without the states that only the adjoint asked for."""
        return stored if len(self.outputs) == len(stored) else stored[self.outputs.tolist()]


class Procedure(NamedTuple):
    """How a problem is solved and differentiated: by the adjoint if there is a `retracing`, and else by
    backpropagation, through `checkpoints` if so.

    The others are for torchdiffeq's adjoint: its gradient reaches only `weights` if they are named, it has higher
    derivatives, which are those of the forward steps, and its backward solve raises a `failure`.
    """

    stepper: Stepper
    retracing: Retracing | None = None
    checkpoints: bool = False
    weights: Sequence[Tensor] | None = None
    has_higher_derivatives: bool = False
    failure: type[SolveError] = SolveError

    @property
    def gradient(self) -> str:
        if self.retracing is not None:
            return "adjoint"
        return "checkpoint" if self.checkpoints else "direct"

    @property
    def steps_serve_gradient(self) -> bool:
        """Whether the gradient is only as accurate as the forward steps let it be."""
        return self.retracing is None or self.retracing.is_per_sample

    @property
    def steppers(self) -> list[Stepper]:
        return [self.stepper] if self.retracing is None else [self.stepper, self.retracing.stepper]


class Engine(Protocol):
    """One solve of one problem."""

    @property
    def reads_time(self) -> bool: ...

    def solve(self, procedure: Procedure) -> Tensor:
        """The states at the outputs, with their backward pass."""

    def march(self, grid: Grid, tableau: Tableau, y0: Tensor) -> Solution:
        """By given steps."""

    def adapt(self, segments: Grid, tableau: Tableau, control: StepControl, y0: Tensor) -> Adapted: ...

    def retrace(self, plan: Retracing, stored: Tensor, cotangents: Tensor) -> Retraced: ...

    def aside(self, nudge: Nudge | None = None) -> AbstractContextManager["Engine"]:
        """An engine for solves that only check another: they keep nothing, and leave no trace in the field."""
