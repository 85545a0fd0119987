"""The rules for indexing. An index that is not the same at every evaluation is looked up in a table."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from relode.compiler.graph import functions
from relode.compiler.tracing.flow import Unrecordable
from relode.compiler.tracing.operands import Context, Operand
from relode.compiler.tracing.rules.table import rule
from relode.compiler.tracing.samples import check_entries


@rule("__getitem__", True)
def _getitem(c: Context, x: Operand, index: Any) -> Any:
    parts = list(index) if isinstance(index, tuple) else [index]
    varying = [place for place, part in enumerate(parts) if c.varies(part)]
    if not varying:
        return c.ids(x)[c.plain(index)]
    place, chosen = varying[0], parts[varying[0]]
    if len(varying) > 1 or chosen.real.dtype != torch.int64:
        raise Unrecordable("selects by a mask or by several indices that depend on the time or the state")
    others, ids = c.plain([0 if i == place else part for i, part in enumerate(parts)]), c.ids(x)
    axis = _axis_of(others, place, ids.ndim)

    def taken(source: Tensor, entries: Tensor) -> Tensor:
        return source[(*others[:place], entries, *others[place + 1 :])]

    # For each entry of the result: the table that it is taken from, and the index that chooses it.
    first = torch.zeros(chosen.real.shape, dtype=torch.int64)
    starts = taken(torch.arange(ids.numel()).view(ids.shape), first)
    indices = c.ids(chosen).reshape(-1, *[1] * (ids.ndim - axis - 1))
    indices = indices.expand(*ids.shape[:axis], -1, *ids.shape[axis + 1 :])
    return _looked_up(c, ids, axis, starts, taken(indices, torch.arange(first.numel()).view(first.shape)))


@rule("index_select", True)
def _index_select(c: Context, x: Operand, dim: Any, index: Operand) -> Any:
    if not c.varies(index) or index.real.ndim != 1:
        return c.ids(x).index_select(c.plain(dim), c.plain(index))
    return _getitem(c, x, (*[slice(None)] * (c.plain(dim) % x.real.ndim), index))


@rule("gather", True)
def _gather(c: Context, x: Operand, dim: Any, index: Operand) -> Any:
    ids, axis = c.ids(x), c.plain(dim)
    if not c.varies(index):
        return ids.gather(axis, c.plain(index))
    starts = torch.arange(ids.numel()).view(ids.shape).gather(axis, torch.zeros_like(index.real))
    return _looked_up(c, ids, axis % ids.ndim, starts, c.ids(index), counts_from_end=False)


def _axis_of(parts: list[Any], place: int, ndim: int) -> int:
    """The axis that `parts[place]` indexes."""

    def axes_taken(part: Any) -> int:
        if part is None or isinstance(part, bool):
            return 0
        is_mask = isinstance(part, Tensor | list) and torch.as_tensor(part).dtype == torch.bool
        return torch.as_tensor(part).ndim if is_mask else 1

    if any(part is ... for part in parts[:place]):
        return ndim - sum(map(axes_taken, parts[place:]))
    return sum(map(axes_taken, parts[:place]))


def _looked_up(
    c: Context, ids: Tensor, axis: int, starts: Tensor, indices: Tensor, counts_from_end: bool = True
) -> np.ndarray:
    """Each table begins at one of the flat `starts` in `ids`, and runs along `axis`."""
    count, stride = ids.shape[axis], ids.shape[axis + 1 :].numel()
    starts, indices = _without_repeats(starts), _without_repeats(indices)
    check_entries(starts.numel() * count)
    tables = ids.reshape(-1)[starts[..., None] + stride * torch.arange(count)]
    least = -count if counts_from_end else 0
    c.require(lambda index: (index >= least) * (index < count), indices.numpy())
    found = c.samples.rows(
        lambda table, index: functions.look_up(table, index[:, 0]), tables.numpy(), indices.numpy()[..., None]
    )
    return np.broadcast_to(found, c.result).copy()


def _without_repeats(entries: Tensor) -> Tensor:
    """With a length of 1 for each axis along which they stay the same."""
    for axis in range(entries.ndim):
        if entries.shape[axis] > 1 and (entries == (first := entries.narrow(axis, 0, 1))).all():
            entries = first
    return entries
