"""The work of a fit, counted and not timed, so that any machine makes the same choices."""

from relode.optim.least_squares.shooting import Tracks

# About the seconds that one core takes: for a step of Gauss-Newton however small, for each product of two entries
# of its Jacobian, and for each entry and state.
STEP, PRODUCT, ENTRY = 2e-3, 3e-11, 6e-9
# The search's usual work, and that within which the members must fit.
SEARCH, MEMBERS = 12.0, 8.0
# Records of more cells than the first can determine more, and get more work, up to so many times the usual.
FEW_CELLS, MOST_GROWTH = 1000, 2.5


class OutOfTimeError(Exception):
    """The run was told to end, and the best model so far is wanted."""


class BudgetSpentError(Exception):
    """The search may begin no further candidate."""


def step_cost(tracks: Tracks, weights: int, width: int) -> float:
    return STEP + len(tracks) * weights * (tracks.outputs.shape[1] * weights * PRODUCT + width * ENTRY)


class Budget:
    """`expected` is about the most that will be spent in all.

    The `effort` only moves the end of the search, so that a longer search begins with all of a shorter one.
    """

    def __init__(self, effort: float = 1.0, cells: int = 0) -> None:
        self.effort, self.usual = effort, SEARCH * min(max(cells / FEW_CELLS, 1), MOST_GROWTH)
        self.spent, self.expected = 0.0, effort * (self.usual + MEMBERS)
        self.is_extra = False  # whether the usual effort would have ended by now

    def check(self, more: float = 0.0) -> None:
        """Before a candidate, which is to take at least so much `more`."""
        if self.spent + more >= self.effort * self.usual:
            raise BudgetSpentError
        self.is_extra |= self.spent + more >= self.usual

    @property
    def is_large(self) -> bool:
        return self.usual >= MOST_GROWTH * SEARCH

    @property
    def done(self) -> float:
        return min(self.spent / self.expected, 0.99)
