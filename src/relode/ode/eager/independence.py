"""Finding out whether the rows of a state act on each other, by moving some and watching the others."""

import numpy as np
import torch

from relode.errors import InputError
from relode.ode.eager.captured import without_trace
from relode.ode.problem import Scheme

NUDGE = 0.01  # a share of each entry, or of 1


def check_rows_are_independent(scheme: Scheme) -> None:
    """Two ways to halve the rows are tried, each at another time, and each half is moved once."""
    y0, grid = scheme.problem.y0.detach(), scheme.grid
    if len(y0) < 2 or not len(grid):
        return
    generator = np.random.default_rng(0)
    rows = np.arange(len(y0))
    halves = rows % 2 == 0, (rows // 2 % 2 == 0) if len(y0) <= 4 else generator.permutation(rows) % 2 == 0
    nudges = y0.new_tensor(NUDGE * generator.uniform(0.5, 1, (2, *y0.shape))) * (y0.abs() + 1)
    start = y0 + nudges[0]

    def slope(step: int, place: float, state: torch.Tensor) -> torch.Tensor:
        with without_trace(scheme.field, y0.device):
            return scheme.evaluate(step, place, state, {}).detach()

    for half, (step, place) in zip(halves, [(0, 0.5), (len(grid) - 1, 0.9)], strict=True):
        before = slope(step, place, start.clone())
        for is_moved in (torch.from_numpy(each).to(y0.device) for each in (half, ~half)):
            moved = start.clone()
            moved[is_moved] += nudges[1][is_moved]
            after = slope(step, place, moved)
            if not torch.allclose(
                after[~is_moved],
                before[~is_moved],
                rtol=100 * torch.finfo(y0.dtype).eps,
                atol=0,
                equal_nan=True,
            ):
                raise InputError(
                    "With per_sample each row of y0 takes its own steps, but in this field the rows act on each other. "
                    "Leave per_sample out, or give y0 a first axis for the samples."
                )
