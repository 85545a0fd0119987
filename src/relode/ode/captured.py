"""A field as it was during the forward solve, for gradient modes that evaluate it again later."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from relode.errors import InputError
from relode.ode.stepping import Field


class Captured:
    """Calls `field` with the parameters that it has now, even if they are only lent by `functional_call`.

    `probe` is one value of the field. Its graph reveals trainable tensors that are not the field's
    parameters, such as an encoder's output kept in an attribute. All of them are in `weights`.
    """

    def __init__(self, field: Field, probe: Tensor) -> None:
        self.field = field
        named = field.named_parameters() if isinstance(field, nn.Module) else ()
        self.parameters: dict[str, Tensor] = dict(named)
        own = [weight for weight in self.parameters.values() if weight.requires_grad]
        found = {id(weight): weight for weight in own}
        seen = {weight.grad_fn for weight in own} | {None}
        pending = [probe.grad_fn]
        if probe.is_leaf and probe.requires_grad:
            found[id(probe)] = probe
        while pending:
            node = pending.pop()
            if node not in seen:
                seen.add(node)
                if hasattr(node, "variable"):
                    found[id(node.variable)] = node.variable  # type: ignore[union-attr]
                pending += [following for following, _ in node.next_functions]  # type: ignore[union-attr]
        self.weights: list[Tensor] = list(found.values())

    def current(self) -> Field:
        field = self.field
        if isinstance(field, nn.Module) and any(
            self.parameters.get(n) is not w for n, w in field.named_parameters()
        ):
            return lambda *arguments: torch.func.functional_call(field, self.parameters, arguments)
        return field


def pull_back(value: Tensor, sources: Sequence[Tensor], cotangent: Tensor) -> list[Tensor]:
    """(∂value/∂source)ᵀ·cotangent for each source, and zero for one that `value` does not depend on."""
    if not value.requires_grad:
        return [torch.zeros_like(source) for source in sources]
    return list(torch.autograd.grad(value, sources, cotangent, retain_graph=True, materialize_grads=True))


def refuse_second_derivatives(mode: str) -> None:
    if torch.is_grad_enabled():
        raise InputError(
            f"gradient='{mode}' gives first derivatives only. Use gradient='direct' for higher ones."
        )
