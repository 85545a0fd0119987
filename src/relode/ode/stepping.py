"""Fixed-step Runge–Kutta in PyTorch, for any field on any device."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from relode.errors import InputError
from relode.ode.drive import Drive
from relode.ode.grid import Grid
from relode.ode.moment import Moment, spread
from relode.ode.tableaus import Tableau

Field = Callable[..., Tensor]


class Scheme(NamedTuple):
    """A discrete problem: everything about a fixed-step solve but its initial state."""

    field: Field
    grid: Grid
    tableau: Tableau
    drive: Drive | None = None

    @property
    def evaluations(self) -> int:
        return len(self.grid) * self.tableau.stages

    def section(self, first: int, last: int, outputs: np.ndarray) -> "Scheme":
        return self._replace(grid=self.grid.section(first, last, outputs))


def evaluate(
    field: Field, drive: Drive | None, moment: Moment, interval: int, fraction: np.ndarray, state: Tensor
) -> Tensor:
    """The field at a moment that lies `fraction` of the way through an interval between output times."""
    t = moment.tensor(state)
    slope = field(t, state) if drive is None else field(t, state, drive.at(interval, fraction, state))
    if not isinstance(slope, Tensor) or slope.shape != state.shape:
        found = f"shape {tuple(slope.shape)}" if isinstance(slope, Tensor) else type(slope).__name__
        raise InputError(
            f"The field must return a tensor of the state's shape {tuple(state.shape)}, not {found}."
        )
    return slope


def step(tableau: Tableau, slope: Callable[[int, Tensor], Tensor], state: Tensor, size: np.ndarray) -> Tensor:
    """One step of length `size`, where `slope(i, y)` is the field at stage i."""
    slopes = [slope(0, state)]
    for stage in range(1, tableau.stages + 1):
        point = state
        for earlier, (first_half, second_half) in zip(
            slopes, tableau.halves[:, stage].T.tolist(), strict=False
        ):
            if first_half != second_half:
                weights = state.new_tensor([first_half, second_half]).repeat_interleave(state.shape[-1] // 2)
                point = point + spread(size, state) * weights * earlier
            elif first_half and len(size) == 1:
                point = torch.add(point, earlier, alpha=first_half * size.item())
            elif first_half:
                point = torch.addcmul(point, earlier, spread(first_half * size, state))
        if stage < tableau.stages:
            slopes.append(slope(stage, point))
    return point


def integrate(scheme: Scheme, state: Tensor) -> Tensor:
    """The states at the grid's outputs: (outputs, *state.shape)."""
    field, grid, tableau, drive = scheme
    times, sizes = grid.stage_times(tableau.fractions), np.diff(grid.points, axis=0)
    fractions = grid.offsets[:, None] + np.array(tableau.fractions)[:, None] * grid.shares[:, None]
    memo: dict[Any, Any] = {}

    def slope(stage: int, point: Tensor) -> Tensor:
        moment = Moment(grid.points[taken], grid.points[taken + 1], times[taken, stage], memo)
        return evaluate(field, drive, moment, int(grid.intervals[taken]), fractions[taken, stage], point)

    states, taken = [], 0
    for output in grid.outputs.tolist():
        while taken < output:
            state = step(tableau, slope, state, sizes[taken])
            taken += 1
        states.append(state)
    return torch.stack(states)
