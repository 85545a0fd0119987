"""Typed equations as a field for `relode.solve`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from relode.compiler.graph.graph import Graph, Value, concatenate
from relode.compiler.graph.interpreter import Interpreter
from relode.compiler.graph.module import GraphModule
from relode.equations.lowering import SystemLowering, first_weights, unit_scales, weight_count
from relode.equations.parsing import parse
from relode.errors import InputError
from relode.ode.switches import SWITCHING


class _NotingSwitches(SystemLowering):
    """`distances` collects what passes zero where each inequality flips."""

    distances: list[Value]

    def switch(self, holds: Value, distance: Value) -> Value:
        self.distances.append(distance)
        return holds


class Equations(GraphModule):
    """The slopes of equations, as `forward(t, y)` or `forward(t, y, u)`.

    `states` name the last axis of y, and `inputs` that of u. Each unknown is a parameter under its own name, in
    float64 and at its guess. Bounds, starts and jumps belong to a fit: a solve starts from the y0 that it is given.
    """

    _outputs: Sequence[str] = ()

    def __init__(self, text: str) -> None:
        if not isinstance(text, str):
            raise InputError(f"Equations takes the text of the equations, not {type(text).__name__}.")
        system, graph = parse(text), Graph()
        results = [*system.slopes, *self._outputs]
        needed, counts = system.sources(results), [len(call.args) for call, _ in system.nets]
        inputs, values = [name for name in system.inputs if name in needed], dict[str, Value]()
        for kind, names in (
            ("state", system.states),
            ("input", inputs),
            ("parameter", list(system.unknowns)),
        ):
            source = graph.append(kind, len(names))
            values |= {name: source[index] for index, name in enumerate(names)}
        nets = [(graph.parameter(weight_count(count)), graph.data(2 * count + 1)) for count in counts]
        lowering = _NotingSwitches(system, graph, values, nets)
        lowering.distances = []
        lowering.define([name for name in system.order if name in needed], system.definitions)
        scales = torch.tensor(
            [scale for count in counts for scale in unit_scales(count)], dtype=torch.float64
        )
        super().__init__(graph.finish(lowering.joined(results)), scales)
        if moving := [distance for distance in lowering.distances if _moves(graph, distance)]:
            self._switches = Interpreter(graph.extended().finish(concatenate(moving)))
            SWITCHING.add(self)
        self.text, self.states, self.inputs = text, list(system.states), inputs
        first = [(name, scales.new_tensor(own.guess)) for name, own in system.unknowns.items()]
        for name, value in (
            *first,
            *((f"net{i + 1}", first_weights(count)) for i, count in enumerate(counts)),
        ):
            name = name.replace(".", "_")
            while hasattr(self, name):
                name += "_"
            self.register_parameter(name, nn.Parameter(value))
            self._names.append(name)

    def _distances(self, t: Tensor | float, y: Tensor, u: Tensor | None = None) -> Tensor:
        """For each switch that moves, what passes zero where it flips."""
        return self._evaluate(self._switches, t, y, u)

    def _check(self, y: Tensor, u: Tensor | None) -> None:
        if y.shape[-1:] != (len(self.states),):
            raise InputError(
                f"The last axis of y must hold {self.states}, but y has the shape {tuple(y.shape)}."
            )
        if u is None and self.inputs:
            raise self._missing_inputs()
        if u is not None and u.shape[-1] != len(self.inputs):
            raise InputError(f"The equations have the inputs {self.inputs}, but {u.shape[-1]} were given.")

    def _missing_inputs(self) -> InputError:
        return parse(self.text).undefined(self.inputs[0], "and the solve has no inputs")

    def __reduce__(self) -> tuple[Any, ...]:
        """The graph is made anew from the text."""
        return (
            type(self),
            (self.text,),
            {key: x for key, x in vars(self).items() if not isinstance(x, Interpreter)},
        )

    def extra_repr(self) -> str:
        return f"states={self.states}, inputs={self.inputs}"


class Observed(Equations):
    """Gives the slopes, and then the `outputs`."""

    def __init__(self, text: str, outputs: Sequence[str]) -> None:
        vars(self)["_outputs"] = outputs
        super().__init__(text)


def _moves(graph: Graph, distance: Value) -> bool:
    """A switch on the time or the inputs alone flips at the same moment, whatever the start and the unknowns are."""
    return any(node.op in ("state", "parameter") for node in graph.needed_for([distance.slots]))
