"""A system's quantities as nodes of one graph."""

import ast
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from relode.compiler.graph.graph import Graph, Value, concatenate
from relode.equations.expressions import TIME, Expression, Lowering
from relode.equations.system import System

# Enough for a smooth term of a few arguments, and few enough for exact sensitivities to each weight.
NET_UNITS = 8


def weight_count(arguments: int) -> int:
    return NET_UNITS * (arguments + 2) + 1


def first_weights(arguments: int, generator: torch.Generator | None = None) -> Tensor:
    """Units that bend all over the range of the arguments, and an output of zero."""
    hidden = torch.randn(NET_UNITS * (arguments + 1), generator=generator, dtype=torch.float64)
    return torch.cat([hidden, hidden.new_zeros(NET_UNITS + 1)])


def unit_scales(arguments: int) -> list[float]:
    """A network's scales are each argument's centre, each argument's spread, and the size of the output."""
    return [0.0] * arguments + [1.0] * (arguments + 1)


class SystemLowering(Lowering):
    """`nets` has each network's weights and scales. `terms` collects its arguments, and then its output."""

    def __init__(
        self, system: System, graph: Graph, values: Mapping[str, Value], nets: Sequence[tuple[Value, Value]]
    ) -> None:
        super().__init__(graph, {TIME: graph.time, **values})
        self.nets = {call: net for (call, _), net in zip(system.nets, nets, strict=True)}
        self.terms: dict[ast.Call, list[Value]] = {}

    def define(self, order: Sequence[str], expressions: Mapping[str, Expression]) -> None:
        for name in order:
            self.values[name] = self(expressions[name].tree)

    def joined(self, names: Sequence[str]) -> Value:
        return concatenate([self.values[name] for name in names])

    def network(self, call: ast.Call, arguments: list[Value]) -> Value:
        (weights, scales), count = self.nets[call], len(arguments)
        scaled = (concatenate(arguments) - scales[:count]) / scales[count:-1]
        layer = weights[: NET_UNITS * (count + 1)].reshape(NET_UNITS, count + 1)
        # Softplus runs straight past the data, where tanh would level off.
        hidden = layer[:, :count].dot(scaled, layer[:, count]).apply("softplus")
        output = weights[-NET_UNITS - 1 : -1].dot(hidden, weights[-1]) * scales[-1]
        self.terms[call] = [*arguments, output]
        return output
