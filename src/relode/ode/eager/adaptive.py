"""Adaptive steps in PyTorch, by the rules of `step_control`."""

import bisect
import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from relode.ode.eager.stepping import Keep, combine, step
from relode.ode.methods import failures, step_control
from relode.ode.methods.grid import Grid
from relode.ode.methods.step_control import (
    FIRST_GUESS,
    SPENT,
    STABILITY_EDGE,
    STALLED,
    STALLED_AT_NAN,
    STIFF,
    StepControl,
)
from relode.ode.methods.tableaus import Tableau
from relode.ode.step_time import spread

Slope = Callable[[float, Tensor], Tensor]
# Every so many tries, a solve that would need OVERRUN times its budget at the present step size is tested for
# stiffness. It is stiff after two such tests in a row.
STIFFNESS_PERIOD, OVERRUN = 100, 3.0


class Controller:
    """Crosses one of `segments` after another, as s runs from 0 to 1, carrying the step size between them.

    The error's norm is the largest root mean square of the `parts` of the flat state, which have these sizes. What
    follows them does not count.
    """

    def __init__(
        self,
        segments: Grid,
        tableau: Tableau,
        control: StepControl,
        parts: Sequence[int],
        keep: Keep | None = None,
    ) -> None:
        self.segments, self.tableau, self.control = segments, tableau, control
        self.parts, self.keep = parts, keep
        self.stride = control.first_step  # the last full step, in units of time
        self.knots: list[tuple[int, float]] = []
        self.after_first_step: Tensor | None = None
        self.lengths = np.abs(segments.sizes).max(axis=1)
        self._tries = self._suspicions = 0

    def cross(
        self, segment: int, slope: Slope, span: np.ndarray, state: Tensor, places: Sequence[float] = ()
    ) -> tuple[Tensor, list[Tensor]]:
        """The state at the segment's end and at the outputs `places`, where d(state)/ds = span·slope(s, state)."""
        tableau, control, length = self.tableau, self.control, float(self.lengths[segment])
        if length == 0:
            self._accept(segment, 1.0, state, state)
            return state, [state] * len(places)
        s, first, outputs, ratio, self._tries = 0.0, slope(0.0, state), list[Tensor](), 0.0, 0
        size = self._first_size(slope, span, state, first, length)

        def stage_slope(stage: int, point: Tensor) -> Tensor:
            fraction = tableau.fractions[stage]
            return slope(end if fraction >= 1 else s + fraction * size, point) if stage else first

        while True:
            size = min(size, control.max_step / length)
            self.stride, self._tries = size * length, self._tries + 1
            if step_control.is_too_small(size, s):
                raise self._stopped(STALLED if ratio < math.inf else STALLED_AT_NAN, segment, s, state)
            if self._tries > control.budget + length / control.max_step:
                raise self._stopped(SPENT, segment, s, state)
            passed = len(outputs)
            # If the field reads the time, a step passes at most one output.
            farthest = places[passed + 1] if control.reads_time and passed + 1 < len(places) else 1.0
            end = min(s + size, farthest)
            size = size if end == s + size else end - s
            reached, slopes = step(tableau, stage_slope, state, (end - s) * span)
            with torch.no_grad():
                error = combine(torch.zeros_like(reached), slopes, tableau.error, size * span)
                ratio = self._norm(error, torch.maximum(state.abs(), reached.abs()))
                if control.gives_up_early and self._tries % STIFFNESS_PERIOD == 0:
                    reach = size * np.abs(span).max()
                    is_hopeless = self._is_hopeless(segment, [s, *places[passed:], 1], size)
                    is_stiff = (
                        is_hopeless and reach * _fastest_rate(slope, s, state, first, error) > STABILITY_EDGE
                    )
                    self._suspicions = self._suspicions + 1 if is_stiff else 0
                    if self._suspicions > 1:
                        raise self._stopped(STIFF, segment, s, state)
            size = step_control.next_size(size, ratio, tableau.order)
            if ratio > 1:
                continue
            for place in places[passed : bisect.bisect(places, end)]:
                weights = [] if place == end else tableau.weights_at((place - s) / (end - s))
                outputs.append(reached if place == end else combine(state, slopes, weights, (end - s) * span))
                self._tries = 0
            self._accept(segment, end, state, reached)
            if end == 1:
                return reached, outputs
            s, state = end, reached
            first = slopes[-1]

    def _is_hopeless(self, segment: int, ahead: list[float], size: float) -> bool:
        """Whether steps of this `size` would overrun the budget between the places `ahead`, or in a later segment."""
        length = self.lengths[segment]
        later = self.lengths[segment + 1 :].max(initial=0) if self.segments.places is None else 0
        longest = max(np.diff(ahead).max() * length, later)
        return longest / (size * length) > OVERRUN * self.control.budget + longest / self.control.max_step

    def _first_size(
        self, slope: Slope, span: np.ndarray, state: Tensor, first: Tensor, length: float
    ) -> float:
        if self.stride:
            return min(self.stride / length, 2.0)
        if not self.control.estimates_first_step:
            return FIRST_GUESS
        with torch.no_grad():
            scale, factor = state.abs(), spread(span, state)
            speed = self._norm(factor * first, scale)
            trial = step_control.trial_size(self._norm(state, scale), speed, length)
            change = self._norm(factor * (slope(trial, state + trial * factor * first) - first), scale)
        return step_control.first_size(trial, speed, change, length, self.tableau.order)

    def _norm(self, error: Tensor, size: Tensor) -> float:
        ratios = error / allowed_error(self.control, size)
        parts = [ratios]
        if len(self.parts) > 1:
            parts = list(ratios.reshape(-1).split([*self.parts, ratios.numel() - sum(self.parts)])[:-1])
        norms = [
            torch.linalg.vector_norm(part).item() / math.sqrt(part.numel()) for part in parts if part.numel()
        ]
        return max(norms) if math.isfinite(sum(norms)) else math.inf

    def _accept(self, segment: int, end: float, start: Tensor, reached: Tensor) -> None:
        if self.keep:
            self.keep(len(self.knots), start)
        if not self.knots:
            self.after_first_step = reached
        self.knots.append((segment, end))

    def _stopped(self, status: int, segment: int, s: float, state: Tensor) -> Exception:
        return failures.stopped(status, self.segments, segment, s, state, self.control.budget)


def allowed_error(control: StepControl, size: Tensor) -> Tensor:
    """For entries of these sizes."""
    if control.components is None:
        return control.atol + control.rtol * size
    rtol, atol = size.new_tensor(control.components).view(2, *size.shape)
    return atol + rtol * size


def _fastest_rate(slope: Slope, s: float, state: Tensor, first: Tensor, error: Tensor) -> float:
    """How fast the field changes along a step's error, in which the fastest mode stands out."""
    if not error.any():
        return 0.0
    change = error * (torch.finfo(state.dtype).eps ** 0.5 * state.norm() / error.norm())
    return ((slope(s, state + change) - first).norm() / change.norm()).item()
