"""Products with the Jacobian of anything that autograd has recorded."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from relode.errors import InputError


def pull_back(value: Tensor, sources: Sequence[Tensor], cotangent: Tensor) -> list[Tensor]:
    """(∂value/∂source)ᵀ·cotangent for each source, and zero for one that `value` does not depend on."""
    if not value.requires_grad:
        return [torch.zeros_like(source) for source in sources]
    return list(torch.autograd.grad(value, sources, cotangent, retain_graph=True, materialize_grads=True))


def flat(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.reshape(-1) for tensor in tensors])


class AutogradJacobian:
    """J = ∂value/∂sources, on flat vectors. `value` is one-dimensional."""

    def __init__(self, value: Tensor, sources: Sequence[Tensor]) -> None:
        self.value, self.sources = value, sources

    def pull(self, cotangent: Tensor) -> Tensor:
        return flat(pull_back(self.value, self.sources, cotangent)).to(self.value).detach()

    def push(self, change: Tensor) -> Tensor:
        """Jᵀw is linear in w, and backpropagating through it is the forward substitution."""
        probe, pulled = self._transposed
        (moved,) = pull_back(pulled, [probe], change)
        # Autograd passes over a backward that it cannot differentiate, so ⟨Jv, w⟩ = ⟨v, Jᵀw⟩ is checked.
        left, right = moved * probe.detach(), change * pulled.detach()
        slack = torch.finfo(moved.dtype).eps ** 0.5 * (left.norm() + right.norm())
        if (left.sum() - right.sum()).abs() > slack:
            raise InputError(
                "J·v needs operations whose backward pass is differentiable. Use dense() instead."
            )
        return moved

    def dense(self) -> Tensor:
        rows, count = [], len(self.value)
        for places in torch.arange(count, device=self.value.device).split(64):
            units = torch.nn.functional.one_hot(places, count).to(self.value)
            try:
                rows.append(torch.vmap(self.pull)(units))
            except RuntimeError:  # a backward pass that vmap cannot follow
                rows.append(torch.stack([self.pull(unit) for unit in units]))
        return torch.cat(rows)

    @cached_property
    def _transposed(self) -> tuple[Tensor, Tensor]:
        probe = torch.randn(len(self.value), generator=torch.Generator().manual_seed(0))
        probe = probe.to(self.value).requires_grad_()
        if not self.value.requires_grad:
            return probe, flat([torch.zeros_like(source) for source in self.sources])
        with torch.enable_grad():
            found = torch.autograd.grad(
                self.value, self.sources, probe, create_graph=True, materialize_grads=True
            )
            return probe, flat(found).to(self.value)
