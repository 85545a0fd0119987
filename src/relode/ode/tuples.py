"""A tuple of tensors as one flat state, and a user's field as one of that."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from relode.errors import InputError

_BLANK = vars(nn.Module())


def joined(parts: Sequence[Tensor]) -> Tensor:
    return torch.cat([part.reshape(-1) for part in parts])


def parted(flat: Tensor, shapes: Sequence[tuple[int, ...]]) -> tuple[Tensor, ...]:
    """The last axis of `flat` as parts of these shapes."""
    parts, start = [], 0
    for shape in shapes:
        parts.append(flat[..., start : (start := start + math.prod(shape))].view((*flat.shape[:-1], *shape)))
    return tuple(parts)


def shapes_of(y0: Sequence[Any]) -> list[tuple[int, ...]]:
    if not y0 or not all(isinstance(part, Tensor) and part.dtype == y0[0].dtype for part in y0):
        raise InputError("A tuple as y0 must hold tensors of one dtype.")
    return [tuple(part.shape) for part in y0]


class Adapter(nn.Module):
    """Stands between an engine and the user's `field`. A state that is a tuple has parts of these `shapes`."""

    field: Any
    shapes: Sequence[tuple[int, ...]]

    def __init__(self, field: Any, shapes: Sequence[tuple[int, ...]]) -> None:
        # Module's own constructor and assignments would take a twentieth of a small solve's time.
        registered = {"field": field} if isinstance(field, nn.Module) else {}
        vars(self).update(_BLANK, _modules=registered, field=field, shapes=shapes)

    def __call__(self, *arguments: Any) -> Tensor:
        return self.forward(*arguments)


class TupleField(Adapter):
    """Its state is flat, or else `joined_by_row`."""

    def forward(self, t: Tensor, y: Tensor, *inputs: Tensor) -> Tensor:
        join, part = (joined, parted) if y.ndim == 1 else (joined_by_row, parted_by_row)
        slopes = self.field(t, part(y, self.shapes), *inputs)
        found = (
            [tuple(getattr(slope, "shape", ["?"])) for slope in slopes]
            if isinstance(slopes, tuple | list)
            else None
        )
        if found != self.shapes:
            given = found or type(slopes).__name__
            raise InputError(
                f"The field must return tensors of the state's shapes {self.shapes}, not {given}."
            )
        return join(slopes)


def joined_by_row(parts: Sequence[Tensor]) -> Tensor:
    """For samples that take their own steps, and so must stay rows."""
    if any(part.shape[:1] != parts[0].shape[:1] or not part.ndim for part in parts):
        raise InputError("With per_sample, every part of the state must have the samples as its first axis.")
    return torch.cat([part.reshape(len(part), math.prod(part.shape[1:])) for part in parts], 1)


def parted_by_row(rows: Tensor, shapes: Sequence[tuple[int, ...]]) -> tuple[Tensor, ...]:
    parts = rows.split([math.prod(shape[1:]) for shape in shapes], -1)
    return tuple(part.reshape(*rows.shape[:-2], *shape) for part, shape in zip(parts, shapes, strict=True))
