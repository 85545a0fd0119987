"""The explicit Runge–Kutta methods. A new method is one more entry here."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

Rows = tuple[tuple[float, ...], ...]


@dataclass(frozen=True)
class Tableau:
    """Stage i is kᵢ = f(t + cᵢh, y + h Σₗ aᵢₗkₗ), and the step ends at y + h Σₗ bₗkₗ.

    `rows` lists a₁, a₂, … and last b. A partitioned method moves the second half of the state by
    `second_half` instead.
    """

    order: int
    fractions: tuple[float, ...]
    rows: Rows
    second_half: Rows | None = None

    @property
    def stages(self) -> int:
        return len(self.fractions)

    @cached_property
    def halves(self) -> np.ndarray:
        """The rows for each half of the state, with the empty a₀ first: (2, stages + 1, stages)."""
        matrix = np.zeros((2, self.stages + 1, self.stages))
        for half, rows in enumerate((self.rows, self.second_half or self.rows)):
            for i, row in enumerate(rows, start=1):
                matrix[half, i, :i] = row
        return matrix

    def by_component(self, width: int) -> np.ndarray:
        """The rows for each component of the state: (stages + 1, stages, width)."""
        return np.ascontiguousarray(self.halves[2 * np.arange(width) // width].transpose(1, 2, 0))


TABLEAUS = {
    "euler": Tableau(1, (0,), ((1,),)),
    "midpoint": Tableau(2, (0, 1 / 2), ((1 / 2,), (0, 1))),
    "heun2": Tableau(2, (0, 1), ((1,), (1 / 2, 1 / 2))),
    # The 3/8 rule, which is what torchdiffeq means by rk4.
    "rk4": Tableau(
        4, (0, 1 / 3, 2 / 3, 1), ((1 / 3,), (-1 / 3, 1), (1, -1, 1), (1 / 8, 3 / 8, 3 / 8, 1 / 8))
    ),
    # Kick, drift, kick: for a field in which each half of the state drives only the other.
    "leapfrog": Tableau(
        2, (0, 1 / 2, 1), ((0,), (0, 1), (0, 1, 0)), ((1 / 2,), (1 / 2, 0), (1 / 2, 0, 1 / 2))
    ),
}
