"""A graph evaluated by PyTorch: for derivatives of higher order, and to check a recording."""

from collections.abc import Callable
from operator import itemgetter

import numpy as np
import torch
from torch import Tensor

from relode.compiler.graph.graph import Graph, Node
from relode.compiler.graph.operations import OPERATIONS

Reader = Callable[[dict[int, Tensor]], Tensor]


class Interpreter:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.firsts = np.array([node.first for node in graph.nodes])
        self.steps = [
            (node, self._readers(node)) for node in graph.needed_for([graph.slope]) if node.operands
        ]
        self.result = self._reader(graph.slope)
        self.reads_time = any(node.op == "time" for node in graph.needed_for([graph.slope]))

    def __call__(self, sources: dict[str, Tensor]) -> Tensor:
        """The slope (samples, width), from each kind of source as (samples or 1, size)."""
        state, values, taken = sources["state"], {}, dict.fromkeys(sources, 0)
        for node in self.graph.nodes:
            if node.op == "constant":
                values[node.first] = state.new_tensor(self.graph.constants[node.first][None])
            elif not node.operands:
                values[node.first] = sources[node.op].narrow(1, taken[node.op], node.size)
                taken[node.op] += node.size
        for node, readers in self.steps:
            operation = _dot if node.op == "dot" else OPERATIONS[node.op].eager
            value = operation(*[read(values) for read in readers])
            values[node.first] = value if node.size == 1 else value.expand(-1, node.size)
        return self.result(values).expand(state.shape[0], -1)

    def _readers(self, node: Node) -> list[Reader]:
        """An operand whose rows are all alike is read once, and broadcast."""
        return [self._reader(slots[:1] if (slots == slots[0]).all() else slots) for slots in node.operands]

    def _reader(self, slots: np.ndarray) -> Reader:
        owners, places = np.unique(np.searchsorted(self.firsts, slots, "right") - 1, return_inverse=True)
        nodes = [self.graph.nodes[owner] for owner in owners]
        shifts = np.cumsum([0] + [node.size for node in nodes[:-1]]) - self.firsts[owners]
        if len(nodes) == 1 and np.array_equal(slots, nodes[0].slots):
            return itemgetter(nodes[0].first)
        index = torch.from_numpy(slots + shifts[places].reshape(slots.shape))

        def read(values: dict[int, Tensor]) -> Tensor:
            parts = [values[node.first] for node in nodes]
            samples = max(part.shape[0] for part in parts)
            joined = (
                parts[0] if len(parts) == 1 else torch.cat([part.expand(samples, -1) for part in parts], 1)
            )
            return joined[:, index]

        return read


def _dot(left: Tensor, right: Tensor, start: Tensor) -> Tensor:
    return torch.einsum("snk,snk->sn", left, right) + start
