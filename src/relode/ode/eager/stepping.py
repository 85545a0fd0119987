"""Runge–Kutta steps in PyTorch, for any field on any device."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from relode.ode.eager.implicit import implicit_step
from relode.ode.methods.grid import Grid
from relode.ode.methods.tableaus import Tableau
from relode.ode.problem import Scheme
from relode.ode.step_time import spread

# Is shown each step's index, and the state at its start.
Keep = Callable[[int, Tensor], None]


def combine(state: Tensor, slopes: Sequence[Tensor], weights: Sequence[float], size: np.ndarray) -> Tensor:
    """state + size·Σ weights·slopes, where `size` is one number or one for each trajectory."""
    for slope, weight in zip(slopes, weights, strict=False):
        if weight and len(size) == 1:
            state = torch.add(state, slope, alpha=weight * size.item())
        elif weight:
            state = torch.addcmul(state, slope, spread(weight * size, state))
    return state


def step(
    tableau: Tableau, slope: Callable[[int, Tensor], Tensor], state: Tensor, size: np.ndarray
) -> tuple[Tensor, list[Tensor]]:
    """The end of one step of length `size`, and the slopes, where `slope(i, y)` is the field at stage i."""
    if tableau.is_implicit:
        return implicit_step(slope, state, size)
    slopes = [slope(0, state)]
    for stage, row in enumerate(tableau.rows, start=1):
        if stage == tableau.stages and tableau.is_fsal:
            break
        point = combine(state, slopes, row, size)
        if tableau.second_half:
            other, half = combine(state, slopes, tableau.second_half[stage - 1], size), state.shape[-1] // 2
            point = torch.cat([point[..., :half], other[..., half:]], -1)
        if stage < tableau.stages:
            slopes.append(slope(stage, point))
    return point, slopes


def integrate(scheme: Scheme, state: Tensor, keep: Keep | None = None) -> Tensor:
    """The states at the grid's outputs: (outputs, *state.shape)."""
    grid, tableau, memo = scheme.grid, scheme.tableau, dict[Any, Any]()

    def slope(stage: int, point: Tensor) -> Tensor:
        return scheme.evaluate(taken, tableau.fractions[stage], point, memo)

    states, taken, start, slopes = [], 0, state, list[Tensor]()
    for index, output in enumerate(grid.outputs.tolist()):
        while taken < output:
            if keep:
                keep(taken, state)
            start, (state, slopes) = state, step(tableau, slope, state, grid.sizes[taken])
            taken += 1
        if grid.places is None or grid.places[index] >= 1:
            # A field may write to its argument.
            states.append(state if taken == len(grid) else state.clone())
        else:
            states.append(
                combine(start, slopes, tableau.weights_at(grid.places[index]), grid.sizes[taken - 1])
            )
    return torch.stack(states)


def march(scheme: Scheme, grid: Grid, state: Tensor) -> Tensor:
    """The scheme's field and method on other steps."""
    return integrate(scheme._replace(grid=grid), state)
