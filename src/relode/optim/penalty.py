"""Regularisation as a quadratic form, which Gauss-Newton takes exactly."""

from collections.abc import Callable, Iterator
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from relode.ode.fields.base import ControlledField
from relode.optim.objective import flatten, trainable


class Penalty:
    """(θ − θ₀)ᵀG(θ − θ₀) over a module's trainable parameters, with θ₀ = 0 unless `anchored` at their values.

    For weights θ(t) that is decay·∫θ² + smoothness·∫θ′² over a horizon scaled to 1, and for other weights
    decay·θ². A parameter for which `exempt(name)` holds is left free.
    """

    def __init__(
        self,
        module: nn.Module,
        decay: float = 0.0,
        smoothness: float = 0.0,
        *,
        exempt: Callable[[str], bool] = lambda name: False,
        anchored: bool = False,
    ) -> None:
        self.parameters = trainable(module)
        self.active = bool(decay or smoothness)
        fields = [part for part in module.modules() if isinstance(part, ControlledField)]
        controls = {id(weight): field.control for field in fields for weight in field.parameters()}
        names = {id(weight): name for name, weight in module.named_parameters()}
        # G is a number for each parameter, or a matrix over its nodes.
        self.grams: list[Tensor] = []
        for weight in self.parameters:
            control, gram = controls.get(id(weight)), np.array(decay)
            if exempt(names[id(weight)]):
                gram = np.array(0.0)
            elif control is not None and control.nodes > 1:
                is_diagonal = not smoothness and control.kind != "piecewise_linear"
                gram = gram / control.pieces if is_diagonal else control.gram(decay, smoothness)
            self.grams.append(weight.new_tensor(gram))
        self.anchor = flatten(self.parameters) if anchored else None

    def value(self) -> Tensor | float:
        if not self.active:
            return 0.0
        offset = torch.cat([weight.reshape(-1) for weight in self.parameters])
        offset = offset if self.anchor is None else offset - self.anchor
        return offset @ self.times(offset)

    def gradient(self) -> Tensor:
        """G(θ − θ₀), which is half the gradient of the value."""
        return self.times(flatten(self.parameters) - (0 if self.anchor is None else self.anchor))

    def times(self, vector: Tensor) -> Tensor:
        if self._diagonal is not None:
            return self._diagonal * vector
        parts = [
            (gram @ part if gram.ndim else gram * part).flatten(-2) for gram, part in self._parts(vector)
        ]
        return torch.cat(parts, -1)

    def solve(self, vectors: Tensor, damping: float) -> Tensor:
        """(G + damping·I)⁻¹ applied along the last axis."""
        if self._diagonal is not None:
            return vectors / (self._diagonal + damping)
        parts = []
        for (gram, part), spectrum in zip(self._parts(vectors), self._spectra, strict=True):
            if spectrum is None:
                parts.append(part / (gram + damping))
            else:
                values, basis = spectrum
                parts.append(basis @ (basis.T @ part / (values.clamp(min=0)[:, None] + damping)))
        return torch.cat([part.flatten(-2) for part in parts], -1)

    def matrix(self) -> Tensor:
        if self._diagonal is not None:
            return torch.diag(self._diagonal)
        like = self.parameters[0]
        return self.times(
            torch.eye(sum(map(torch.numel, self.parameters)), dtype=like.dtype, device=like.device)
        )

    @cached_property
    def _diagonal(self) -> Tensor | None:
        if any(gram.ndim for gram in self.grams):
            return None
        pairs = zip(self.grams, self.parameters, strict=True)
        return torch.cat([gram.expand(weight.numel()) for gram, weight in pairs])

    @cached_property
    def _spectra(self) -> list[tuple[Tensor, Tensor] | None]:
        return [torch.linalg.eigh(gram) if gram.ndim else None for gram in self.grams]

    def _parts(self, vectors: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Each parameter's G, and its share of `vectors` with the shape (..., nodes, rest)."""
        parts = vectors.split([weight.numel() for weight in self.parameters], -1)
        for gram, part in zip(self.grams, parts, strict=True):
            yield gram, part.unflatten(-1, (len(gram) if gram.ndim else 1, -1))
