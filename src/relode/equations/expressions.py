"""Which expressions there are, and each as nodes of a graph."""

import ast
import math
import operator
from collections.abc import Callable, Iterator, Mapping
from functools import partial, reduce
from typing import NamedTuple

import numpy as np
import torch

from relode.compiler.graph.functions import maximum, minimum, power
from relode.compiler.graph.graph import Graph, Value
from relode.compiler.graph.interpreter import Interpreter
from relode.equations.spelling import Statement
from relode.errors import suggest
from relode.naming import setting

ARITHMETIC = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}
ORDERINGS = {ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge}
PI, TIME = ("pi", "π"), "t"


def _root(x: Value, exponent: Value | float) -> Value:
    """The slope of a root is infinite at zero, where many states start. It is taken as zero there."""
    if not isinstance(exponent, Value) and not 0 < exponent < 1:
        return power(x, exponent)
    at_zero = x.apply("equal", 0) * (exponent > 0) * (exponent < 1)
    return at_zero.where(0, power(at_zero.where(1, x), exponent))


UNARY: dict[str, Callable[[Value], Value]] = {
    **{name: partial(Value.apply, op=name) for name in ("exp", "log", "sin", "cos", "tanh", "abs")},
    "log10": lambda x: x.apply("log") / math.log(10),
    "sqrt": lambda x: _root(x, 0.5),
    "tan": lambda x: x.apply("sin") / x.apply("cos"),
}
FUNCTIONS = (*UNARY, "sign", "min", "max", "net")


class Expression(NamedTuple):
    tree: ast.expr
    statement: Statement

    @property
    def names(self) -> list[str]:
        """In the order of reading, without those of functions."""
        called = {id(call.func) for call in self.calls()}
        found = [x for x in ast.walk(self.tree) if isinstance(x, ast.Name) and id(x) not in called]
        return list(dict.fromkeys(x.id for x in sorted(found, key=lambda x: x.col_offset)))

    def calls(self, function: str | None = None) -> Iterator[ast.Call]:
        calls = [node for node in ast.walk(self.tree) if isinstance(node, ast.Call)]
        for call in sorted(calls, key=lambda call: call.col_offset):
            if function in (None, getattr(call.func, "id", None)):
                yield call

    def is_proportional_to(self, name: str) -> bool:
        def reads(node: ast.expr) -> bool:
            return name in self._replace(tree=node).names

        def is_multiple(node: ast.expr) -> bool:
            match node:
                case ast.UnaryOp(op=ast.USub() | ast.UAdd(), operand=operand):
                    return is_multiple(operand)
                case ast.BinOp(left=left, op=ast.Mult() | ast.Div(), right=right) if not reads(right):
                    return is_multiple(left)
                case ast.BinOp(left=left, op=ast.Mult(), right=right) if not reads(left):
                    return is_multiple(right)
            return isinstance(node, ast.Name) and node.id == name

        return is_multiple(self.tree)

    @property
    def factors(self) -> list[str]:
        """The names that are terms of its sum, or factors of such terms, also under a root."""

        def within(node: ast.expr) -> list[str]:
            match node:
                case ast.BinOp(left=left, op=ast.Add() | ast.Mult() | ast.Div(), right=right):
                    return within(left) + within(right)
                case ast.Call(func=ast.Name(id="sqrt"), args=[argument]):
                    return within(argument)
                case ast.IfExp(body=body, orelse=other):
                    return within(body) + within(other)
            return [node.id] if isinstance(node, ast.Name) else []

        return within(self.tree)

    def check(self) -> "Expression":
        error = self.statement.error
        for node in ast.walk(self.tree):
            if isinstance(node, ast.Tuple):
                raise error("a comma separates only a function's arguments. Write decimals with a point.")
            if isinstance(node, ast.Starred | ast.keyword):
                raise error("an operand is missing before *.")
        for call in self.calls():
            name, count = getattr(call.func, "id", ""), len(call.args)
            if name not in FUNCTIONS:
                if _is_at_a_shifted_time(call):
                    raise error(
                        f"{name}(…) of the time reads as a delay, which equations cannot have. For an input, write "
                        f"{name} "
                        f"alone, and give its dead time as {setting('data.delay')}. For a state, use a chain of lags. "
                        f"Or, to multiply, write {name} * (…)."
                    )
                hint = f"To multiply, write {name} * (…). {suggest(name, FUNCTIONS)}"
                raise error(f"'{name}' is no function. {'Write log.' if name == 'ln' else hint}")
            least, wanted = {
                "net": (1, "one or more"),
                "min": (2, "two or more"),
                "max": (2, "two or more"),
            }.get(name, (0, "one"))
            if count < least or (not least and count != 1):
                raise error(f"{name} takes {wanted} argument{'s' * bool(least)}, not {count}.")
        return self


def _is_at_a_shifted_time(call: ast.Call) -> bool:
    """As in u(t) and u(t - d)."""
    first = call.args[0] if len(call.args) == 1 else None
    while isinstance(first, ast.BinOp) and isinstance(first.op, ast.Add | ast.Sub):
        first = first.left
    return isinstance(first, ast.Name) and first.id == TIME


class Lowering:
    """Adds expressions to a graph, in which `values` are the names' nodes."""

    def __init__(self, graph: Graph, values: Mapping[str, Value]) -> None:
        self.graph, self.values = graph, {name: graph.constant(math.pi) for name in PI} | dict(values)

    def __call__(self, node: ast.expr) -> Value:
        match node:
            case ast.Constant(value=number):
                return self.graph.constant(number)
            case ast.Name(id=name):
                return self.values[name]
            case ast.UnaryOp(op=ast.Not(), operand=operand):
                return self(operand).apply("equal", 0)
            case ast.UnaryOp(op=sign, operand=operand):
                return -self(operand) if isinstance(sign, ast.USub) else self(operand)
            case ast.BinOp(left=base, op=ast.Pow(), right=exponent):
                literal = literal_of(exponent)
                return _root(self(base), self(exponent) if literal is None else literal)
            case ast.BinOp(left=left, op=kind, right=right):
                return ARITHMETIC[type(kind)](self(left), self(right))
            case ast.IfExp(test=test, body=chosen, orelse=otherwise):
                return self(test).where(self(chosen), self(otherwise))
            case ast.BoolOp(op=kind, values=operands):
                truths = [self(operand).where(1, 0) for operand in operands]
                return reduce(operator.mul if isinstance(kind, ast.And) else maximum, truths)
            case ast.Compare(left=left, ops=kinds, comparators=others):
                sides = [self(side) for side in (left, *others)]
                return reduce(operator.mul, map(self.compare, map(type, kinds), sides, sides[1:]))
        assert isinstance(node, ast.Call) and isinstance(node.func, ast.Name)
        name, arguments = node.func.id, [self(argument) for argument in node.args]
        if name == "net":
            return self.network(node, arguments)
        if name == "sign":
            zero = self.graph.constant(0.0)
            return self.compare(ast.Gt, arguments[0], zero) - self.compare(ast.Lt, arguments[0], zero)
        if name in UNARY:
            return UNARY[name](arguments[0])
        return reduce(minimum if name == "min" else maximum, arguments)

    def network(self, call: ast.Call, arguments: list[Value]) -> Value:
        raise NotImplementedError

    def switch(self, holds: Value, distance: Value) -> Value:
        """An inequality, which changes where `distance` passes zero."""
        return holds

    def compare(self, kind: type, left: Value, right: Value) -> Value:
        if kind in ORDERINGS:
            return self.switch(ORDERINGS[kind](left, right), left - right)
        return left.apply("equal", right) if kind is ast.Eq else 1 - left.apply("equal", right)


def literal_of(node: ast.expr) -> float | None:
    match node:
        case ast.Constant(value=float(number)):
            return number
        case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=float(number))):
            return -number
    return None


def evaluate(
    expression: Expression,
    columns: Mapping[str, np.ndarray],
    definitions: Mapping[str, Expression] | None = None,
) -> np.ndarray:
    """Its value in each row of the `columns`, or its one value if there are none. `definitions` come in order."""
    graph = Graph()
    row = graph.state(len(columns))
    lowering = Lowering(graph, {name: row[index] for index, name in enumerate(columns)})
    for name, definition in (definitions or {}).items():
        lowering.values[name] = lowering(definition.tree)
    graph.finish(lowering(expression.tree))
    rows = torch.tensor(np.column_stack([*columns.values()] or [np.zeros(1)]), dtype=torch.float64)
    return Interpreter(graph)({"state": rows, "time": rows[:1, :1]})[:, 0].numpy().copy()
