"""Ways to cut a state into samples."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from relode.compiler.tracing.flow import Flow

Shapes = Sequence[tuple[int, ...]]
# A flat state up to this long is better one sample than many.
LONGEST_SINGLE_SAMPLE = 32


class Layout(NamedTuple):
    """`places` (samples, width) in the flat state. Tensors whose shape starts with `batch` likely hold samples too."""

    places: np.ndarray
    batch: tuple[int, ...] = ()


def layouts(flow: Flow, shapes: Shapes) -> Iterator[Layout]:
    """For a state whose parts have these `shapes`, the likeliest first. The last is all as one sample.

    Where the samples have times or inputs of their own, they are the rows.
    """
    t, y, *signals = flow.trace.tensors[: flow.trace.arguments]
    if any(each.ndim for each in (t, *signals)):
        yield Layout(np.arange(y.numel()).reshape(-1, y.shape[-1] if y.ndim else 1), tuple(y.shape[:-1]))
        return
    yield from _batches(shapes)
    if y.numel() > LONGEST_SINGLE_SAMPLE and (viewed := _viewed_as(flow)) and viewed != list(shapes):
        yield from _batches(viewed)
    yield Layout(np.arange(y.numel())[None])


def _batches(shapes: Shapes) -> Iterator[Layout]:
    """The samples are the leading axes that all parts share, or the columns of a single part."""
    edges = np.cumsum([0, *map(math.prod, shapes)])
    parts = [np.arange(*edges[i : i + 2]).reshape(shape) for i, shape in enumerate(shapes)]
    first, most = shapes[0], min(map(len, shapes))
    if len(shapes) == 1 and (len(first) > 1 or edges[-1] <= LONGEST_SINGLE_SAMPLE):
        most -= 1
    for axes in range(most, 0, -1):
        if (count := math.prod(first[:axes])) > 1 and all(shape[:axes] == first[:axes] for shape in shapes):
            places = np.hstack([part.reshape(count, -1) for part in parts])
            yield from (Layout(places), Layout(places, first[:axes]))
    if len(shapes) == 1 and len(first) > 1 and 1 < first[-1] < edges[-1]:
        yield Layout(np.ascontiguousarray(parts[0].reshape(-1, first[-1]).T))


def _viewed_as(flow: Flow) -> list[tuple[int, ...]] | None:
    """The parts of a batch that was flattened: the views that the field takes of it, and what lies between them."""
    y = flow.trace.tensors[1]
    views = [
        view
        for view, storage in zip(flow.trace.tensors, flow.storages, strict=True)
        if storage == flow.storages[1]
        and view.is_contiguous()
        and view.ndim > 1
        and view.numel()
        and len(view) > 1
    ]
    shapes, filled = list[tuple[int, ...]](), 0
    for view in sorted(views, key=lambda view: (view.storage_offset(), -view.numel(), view is y)):
        if (start := int(view.storage_offset())) >= filled:
            shapes += [(start - filled,), tuple(view.shape)]
            filled = start + view.numel()
    if not shapes:
        return None
    parts, batch = [shape for shape in (*shapes, (y.numel() - filled,)) if shape[0]], shapes[1][0]
    return [
        (batch, shape[0] // batch) if len(shape) == 1 and shape[0] % batch == 0 else shape for shape in parts
    ]
