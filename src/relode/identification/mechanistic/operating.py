"""Fitted equations about an operating point: their rest, and their linearisation."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from relode.equations.module import Observed
from relode.identification.facts import Facts, checked_point
from relode.identification.linear_algebra import jacobians
from relode.identification.rest import Rest, check_autonomous, no_rest, reads_time, rests


class OperatingPoints:
    """`visited` are some of the fitted curves' states, each followed by the inputs of `facts`."""

    def __init__(self, field: Observed, facts: Facts, visited: list[list[float]]) -> None:
        self.field, self.facts, self.width = field, facts, len(field.states)
        self.points = torch.tensor(visited, dtype=torch.float64)
        if facts.time in field.inputs:
            raise reads_time()
        self.used = [facts.inputs.index(name) for name in field.inputs]
        check_autonomous(self.values, self.points, self.width)

    def inputs(self, u: Any) -> np.ndarray:
        """Columns that only set a start or a dose need no value."""
        names = self.facts.inputs
        if u is None and not self.used:
            return np.zeros(len(names))
        needed = [name for name in names if name not in self.facts.defaults]
        values = self.facts.defaults | dict(zip(needed, checked_point("u", u, needed).tolist(), strict=True))
        return np.array([values[name] for name in names])

    def rest(self, inputs: np.ndarray) -> Rest:
        found = rests(self.slopes, self.points, inputs, is_learnt=False)
        if not found:
            raise no_rest(inputs[self.used])
        return found[0]

    def linearised(self, state: np.ndarray, inputs: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
        """The outputs, and the matrices A, B, C and D."""
        (values,), (matrix,) = jacobians(
            self.values, torch.tensor(np.append(state, inputs))[None], self.width
        )
        blocks = [
            block for rows in np.vsplit(matrix, [self.width]) for block in np.hsplit(rows, [self.width])
        ]
        return values[self.width :], blocks

    def values(self, t: Tensor, x: Tensor, u: Tensor | None = None) -> Tensor:
        """The slopes, and then the outputs."""
        return self.field(t, x, u[:, self.used] if u is not None and self.used else None)

    def slopes(self, t: Tensor, x: Tensor, u: Tensor | None = None) -> Tensor:
        return self.values(t, x, u)[:, : self.width]
