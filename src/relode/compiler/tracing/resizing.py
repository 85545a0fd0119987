"""Carrying a recipe over to another batch size, which takes far less time than making it.

A graph is that of one sample. It still holds if the same calls were made, and each tensor either has its old shape or
has grown with the batch along one axis, as long as no call counts along that axis.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from relode.compiler.tracing.assumptions import Assumptions
from relode.compiler.tracing.flow import Flow
from relode.compiler.tracing.layouts import Shapes, layouts
from relode.compiler.tracing.recipe import OwnValues, Recipe, are_rows
from relode.compiler.tracing.trace import NumberRef, Ref, name_of, refs_in

# These may leave a small batch as it is, and change a large one.
COUNTING = frozenset(("roll", "tril", "triu"))
WHOLE_AXIS = (slice, None, None, None)


class Lowered(NamedTuple):
    """A `recipe`, with what is needed of the trace that it was made from."""

    recipe: Recipe
    assumptions: Assumptions
    shapes: list[torch.Size]
    sharing: list[int]

    @classmethod
    def of(cls, recipe: Recipe, assumptions: Assumptions, flow: Flow) -> "Lowered":
        return cls(recipe, assumptions, [tensor.shape for tensor in flow.trace.tensors], _sharing(flow))


def resized(old: Lowered, flow: Flow, parts: Shapes) -> tuple[Recipe, Assumptions] | None:
    """For a trace with the same calls, if it differs only in its batch. `parts` are the shapes of the state's."""
    trace, recipe = flow.trace, old.recipe
    layout = next(itertools.islice(layouts(flow, parts), recipe.layout, None), None)
    if layout is None or layout.places.shape[1] != recipe.places.shape[1] or _sharing(flow) != old.sharing:
        return None
    before, now = len(recipe.places), len(layout.places)
    if 1 in (before, now) or before == now:
        return None
    axes: dict[int, int] = {}  # along which each tensor has grown
    for index, (shape, tensor) in enumerate(zip(old.shapes, trace.tensors, strict=True)):
        if shape != tensor.shape:
            grown = [axis for axis, (a, b) in enumerate(zip(shape, tensor.shape, strict=False)) if a != b]
            if (
                len(shape) != tensor.ndim
                or len(grown) > 1
                or shape[grown[0]] * now != tensor.shape[grown[0]] * before
            ):
                return None
            axes[index] = grown[0]
    shared = [*recipe.weights, *(each.index for each in recipe.data if isinstance(each, Ref))]
    if not axes.keys().isdisjoint(shared) or not all(
        _keeps_batch(flow, place, axes) for place in flow.lowered
    ):
        return None
    # The cuts between a tuple's parts are the layout's own.
    assumptions = old.assumptions.without(_cuts(flow) if len(parts) > 1 else ())
    if not assumptions.hold_for_numbers(trace) or assumptions.changed_indices(trace):
        return None
    own = recipe.own and _own_values(recipe.own, old.shapes, axes, now)
    if recipe.own and not own:
        return None
    return recipe._replace(places=layout.places, is_in_rows=are_rows(layout.places), own=own), assumptions


def _sharing(flow: Flow) -> list[int]:
    """For each tensor, the first that has its memory."""
    firsts: dict[int, int] = {}
    return [firsts.setdefault(storage, index) for index, storage in enumerate(flow.storages)]


def _keeps_batch(flow: Flow, place: int, axes: dict[int, int]) -> bool:
    call, target = flow.trace.calls[place], flow.writes[place]
    name = name_of(call.function)
    if axes.keys().isdisjoint(flow.reads[place]) or place in flow.totals:
        return True
    if name in COUNTING:
        return False
    if name == "__setitem__" and target in axes:
        index = call.arguments[1]
        items = index[1:] if isinstance(index, tuple) and index[0] is tuple else [index]
        takes_all = items[0] == WHOLE_AXIS or (
            items[0] is ... and len(items) <= flow.trace.tensors[target].ndim
        )
        return takes_all and axes[target] == 0 and not refs_in(index)
    return all(result in axes for result in (call.results if target is None else [target]))


def _cuts(flow: Flow) -> set[int]:
    cuts = (call for call in flow.trace.calls if name_of(call.function) == "__getitem__")
    return {
        index
        for call in cuts
        if refs_in(call.arguments) == [1]
        for index in refs_in(call.arguments, NumberRef)
    }


def _own_values(
    own: OwnValues, shapes: Sequence[torch.Size], axes: dict[int, int], samples: int
) -> OwnValues | None:
    """If each sample's are a row of their tensor."""
    places, before = own.places.numpy(), len(own.places)
    if not all(index in axes and shapes[index][: axes[index]].numel() == 1 for index in own.tensors):
        return None
    widths = np.array([shapes[index].numel() // before for index in own.tensors])
    firsts = np.cumsum(widths) - widths
    owners = np.searchsorted(firsts * before, places[0], "right") - 1
    columns = places[0] - firsts[owners] * before

    def places_of(count: int) -> np.ndarray:
        return firsts[owners] * count + np.arange(count)[:, None] * widths[owners] + columns

    is_regular = (columns < widths[owners]).all() and np.array_equal(places, places_of(before))
    return own._replace(places=torch.from_numpy(places_of(samples))) if is_regular else None
