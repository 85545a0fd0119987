"""Machine code for some values of a graph and their whole Jacobian, for one sample in float64."""

import numpy as np

from relode.compiler.graph.derivatives import push_forward
from relode.compiler.graph.graph import ONE, ZERO, Graph
from relode.compiler.llvm.elementary import CODE
from relode.compiler.llvm.ir import Function, MachineCode, Vector


class Differentiated:
    """A function `(sources, values, jacobian)` of pointers. `layout` lists the sources' slots; any other is zero.

    The Jacobian is by the first `columns` sources, row by row. Entries that are always zero are not written.
    """

    def __init__(self, graph: Graph, results: np.ndarray, layout: np.ndarray, columns: int) -> None:
        graph, places = graph.extended(), {slot: place for place, slot in enumerate(layout.tolist())}
        read = {slot for node in graph.needed_for([results]) for x in node.operands for slot in x.flat}
        read.update(results.tolist())
        jacobian = np.full((len(results), columns), ZERO)
        for column, slot in enumerate(layout[:columns]):
            if slot in read:
                jacobian[:, column] = push_forward(graph, results, np.array([slot]), np.array([ONE]))
        function = Function(("sources", "values", "jacobian"), np.dtype(np.float64))
        known: dict[int, Vector] = {}
        for node in graph.needed_for([results, jacobian.reshape(-1)]):
            for index, slot in enumerate(node.slots.tolist()):
                if node.op == "dot":
                    left, right, start = (operand[index] for operand in node.operands)
                    terms = (
                        known[a] * known[b] for a, b in zip(left, right, strict=True) if ZERO not in (a, b)
                    )
                    known[slot] = sum(terms, known[start])
                elif node.operands:
                    known[slot] = CODE[node.op](*(known[operand[index]] for operand in node.operands))
                elif slot in places:
                    known[slot] = function.load(function.moved("%sources", places[slot]), 1)
                else:
                    known[slot] = function.constant(
                        graph.constants.get(node.first, np.zeros(node.size))[index], 1
                    )
        for place, slot in enumerate(results.tolist()):
            function.store(known[slot], function.moved("%values", place))
        for place in np.flatnonzero(jacobian != ZERO).tolist():
            function.store(known[jacobian.flat[place]], function.moved("%jacobian", place))
        self.operations, self._code = function.operations, MachineCode(function)
        self.address = self._code.address
