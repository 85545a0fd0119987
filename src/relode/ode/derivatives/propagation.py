"""The general layer Y ↦ P·Y + h·σ(K·Y + b), which changes width or resolution between ODE blocks."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from relode import limits
from relode.errors import InputError, suggest
from relode.ode.fields.base import ACTIVATIONS

CARRIES = ("identity", "pad", "project", "zero", "pool", "upsample")


class Transition(nn.Module):
    """One layer from width `before` to `after`, with h = `step` and a fixed P named by `carry`.

    P keeps the state ("identity"), appends zeros ("pad"), keeps the leading features ("project") or is
    zero, as in a classical network. On `pictures` (samples, width, rows, columns) K is a 3 × 3 convolution,
    and P may also halve the resolution by means ("pool") or double it by repetition ("upsample"), padding or
    projecting the channels as needed. K then acts on the resampled picture.
    """

    def __init__(
        self,
        before: int,
        after: int,
        carry: str,
        step: float = 1.0,
        activation: str = "tanh",
        pictures: bool = False,
    ) -> None:
        super().__init__()
        before, after = (
            limits.check_count("A layer's width", size, limits.WIDTH) for size in (before, after)
        )
        if carry not in CARRIES:
            raise InputError(f"'{carry}' is not a way to carry the state. {suggest(carry, CARRIES)}")
        if activation not in ACTIVATIONS:
            raise InputError(f"'{activation}' is not an activation. {suggest(activation, ACTIVATIONS)}")
        if carry in ("pool", "upsample") and not pictures:
            raise InputError(f"'{carry}' changes the resolution, so it serves only pictures.")
        if not {"identity": before == after, "pad": before <= after, "project": before >= after}.get(
            carry, True
        ):
            fitting = "pad" if before < after else "project"
            raise InputError(f"'{carry}' cannot carry width {before} to {after}. Use '{fitting}' or 'zero'.")
        if not 0 < step < math.inf:
            raise InputError(f"step must be a positive number, not {step!r}.")
        self.before, self.after, self.carry, self.step = before, after, carry, step
        self.activation, self.pictures = activation, pictures
        stencil = (3, 3) if pictures else ()
        self.weight = nn.Parameter(nn.init.xavier_uniform_(torch.empty(after, before, *stencil)))
        self.bias = nn.Parameter(torch.zeros(after))

    def forward(self, y: Tensor, size: tuple[int, int] | None = None) -> Tensor:
        """`size` is the (rows, columns) to upsample to: double, or one less to undo pooling an odd size."""
        if (y.ndim != 4 or y.shape[1] != self.before) if self.pictures else y.shape[-1:] != (self.before,):
            wanted = f"(samples, {self.before}, rows, columns)" if self.pictures else f"(…, {self.before})"
            raise InputError(f"The layer takes the shape {wanted}, not {tuple(y.shape)}.")
        y = self._resampled(y, size)
        if self.pictures:
            inner = functional.conv2d(y, self.weight, self.bias, padding=1)
        else:
            inner = functional.linear(y, self.weight, self.bias)
        change = self.step * ACTIVATIONS[self.activation](inner)
        if self.carry == "zero":
            return change
        # Negative padding crops.
        return functional.pad(y, (0, 0) * (2 * self.pictures) + (0, self.after - self.before)) + change

    def _resampled(self, y: Tensor, size: tuple[int, int] | None) -> Tensor:
        if size is not None and (
            self.carry != "upsample" or tuple((n + 1) // 2 for n in size) != y.shape[2:]
        ):
            raise InputError(
                f"'{self.carry}' cannot turn the shape {tuple(y.shape)} into the size {tuple(size)}."
            )
        if self.carry == "pool":
            return functional.avg_pool2d(y, 2, ceil_mode=True)
        if self.carry == "upsample":
            doubled = functional.interpolate(y, scale_factor=2)
            return doubled if size is None else doubled[..., : size[0], : size[1]]
        return y

    def extra_repr(self) -> str:
        return (
            f"{self.before}, {self.after}, carry={self.carry}, step={self.step}, activation={self.activation}"
        )
