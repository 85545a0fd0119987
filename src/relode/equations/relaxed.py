"""A control problem's plant, made so that any controls give a finite cost and a gradient that tells something."""

import ast
import operator
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from relode.compiler.graph.functions import clamp, power
from relode.compiler.graph.graph import Graph, Value, concatenate
from relode.compiler.graph.module import GraphModule
from relode.equations.control import FINAL_COST, RUNNING_COST, ControlProblem
from relode.equations.expressions import ORDERINGS, UNARY, literal_of
from relode.equations.lowering import SystemLowering
from relode.equations.plant import Plant, cost_in, is_moved, lowered, reading

# The last inputs: the weight of the states' part of the running cost, the rate at which later costs are discounted over
# the horizon, and the width of each switch as a share of its range.
RELAXATIONS = ("weight", "discount", "blur")
# The arguments that keep these functions finite, and their squares too.
LARGEST_EXPONENT, LEAST_POSITIVE = 200.0, 1e-100
# What it costs to leave a domain by its whole range, in typical costs. That is far more than it could gain.
DOMAIN_PRICE = 10.0
FINE_SHARPNESS = 4.0  # The price sets in over this share of the margin by which it begins inside the domain.


class _Edge(NamedTuple):
    """What is zero at a switch, or at the end of a function's domain. Its `size` and `price` are the graph's data."""

    distance: Value
    size: Value
    price: Value
    is_of_a_domain: bool


class RelaxedPlant(Plant):
    """It has the `RELAXATIONS` as further inputs.

    Its switches are sigmoids. A root or a logarithm is defined everywhere, but once a path has been seen to fail by
    leaving its domain, that has a price. Time slows down for states that pass the speed limit, so one that would blow up
    only grows large, and the more so the sooner it escapes.
    """

    def __init__(self, problem: ControlProblem) -> None:
        graph, edges = Graph(), dict[tuple[int, bool], _Edge]()
        y, u = graph.state(len(problem.states) + 1), graph.input(len(problem.controls))
        weight, discount, blur = graph.input(len(RELAXATIONS)).split(len(RELAXATIONS))
        speed_limit = graph.data(1)
        controlled, idle = (
            lowered(problem, graph, y, controls, kind=_Relaxing, edges=edges, blur=blur[0])
            for controls in (u, graph.constant(problem.idle))
        )
        slopes = controlled.joined(problem.system.slopes)
        excess = slopes / speed_limit
        worth = (-discount * graph.time / problem.horizon).apply("exp")
        running = worth * (cost_in(controlled, RUNNING_COST) - (1 - weight) * cost_in(idle, RUNNING_COST))
        graph.finish(
            concatenate(
                [slopes / power(excess.dot(excess, 1), 0.5), running + controlled.fine / problem.horizon]
            )
        )
        GraphModule.__init__(self, graph, torch.tensor([1.0, *[1.0, 0.0] * len(edges)], dtype=torch.float64))
        self.horizon, self._controls = problem.horizon, len(problem.controls)
        self._total = reading(graph, y[-1] + worth * cost_in(controlled, FINAL_COST) + controlled.fine)
        self._distances = reading(graph, concatenate([y[-1], *(edge.distance for edge in edges.values())]))
        self._is_of_a_domain, self.as_typed = [edge.is_of_a_domain for edge in edges.values()], Plant(problem)

    def limit_speed(self, speed: float) -> None:
        self._data[0] = speed

    def undefined(self, times: Tensor, paths: Tensor, inputs: Tensor) -> Tensor:
        """Where on these `paths` (times, n, ·) the problem as it was typed has no slope or no cost: (times, n)."""
        controls = inputs[..., : self._controls]
        found = self.as_typed(times[:, None, None], paths, controls).isnan().any(-1)
        found[-1] |= self.as_typed.cost(paths[-1], controls[-1]).isnan()
        return found

    @torch.no_grad()
    def measure_edges(self, times: Tensor, paths: Tensor, inputs: Tensor, typical_cost: float) -> bool:
        """From these `paths` (times, n, ·): how far a typical one gets from each edge, and which domains make them fail.

        Returns whether a further domain has got a price.
        """
        sizes, prices = self._data[1:].view(-1, 2).T
        distances = self._evaluate(self._distances, times[:, None, None], paths, inputs)[..., 1:].nan_to_num(
            0, 0, 0
        )
        is_of_a_domain = distances.new_tensor(self._is_of_a_domain, dtype=torch.bool)
        found = distances.where(is_of_a_domain, distances.abs()).amax(0).median(0).values
        sizes.copy_(found.where(found > 0, sizes))

        is_left = (
            is_of_a_domain & (distances[self.undefined(times, paths, inputs)] < 0).any(0) & (prices == 0)
        )
        prices[is_left] = DOMAIN_PRICE * typical_cost
        return bool(is_left.any())


class _Relaxing(SystemLowering):
    """A truth value lies between 0 and 1, and a choice blends its two sides. `fine` is the price of the domains left."""

    def __init__(self, *arguments: Any, edges: dict[tuple[int, bool], _Edge], blur: Value) -> None:
        super().__init__(*arguments)
        self.edges, self.blur, self.fine = edges, blur, self.graph.constant(0.0)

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
            case ast.Call(func=ast.Name(id="exp"), args=[argument]):
                return UNARY["exp"](clamp(self(argument), high=LARGEST_EXPONENT))
            case ast.Call(func=ast.Name(id="log" | "log10" | "sqrt" as name), args=[argument]):
                return UNARY[name](self._positive(argument))
            case ast.BinOp(left=base, op=ast.Pow(), right=exponent) if self._is_fraction(exponent):
                return power(self._positive(base), literal_of(exponent) or self(exponent))
        return super().__call__(node)

    def compare(self, kind: type, left: Value, right: Value) -> Value:
        distance = left - right if kind in (ast.Gt, ast.GtE) else right - left
        if kind not in ORDERINGS or not is_moved(distance):
            return super().compare(kind, left, right)
        return (distance / (self.blur * self._edge(distance, is_of_a_domain=False).size)).apply("sigmoid")

    def _positive(self, node: ast.expr) -> Value:
        """The fine begins a little inside the domain, so that the best path stays within it."""
        if is_moved(value := self(node)):
            edge = self._edge(value, is_of_a_domain=True)
            width = self.blur / FINE_SHARPNESS
            self.fine += edge.price * width * ((self.blur - value / edge.size) / width).apply("softplus")
        return clamp(value, LEAST_POSITIVE)

    def _is_fraction(self, exponent: ast.expr) -> bool:
        """Whether it is a constant that is no whole number, such as a named elasticity."""
        if any(
            node.op in ("state", "input", "time") for node in self.graph.needed_for([self(exponent).slots])
        ):
            return False
        unread = {
            kind: torch.zeros(1, len(self.graph.sources(kind))).double()
            for kind in ("state", "input", "time", "data")
        }
        return bool(reading(self.graph, self(exponent))(unread).item() % 1)

    def _edge(self, distance: Value, is_of_a_domain: bool) -> _Edge:
        if (key := (int(distance.slots), is_of_a_domain)) not in self.edges:
            data = self.graph.data(2)
            self.edges[key] = _Edge(
                distance=distance, size=data[0], price=data[1], is_of_a_domain=is_of_a_domain
            )
        return self.edges[key]

    def _truth(self, node: ast.expr) -> Value:
        """A name may stand for a comparison, so a number between 0 and 1 is taken as it is."""
        return clamp(self(node).apply("abs"), high=1)
