"""A field's Jacobians at many evaluations at once."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from relode.compiler.internals import with_parameters
from relode.errors import InputError
from relode.ode.arguments import controls_in
from relode.ode.controls import Control
from relode.ode.problem import Field, trainable
from relode.ode.step_time import StepTime


class Evaluation(NamedTuple):
    """`value` = field(*arguments), where the arguments are t, y (batch, width) and perhaps u."""

    time: StepTime
    arguments: Sequence[Tensor]
    value: Tensor


def lent(field: Field, weights: dict[str, Tensor]) -> AbstractContextManager:
    """Within this context `field` has these parameters."""
    if not isinstance(field, nn.Module):
        return nullcontext()
    return with_parameters(field, weights)


def field_jacobians(field: Field, evaluations: Sequence[Evaluation]) -> Tensor:
    """∂f/∂(θ, y) of each sample at each evaluation: (evaluations, batch, width, P + width)."""
    values = torch.stack([evaluation.value for evaluation in evaluations])
    try:
        jacobians, mapped = _side_by_side(field, evaluations)
    except Exception:  # A field that branches on t or y cannot be mapped. Its own errors come again below.
        return torch.stack([_alone(field, evaluation) for evaluation in evaluations])
    slack = torch.finfo(values.dtype).eps ** 0.5 * values.abs().max()
    if mapped.numel() != values.numel() or not (mapped.view(values.shape) - values).abs().max() <= slack:
        # The field treats one sample alone differently, as one does that holds a constant for each.
        return torch.stack([_alone(field, evaluation) for evaluation in evaluations])
    return jacobians.unflatten(0, values.shape[:2])


def _side_by_side(field: Field, evaluations: Sequence[Evaluation]) -> tuple[Tensor, Tensor]:
    """One call, mapped over every sample of every evaluation."""
    first_time, like, *_ = evaluations[0].arguments
    times, *columns = zip(*(evaluation.arguments for evaluation in evaluations), strict=True)
    states, *inputs = (torch.cat(column) for column in columns)
    own_times = torch.stack(times).reshape(len(times), -1).expand(-1, len(like)).reshape(-1)
    controls = list(set(controls_in(field)))
    shares = [_shares(control, [evaluation.time for evaluation in evaluations], like) for control in controls]
    unknown = np.full(1, np.nan)

    def value(
        weights: dict[str, Tensor], y: Tensor, time: Tensor, u: list[Tensor], mix: list[Tensor]
    ) -> tuple[Tensor, Tensor]:
        t = time.reshape([1] * first_time.ndim)
        step = StepTime(unknown, unknown, unknown, dict(zip(controls, mix, strict=True)))
        with lent(field, weights):
            slope = step.call(field, t, y[None], *(each[None] for each in u)).reshape(-1)
        return slope, slope

    weights = {name: weight.detach() for name, weight in trainable(field).items()}
    mapped = torch.vmap(torch.func.jacrev(value, argnums=(0, 1), has_aux=True), in_dims=(None, 0, 0, 0, 0))
    (by_weight, by_state), values = mapped(weights, states, own_times, inputs, shares)
    blocks = [block.reshape(*by_state.shape[:2], -1).to(like) for block in (*by_weight.values(), by_state)]
    return torch.cat(blocks, dim=2), values


def _shares(control: Control, times: Sequence[StepTime], like: Tensor) -> Tensor:
    """Every node's share for each sample of each evaluation."""
    start, end, time = (np.stack(column) for column in zip(*(each[:3] for each in times), strict=True))
    first, shares = control.mix(start, end, time)
    every = np.zeros((len(first), control.nodes, shares.shape[2]))
    np.put_along_axis(every, (first[:, None] + np.arange(shares.shape[1]))[..., None], shares, axis=1)
    return like.new_tensor(every).mT.expand(-1, len(like), -1).flatten(0, 1)


def _alone(field: Field, evaluation: Evaluation) -> Tensor:
    """One evaluation by plain autograd, with a cotangent for every entry of the value."""
    t, state, *inputs = evaluation.arguments
    weights, (batch, width) = list(trainable(field).values()), state.shape
    with torch.enable_grad():
        state = state.detach().requires_grad_()
        value = evaluation.time._replace(memo={}).call(field, t, state, *inputs) + 0 * state
    entries = torch.eye(batch * width).to(value).view(-1, batch, width)
    *found, by_state = torch.autograd.grad(
        value, [*weights, state], entries, is_grads_batched=True, allow_unused=True
    )
    coupled = by_state.view(batch, width, batch, width).ne(0).any(dim=3).any(dim=1).fill_diagonal_(False)
    if coupled.any() and by_state.isfinite().all():
        raise InputError(
            "Gauss-Newton needs a field that treats each sample on its own. Use another optimiser."
        )
    blocks = [
        state.new_zeros(batch, width, weight.numel()) if block is None else block.reshape(batch, width, -1)
        for weight, block in zip(weights, found, strict=True)
    ]
    return torch.cat([*blocks, by_state.sum(1).view(batch, width, width)], dim=2).to(state)
