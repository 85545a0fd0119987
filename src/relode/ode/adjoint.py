"""The continuous adjoint: differentiate, then discretise.

Backward from the last output, solve y′ = f, z′ = −(∂f/∂y)ᵀz and g′ = −(∂f/∂θ)ᵀz; at the start z and g are the
gradients. At each output z jumps by ∂loss/∂y. Solving for y backward is unstable where solving forward is
stable, so y is reset to its stored value at each output and at each breakpoint of the controls.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from relode.errors import InputError, SolveError
from relode.ode import failures
from relode.ode.adaptive import Stepper, root_mean_square
from relode.ode.captured import Captured, pull_back, refuse_second_derivatives
from relode.ode.drive import Drive
from relode.ode.legs import Leg
from relode.ode.solvers import Adaptive, FixedStep, Solver, Stats
from relode.ode.stepping import step


@dataclass
class Adjoint:
    """`forward(y0)` gives the states at the outputs and at the ends of `legs`, which end at every output."""

    field: Captured
    drive: Drive | None
    legs: list[Leg]
    forward: Callable[[Tensor], tuple[Tensor, Tensor]]
    solver: Solver
    stats: Stats

    def __post_init__(self) -> None:
        if isinstance(self.solver, FixedStep) and self.solver.tableau.second_half:
            # Leapfrog needs two halves that drive each other, which (y, z, g) does not have.
            raise InputError(
                "Leapfrog cannot solve the adjoint equation. Give the adjoint a solver of its own."
            )

    def solve(self, y0: Tensor) -> Tensor:
        return _Solve.apply(self, y0, *self.field.weights)

    def backward(self, ends: Tensor, jumps: Tensor) -> list[Tensor]:
        """The gradients for y0 and the weights, from the loss's gradients `jumps` at the outputs."""
        field, weights = self.field.current(), self.field.weights
        shape, sizes = ends.shape[1:], [ends.shape[1:].numel()] * 2 + [weight.numel() for weight in weights]

        def slope(leg: Leg, within: tuple[float, float], back: float, packed: Tensor) -> Tensor:
            """d(y, z, g)/d(back), where back = 1 − s."""
            self.stats.backward_evaluations += 1
            state, adjoint = (part.view(shape) for part in packed.split(sizes)[:2])
            if len(leg.start) > 1 and isinstance(self.solver, Adaptive):
                within = (1 - back, 1 - back)
            with torch.enable_grad():
                state = state.detach().requires_grad_()
                value = leg.slope(field, self.drive, 1 - back, state, within, {})
                products = pull_back(value, [state, *weights], adjoint)
            return torch.cat([part.reshape(-1).to(packed.dtype) for part in (-value, *products)])

        def norm(error: Tensor) -> Tensor:
            return torch.stack([root_mean_square(part) for part in error.split(sizes) if part.numel()]).max()

        stepper = Stepper(self.solver, norm) if isinstance(self.solver, Adaptive) else None
        packed, output = ends.new_zeros(sum(sizes)), len(jumps) - 1
        for leg, end in zip(reversed(self.legs), ends.flip(0), strict=True):
            state, adjoint = packed.split(sizes)[:2]
            state.copy_(end.reshape(-1))
            if leg.outputs:
                adjoint += jumps[output].reshape(-1)
                output -= 1
            if stepper is None:
                packed = self._fixed_steps(partial(slope, leg), leg, packed)
            else:
                reverse = leg._replace(start=leg.end, end=leg.start)
                packed = stepper.run(partial(slope, leg, (0, 1)), reverse, packed, [0.0, 1.0])[0].clone()
        _, adjoint, *gradients = packed.split(sizes)
        return [
            adjoint.view(shape) + jumps[0],
            *(g.view(w.shape).to(w.dtype) for g, w in zip(gradients, weights, strict=True)),
        ]

    def _fixed_steps(self, slope: Callable[..., Tensor], leg: Leg, packed: Tensor) -> Tensor:
        assert isinstance(self.solver, FixedStep)
        wanted = max(self.solver.steps * leg.share, leg.length / (self.solver.max_step or math.inf))
        count, tableau = max(math.ceil(wanted * (1 - 1e-6)), 1), self.solver.tableau

        def stage_slope(taken: int, stage: int, point: Tensor) -> Tensor:
            within = (1 - (taken + 1) / count, 1 - taken / count)
            return slope(within, (taken + tableau.fractions[stage]) / count, point)

        for taken in range(count):
            packed = step(tableau, partial(stage_slope, taken), packed, np.array([1 / count]))
        if not packed.isfinite().all():
            raise failures.non_finite(float(leg.start[0]), "Try more steps. ")
        return packed


class _Solve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, adjoint: Adjoint, y0: Tensor, *weights: Tensor) -> Tensor:
        states, ends = adjoint.forward(y0)
        ctx.adjoint = adjoint
        ctx.save_for_backward(ends, *weights)  # so that autograd notices weights changed in between
        return states

    @staticmethod
    def backward(ctx: Any, jumps: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivatives("adjoint")
        try:
            return (None, *ctx.adjoint.backward(ctx.saved_tensors[0], jumps))
        except SolveError as error:
            message = f"In the adjoint's backward solve, which gradient='direct' does not need: {error}"
            raise SolveError(message, error.reason, error.time) from None
