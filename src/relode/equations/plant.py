"""A control problem's dynamics as a field, with the cost so far as one more state: as typed, or relaxed for training."""

import ast
import operator
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from relode.compiler.graph.functions import clamp, power
from relode.compiler.graph.graph import Graph, Value, concatenate
from relode.compiler.graph.interpreter import Interpreter
from relode.compiler.graph.module import GraphModule
from relode.equations.control import FINAL_COST, RUNNING_COST, ControlProblem
from relode.equations.expressions import ORDERINGS, UNARY, literal_of
from relode.equations.lowering import SystemLowering

# The relaxed plant's last inputs: the weight of the states' part of the running cost, the rate at which later costs are
# discounted over the horizon, and the width of each switch as a share of its range.
RELAXATIONS = ("weight", "discount", "blur")
# The arguments that keep each function finite, and its square too.
DOMAINS = {"exp": (None, 200.0), "log": (1e-100, None), "log10": (1e-100, None), "sqrt": (0.0, None)}
OVERSHOOT = 1e-8  # below zero, within which the argument of a root is taken as zero


class Plant(GraphModule):
    """`forward(t, y, u)` gives the slopes of y = (states, cost so far) under the controls u."""

    def __init__(self, problem: ControlProblem) -> None:
        graph = Graph()
        y, u = graph.state(len(problem.states) + 1), graph.input(len(problem.controls))
        lowering = _defined(problem, graph, y, u, kind=_Emptying)
        slopes = concatenate([lowering.joined(problem.system.slopes), _cost(lowering, RUNNING_COST)])
        super().__init__(graph.finish(slopes), torch.zeros(0, dtype=torch.float64))
        self.horizon, self._total = problem.horizon, _reading(graph, y[-1] + _cost(lowering, FINAL_COST))

    def cost(self, end: Tensor, u: Tensor) -> Tensor:
        """The whole cost (n,) of the paths that end at y = `end`."""
        return self._evaluate(self._total, self.horizon, end, u)[:, 0]

    def _check(self, y: Tensor, u: Tensor | None) -> None:
        pass


class RelaxedPlant(Plant):
    """The same with the `RELAXATIONS` as further inputs, and made so that any controls give a cost and a gradient.

    Its switches are sigmoids, and no function leaves its domain. Time slows down for states that move faster than
    `speed_limit`, so one that would blow up only grows large, and the more so the sooner it escapes.
    """

    def __init__(self, problem: ControlProblem) -> None:
        graph = Graph()
        y, u = graph.state(len(problem.states) + 1), graph.input(len(problem.controls))
        weight, discount, blur = graph.input(len(RELAXATIONS)).split(len(RELAXATIONS))
        speed_limit, switches = graph.data(1), _Switches(graph, blur[0])
        controlled, idle = (
            _defined(problem, graph, y, controls, kind=_Relaxing, switches=switches)
            for controls in (u, graph.constant(problem.idle))
        )
        slopes = controlled.joined(problem.system.slopes)
        excess = slopes / speed_limit
        running = _cost(controlled, RUNNING_COST) - (1 - weight) * _cost(idle, RUNNING_COST)
        worth = (-discount * graph.time / problem.horizon).apply("exp")
        graph.finish(concatenate([slopes / power(excess.dot(excess, 1), 0.5), worth * running]))
        GraphModule.__init__(self, graph, torch.ones(1 + len(switches.distances), dtype=torch.float64))
        self.horizon, self._total = (
            problem.horizon,
            _reading(graph, y[-1] + worth * _cost(controlled, FINAL_COST)),
        )
        self._distances = _reading(graph, concatenate([y[-1], *switches.distances]))

    def limit_speed(self, speed: float) -> None:
        self._data[0] = speed

    @torch.no_grad()
    def measure_switches(self, times: Tensor, paths: Tensor, inputs: Tensor) -> None:
        """Take each switch's range from these `paths` (times, n, ·): how far a typical one gets from it."""
        distances = self._evaluate(self._distances, times[:, None, None], paths, inputs)[..., 1:]
        ranges = distances.abs().nan_to_num(0, 0).amax(0).median(0).values
        self._data[1:] = torch.where(ranges > 0, ranges, self._data[1:])


class _Switches:
    """The inequalities that a state or a control moves. Each has its range among the graph's data."""

    def __init__(self, graph: Graph, blur: Value) -> None:
        self.graph, self.blur = graph, blur
        self.distances: list[Value] = []
        self._smoothed: dict[int, Value] = {}  # by the slot of the distance

    def smoothed(self, distance: Value) -> Value:
        """In place of distance > 0."""
        if (slot := int(distance.slots)) not in self._smoothed:
            self.distances.append(distance)
            self._smoothed[slot] = (distance / (self.blur * self.graph.data(1)[0])).apply("sigmoid")
        return self._smoothed[slot]


class _Emptying(SystemLowering):
    """A state such as a tank's level reaches zero in a finite time, and any solver then passes that by its tolerance."""

    def __call__(self, node: ast.expr) -> Value:
        match node:
            case ast.Call(func=ast.Name(id="sqrt"), args=[base]):
                return UNARY["sqrt"](self._emptied(base))
            case ast.BinOp(left=base, op=ast.Pow(), right=exponent) if (literal_of(exponent) or 0) % 1:
                return power(self._emptied(base), literal_of(exponent) or 0)
        return super().__call__(node)

    def _emptied(self, node: ast.expr) -> Value:
        value = self(node)
        return (value > -OVERSHOOT).where(clamp(value, 0), value)


class _Relaxing(SystemLowering):
    """A truth value lies between 0 and 1, and a choice blends its two sides."""

    def __init__(self, *arguments: Any, switches: _Switches) -> None:
        super().__init__(*arguments)
        self.switches = switches

    def __call__(self, node: ast.expr) -> Value:
        match node:
            case ast.IfExp(test=test, body=chosen, orelse=otherwise):
                truth, first, second = self._truth(test), self(chosen), self(otherwise)
                return (truth > 0).where(truth * first, 0) + (truth < 1).where((1 - truth) * second, 0)
            case ast.UnaryOp(op=ast.Not(), operand=operand):
                return 1 - self._truth(operand)
            case ast.BoolOp(op=ast.And(), values=operands):
                return reduce(operator.mul, map(self._truth, operands))
            case ast.BoolOp(values=operands):
                return 1 - reduce(operator.mul, (1 - self._truth(operand) for operand in operands))
            case ast.Call(func=ast.Name(id=name), args=[argument]) if name in DOMAINS:
                return UNARY[name](clamp(self(argument), *DOMAINS[name]))
            case ast.BinOp(left=base, op=ast.Pow(), right=exponent) if (literal_of(exponent) or 0) % 1:
                return power(clamp(self(base), DOMAINS["log"][0]), literal_of(exponent) or 0)
        return super().__call__(node)

    def compare(self, kind: type, left: Value, right: Value) -> Value:
        distance = left - right if kind in (ast.Gt, ast.GtE) else right - left
        moves = any(node.op in ("state", "input") for node in self.graph.needed_for([distance.slots]))
        return (
            self.switches.smoothed(distance)
            if moves and kind in ORDERINGS
            else super().compare(kind, left, right)
        )

    def _truth(self, node: ast.expr) -> Value:
        """A name may stand for a comparison, so a number between 0 and 1 is taken as it is."""
        return clamp(self(node).apply("abs"), high=1)


def _defined(problem: ControlProblem, graph: Graph, y: Value, u: Value, **options: Any) -> SystemLowering:
    values = {name: y[index] for index, name in enumerate(problem.states)}
    values |= {name: u[index] for index, name in enumerate(problem.controls)}
    lowering = problem.lowering(graph, values, **options)
    problem.define(lowering, [*problem.system.slopes, RUNNING_COST, FINAL_COST])
    return lowering


def _cost(lowering: SystemLowering, name: str) -> Value:
    return lowering.values.get(name, lowering.graph.constant(0.0))


def _reading(graph: Graph, value: Value) -> Interpreter:
    return Interpreter(graph.extended().finish(value))
