"""The mean squared residual of all records, for a stage of training."""

import numpy as np
import torch
from torch import Tensor, nn

from relode.identification.mechanistic.simulator import Simulator
from relode.optim.least_squares.blocks import Normal
from relode.optim.least_squares.side_by_side import step_within
from relode.optim.objective import Objective


def spread(flat: np.ndarray, records: int, shared: int) -> np.ndarray:
    """From the shared coordinates and then each record's own, to (records, unknowns)."""
    own = flat[shared:].reshape(records, (len(flat) - shared) // records)
    return np.concatenate([np.tile(flat[:shared], (records, 1)), own], 1)


def flattened(points: np.ndarray, shared: int) -> np.ndarray:
    return np.concatenate([points[0, :shared], points[:, shared:].reshape(-1)])


class LeastSquares(Objective):
    """A trial that is accepted is not simulated again to linearise it."""

    backend = "fused"

    def __init__(self, simulator: Simulator, coordinates: nn.Parameter) -> None:
        super().__init__()
        self.simulator, self.coordinates, self.shared = simulator, coordinates, simulator.compiled.shared
        self.records = np.arange(len(simulator.experiments))[None]
        self.cells = int((~np.isnan(simulator.rows.targets)).sum())
        self._last: tuple[bytes, np.ndarray, Normal] | None = None

    def normal(self) -> tuple[np.ndarray, Normal]:
        flat = self.coordinates.numpy(force=True)
        if self._last is None or self._last[0] != flat.tobytes():
            points = spread(flat, self.records.size, self.shared)[None]
            self._last = flat.tobytes(), points, self.simulator.normal(self.records, points)
        return self._last[1:]

    def loss(self) -> Tensor:
        self._last = None if torch.is_grad_enabled() else self._last  # so that a gradient's cost can be timed
        losses, (gradients,), _ = self.normal()[1]
        loss = self.coordinates.new_tensor(losses.sum() / self.cells)
        if not torch.is_grad_enabled():
            return loss
        whole = np.concatenate([gradients[:, : self.shared].sum(0), gradients[:, self.shared :].reshape(-1)])
        return loss + loss.new_tensor(2 * whole / self.cells) @ (self.coordinates - self.coordinates.detach())

    def linearise(self) -> "Local":
        return Local(self, *self.normal())


class Local:
    """The damping's unit is the loss itself, since a unit step in any coordinate is a large one."""

    def __init__(self, objective: LeastSquares, points: np.ndarray, normal: Normal) -> None:
        self.objective, self.points, self.normal = objective, points, normal
        self.loss = self.curvature = float(normal.losses.sum()) / objective.cells

    @np.errstate(all="ignore")
    def step(self, damping: float) -> tuple[Tensor, float]:
        own, bounds = self.objective, self.objective.simulator.coordinates.bounds
        try:
            change, predicted = step_within(
                self.normal, own.shared, np.array([damping * own.cells]), self.points, *bounds
            )
        except np.linalg.LinAlgError as error:
            raise torch.linalg.LinAlgError(error) from None
        return torch.from_numpy(flattened(change[0], own.shared)), float(predicted[0]) / own.cells
