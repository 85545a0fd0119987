"""The one description of a solve: its problem, and that with given steps."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from relode.compiler.internals import was_written
from relode.errors import InputError
from relode.ode.drive import Drive
from relode.ode.methods.grid import Grid
from relode.ode.methods.step_control import clear_of_ends, time_at
from relode.ode.methods.tableaus import Tableau
from relode.ode.step_time import StepTime, spread

Field = Callable[..., Tensor]


class Problem(NamedTuple):
    """y′ = field(t, y[, u]) from y0. If the state is a tuple made flat, `shapes` are those of its parts.

    `t` has the state's dtype, unless `time_dtype` names another. It has a row for each of y's if those have
    `own_times`, or take `own_steps`.
    """

    field: Field
    y0: Tensor
    drive: Drive | None = None
    time_dtype: torch.dtype | None = None
    shapes: Sequence[tuple[int, ...]] = ()
    own_times: bool = False
    own_steps: bool = False

    @property
    def parts(self) -> list[int]:
        return [math.prod(shape) for shape in self.shapes] or [self.y0.numel()]

    @property
    def trainable_inputs(self) -> list[Tensor]:
        return [] if self.drive is None else self.drive.trainable


class Scheme(NamedTuple):
    """A problem with given steps."""

    problem: Problem
    grid: Grid
    tableau: Tableau

    @property
    def field(self) -> Field:
        return self.problem.field

    @property
    def drive(self) -> Drive | None:
        return self.problem.drive

    def changed(self, **parts: Any) -> "Scheme":
        """With other `parts` of its problem."""
        return self._replace(problem=self.problem._replace(**parts))

    @property
    def evaluations(self) -> int:
        return self.grid.evaluations(self.tableau)

    def section(
        self, first: int, last: int, outputs: np.ndarray, places: np.ndarray | None = None
    ) -> "Scheme":
        return self._replace(grid=self.grid.section(first, last, outputs, places))

    def arguments(
        self, step: int, place: float, state: Tensor, memo: dict[Any, Any]
    ) -> tuple[StepTime, list[Any]]:
        """The step's time and (t, y) with any signals, at `place` of the way through it."""
        grid, is_adaptive = self.grid, bool(self.tableau.error)
        start, end = grid.points[step], grid.points[step + 1]
        if len(start) == 1:
            instant = time_at(start.item(), end.item(), place, is_adaptive)
            if grid.margin:
                instant = clear_of_ends(instant, start.item(), end.item(), grid.margin)
            time = np.array([instant])
        else:
            time = grid.times_at(step, place, is_adaptive)
            if is_adaptive and self.problem.own_times:
                start = end = time  # The segments then do not follow a control's pieces, so the time decides.
        t = spread(time, state, self.problem.time_dtype)
        if self.problem.own_steps and not t.ndim:
            t = t.expand(len(state), *[1] * (state.ndim - 1)).clone()
        arguments = [t, state]
        if self.drive is not None:
            fraction = grid.offsets[step] + place * grid.shares[step]
            arguments += self.drive.signals(int(grid.intervals[step]), fraction, state)
        return StepTime(start, end, time, memo), arguments

    def evaluate(self, step: int, place: float, state: Tensor, memo: dict[Any, Any]) -> Tensor:
        time, arguments = self.arguments(step, place, state, memo)
        slope = checked(time.call(self.field, *arguments), state)
        # The field may write its next value into the same buffer, but one stage is used before that.
        is_safe = self.tableau.stages == 1 or (slope.grad_fn is not None and not was_written(slope))
        return slope if is_safe else slope.clone()


def checked(slope: Any, state: Tensor) -> Tensor:
    """The field's value, in the state's dtype."""
    if not isinstance(slope, Tensor) or slope.shape != state.shape:
        found = f"shape {tuple(slope.shape)}" if isinstance(slope, Tensor) else type(slope).__name__
        raise InputError(
            f"The field must return a tensor of the state's shape {tuple(state.shape)}, not {found}."
        )
    if slope.dtype == state.dtype:
        return slope
    if slope.is_complex():
        raise InputError(
            "The field returned complex numbers for a real state. Solve for the real and imaginary parts, or give "
            "relode.odeint a complex state."
        )
    return slope.to(state.dtype)


def trainable(field: Field) -> dict[str, Tensor]:
    named = field.named_parameters() if isinstance(field, nn.Module) else ()
    return {name: weight for name, weight in named if weight.requires_grad}
