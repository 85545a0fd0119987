"""The work of a fit, counted and not timed, so that any machine makes the same choices."""

from relode.optim.least_squares.shooting import Tracks

# About the seconds that one core takes: for a step of Gauss-Newton however small, for each product of two entries
# of its Jacobian, and for each entry and state.
STEP, PRODUCT, ENTRY = 2e-3, 3e-11, 6e-9
# No candidate is begun that would end past SEARCH, and the members are as many as fit into MEMBERS.
SEARCH, MEMBERS = 10.0, 8.0


class OutOfTimeError(Exception):
    """The run was told to end, and the best model so far is wanted."""


def step_cost(tracks: Tracks, weights: int, width: int) -> float:
    return STEP + len(tracks) * weights * (tracks.outputs.shape[1] * weights * PRODUCT + width * ENTRY)


class Budget:
    """`expected` is about the most that will be spent in all."""

    def __init__(self) -> None:
        self.spent, self.expected = 0.0, SEARCH + MEMBERS

    def allows(self, share: float = 1.0, more: float = 0.0) -> bool:
        """Whether less than this share of the search's work is spent, even after `more`."""
        return self.spent + more < share * SEARCH

    @property
    def done(self) -> float:
        return min(self.spent / self.expected, 0.99)
