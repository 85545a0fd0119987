"""The same steps of a field, taken many times from other states and at other weights, on NumPy arrays."""

import numpy as np
from torch import Tensor

from relode.compiler.graph.field import GraphField
from relode.ode.cpu.launch import Bound, Launch
from relode.ode.problem import Scheme


class RepeatedSolve:
    """For an optimiser's small solves, where preparing a solve takes ten times as long as the kernels do.

    The field has one node and one row of `y0` for each sample. Its `numbers` are its weights and then its data, flat.
    A state that is not finite is returned as it is.
    """

    def __init__(self, field: GraphField, scheme: Scheme, y0: Tensor) -> None:
        self.launch, self.steps = Launch(field, y0, scheme.drive), (scheme.grid, scheme.tableau)
        self.forward = self.launch.bind(*self.steps)
        self.linearised: Bound | None = None

    def states(self, numbers: np.ndarray, y0: np.ndarray) -> np.ndarray:
        self.launch.weights[:] = numbers
        return self.launch.forward(self.forward, y0.astype(self.launch.dtype))[0]

    def jacobian(self, numbers: np.ndarray, y0: np.ndarray, rows: int) -> tuple[np.ndarray, ...]:
        """As `trajectory_jacobian`, with a column for every weight, trainable or not."""
        self.launch.weights[:] = numbers
        self.linearised = self.linearised or self.launch.bind(*self.steps, "pull", each=True)
        return self.launch.jacobian(self.linearised, y0.astype(self.launch.dtype), rows)
