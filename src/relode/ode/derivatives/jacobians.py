"""Derivatives of each trajectory on its own, as Gauss-Newton needs them. Samples must not interact."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from relode.errors import InputError, RelodeError
from relode.ode.arguments import check_precision
from relode.ode.backends import Choice, check_backend, choose_for_jacobian
from relode.ode.derivatives.linearised import Evaluation, field_jacobians, lent, trainable
from relode.ode.drive import Drive
from relode.ode.eager.products import pull_back
from relode.ode.eager.stepping import integrate, march, step
from relode.ode.methods import failures
from relode.ode.methods.grid import Grid
from relode.ode.problem import Scheme
from relode.ode.solvers import Stats
from relode.ode.step_time import step_time_of

Pull = Callable[[Tensor], tuple[Tensor, Tensor]]
# The entries of the field's Jacobians that are formed at once.
CHUNK = 2**20


def trajectory_jacobian(
    scheme: Scheme, y0: Tensor, rows: int, backend: str = "auto", stats: Stats | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """The states (T, batch, width), and S = ∂y/∂(θ, y₀) of each trajectory.

    θ is the field's trainable parameters, flattened, and y₀ the trajectory's own. The second result is the
    first `rows` rows of S at every output, (batch, T, rows, P + width); the third is all of S at the last.
    """
    if y0.ndim != 2 or not 0 <= rows <= y0.shape[1]:
        raise InputError(
            f"A Jacobian of {rows} rows needs y0 of shape (batch, ≥ {rows}), not {tuple(y0.shape)}."
        )
    stats, y0 = stats or Stats(), y0.detach()
    fused = _begin(scheme, y0, backend, stats).jacobian(scheme, y0)
    stats.backward_evaluations += scheme.evaluations * y0.shape[1]
    if fused is not None:
        return fused.of_each(rows)
    with torch.no_grad():
        return _chained_jacobian(scheme, y0, rows)


def pull_back_each(
    scheme: Scheme, y0: Tensor, backend: str = "auto", stats: Stats | None = None
) -> tuple[Tensor, Pull]:
    """The last state, and a function from its cotangent to each sample's gradients for y₀ and θ (batch, P)."""
    if y0.ndim < 2:
        raise InputError(f"y0 must have one row for each sample, not the shape {tuple(y0.shape)}.")
    counts, y0 = stats or Stats(), y0.detach()
    choice = _begin(scheme, y0, backend, counts)
    if len(scheme.grid.outputs) > 2:
        scheme = scheme.section(0, len(scheme.grid), scheme.grid.outputs[[0, -1]])
    with torch.enable_grad():
        fused = choice.jacobian(scheme, y0)
        final, pull = _torch_pull(scheme, y0) if fused is None else (fused.solve()[-1], fused.pull_each)

    def counted(cotangent: Tensor) -> tuple[Tensor, Tensor]:
        if cotangent.shape != y0.shape:
            raise InputError(
                f"The cotangent must have shape {tuple(y0.shape)}, not {tuple(cotangent.shape)}."
            )
        counts.backward_evaluations += scheme.evaluations
        return pull(cotangent.detach().to(y0))

    return final, counted


def _begin(scheme: Scheme, y0: Tensor, backend: str, stats: Stats) -> Choice:
    check_backend(backend)
    check_precision(scheme.field, y0)
    stats.forward_evaluations += scheme.evaluations
    return choose_for_jacobian(backend, scheme, y0, each=True).settle(backend, stats)


def _torch_pull(scheme: Scheme, y0: Tensor) -> tuple[Tensor, Pull]:
    """Each sample is solved with a copy of the parameters of its own, so one backward pass serves all."""
    start = y0.clone().requires_grad_()
    copies = {
        name: weight.detach().expand(len(y0), *weight.shape).requires_grad_()
        for name, weight in trainable(scheme.field).items()
    }
    inputs = None if scheme.drive is None else scheme.drive.coefficients.detach()
    inputs_axis = 2 if inputs is not None and inputs.ndim > 3 else None

    def alone(grid: Grid, weights: dict[str, Tensor], state: Tensor, own: Tensor | None) -> Tensor:
        drive = None if own is None else Drive(own)
        with lent(scheme.field, weights):
            return march(scheme.changed(drive=drive), grid, state[None])[-1, 0]

    def one_by_one() -> Tensor:
        own = {name: copy.unbind() for name, copy in copies.items()}
        finals = [
            alone(
                scheme.grid.trajectory(i),
                {name: rows[i] for name, rows in own.items()},
                state,
                inputs[:, :, i] if inputs is not None and inputs_axis else inputs,
            )
            for i, state in enumerate(start)
        ]
        return torch.stack(finals)

    if scheme.grid.points.shape[1] > 1:
        final = one_by_one()
    else:
        try:
            final = torch.vmap(alone, in_dims=(None, 0, 0, inputs_axis))(scheme.grid, copies, start, inputs)
        except RuntimeError as error:  # vmap cannot follow a field that branches on its state
            if isinstance(error, RelodeError):
                raise
            final = one_by_one()
    failures.check_states(scheme.grid, torch.stack([y0, final.detach()]), partial(march, scheme))

    def pull(cotangent: Tensor) -> tuple[Tensor, Tensor]:
        start_gradient, *gradients = pull_back(final, [start, *copies.values()], cotangent)
        columns = [gradient.reshape(len(y0), -1).to(y0) for gradient in gradients]
        return start_gradient, torch.cat([y0.new_zeros(len(y0), 0), *columns], dim=1)

    return final.detach(), pull


def _chained_jacobian(scheme: Scheme, y0: Tensor, rows: int) -> tuple[Tensor, Tensor, Tensor]:
    """Solve once; differentiate many steps side by side, each into (R, T); then chain them: S ← T·S + (R, 0).

    Only the solve and one product for each step are sequential. Matrices are held transposed.
    """
    evaluations: list[Evaluation] = []

    def recorded(*arguments: Tensor) -> Tensor:
        evaluations.append(
            Evaluation(step_time_of(arguments[0]), arguments, scheme.field(*arguments).clone())
        )
        return evaluations[-1].value

    states = integrate(scheme.changed(field=recorded), y0)
    failures.check_states(scheme.grid, states, partial(march, scheme))
    (batch, width), grid, stages = y0.shape, scheme.grid, scheme.tableau.stages
    count = sum(weight.numel() for weight in trainable(scheme.field).values())
    identity = nn.functional.pad(torch.eye(width).to(y0), (0, 0, count, 0))
    result = y0.new_empty(batch, len(grid.outputs), rows, count + width)
    chained, outputs = (
        identity.repeat(batch, 1, 1),
        {taken: i for i, taken in enumerate(grid.outputs.tolist())},
    )
    result[:, 0] = chained.mT[:, :rows]
    sizes = np.broadcast_to(grid.sizes, (len(grid), batch))
    length = max(CHUNK // max(stages * batch * identity.numel(), 1), 1)
    for first in range(0, len(grid), length):
        local = field_jacobians(scheme.field, evaluations[first * stages : (first + length) * stages])
        own = _step_jacobians(scheme, local, identity, sizes[first : first + length])
        transitions = own[:, :, count:].clone()
        own[:, :, count:] = 0
        for taken, (sources, transition) in enumerate(zip(own, transitions, strict=True), start=first + 1):
            chained = sources.baddbmm_(chained, transition)
            if taken in outputs:
                result[:, outputs[taken]] = chained.mT[:, :rows]
    return states, result, chained.mT.contiguous()


def _step_jacobians(scheme: Scheme, local: Tensor, identity: Tensor, sizes: np.ndarray) -> Tensor:
    """(R, T)ᵀ of each step, (steps, batch, P + width, width): the same method on the linearised field."""
    width = identity.shape[1]
    by_stage: Any = local.mT.unflatten(0, (len(sizes), -1)).transpose(0, 1).flatten(1, 2)

    def slope(stage: int, point: Tensor) -> Tensor:
        product = point @ by_stage[stage, :, -width:]
        product[:, :-width] += by_stage[stage, :, :-width]
        return product

    start = identity.expand(sizes.size, -1, -1)
    return step(scheme.tableau, slope, start, sizes.reshape(-1))[0].unflatten(0, sizes.shape)
