"""A control problem's dynamics as a field, with the cost so far as one more state."""

import ast
from typing import Any

import numpy as np
import torch
from torch import Tensor

from relode.compiler.graph.functions import clamp, power
from relode.compiler.graph.graph import Graph, Value, concatenate
from relode.compiler.graph.interpreter import Interpreter
from relode.compiler.graph.module import GraphModule
from relode.equations.control import FINAL_COST, RUNNING_COST, ControlProblem
from relode.equations.expressions import UNARY, literal_of
from relode.equations.lowering import SystemLowering

OVERSHOOT = 1e-8  # below zero, within which the argument of a root is taken as zero
# The switches in time are looked for between so many times, and found by halving. More of them than the most are so
# close that no step can pass one unseen.
SEARCHED_TIMES, HALVINGS, MOST_SWITCH_TIMES = 2**14 + 1, 45, 256


class Plant(GraphModule):
    """`forward(t, y, u)` gives the slopes of y = (states, cost so far) under the controls u.

    `switch_times` are those at which an inequality in the time alone flips. A solver must stop there, or it may step over
    a short pulse.
    """

    def __init__(self, problem: ControlProblem) -> None:
        graph = Graph()
        y, u = graph.state(len(problem.states) + 1), graph.input(len(problem.controls))
        lowering = lowered(problem, graph, y, u, kind=_AsTyped)
        slopes = concatenate([lowering.joined(problem.system.slopes), cost_in(lowering, RUNNING_COST)])
        super().__init__(graph.finish(slopes), torch.zeros(0, dtype=torch.float64))
        self.horizon, self._total = problem.horizon, reading(graph, y[-1] + cost_in(lowering, FINAL_COST))
        self.switch_times = _flips(graph, lowering.timed, problem.horizon)

    def cost(self, end: Tensor, u: Tensor) -> Tensor:
        """The whole cost (n,) of the paths that end at y = `end`."""
        return self._evaluate(self._total, self.horizon, end, u)[:, 0]

    def _check(self, y: Tensor, u: Tensor | None) -> None:
        pass


class _AsTyped(SystemLowering):
    """`timed` collects the inequalities in the time alone.

    A state such as a tank's level reaches zero in a finite time, and any solver then passes that by its tolerance.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.timed: list[Value] = []

    def __call__(self, node: ast.expr) -> Value:
        match node:
            case ast.Call(func=ast.Name(id="sqrt"), args=[base]):
                return UNARY["sqrt"](self._emptied(base))
            case ast.BinOp(left=base, op=ast.Pow(), right=exponent) if (literal_of(exponent) or 0) % 1:
                return power(self._emptied(base), literal_of(exponent) or 0)
        return super().__call__(node)

    def switch(self, holds: Value, distance: Value) -> Value:
        if not is_moved(distance):
            self.timed.append(holds)
        return holds

    def _emptied(self, node: ast.expr) -> Value:
        value = self(node)
        return (value > -OVERSHOOT).where(clamp(value, 0), value)


def lowered(problem: ControlProblem, graph: Graph, y: Value, u: Value, **options: Any) -> Any:
    """A lowering that has the slopes and the costs, at the states y and the controls u."""
    values = {name: y[index] for index, name in enumerate(problem.states)}
    values |= {name: u[index] for index, name in enumerate(problem.controls)}
    lowering = problem.lowering(graph, values, **options)
    problem.define(lowering, [*problem.system.slopes, RUNNING_COST, FINAL_COST])
    return lowering


def cost_in(lowering: SystemLowering, name: str) -> Value:
    return lowering.values.get(name, lowering.graph.constant(0.0))


def reading(graph: Graph, value: Value) -> Interpreter:
    return Interpreter(graph.extended().finish(value))


def is_moved(value: Value) -> bool:
    """By a state or a control."""
    return any(node.op in ("state", "input") for node in value.graph.needed_for([value.slots]))


def _flips(graph: Graph, inequalities: list[Value], horizon: float) -> np.ndarray:
    if not inequalities:
        return np.empty(0)
    interpreter = reading(graph, concatenate(inequalities))

    def truths(times: Tensor) -> Tensor:
        unread = {kind: times.new_zeros(len(times), len(graph.sources(kind))) for kind in ("state", "input")}
        return interpreter(unread | {"time": times[:, None]})

    times = torch.linspace(0, horizon, SEARCHED_TIMES, dtype=torch.float64)
    found = truths(times)
    rows, columns = found.diff(dim=0).nonzero().T
    if not 0 < len(rows) <= MOST_SWITCH_TIMES:
        return np.empty(0)
    before, after = times[rows], times[rows + 1]
    for _ in range(HALVINGS):
        middle = (before + after) / 2
        has_flipped = truths(middle)[torch.arange(len(rows)), columns] != found[rows, columns]
        before, after = before.where(has_flipped, middle), middle.where(has_flipped, after)
    return after.unique().numpy()
