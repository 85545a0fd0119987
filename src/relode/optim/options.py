"""Which optimiser trains, and for how long. Nothing here loads PyTorch."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

from relode.errors import InputError
from relode.options import Pluggable, Positive, Share

# These search for their step, and so evaluate the loss themselves.
SECOND_ORDER = ("gauss_newton", "lbfgs")
# The defaults, from the quickest on. Each serves any problem that those before it serve.
DEFAULT_OPTIMIZERS = ("gauss_newton", "lbfgs", "adam")
# Adam's for a user's module: the top of the range that suits most networks, as the cosine lowers it.
OWN_RATE = 3e-3
# On a user's batches, by default: passes over them, and more where those would be too few steps for Adam to settle.
LEAST_EPOCHS, LEAST_STEPS = 10, 2000


def most_general(optimizers: Iterable[str]) -> str:
    """The one that serves all the problems for which these were chosen."""
    return max(
        optimizers, key=lambda name: DEFAULT_OPTIMIZERS.index(name) if name in DEFAULT_OPTIMIZERS else 0
    )


class OptimizerOptions(Pluggable):
    lr: Positive | None = None
    schedule: Literal["cosine", "constant"] = "cosine"
    momentum: Share = 0.0
    scheduler: dict[str, Any] | None = None  # a user's, in place of `schedule`


@dataclass(frozen=True)
class TrainingOptions:
    """`max_steps` is shared among the stages. The other bounds hold for each stage."""

    seed: int = 0
    device: str = "cpu"
    optimizer: OptimizerOptions = field(default_factory=lambda: OptimizerOptions(kind="auto"))
    needs_first_order: bool = False
    allows_gauss_newton: bool = True
    max_steps: int | None = None
    max_epochs: int | None = None
    min_steps: int = 0
    min_epochs: int = 0
    accumulate: int = 1  # batches in a step
    # How many of the batches of "train", "val" or "test" are used, or as a float which share.
    batch_limits: dict[str, int | float] = field(default_factory=dict)

    def choose_optimizer(self, best: str, otherwise: str = "adam") -> str:
        """The user's optimiser, or else the task's `best`, or `otherwise` where Gauss-Newton cannot serve."""
        if self.optimizer.kind != "auto":
            return self.optimizer.kind
        if self.needs_first_order:
            return "adam"
        return otherwise if best == "gauss_newton" and not self.allows_gauss_newton else best

    def batches_used(self, part: str, count: int) -> int:
        limit = self.batch_limits.get(part, 1.0)
        if count and 0 < limit * count < 1:
            raise InputError(
                f"A share of {limit:g} leaves none of the {count} {part} batch(es). Raise the limit."
            )
        return min(limit, count) if isinstance(limit, int) else int(limit * count)

    def steps_per_epoch(self, batches: int) -> int:
        return -(-self.batches_used("train", batches) // self.accumulate)
