"""The mean loss of all records' cells, for a stage of training."""

import numpy as np
import torch
from torch import Tensor, nn

from relode.identification.mechanistic.problem import Problem
from relode.optim.least_squares.blocks import Normal
from relode.optim.least_squares.side_by_side import step_within
from relode.optim.objective import Objective


class MeanLoss(Objective):
    """A trial that is accepted is not simulated again to linearise it."""

    backend = "fused"

    def __init__(self, problem: Problem, coordinates: nn.Parameter) -> None:
        super().__init__()
        self.problem, self.coordinates, self.cells = problem, coordinates, problem.cells.size
        self._last: tuple[bytes, np.ndarray, Normal] | None = None

    def normal(self) -> tuple[np.ndarray, Normal]:
        flat, problem = self.coordinates.numpy(force=True), self.problem
        if self._last is None or self._last[0] != flat.tobytes():
            points = problem.parameters.unflattened(flat, len(problem.records))[None]
            self._last = flat.tobytes(), points, problem.normal(problem.every, points)
        return self._last[1:]

    def loss(self) -> Tensor:
        self._last = None if torch.is_grad_enabled() else self._last  # so that a gradient's cost can be timed
        normal, shared = self.normal()[1], self.problem.parameters.shared
        loss, (gradients,) = self.coordinates.new_tensor(normal.losses.sum() / self.cells), normal.gradients
        if not torch.is_grad_enabled():
            return loss
        whole = np.concatenate([gradients[:, :shared].sum(0), gradients[:, shared:].reshape(-1)])
        return loss + loss.new_tensor(2 * whole / self.cells) @ (self.coordinates - self.coordinates.detach())

    def linearise(self) -> "Local":
        return Local(self.problem, *self.normal())


class Local:
    """The damping's unit is the mean squared residual, since a unit step in any coordinate is a large one."""

    def __init__(self, problem: Problem, points: np.ndarray, normal: Normal) -> None:
        self.parameters, self.cells, self.points, self.normal = (
            problem.parameters,
            problem.cells.size,
            points,
            normal,
        )
        self.loss, self.curvature = (
            float(part.sum()) / self.cells for part in (normal.losses, normal.squares)
        )

    @np.errstate(all="ignore")
    def step(self, damping: float) -> tuple[Tensor, float]:
        parameters = self.parameters
        try:
            change, predicted = step_within(
                self.normal,
                parameters.shared,
                np.array([damping * self.cells]),
                self.points,
                *parameters.bounds,
            )
        except np.linalg.LinAlgError as error:
            raise torch.linalg.LinAlgError(error) from None
        return torch.from_numpy(parameters.flattened(change[0])), float(predicted[0]) / self.cells
