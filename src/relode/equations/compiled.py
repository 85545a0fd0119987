"""A system's machine code, for the kernel that simulates records."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from relode.compiler.graph.graph import Graph, Value, concatenate
from relode.compiler.llvm.differentiated import Differentiated
from relode.equations.lowering import SystemLowering, weight_count
from relode.equations.system import Dosing, System
from relode.ode.cpu.record_slopes import Code
from relode.timing import off_the_clock


class _Switching(SystemLowering):
    """Unless `live`, an inequality keeps the value of its mode, so that a step sees smooth slopes."""

    live: Value
    switches: list[tuple[Value, Value, Value]]

    def switch(self, holds: Value, distance: Value) -> Value:
        mode = self.graph.append("mode", 1)[0]
        self.switches.append((mode, distance, holds))
        return self.live.where(holds, mode)


class Compiled:
    """`code` observes the outputs, then the argument of each one's noise if there are noise lines, the other
    `quantities`, and each network's arguments and output. `observed` has the position of each quantity.

    Its parameters are the unknowns that records share, the networks' weights, the unknowns of each record, and the
    estimated starts. `names` has None for a weight. Its inputs are `inputs`, and then the rate at which each dose's
    column flows in. `clock` is a column's name that stands for the time.
    """

    def __init__(
        self, system: System, outputs: tuple[str, ...], driving: tuple[str, ...], clock: str | None
    ) -> None:
        self.system, self.quantities = system, system.quantities(outputs)
        self.arguments = [len(call.args) for call, _ in system.nets]
        self.inputs = list(driving)
        shared, own = (
            [x for x, u in system.unknowns.items() if u.is_per_record == per] for per in (False, True)
        )
        sizes = [weight_count(count) for count in self.arguments]
        self.shared = len(shared) + sum(sizes)
        self.weights = slice(len(shared), self.shared)
        self.nets = [
            slice(end - size, end) for size, end in zip(sizes, len(shared) + np.cumsum(sizes), strict=True)
        ]
        self.names = [*shared, *[None] * sum(sizes), *own, *(f"{x}(start)" for x in system.estimated_starts)]

        graph = Graph()
        state, parameters = graph.state(len(system.states)), graph.parameter(len(self.names))
        inputs = graph.input(len(self.inputs) + len(system.doses))
        doses, live = graph.data(len(system.doses)), graph.data(1)[0]
        scales = [graph.data(2 * count + 1) for count in self.arguments]
        nets = [(parameters[rows], own) for rows, own in zip(self.nets, scales, strict=True)]
        given = {name: parameters[index] for index, name in enumerate(self.names) if name is not None}
        given |= {name: inputs[index] for index, name in enumerate(self.inputs)}
        given |= {} if clock not in system.inputs else {clock: graph.time}

        estimated = {x: given[f"{x}(start)"] for x in system.estimated_starts}
        start = SystemLowering(system, graph, given | estimated, nets)
        start.define(system.start_order, system.definitions | system.starts)
        now = _Switching(system, graph, given | {x: state[i] for i, x in enumerate(system.states)}, nets)
        now.live, now.switches = live, []
        now.define(system.order, system.definitions)
        slopes = self._with_infusions(now, rates=inputs[len(self.inputs) :])
        needed = graph.needed_for([slopes.slots])
        modes = {node.first for node in needed if node.op == "mode"}
        switches = [own for own in now.switches if int(own[0].slots) in modes]
        jumped = self._jumped(now, doses)
        noises = [system.noises[name].argument for name in outputs if name in system.noises]
        observed = [
            *(now.values[name] for name in outputs),
            *(now(argument.tree) if argument else graph.constant(0.0) for argument in noises),
            *(now.values[name] for name in self.quantities[len(outputs) :]),
        ]
        self.first_term = len(observed)
        places = [*range(len(outputs)), *range(len(outputs) + len(noises), len(observed))]
        self.observed = dict(zip(self.quantities, places, strict=True))
        observed += [x for call, _ in system.nets for x in self._terms(now, call)]

        moving = concatenate([state, parameters, inputs, graph.time])
        layout = concatenate([moving, doses, live, *(mode for mode, *_ in switches), *scales]).slots
        sides = concatenate([state[:0], *(own[side] for side in (1, 2) for own in switches)])
        results = (start.joined(system.states), slopes, jumped, concatenate(observed), sides)
        columns = [len(system.states) + len(self.names)] * 4 + [moving.slots.size]
        self._routines = [
            Differentiated(graph, x.slots, layout, n) for x, n in zip(results, columns, strict=True)
        ]
        self.operations = self._routines[1].operations
        counts = (state, parameters, inputs, doses, sides[: len(switches)], results[3])
        self.code = Code(*(own.address for own in self._routines), *(x.slots.size for x in counts))

    def _with_infusions(self, now: SystemLowering, rates: Value) -> Value:
        system = self.system
        slopes = {state: now.values[slope] for state, slope in zip(system.states, system.slopes, strict=True)}
        for index, dosing in enumerate(system.dosings):
            if dosing.may_be_spread:
                slopes[dosing.state] += rates[index].where(_amount(now, dosing, rates[index]), 0)
        return concatenate(list(slopes.values()))

    def _jumped(self, now: SystemLowering, doses: Value) -> Value:
        """Each jump reads the state before any of that row's."""
        after = {state: now.values[state] for state in self.system.states}
        for index, dosing in enumerate(self.system.dosings):
            is_given = doses[index].apply("equal", doses[index])
            after[dosing.state] += is_given.where(_amount(now, dosing, doses[index]), 0)
        return concatenate(list(after.values()))

    @staticmethod
    def _terms(now: SystemLowering, call: Any) -> Sequence[Value]:
        if call not in now.terms:  # it is part of a start
            now(call)
        return now.terms[call]


def _amount(lowering: SystemLowering, dosing: Dosing, cell: Value) -> Value:
    before = lowering.values
    lowering.values = before | {dosing.column: cell}
    amount = lowering(dosing.amount.tree)
    lowering.values = before
    return amount


@lru_cache(maxsize=64)
def compiled(
    system: System, outputs: tuple[str, ...], driving: tuple[str, ...], clock: str | None
) -> Compiled:
    """`driving` are the system's inputs other than the `clock`, in the order in which the records have them."""
    with off_the_clock():
        return Compiled(system, outputs, driving, clock)
