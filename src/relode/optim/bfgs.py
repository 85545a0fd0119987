"""BFGS on many independent problems at once, with one evaluation of all in each step."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

ARMIJO = 1e-4  # the share of the promised decrease that a step must give
FIRST_STEP = 0.3  # the largest change of a value before any curvature is known, so values should be about 1
# A rejected step is shortened to the minimum of a parabola, but within these shares.
LEAST_SHRINK, MOST_SHRINK = 0.05, 0.5
GROWTH = 3.0  # of the steps, where the loss does not curve upward


class SideBySideBFGS(Optimizer):
    """Minimises a loss of each row of `values`, which hold the trial points. `accepted` holds the best so far.

    `restart` comes first. Each `step` takes the rows' losses at `values`, and finds their gradients in `values.grad`.
    A row whose trial is no better, or not finite, stays where it was and tries a shorter step.
    """

    def __init__(self, values: nn.Parameter) -> None:
        super().__init__([values], {})
        self.values = values

    @property
    def accepted(self) -> Tensor:
        return self.state[self.values].get("point", self.values.detach()).view_as(self.values)

    @property
    def losses(self) -> Tensor:
        return self.state[self.values]["loss"]

    def restart(self, directions: Tensor) -> None:
        """For another loss, from `values`. Each row moves within the span of the columns of `directions`."""
        point = self.values.detach().flatten(1).clone()
        self.state[self.values] = {
            "point": point,
            "loss": point.new_full([len(point)], math.inf),
            "gradient": torch.zeros_like(point),
            "inverse": (directions @ directions.T).repeat(len(point), 1, 1),
            "length": point.new_ones(len(point)),  # of the next trial, as a share of the quasi-Newton step
        }

    @torch.no_grad()
    def step(self, closure: Any = None, *, losses: Tensor) -> None:  # type: ignore[override]
        if closure:  # Lightning's, which calls its hooks
            closure()
        state, trial = self.state[self.values], self.values.flatten(1)
        gradient = (torch.zeros_like(trial) if self.values.grad is None else self.values.grad).flatten(1)
        move, was_solved = trial - state["point"], state["loss"].isfinite()
        promised = (state["gradient"] * move).sum(1)
        is_finite = losses.isfinite() & gradient.isfinite().all(1)
        is_better = is_finite & (losses <= state["loss"] + ARMIJO * promised)
        learns = (is_better & was_solved)[:, None]
        _update(state["inverse"], move.where(learns, 0), (gradient - state["gradient"]).where(learns, 0))

        shrink = (
            (-promised / (2 * (losses - state["loss"] - promised)))
            .nan_to_num(0)
            .clamp(LEAST_SHRINK, MOST_SHRINK)
        )
        state["length"] = torch.where(is_better, 1.0, state["length"] * shrink)
        state["loss"] = losses.where(is_better, state["loss"])
        state["gradient"] = gradient.where(is_better[:, None], state["gradient"])
        state["point"] = trial.where(is_better[:, None], state["point"])
        # A row that has never had a finite loss retreats toward zero.
        state["point"][~state["loss"].isfinite()] *= MOST_SHRINK

        direction = -_times(state["inverse"], state["gradient"])
        size = direction.abs().amax(1)
        if (is_first := is_better & ~was_solved & (size > 0)).any():
            factor = torch.where(is_first, FIRST_STEP / size, 1.0)
            state["inverse"] *= factor[:, None, None]
            direction, size = direction * factor[:, None], size * factor
        longest = 1 + state["point"].abs().amax(1)
        share = state["length"] * (longest / size).clamp(max=1)
        self.values.copy_((state["point"] + share[:, None] * direction).view_as(self.values))


def _times(matrices: Tensor, vectors: Tensor) -> Tensor:
    """The matrices are symmetric."""
    return (vectors[:, None] @ matrices)[:, 0]


def _update(inverse: Tensor, move: Tensor, change: Tensor) -> None:
    """The inverse Hessians in place, from the `change` of the gradient over each row's `move`.

    They are first scaled up where they have been too small, as by Al-Baali: the line search corrects a step that is too
    long at once, but nothing else would lengthen the steps in directions that have not been tried.
    """
    moved, curvature = _times(inverse, change), (move * change).sum(1)
    expected = (change * moved).sum(1)
    is_convex = (curvature > 0) & (expected > 0)
    scale = torch.where(is_convex, (curvature / expected).clamp(1, GROWTH), GROWTH).where(move.any(1), 1.0)
    rho = torch.where(is_convex, 1 / curvature, 0.0)[:, None]
    half = rho * ((1 + rho * (scale * expected)[:, None]) / 2 * move - scale[:, None] * moved)
    inverse.mul_(scale[:, None, None]).baddbmm_(torch.stack([half, move], 2), torch.stack([move, half], 1))
