"""A module that is given as a graph, and so needs no recording to run on the kernels."""

import torch
from torch import Tensor, nn
from torch.overrides import handle_torch_function, has_torch_function

from relode.compiler.graph.field import GraphField
from relode.compiler.graph.graph import Graph
from relode.compiler.graph.interpreter import Interpreter


class GraphModule(nn.Module):
    """The graph's parameters are those that `_names` lists, in order, and its data are `_data`."""

    _data: Tensor

    def __init__(self, graph: Graph, data: Tensor) -> None:
        super().__init__()
        self._interpreter, self._names = Interpreter(graph), list[str]()
        self.register_buffer("_data", data)

    def _weights(self) -> list[Tensor]:
        return [getattr(self, name) for name in self._names]

    def _check(self, y: Tensor, u: Tensor | None) -> None:
        raise NotImplementedError

    def forward(self, t: Tensor | float, y: Tensor, u: Tensor | None = None) -> Tensor:
        return self._evaluate(self._interpreter, t, y, u)

    def _evaluate(self, interpreter: Interpreter, t: Tensor | float, y: Tensor, u: Tensor | None) -> Tensor:
        """A graph with the same sources as its own."""
        self._check(y, u)
        time = torch.as_tensor(t if interpreter.reads_time else 0.0, dtype=y.dtype, device=y.device)
        sources = {"state": y.reshape(-1, y.shape[-1]), "data": self._data.to(y)[None]}
        sources["time"] = (time.expand(*y.shape[:-1], 1) if time.numel() > 1 else time).reshape(-1, 1)
        if weights := self._weights():
            sources["parameter"] = torch.cat([weight.reshape(-1) for weight in weights]).to(y)[None]
        if u is not None and u.shape[-1]:
            sources["input"] = u.reshape(-1, u.shape[-1])
        return evaluate_graph(interpreter, **sources).reshape(*y.shape[:-1], len(interpreter.graph.slope))


def evaluate_graph(interpreter: Interpreter, **sources: Tensor) -> Tensor:
    """The recording of a field that calls this sees one function, whose rule takes the graph over."""
    if has_torch_function(tensors := tuple(sources.values())):
        return handle_torch_function(evaluate_graph, tensors, interpreter, **sources)
    return interpreter(sources).clone()


def module_field(module: GraphModule, y0: Tensor, inputs: Tensor | None) -> tuple[GraphField, bool]:
    """The module for the kernels, and whether it reads the time."""
    module._check(y0, inputs)
    interpreter, weights = module._interpreter, [weight.to(y0) for weight in module._weights()]
    field = GraphField(interpreter.graph, weights, y0.numel() // y0.shape[-1], [module._data.to(y0)])
    return field, interpreter.reads_time
