"""A graph for one sample, with where in a trace its numbers come from."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from relode.compiler.graph.graph import Graph
from relode.compiler.tracing.trace import NumberRef, Ref, Trace


class OwnValues(NamedTuple):
    """The `tensors` whose entries differ between samples, and each sample's `places` when those are joined."""

    tensors: list[int]
    places: Tensor


class Recipe(NamedTuple):
    """Serves any trace with the same key for which its assumptions hold. Integers index the trace's tensors.

    `places` (samples, width) says where each sample is in the flat state. They are the `layout`th that were tried.
    """

    graph: Graph
    layout: int
    places: np.ndarray
    is_in_rows: bool
    weights: list[int]
    data: list[Ref | NumberRef | float]
    own: OwnValues | None
    is_guarded: bool

    def data_in(self, trace: Trace) -> list[Tensor | float]:
        return [
            trace.tensors[each.index]
            if isinstance(each, Ref)
            else float(trace.numbers[each.index] if isinstance(each, NumberRef) else each)
            for each in self.data
        ]

    def own_in(self, trace: Trace) -> Tensor | None:
        if self.own is None:
            return None
        dtype = trace.tensors[1].dtype
        return torch.cat([trace.tensors[index].reshape(-1).to(dtype) for index in self.own.tensors])[
            self.own.places
        ]


def are_rows(places: np.ndarray) -> bool:
    return np.array_equal(places.reshape(-1), np.arange(places.size))
