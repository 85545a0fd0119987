"""Solves of a plant from many starts, of which some may fail."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from relode.errors import SolveError


def surviving(solve: Callable[[Any], Tensor], count: int, shape: tuple[int, ...] = ()) -> Tensor:
    """`solve(rows)` for all of `count` rows, with infinity in the `shape` of each row whose own solve fails.

    A solve fails as a whole, so the rows are halved until the failures stand alone.
    """

    def within(first: int, end: int) -> Tensor:
        try:
            return solve(slice(first, end))
        except SolveError:
            if end - first == 1:
                return torch.full((1, *shape), math.inf, dtype=torch.float64)
        middle = (first + end) // 2
        halves = within(first, middle), within(middle, end)
        device = next((half.device for half in halves if not half.is_cpu), "cpu")
        return torch.cat([half.to(device) for half in halves])

    return within(0, count)


def with_cost(starts: Tensor) -> Tensor:
    """A plant's first state: nothing has been spent."""
    return torch.nn.functional.pad(starts, (0, 1))
