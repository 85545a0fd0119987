"""The continuous adjoint: differentiate, then discretise.

Backward from the last output, solve y′ = f, z′ = −(∂f/∂y)ᵀz and g′ = −(∂f/∂θ)ᵀz; at the start z and g are the
gradients. At each output z jumps by ∂loss/∂y. Solving for y backward is unstable where solving forward is
stable, so y is reset to its stored value at each output and at each breakpoint of the controls, and where that is
not enough, `methods/retracing.py` has more states stored.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from relode.ode.eager.adaptive import Controller
from relode.ode.eager.products import pull_back
from relode.ode.eager.stepping import step
from relode.ode.methods import failures
from relode.ode.methods.engine import Retraced, Retracing
from relode.ode.problem import Problem, Scheme
from relode.ode.step_time import spread

WHOLE_SEGMENT = np.ones(1)


def retrace(
    problem: Problem, plan: Retracing, weights: Sequence[Tensor], stored: Tensor, cotangents: Tensor
) -> Retraced:
    """The gradients are those for y0 and the `weights`."""
    (grid, resets, jumps), tableau, control = plan.events(), plan.stepper.tableau, plan.stepper.control
    scheme, shape = Scheme(problem, grid, tableau), stored.shape[1:]
    sizes = [shape.numel()] * 2 + [weight.numel() for weight in weights]

    def slope(segment: int, s: float, packed: Tensor) -> Tensor:
        """d(y, z, g)/ds."""
        state, adjoint = (part.view(shape) for part in packed.split(sizes)[:2])
        span = spread(grid.sizes[segment], state)
        with torch.enable_grad():
            state = state.detach().requires_grad_()
            value = scheme.evaluate(segment, s, state, {})
        products = pull_back(value, [state, *weights], -span * adjoint)
        return torch.cat([part.reshape(-1).to(packed.dtype) for part in (span * value.detach(), *products)])

    def stage_slope(segment: int, stage: int, packed: Tensor) -> Tensor:
        return slope(segment, tableau.fractions[stage], packed)

    controlled = [*problem.parts, *problem.parts, *([] if plan.seminorm else sizes[2:])]
    controller = control and Controller(grid, tableau, control, controlled)
    packed, arrivals = stored.new_zeros(sum(sizes)), stored[:-1].clone()
    for segment in range(len(grid)):
        state, adjoint = packed.split(sizes)[:2]
        if resets[segment] >= 0:
            state.copy_(stored[resets[segment]].reshape(-1))
        if jumps[segment] >= 0:
            adjoint += cotangents[jumps[segment]].reshape(-1)
        if controller:
            packed = controller.cross(segment, partial(slope, segment), WHOLE_SEGMENT, packed)[0]
        else:
            packed = step(tableau, partial(stage_slope, segment), packed, WHOLE_SEGMENT)[0]
        if resets[segment + 1] >= 0:
            arrivals[resets[segment + 1]] = packed[: sizes[0]].view(shape)
    if not packed.isfinite().all():
        raise failures.non_finite(float(grid.points[-1, 0]), "Try more steps. ")
    _, adjoint, *gradients = packed.split(sizes)
    of_weights = [
        flat.view(weight.shape).to(weight.dtype) for flat, weight in zip(gradients, weights, strict=True)
    ]
    return Retraced([adjoint.view(shape) + cotangents[0], *of_weights], arrivals)
