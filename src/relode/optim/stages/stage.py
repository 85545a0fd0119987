"""A task's training is a sequence of stages, each the minimisation of one objective."""

import math
from collections.abc import Callable, Generator
from dataclasses import dataclass, field

from torch import Tensor

from relode.optim.objective import Objective


@dataclass
class Stage:
    name: str
    objective: Objective
    optimizer: str
    steps: int  # the most, unless trainer.max_steps or max_epochs says otherwise
    lr: float = 0.01  # the task's default for Adam and SGD; optimizer.lr wins
    damping: float = 1.0  # Gauss-Newton's first, relative to the curvature
    # Stop when the loss is at most `goal`, or has fallen by less than the share `tolerance` in `window` steps.
    goal: float = 0.0
    tolerance: float = 0.0
    window: int = 10
    # A score to minimise. The stage ends on the weights with the lowest.
    validate: Callable[[], float] | None = None
    validate_every: int = 1
    watch: Callable[[], dict[str, float]] | None = None  # more scalars for the logger
    record: Callable[[], Tensor] | None = None  # called before every step, and after the last
    may_fail: bool = False  # whether divergence ends only the stage, on its last good weights
    done: float | None = None  # the share of the whole training's work that lies before it, if that is known


@dataclass
class Outcome:
    steps: int = 0
    seconds: float = 0.0
    loss: float = math.nan  # before the last step
    validation: float = math.inf  # the lowest
    error: str | None = None  # why it diverged
    is_last: bool = False  # whether the run was told to end, so that no later stage gets a step
    # With `record`: the records, and the loss and the time before each step.
    records: list[Tensor] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)
    times: list[float] = field(default_factory=list)


Stages = Generator[Stage, Outcome, None]
