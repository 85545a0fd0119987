"""The graph that every front end builds, and from which the kernels are generated.

Each number that the field reads or computes for one sample has a slot. A node fills a run of new slots, and a
`Value` is an array of slots, so slicing, joining and broadcasting cost nothing and are no operations.
"""

import copy
import hashlib
import math
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np

ZERO, ONE = 0, 1  # the slots of these constants
NODE_OPERATIONS = 256  # what the smallest node counts as, since each takes time to compile
MOST_COMPARED = 4096  # a node with more operations is not looked for among the earlier ones
Operand: TypeAlias = "Value | float"


class TooLarge(Exception):
    """The graph would outgrow its `room`."""


class Node(NamedTuple):
    """Fills the `size` slots from `first` on.

    A source has no operands. An operation of `operations.OPERATIONS` has operands of shape (size,). "dot" has
    a and b of shape (size, terms) and c of shape (size,), and gives Σₖ a·b + c.
    """

    op: str
    first: int
    size: int
    operands: tuple[np.ndarray, ...] = ()

    @property
    def slots(self) -> np.ndarray:
        return np.arange(self.first, self.first + self.size)


class Value:
    """An array of slots, with NumPy's indexing and broadcasting. Comparisons give 1 or 0."""

    def __init__(self, graph: "Graph", slots: Any) -> None:
        self.graph, self.slots = graph, np.asarray(slots, dtype=np.int64)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.slots.shape

    def __getitem__(self, index: Any) -> "Value":
        return Value(self.graph, self.slots[index])

    def reshape(self, *shape: int) -> "Value":
        return Value(self.graph, self.slots.reshape(shape))

    def split(self, parts: int) -> list["Value"]:
        """Along the last axis."""
        return [Value(self.graph, slots) for slots in np.split(self.slots, parts, axis=-1)]

    def apply(self, op: str, *others: Operand) -> "Value":
        return self.graph.apply(op, self, *others)

    def where(self, chosen: Operand, otherwise: Operand) -> "Value":
        return self.apply("where", chosen, otherwise)

    def dot(self, other: Operand, start: Operand = 0) -> "Value":
        """Σ self·other over the last axis, plus `start`. A dense layer is `weight.dot(x, bias)`."""
        graph = self.graph
        left, right = np.broadcast_arrays(self.slots, graph.slots(other))
        shape, terms = left.shape[:-1], left.shape[-1]
        first = np.broadcast_to(graph.slots(start), shape)
        if left.size == 0:
            return Value(graph, first)
        graph.reserve(left.size)
        operands = left.reshape(-1, terms), right.reshape(-1, terms), first.reshape(-1)
        return graph.append("dot", first.size, operands).reshape(*shape)

    def sum(self) -> "Value":
        return self.dot(1)

    def __add__(self, other: Operand) -> "Value":
        return self.apply("add", other)

    def __sub__(self, other: Operand) -> "Value":
        return self.apply("sub", other)

    def __rsub__(self, other: float) -> "Value":
        return self.graph.apply("sub", other, self)

    def __mul__(self, other: Operand) -> "Value":
        return self.apply("mul", other)

    def __truediv__(self, other: Operand) -> "Value":
        return self.apply("div", other)

    def __rtruediv__(self, other: float) -> "Value":
        return self.graph.apply("div", other, self)

    def __neg__(self) -> "Value":
        return self.apply("neg")

    def __lt__(self, other: Operand) -> "Value":
        return self.apply("less", other)

    def __gt__(self, other: Operand) -> "Value":
        return self.graph.apply("less", other, self)

    def __le__(self, other: Operand) -> "Value":
        return self.apply("at_most", other)

    def __ge__(self, other: Operand) -> "Value":
        return self.graph.apply("at_most", other, self)

    __radd__, __rmul__ = __add__, __mul__


def concatenate(values: Sequence[Value]) -> Value:
    return Value(values[0].graph, np.concatenate([value.slots.reshape(-1) for value in values]))


class Graph:
    """y′ = f(t, y, u, θ) for one sample. Declare the sources, compute with them, and `finish`.

        graph = Graph()
        y, rate = graph.state(2), graph.parameter(1)
        graph.finish(concatenate([y[1], -rate * y[0] + graph.time.apply("sin")]))

    Sources of one kind are laid end to end, in the order in which they are declared. A value that differs between
    samples and not in time is a state with the slope zero, and so gets each sample's own derivatives.
    """

    slope: np.ndarray

    def __init__(self, room: float = math.inf) -> None:
        self.room = room  # for further operations, until it is finished
        self.nodes: list[Node] = []
        self.size = 0
        self.constants: dict[int, np.ndarray] = {}  # by their first slot
        self._known: dict[bytes, Value] = {}
        self._made: dict[Any, Node] = {}
        self.constant(0.0), self.constant(1.0)
        self.time = self.append("time", 1)[0]

    def state(self, size: int) -> Value:
        return self.append("state", size)

    def input(self, size: int) -> Value:
        return self.append("input", size)

    def parameter(self, size: int) -> Value:
        """Numbers that all samples share, and for which there are derivatives."""
        return self.append("parameter", size)

    def data(self, size: int) -> Value:
        """Shared numbers without derivatives. Unlike constants, they may change without a new kernel."""
        return self.append("data", size)

    def constant(self, numbers: Any) -> Value:
        array = np.asarray(numbers, dtype=np.float64)
        key = array.tobytes()
        if key not in self._known:
            self.constants[self.size] = array.reshape(-1)
            self._known[key] = self.append("constant", array.size)
        return Value(self, self._known[key].slots.reshape(array.shape))

    def apply(self, op: str, *operands: Operand) -> Value:
        arrays = np.broadcast_arrays(*map(self.slots, operands))
        self.reserve(arrays[0].size)
        flat = tuple(array.reshape(-1) for array in arrays)
        return self.append(op, arrays[0].size, flat).reshape(*arrays[0].shape)

    def finish(self, slope: Value) -> "Graph":
        self.slope, self.room = slope.slots.reshape(-1), math.inf
        return self

    def reserve(self, operations: int) -> None:
        """For a node, before any memory is taken for it."""
        self.room -= max(operations, NODE_OPERATIONS)
        if self.room < 0:
            raise TooLarge

    def append(self, op: str, size: int, operands: tuple[np.ndarray, ...] = ()) -> Value:
        """An operation that has been made before is used again, unless it is a copy, which is meant to be distinct."""
        is_shared = size and operands and op != "copy" and operands[0].size <= MOST_COMPARED
        key = (op, size, *(operand.tobytes() for operand in operands)) if is_shared else None
        node = self._made.get(key) or Node(op, self.size, size, operands)
        if key:
            self._made[key] = node
        if size and node.first == self.size:
            self.nodes.append(node)
            self.size += size
        return Value(self, node.slots)

    def slots(self, operand: Operand) -> np.ndarray:
        return (operand if isinstance(operand, Value) else self.constant(operand)).slots

    def sources(self, kind: str) -> np.ndarray:
        return np.concatenate([np.arange(0), *(node.slots for node in self.nodes if node.op == kind)])

    def needed_for(self, wanted: Iterable[np.ndarray], known: int = 0) -> list[Node]:
        """The nodes on which the `wanted` slots depend, in order. Those before the slot `known` end the search."""
        used, found = np.zeros(self.size, bool), []
        for slots in wanted:
            used[slots] = True
        for node in reversed(self.nodes):
            if used[node.first : node.first + node.size].any():
                found.append(node)
                for operand in node.operands if node.first >= known else ():
                    used[operand] = True
        return found[::-1]

    def extended(self) -> "Graph":
        """A copy to which nodes can be added."""
        other = copy.copy(self)
        other.nodes, other.constants, other._known = [*self.nodes], {**self.constants}, {**self._known}
        other._made = {**self._made}
        return other

    @cached_property
    def structure(self) -> bytes:
        """A digest that finished graphs share if they can share a kernel."""
        digest = hashlib.sha256(self.slope.tobytes())
        for node in self.nodes:
            digest.update(f"{node.op} {node.size} {[operand.shape for operand in node.operands]}".encode())
            for array in (*node.operands, self.constants.get(node.first, np.empty(0))):
                digest.update(array.tobytes())
        return digest.digest()
