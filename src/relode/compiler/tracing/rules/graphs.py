"""The rule for a module that is a graph already, such as typed equations within a user's field."""

import numpy as np

from relode.compiler.graph.graph import Graph, Value
from relode.compiler.graph.interpreter import Interpreter
from relode.compiler.graph.module import evaluate_graph
from relode.compiler.tracing.operands import Context, Operand
from relode.compiler.tracing.rules.table import RULES


def _evaluate_graph(c: Context, interpreter: Interpreter, **sources: Operand) -> np.ndarray:
    def compute(*values: Value) -> Value:
        return _copied(interpreter.graph, c.samples.graph, dict(zip(sources, values, strict=True)))

    return c.samples.rows(compute, *map(c.array, sources.values()))


def _copied(inner: Graph, outer: Graph, sources: dict[str, Value]) -> Value:
    """The slope of `inner` as nodes of `outer`, for each row of the `sources`."""
    rows = sources["state"].shape[0]
    places = np.zeros((rows, inner.size), np.int64)  # of inner's slots, in outer
    for kind, value in sources.items():
        places[:, inner.sources(kind)] = value.slots
    for node in inner.needed_for([inner.slope]):
        operands = [Value(outer, places[:, slots]) for slots in node.operands]
        if node.op == "constant":
            places[:, node.slots] = outer.constant(inner.constants[node.first]).slots
        elif node.op == "dot":
            places[:, node.slots] = operands[0].dot(*operands[1:]).slots
        elif operands:
            places[:, node.slots] = outer.apply(node.op, *operands).slots
    return Value(outer, places[:, inner.slope])


RULES[evaluate_graph] = _evaluate_graph
