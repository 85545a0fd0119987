"""A fitted model as one step with a fixed graph, for a runtime that knows nothing of relode."""

from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor, nn

from relode.ode.methods.tableaus import Tableau

LONGEST = 2  # times the training's usual step: each further one would add as much again to the graph


class Step(nn.Module):
    """(state, input, dt) → (state, output), each (batch, columns). The input is held for the time dt.

    A dt outside [0, `longest`] gives NaN. The graph holds `evaluations` of a field.
    """

    longest: float
    evaluations: int

    def probes(self) -> tuple[Tensor, Tensor, Tensor]:
        """States and inputs of the training, and steps of any allowed length."""
        raise NotImplementedError

    def description(self) -> dict[str, Any]:
        """What a user of the file must know. `rest` is a state from which to start under the inputs `rest_inputs`."""
        raise NotImplementedError

    def remarks(self) -> list[str]:
        """On where the step differs from the model."""
        raise NotImplementedError

    def usage(self, dtype: str, shapes: list[str]) -> list[str]:
        """Notes for the user, given the shapes of the three arguments and the two results."""
        state, input, dt, _, output = shapes
        return [
            f"It takes one step in {dtype}: from state {state}, input {input} and dt {dt} to next_state and output "
            f"{output}. A dt outside 0 to {self.longest:.4g} gives NaN. The file's description names the state's "
            "columns, and gives a rest to start from if there is one.",
            *self.remarks(),
        ]

    def probe_steps(self, count: int) -> np.ndarray:
        return np.linspace(0.01, 0.99, count)[:, None] * self.longest


def about_holds(holds: list[str]) -> list[str]:
    note = "The step holds the inputs, while the fit interpolated some. Give their means over the step."
    return [note] if set(holds) - {"zoh"} else []


def runge_kutta_step(
    tableau: Tableau, field: Callable[..., Tensor], state: Tensor, driven: list[Tensor], size: Tensor
) -> Tensor:
    width, slopes = state.shape[1], list[Tensor]()
    weights = np.repeat(tableau.halves, [width // 2, width - width // 2], 0)

    def moved(row: int) -> Tensor:
        changes = [
            state.new_tensor(weights[:, row, stage]) * slope
            for stage, slope in enumerate(slopes)
            if weights[:, row, stage].any()
        ]
        return state + size * sum(changes[1:], changes[0]) if changes else state

    for stage in range(tableau.stages):
        slopes.append(field(size * 0, moved(stage), *driven))
    return moved(tableau.stages)
