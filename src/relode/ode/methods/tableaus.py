"""The explicit Runge–Kutta methods. A new method is one more entry here."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

Rows = tuple[tuple[float, ...], ...]


@dataclass(frozen=True, eq=False)
class Tableau:
    """Stage i is kᵢ = f(t + cᵢh, y + h Σₗ aᵢₗkₗ), and the step ends at y + h Σₗ bₗkₗ.

    `rows` lists a₁, a₂, … and last b. A partitioned method moves the second half of the state by
    `second_half` instead. An adaptive one estimates its error as h Σₗ errorₗkₗ, and has the state halfway through
    the step as y + h Σₗ middleₗkₗ.
    """

    order: int
    fractions: tuple[float, ...]
    rows: Rows
    second_half: Rows | None = None
    error: tuple[float, ...] = ()
    middle: tuple[float, ...] = ()
    is_implicit: bool = False  # Radau's method, which has no `rows`, and whose first slope is its error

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

    @property
    def is_fsal(self) -> bool:
        """Every adaptive method's last stage is at the step's end, and so the first of the next."""
        return bool(self.error)

    @cached_property
    def dense(self) -> np.ndarray:
        """At θ of the way through a step the state is y + h Σₚₗ θᵖ⁺¹·dense[p, l]·kₗ.

        That is the quartic through the ends and the middle with the ends' slopes, or without a middle a line.
        """
        ends, (first, last) = self.halves[0, -1], np.eye(self.stages)[[0, -1]]
        if not self.middle:
            return ends[None].copy()
        known = np.array([first, last, ends, self.middle])
        return np.array([[1, 0, 0, 0], [-4, 1, -5, 16], [5, -3, 14, -32], [-2, 2, -8, 16]]) @ known

    def weights_at(self, place: float) -> list[float]:
        return (place ** np.arange(1, len(self.dense) + 1) @ self.dense).tolist()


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
