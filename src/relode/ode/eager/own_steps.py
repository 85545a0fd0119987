"""Adaptive steps in PyTorch, of which each row of the state chooses its own.

The rows try their steps together, and wait for each other at the end of each segment. One that rejects its try, or has
crossed the segment, stays where it is.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from relode.ode.eager.adaptive import allowed_error
from relode.ode.eager.stepping import combine, step
from relode.ode.methods import failures, step_control
from relode.ode.methods.grid import Grid, Knots
from relode.ode.methods.step_control import SPENT, STALLED, STALLED_AT_NAN, StepControl
from relode.ode.methods.tableaus import Tableau

# The slope at `place` of the way through the one step of a grid: slope(grid, place, state).
Slope = Callable[[Grid, float, Tensor], Tensor]
# Is shown each accepted round: the grid of its step, and the state at its start.
Accepted = Callable[[Grid, Tensor], None]

own_end = np.vectorize(step_control.own_end, [float])
own_stride = np.vectorize(step_control.own_stride, [float])
is_too_small = np.vectorize(step_control.is_too_small, [bool])


class OwnSteps:
    """Crosses one of `segments` after another, and carries each row's step size between them."""

    def __init__(
        self,
        segments: Grid,
        tableau: Tableau,
        control: StepControl,
        slope: Slope,
        accepted: Accepted,
        rows: int,
    ) -> None:
        self.segments, self.tableau, self.control, self.slope = segments, tableau, control, slope
        self.accepted, self.strides = accepted, np.zeros(rows)
        self.rounds: list[tuple[int, np.ndarray]] = []
        self.after_first_step: Tensor | None = None

    @property
    def knots(self) -> Knots:
        return Knots(*map(np.array, zip(*self.rounds, strict=True)))

    def cross(
        self, segment: int, state: Tensor, judged: Callable[[Tensor], list[Tensor]] | None = None
    ) -> Tensor:
        """A row's error is the largest root mean square of the parts that are `judged`: by default of all of it."""
        places, errors, tries = np.zeros((3, len(state)))
        lengths = np.broadcast_to(np.abs(self.segments.sizes[segment]), places.shape)
        first = self.slope(self.segments.within(segment, places, places + 1), 0.0, state)
        while (is_going := places < 1).any():
            ends = np.where(is_going, own_end(places, self.strides, lengths, self.control.max_step), 1)
            tries += is_going
            self._check(segment, places, ends, errors, tries - lengths / self.control.max_step, state)
            trial = self.segments.within(segment, places, ends)
            reached, slopes = self._try(trial, state, first)
            errors = self._errors(trial, state, reached, slopes, judged)
            taken, is_finite = np.abs(trial.sizes[0]), errors < np.inf
            # A NaN in one row would spoil the gradient of all, so the others then try their steps again.
            is_void = is_finite & ~is_finite[taken > 0].all()
            tries -= is_void & is_going
            if (is_judged := (taken > 0) & ~is_void).any():
                judgement = (each[is_judged] for each in (self.strides, taken, ends == 1, errors))
                self.strides[is_judged] = own_stride(*judgement, self.tableau.order)
            has_moved = is_going & ~is_void & ((errors <= 1) | (taken == 0))
            if has_moved.any():
                ends = np.where(has_moved, ends, places)
                self.accepted(self.segments.within(segment, places, ends), state)
                state, first = _where(has_moved, reached, state), _where(has_moved, slopes[-1], first)
                self._note(segment, ends, state)
                places = ends
        return state

    def _try(self, trial: Grid, state: Tensor, first: Tensor) -> tuple[Tensor, list[Tensor]]:
        def stage_slope(stage: int, point: Tensor) -> Tensor:
            return self.slope(trial, self.tableau.fractions[stage], point) if stage else first

        return step(self.tableau, stage_slope, state, trial.sizes[0])

    @torch.no_grad()
    def _errors(
        self,
        trial: Grid,
        state: Tensor,
        reached: Tensor,
        slopes: list[Tensor],
        judged: Callable[[Tensor], list[Tensor]] | None,
    ) -> np.ndarray:
        error = combine(torch.zeros_like(reached), slopes, self.tableau.error, trial.sizes[0])
        ratios = error / allowed_error(self.control, torch.maximum(state.abs(), reached.abs()))
        parts = judged(ratios) if judged else [ratios.reshape(len(ratios), -1)]
        means = np.max([failures.as_array(part.square().mean(1)) for part in parts], axis=0).astype(float)
        return np.where(means < np.inf, np.sqrt(means), np.inf)

    def _check(
        self,
        segment: int,
        places: np.ndarray,
        ends: np.ndarray,
        errors: np.ndarray,
        tries: np.ndarray,
        state: Tensor,
    ) -> None:
        has_stalled = (ends < 1) & is_too_small(ends - places, places)
        for row in np.flatnonzero(has_stalled | (tries > self.control.budget))[:1].tolist():
            status = SPENT if not has_stalled[row] else STALLED if errors[row] < np.inf else STALLED_AT_NAN
            where = self.segments, segment, places[row].item()
            raise failures.stopped_in_row(row, status, *where, state[row], self.control.budget)

    def _note(self, segment: int, ends: np.ndarray, state: Tensor) -> None:
        failures.check_own_steps(len(self.rounds) * len(ends))
        if self.after_first_step is None:
            self.after_first_step = state.detach()
        elif self.rounds[-1][0] == segment == 0:  # Some rows may only now have moved.
            self.after_first_step = _where(self.rounds[-1][1] == 0, state.detach(), self.after_first_step)
        self.rounds.append((segment, ends))


def _where(rows: np.ndarray, chosen: Tensor, otherwise: Tensor) -> Tensor:
    if rows.all() or not rows.any():
        return chosen if rows.all() else otherwise
    return torch.where(
        torch.from_numpy(rows).to(chosen.device).view(-1, *[1] * (chosen.ndim - 1)), chosen, otherwise
    )
