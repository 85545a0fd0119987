"""Derivatives of each trajectory on its own, as Gauss-Newton needs them. Samples must not interact."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from relode.errors import InputError, RelodeError
from relode.ode import failures
from relode.ode.backends import check_backend, use_kernels
from relode.ode.captured import pull_back
from relode.ode.drive import Drive
from relode.ode.grid import Grid
from relode.ode.linearised import Evaluation, field_jacobians, lent, trainable
from relode.ode.problem import check_precision
from relode.ode.solvers import FixedStep, Stats
from relode.ode.stepping import Scheme, integrate, step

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
    stats, y0 = _begin(scheme, y0, backend, stats), y0.detach()
    stats.backward_evaluations += scheme.evaluations * y0.shape[1]
    if stats.backend == "torch":
        with torch.no_grad():
            return _chained_jacobian(scheme, y0, rows)
    from relode.ode import fused

    with torch.enable_grad():
        weights = fused.expanded(scheme)
    states, *jacobians = fused.Launch(scheme, y0, weights).jacobian(rows)
    fused.check(scheme, states)
    jacobian, final = (_untie(scheme, weights, matrix) for matrix in jacobians)
    return states, jacobian, final


def pull_back_each(
    scheme: Scheme, y0: Tensor, backend: str = "auto", stats: Stats | None = None
) -> tuple[Tensor, Pull]:
    """The last state, and a function from its cotangent to each sample's gradients for y₀ and θ (batch, P)."""
    if y0.ndim < 2:
        raise InputError(f"y0 must have one row for each sample, not the shape {tuple(y0.shape)}.")
    counts, y0 = _begin(scheme, y0, backend, stats), y0.detach()
    if len(scheme.grid.outputs) > 2:
        scheme = scheme.section(0, len(scheme.grid), scheme.grid.outputs[[0, -1]])
    with torch.enable_grad():
        final, pull = (_torch_pull if counts.backend == "torch" else _fused_pull)(scheme, y0)

    def counted(cotangent: Tensor) -> tuple[Tensor, Tensor]:
        if cotangent.shape != y0.shape:
            raise InputError(
                f"The cotangent must have shape {tuple(y0.shape)}, not {tuple(cotangent.shape)}."
            )
        counts.backward_evaluations += scheme.evaluations
        return pull(cotangent.detach().to(y0))

    return final, counted


def _begin(scheme: Scheme, y0: Tensor, backend: str, stats: Stats | None) -> Stats:
    check_backend(backend, FixedStep())
    check_precision(scheme.field, y0)
    stats = stats or Stats()
    stats.backend = "fused" if use_kernels(backend, scheme, y0, each=True) else "torch"
    stats.forward_evaluations += scheme.evaluations
    return stats


def _untie(scheme: Scheme, weights: Sequence[Tensor], derivative: Tensor) -> Tensor:
    """Turn the leading columns, which are for the kernels' `weights`, into those for the parameters."""
    parameters = list(trainable(scheme.field).values())
    if len(parameters) == len(weights) and all(a is b for a, b in zip(parameters, weights, strict=True)):
        return derivative
    sizes = [weight.numel() for weight in weights]
    rows, rest = derivative.flatten(0, -2).tensor_split([sum(sizes)], dim=1)
    moving = [(w, part) for w, part in zip(weights, rows.split(sizes, dim=1), strict=True) if w.requires_grad]

    def untied(*parts: Tensor) -> Sequence[Tensor]:
        cotangents = [part.view(weight.shape) for (weight, _), part in zip(moving, parts, strict=True)]
        sources = [weight for weight, _ in moving]
        return torch.autograd.grad(sources, parameters, cotangents, retain_graph=True, materialize_grads=True)

    if moving and len(rows):
        columns = [part.flatten(1).detach() for part in torch.vmap(untied)(*(part for _, part in moving))]
    else:
        columns = [rows.new_zeros(len(rows), parameter.numel()) for parameter in parameters]
    return torch.cat([*columns, rest], dim=1).unflatten(0, derivative.shape[:-1])


def _fused_pull(scheme: Scheme, y0: Tensor) -> tuple[Tensor, Pull]:
    from relode.ode import fused

    weights = fused.expanded(scheme)
    launch = fused.Launch(scheme, y0, weights)
    states, finite = launch.forward("records")
    if not finite:
        fused.check(scheme, states)

    def pull(cotangent: Tensor) -> tuple[Tensor, Tensor]:
        start, each = launch.backward(torch.stack([torch.zeros_like(cotangent), cotangent]), separately=True)
        gradient = torch.from_numpy(each)
        if y0.ndim > 2:
            gradient = gradient.unflatten(0, (len(y0), -1)).sum(1)
        return start, _untie(scheme, weights, gradient)

    return states[-1], pull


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
            return integrate(scheme._replace(grid=grid, drive=drive), state[None])[-1, 0]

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
    failures.check_states(scheme, torch.stack([y0, final.detach()]), integrate)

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
        evaluations.append(Evaluation(arguments, scheme.field(*arguments)))
        return evaluations[-1].value

    states = integrate(scheme._replace(field=recorded), y0)
    failures.check_states(scheme, states, integrate)
    (batch, width), grid, stages = y0.shape, scheme.grid, scheme.tableau.stages
    count = sum(weight.numel() for weight in trainable(scheme.field).values())
    identity = nn.functional.pad(torch.eye(width).to(y0), (0, 0, count, 0))
    result = y0.new_empty(batch, len(grid.outputs), rows, count + width)
    chained, outputs = (
        identity.repeat(batch, 1, 1),
        {taken: i for i, taken in enumerate(grid.outputs.tolist())},
    )
    result[:, 0] = chained.mT[:, :rows]
    sizes = np.broadcast_to(np.diff(grid.points, axis=0), (len(grid), batch))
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
    return step(scheme.tableau, slope, start, sizes.reshape(-1)).unflatten(0, sizes.shape)
