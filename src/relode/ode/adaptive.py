"""Adaptive stepping by torchdiffeq, leg by leg, with failures that say what happened."""

import bisect
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from relode.errors import InputError, SolveError
from relode.ode import failures
from relode.ode.drive import Drive
from relode.ode.legs import Leg
from relode.ode.solvers import Adaptive, Replay, Stats
from relode.ode.stepping import Field

Slope = Callable[[float, Tensor], Tensor]
SCOUT = Adaptive("dopri5", rtol=1e-5, atol=1e-7, budget=400)


def root_mean_square(error: Tensor) -> Tensor:
    return error.square().mean().sqrt()


class Stepper:
    """Solves dy/ds = slope(s, y) over one leg after another, carrying the step size between them.

    torchdiffeq calls this object as its field, and its `callback_` methods around each step.
    """

    def __init__(self, solver: Adaptive, norm: Callable[[Tensor], Tensor] = root_mean_square) -> None:
        self.solver, self.norm = solver, norm
        self.evaluations = 0
        self.stride: float | None = None  # the last full step, in units of time

    def run(
        self,
        slope: Slope,
        leg: Leg,
        state: Tensor,
        places: Sequence[float],
        knots: Sequence[float] | None = None,
        first_slope: Tensor | None = None,
    ) -> Tensor:
        """The states at `places` after the first, where `state` is. Given `knots`, steps end exactly there.

        Afterwards `self.knots` holds the ends of the accepted steps, and `self.last_slope` the last slope.
        """
        from torchdiffeq import odeint  # it loads SciPy's integrators, which fixed steps can do without

        self.slope, self.leg, self.places = slope, leg, places
        self.first_slope, self.last_slope, self.length = first_slope, state, leg.length
        self.knots: list[float] = []
        self.tries, self.passed, self.met_non_finite = 0, 0, False
        if leg.length == 0 or state.numel() == 0:
            self.knots = [places[-1]]
            return state.expand(len(places) - 1, *state.shape)
        solver, span = self.solver, places[-1] - places[0]
        if solver.rtol < torch.finfo(state.dtype).eps / 4 and solver.atol < torch.finfo(state.dtype).eps / 4:
            raise InputError(
                f"rtol={solver.rtol:g} and atol={solver.atol:g} are below what {state.dtype} resolves."
            )
        where = torch.tensor(places, dtype=torch.float64, device=state.device)
        # torchdiffeq's own first step would carry a gradient, and without step_t it steps past the end.
        options: dict[str, Any] = {"norm": self._error_size, "step_t": where[-1:]}
        if knots is None:
            # The step control needs only a step or two to correct a poor first guess.
            options["first_step"] = min(self.stride / leg.length, 2 * span) if self.stride else span / 20
            options["max_step"] = (solver.max_step or math.inf) / leg.length
        else:
            options |= {"first_step": 2 * span, "min_step": 2 * span, "step_t": where.new_tensor(knots)}
            options["norm"] = lambda error: error.new_zeros(())
        states = odeint(
            self, state, where, rtol=solver.rtol, atol=solver.atol, method=solver.method, options=options
        )
        self.knots = [*self.knots[1:], places[-1]]
        if not states.isfinite().all():
            raise failures.non_finite(self._time(places[-1]))
        return states[1:]

    def __call__(self, s: Tensor, state: Tensor) -> Tensor:
        if self.first_slope is None:
            self.evaluations += 1
            self.last_slope = self.slope(s.item(), state)
        else:
            self.last_slope, self.first_slope = self.first_slope, None
        return self.last_slope

    def callback_step(self, s: Tensor, state: Tensor, size: Tensor) -> None:
        place, step = s.item(), size.item()
        self.stride = step * self.length
        passed = bisect.bisect(self.places, place)
        self.tries = self.tries + 1 if passed == self.passed else 1
        self.passed = passed
        largest = state.detach().abs().max().item()
        if not math.isfinite(largest):
            raise failures.non_finite(self._time(place))
        if step <= 4 * math.ulp(max(place, 1e-12)):
            overflowing = largest > torch.finfo(state.dtype).max ** 0.25
            if self.met_non_finite and not overflowing:
                raise failures.non_finite(self._time(place))
            raise failures.blow_up(self._time(place), largest)
        if self.tries > self.solver.step_budget + self.length / (self.solver.max_step or math.inf):
            self._look_for_blow_up(place, state)
            raise failures.spent_budget(self._time(place), self.solver.step_budget)

    def callback_accept_step(self, s: Tensor, state: Tensor, size: Tensor) -> None:
        self.knots.append(s.item())

    def _look_for_blow_up(self, place: float, state: Tensor) -> None:
        """A low order spends its budget on the way into a singularity, which a scout can reach."""
        if self.solver is not SCOUT:
            try:
                with torch.no_grad():
                    Stepper(SCOUT, self.norm).run(self.slope, self.leg, state, [place, self.places[-1]])
            except SolveError as error:
                if error.reason == "blow-up":
                    raise

    def _error_size(self, error: Tensor) -> Tensor:
        """A trial step that meets a NaN is rejected like any other that is too long."""
        size = self.norm(error.detach())
        self.met_non_finite = not math.isfinite(size.item())
        return size.new_tensor(math.inf) if self.met_non_finite else size

    def _time(self, s: float) -> float:
        return float(self.leg.time(s)[0])


class Route:
    """The legs of one adaptive solve of one field."""

    def __init__(
        self, field: Field, drive: Drive | None, legs: list[Leg], solver: Adaptive, stats: Stats
    ) -> None:
        self.field, self.drive, self.legs, self.solver, self.stats = field, drive, legs, solver, stats
        self.stepper = Stepper(solver)
        self.knots = solver.knots if isinstance(solver, Replay) else {}

    def cross(
        self,
        index: int,
        state: Tensor,
        places: Sequence[float],
        knots: Sequence[float] | None,
        first_slope: Tensor | None = None,
    ) -> Tensor:
        leg, memo = self.legs[index], {}  # type: ignore[var-annotated]
        # Where trajectories have times of their own, legs do not follow the pieces, and the time decides.
        own_times = len(leg.start) > 1

        def slope(s: float, point: Tensor) -> Tensor:
            return leg.slope(self.field, self.drive, s, point, (s, s) if own_times else (0, 1), memo)

        return self.stepper.run(slope, leg, state, places, knots, first_slope)

    def key(self, index: int) -> tuple:
        return (id(self.field), index, len(self.legs))

    def integrate(self, state: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The states at the output times, and those at the ends of the legs."""
        outputs, ends = [state[None]], []
        try:
            for index, leg in enumerate(self.legs):
                places = sorted({0.0, *leg.outputs, 1.0})
                states = self.cross(index, state, places, self.knots.get(self.key(index)))
                self.knots.setdefault(self.key(index), self.stepper.knots)
                outputs.append(states[: len(leg.outputs)])
                state = states[-1]
                ends.append(state)
        finally:
            self.stats.forward_evaluations += self.stepper.evaluations
        return torch.cat(outputs), ends
