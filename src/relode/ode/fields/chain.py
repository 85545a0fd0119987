"""The graph of a dense field, which is known without recording it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import pairwise
from typing import NamedTuple, TypeGuard

import numpy as np
from torch import Tensor, nn

from relode.compiler.graph.field import GraphField
from relode.compiler.graph.functions import clamp, power
from relode.compiler.graph.graph import Graph, Value, concatenate
from relode.compiler.internals import has_hooks
from relode.errors import InputError
from relode.ode.controls import SLACK, Control
from relode.ode.fields.dense import Chain, DenseField
from relode.ode.methods.grid import Grid


class Schedule(NamedTuple):
    """The graph for a grid's steps. For a field with a control, step j reads the nodes from `first[j]` on, and the
    graph's last inputs are `signals[j]` (signals, 1 or samples)."""

    graph: Graph
    first: np.ndarray | None = None
    signals: np.ndarray | None = None


@dataclass(kw_only=True)
class ChainField(GraphField):
    field: DenseField

    def schedule(self, grid: Grid, fractions: tuple[float, ...]) -> Schedule:
        field, control = self.field, self.field.control
        if control.nodes == 1:
            return Schedule(self.graph)
        key = (control, fractions)
        if key not in grid.tables:
            grid.tables[key] = _nodes_in_play(control, grid, fractions)
        count, first, signals = grid.tables[key]
        return Schedule(chain_graph(field.chain, field.activation, control, count), first, signals)

    def eager(self, sources: Sequence[Tensor], data: Tensor) -> Callable[..., Tensor]:
        return partial(self.field.evaluate, lambda: sources)


def is_plain(field: nn.Module, base: type, *methods: str) -> bool:
    """Whether the module has no hook, and has these methods as its `base` has them."""
    return not has_hooks(field) and all(
        method not in field.__dict__ and getattr(type(field), method) is getattr(base, method)
        for method in methods
    )


def is_unchanged(field: object) -> TypeGuard[DenseField]:
    """Whether this is a dense field whose chain says all."""
    return isinstance(field, DenseField) and is_plain(field, DenseField, "forward", "evaluate", "velocity")


def chain_field(field: DenseField, y0: Tensor, inputs: Tensor | None) -> ChainField:
    field.check(y0, inputs)
    weights, nodes = field.expand(*field.stored()), field.control.nodes
    shapes = _shapes(field.chain, nodes)
    if len(weights) != len(shapes) or any(
        weight.shape != shape or weight.dtype != y0.dtype
        for weight, shape in zip(weights, shapes, strict=True)
    ):
        raise InputError("The field's weights no longer have the shapes or the precision it was built with.")
    graph = chain_graph(field.chain, field.activation, None, 1)
    return ChainField(graph, weights, y0.numel() // y0.shape[-1], nodes=nodes, field=field)


@lru_cache(maxsize=256)
def _shapes(chain: Chain, nodes: int) -> Sequence[tuple[int, ...]]:
    layers = [
        shape for before, after in pairwise(chain.sizes) for shape in ((nodes, after, before), (nodes, after))
    ]
    return layers + [(nodes, chain.state, chain.sizes[0])] * chain.linear


@lru_cache(maxsize=256)
def chain_graph(chain: Chain, activation: str, control: Control | None, count: int) -> Graph:
    """With `count` nodes in play, a layer is Σₙ shareₙ·(Wₙ·x + bₙ)."""
    graph = Graph()
    y, u = graph.state(chain.state), graph.input(chain.inputs)
    shares = None if control is None or count == 1 else _shares(graph, control, count)
    flat, weights, start = graph.parameter(count * chain.weights).reshape(count, -1), [], 0
    for shape in _shapes(chain, count):
        weights.append(flat[:, start : (start := start + int(np.prod(shape[1:])))].reshape(*shape))

    def layer(x: Value, weight: Value, bias: Value | float) -> Value:
        each = weight.dot(x, bias)
        return each[0] if shares is None else Value(graph, each.slots.T).dot(shares)

    value, layers = concatenate([power(y, chain.power), u]), len(chain.sizes) - 1
    for index in range(layers):
        value = layer(value, weights[2 * index], weights[2 * index + 1])
        if index < layers - 1 or chain.activate_output:
            value = value.apply(activation)
    return graph.finish(value + layer(concatenate([y, u]), weights[-1], 0) if chain.linear else value)


def _shares(graph: Graph, control: Control, count: int) -> Value:
    """As `Control.mix` gives them, from the time and the signals of `_nodes_in_play`."""
    if control.kind == "piecewise_constant":
        return graph.input(count)
    fraction = graph.time / control.horizon
    if control.kind == "piecewise_linear":
        place = clamp(fraction, 0, 1) * control.pieces
        nearest = place.apply("round")
        place = ((place - nearest).apply("abs") <= SLACK * control.pieces).where(nearest, place)
        return (1 - (place - graph.input(1) - graph.constant(range(count))).apply("abs")).apply("relu")
    x = 2 * fraction - 1
    legendre = [graph.constant(1), x]
    for n in range(1, count - 1):
        legendre.append((2 * n + 1) / (n + 1) * x * legendre[n] - n / (n + 1) * legendre[n - 1])
    return concatenate(legendre) * graph.constant(np.sqrt(2 * np.arange(count) + 1))


def _nodes_in_play(
    control: Control, grid: Grid, fractions: tuple[float, ...]
) -> tuple[int, np.ndarray, np.ndarray | None]:
    """Their number, the first of them in each step, and the graph's signals."""
    start, end = grid.points[:-1], grid.points[1:]
    last = end if max(fractions) >= 1 else start + max(fractions) * (end - start)
    if control.kind == "piecewise_constant":
        control.check_within(last)
        first, shares = control.mix(start, end, start)
        return shares.shape[1], first, shares if shares.shape[1] > 1 else None
    times = np.concatenate([start, last], axis=1)
    if control.kind == "polynomial":
        control.check_within(times)
        return control.nodes, np.zeros(len(grid), np.int64), None
    first, shares = control.mix(times, times, times)
    return shares.shape[1], first, first[:, None, None].astype(np.float64) if shares.shape[1] > 1 else None


def schedule_of(field: GraphField, grid: Grid, fractions: tuple[float, ...]) -> Schedule:
    return field.schedule(grid, fractions) if isinstance(field, ChainField) else Schedule(field.graph)
