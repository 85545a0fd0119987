"""Levenberg–Marquardt as a PyTorch optimiser."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from relode.errors import SolveError
from relode.optim.objective import Linearisation, Objective, assign, flatten

# The damping grows ever faster, so that after this many trials a step is far below round-off.
TRIALS = 12
FIRST_GROWTH = 2.0  # of the damping after a trial that failed, which doubles with each further one


def next_damping(damping: Any, growth: Any, decrease: Any, predicted: Any) -> tuple[Any, Any]:
    """The damping and its growth after a trial, by Nielsen's rule (1999), for one problem or for an array of them."""
    is_better = (decrease > 0) & (predicted > 0)
    gain = np.minimum(np.where(is_better, decrease, 0) / np.where(is_better, predicted, 1), 1)
    factor = np.where(is_better, np.maximum(1 / 3, 1 - (2 * gain - 1) ** 3), growth)
    return damping * factor, np.where(is_better, FIRST_GROWTH, 2 * growth)


class GaussNewton(torch.optim.Optimizer):
    """Each step linearises once, and raises the damping until a trial lowers the loss.

    The damping then follows the ratio of the actual to the predicted decrease.
    `damping` is its first value, relative to the curvature.
    """

    def __init__(self, parameters: Iterable[nn.Parameter], damping: float = 1.0) -> None:
        # Steps are taken whole. Lightning's LearningRateMonitor reads the rate that says so.
        super().__init__(parameters, {"lr": 1.0, "first_damping": damping, "damping": None, "stalled": False})
        self._local: Linearisation | None = None

    @property
    def stalled(self) -> bool:
        """Whether the last step found no lower loss."""
        return self.param_groups[0]["stalled"]

    def evaluate(self, objective: Objective) -> Tensor:
        """Linearise for the next step, and return the loss: NaN if it or its derivatives are not finite."""
        local = objective.linearise()
        self._local = local if math.isfinite(local.loss + local.curvature) else None
        return torch.tensor(local.loss if self._local else math.nan, dtype=torch.float64)

    def step(self, closure: Callable[[], Any] | None = None, *, objective: Objective) -> float:  # type: ignore[override]
        """Returns the loss before the step. A `closure` must call `evaluate`."""
        closure() if closure else self.evaluate(objective)
        local, self._local, group = self._local, None, self.param_groups[0]
        if local is None:
            return math.nan
        start = flatten(group["params"])
        unit = max(local.curvature, torch.finfo(start.dtype).tiny ** 0.5)
        damping, growth = group["damping"] or group["first_damping"] * unit, FIRST_GROWTH
        for _ in range(TRIALS):
            try:
                with torch.no_grad():
                    change, predicted = local.step(damping)
                    assign(group["params"], start + change)
                    decrease = local.loss - objective.loss().item()
            except (SolveError, torch.linalg.LinAlgError):
                decrease = predicted = math.nan
            is_better = decrease > 0 and predicted > 0
            if not is_better and 0 <= predicted <= abs(local.loss) * torch.finfo(start.dtype).eps:
                break
            damping, growth = map(float, next_damping(damping, growth, decrease, predicted))
            if is_better:
                group.update(damping=max(damping, unit * torch.finfo(start.dtype).eps), stalled=False)
                return local.loss
        assign(group["params"], start)
        group.update(damping=min(damping, 1e6 * unit), stalled=True)
        return local.loss
