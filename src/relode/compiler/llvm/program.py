"""A graph's machine code: its value, and the products with its Jacobians, for one block of samples.

Each is a function `(record, result, scratch, seed, weights, other)` of pointers.

- `value`: result = f. The record starts with y, t and u, which the stepper fills in; this adds what the others read.
- `pull`: result = (∂f/∂y)ᵀ·seed, and the gradient at `other` += (∂f/∂θ)ᵀ·seed.
  If the program `pulls_inputs`, this leaves (∂f/∂u)ᵀ·seed at the start of `scratch`, laid out as u is in the record.
- `pull state`: that result alone.
- `push`: result = (∂f/∂y)·seed + (∂f/∂θ)·other.

`weights` holds the graph's parameters, and then its data.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from relode.compiler.graph.derivatives import Contribution, pull_back, push_forward
from relode.compiler.graph.graph import Graph, Node
from relode.compiler.graph.operations import cost_of
from relode.compiler.llvm import loops, products
from relode.compiler.llvm.elementary import CODE
from relode.compiler.llvm.ir import MachineCode, Vector
from relode.compiler.llvm.loops import SPAN, VECTOR, Writer
from relode.timing import off_the_clock

RECORDS_AHEAD = 4  # enough to cover the latency of memory
NO_SLOTS = np.arange(0)
MOST_PROGRAMS = 256  # that stay compiled


class Routine(NamedTuple):
    """Computes `results` and `contributions` in a graph whose nodes before the slot `known` are in the record."""

    graph: Graph
    known: int
    results: np.ndarray
    contributions: Sequence[Contribution] = ()
    signals: np.ndarray = NO_SLOTS  # further results, for the start of the scratch memory

    def nodes(self) -> list[Node]:
        factors = [slots for part in self.contributions for slots in part[1:]]
        return self.graph.needed_for([self.results, self.signals, *factors], self.known)


class Compiled(NamedTuple):
    code: MachineCode
    scratch: int  # in vectors


def vectors_for(numbers: int) -> int:
    return -(-numbers // VECTOR)


class Program:
    """Routines are compiled when first asked for. Sizes named `state`, `record` and `pitch` count vectors."""

    def __init__(self, graph: Graph, dtype: np.dtype, lanes: int, pulls_inputs: bool) -> None:
        self.graph, self.dtype, self.lanes = graph, dtype, lanes
        state, parameters = graph.sources("state"), graph.sources("parameter")
        self.width, self.parameters, self.inputs = len(state), len(parameters), len(graph.sources("input"))
        self.weights = self.parameters + len(graph.sources("data"))
        self.state, self.pitch = vectors_for(self.width * lanes), vectors_for(lanes)
        self.cost = cost_of(graph)[1]
        self._routines = {"value": Routine(graph, 0, graph.slope)}
        backward, forward = graph.extended(), graph.extended()
        seed = backward.append("seed", self.width).slots
        sources = np.concatenate([state, graph.sources("input") if pulls_inputs else NO_SLOTS])
        pulled, contributions = pull_back(backward, graph.slope, seed, sources, parameters)
        of_state, of_inputs = np.split(pulled, [self.width])
        self._routines["pull"] = Routine(backward, graph.size, of_state, contributions, of_inputs)
        self._routines["pull state"] = Routine(backward, graph.size, of_state)
        changes = [forward.append("seed", self.width).slots, forward.append("change", self.parameters).slots]
        moved = push_forward(
            forward, graph.slope, np.concatenate([state, parameters]), np.concatenate(changes)
        )
        self._routines["push"] = Routine(forward, graph.size, moved)
        self.is_timed = any(node.op == "time" for node in self._routines["value"].nodes())
        self._compiled: dict[Any, Compiled] = {}
        self._lay_out_record()

    def compiled(self, name: str, gradient_lanes: int = 0) -> Compiled:
        if (name, gradient_lanes) not in self._compiled:
            with off_the_clock():
                writer = self._written(self._routines[name], gradient_lanes)
                code = MachineCode(writer.function)
            # Another thread may have been quicker, and be running its code, which must then stay.
            self._compiled.setdefault((name, gradient_lanes), Compiled(code, vectors_for(writer.scratch)))
        return self._compiled[name, gradient_lanes]

    def _lay_out_record(self) -> None:
        graph, lanes = self.graph, self.lanes
        self._homes = homes = np.full(graph.size, -1)
        shared = np.concatenate([graph.sources("parameter"), graph.sources("data")])
        homes[shared] = loops.WEIGHTS * SPAN + np.arange(len(shared))
        homes[graph.sources("state")] = lanes * np.arange(self.width)
        signals = np.concatenate([graph.sources("input"), graph.sources("time")[: self.is_timed]])
        homes[signals] = VECTOR * (self.state + self.pitch * np.arange(len(signals)))
        used = VECTOR * (self.state + self.pitch * len(signals))
        read = {node.first for name in ("pull", "push") for node in self._routines[name].nodes()}
        for node in graph.nodes:
            if node.operands and node.first in read:
                homes[node.slots] = used + lanes * np.arange(node.size)
                used += lanes * node.size
        self.record = vectors_for(used)

    def _written(self, routine: Routine, gradient_lanes: int) -> Writer:
        graph, lanes = routine.graph, self.lanes
        writer = Writer(self.dtype, lanes, np.concatenate(list(graph.constants.values())))
        if routine.contributions:  # a processor does not foresee a walk backward through the records
            writer.upcoming = -RECORDS_AHEAD * self.record * VECTOR
        signals = loops.SCRATCH * SPAN + VECTOR * self.pitch * np.arange(len(routine.signals))
        writer.scratch = VECTOR * self.pitch * len(signals)
        homes = np.concatenate([self._homes, np.full(graph.size - len(self._homes), -1)])
        for kind, memory, stride in (
            ("constant", loops.CONSTANTS, 1),
            ("seed", loops.SEED, lanes),
            ("change", loops.CHANGE, 1),
        ):
            slots = graph.sources(kind)
            homes[slots] = memory * SPAN + stride * np.arange(len(slots))
        groups = list(
            _grouped([node for node in routine.nodes() if node.operands and node.first >= routine.known])
        )
        result = loops.RESULT * SPAN + lanes * np.arange(self.width)
        # The last group that reads each slot. What only its own group reads stays in registers.
        last_reader = np.full(graph.size, -1)
        for index, group in enumerate(groups):
            for node in group:
                for operand in node.operands:
                    last_reader[operand] = index
        for slots in (
            routine.results,
            routine.signals,
            *(slots for part in routine.contributions for slots in part[1:]),
        ):
            last_reader[slots] = len(groups)
        for index, group in enumerate(groups):
            for node in group:
                if homes[node.first] < 0 and last_reader[node.slots].max() > index:
                    is_result = np.array_equal(node.slots, routine.results)
                    homes[node.slots] = result if is_result else writer.allocate(node.size)
            if group[0].op == "dot":
                left, right, start = (homes[operand] for operand in group[0].operands)
                products.dot(writer, left, right, start, homes[group[0].slots])
            else:
                _write_group(writer, group, homes)
        for targets, left, right in routine.contributions:
            places = loops.GRADIENT * SPAN + homes[targets] % SPAN * gradient_lanes
            products.accumulate(writer, places, homes[left], homes[right], gradient_lanes)
        if not np.array_equal(homes[routine.results], result):
            writer.copy(homes[routine.results], result)
        writer.copy(homes[routine.signals], signals)
        return writer


def _grouped(nodes: list[Node]) -> Iterator[list[Node]]:
    """Runs of elementwise nodes that can share a loop, since each entry needs only the same entry of the others."""
    group: list[Node] = []

    def joins(node: Node) -> bool:
        if "dot" in (node.op, group[0].op) or node.size != group[0].size:
            return False
        firsts = {member.first for member in group}
        return all(
            operand.max() < group[0].first or (operand[0] in firsts and (np.diff(operand) == 1).all())
            for operand in node.operands
        )

    for node in nodes:
        if group and not joins(node):
            yield group
            group = []
        group.append(node)
    if group:
        yield group


def _write_group(writer: Writer, group: list[Node], homes: np.ndarray) -> None:
    outside = {a.tobytes(): a for node in group for a in node.operands if a[0] < group[0].first}
    stored = [node.slots for node in group if homes[node.first] >= 0]

    def compute(*loaded: Vector) -> list[Vector]:
        values = dict(zip(outside, loaded, strict=True))
        for node in group:
            values[node.slots.tobytes()] = CODE[node.op](*(values[a.tobytes()] for a in node.operands))
        return [values[slots.tobytes()] for slots in stored]

    writer.elementwise(
        compute, [homes[slots] for slots in outside.values()], [homes[slots] for slots in stored]
    )


class _ByStructure:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph

    def __hash__(self) -> int:
        return hash(self.graph.structure)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ByStructure) and self.graph.structure == other.graph.structure


@lru_cache(maxsize=MOST_PROGRAMS)
def _program(key: _ByStructure, dtype: np.dtype, lanes: int, pulls_inputs: bool) -> Program:
    with off_the_clock():
        return Program(key.graph, dtype, lanes, pulls_inputs)


@lru_cache(maxsize=32)  # by the graph's identity, which is quicker
def program_for(graph: Graph, dtype: np.dtype, lanes: int, pulls_inputs: bool) -> Program:
    return _program(_ByStructure(graph), dtype, lanes, pulls_inputs)
