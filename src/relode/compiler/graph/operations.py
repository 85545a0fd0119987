"""The elementwise operations. A new one is a row here, and one in `llvm/elementary.py`."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from relode.compiler.graph.graph import Graph, Value

Rule = Callable[..., Value]


class Operation(NamedTuple):
    """`rules` has for each operand `rule(d, result, *operands)` = d·∂result/∂operand, or None if that is zero.

    One rule serves both modes: d is the operand's tangent, or the result's cotangent. At kinks the rules choose as
    PyTorch does. `cost` is about the time that the operation takes, in multiplications.
    """

    eager: Callable[..., Tensor]
    rules: tuple[Rule | None, ...]
    cost: int = 1


def _same(d: Value, *_: Value) -> Value:
    return d


def _test(compare: Callable[[Tensor, Tensor], Tensor]) -> Operation:
    return Operation(lambda a, b: compare(a, b).to(a.dtype), (None, None))


def _by_base(d: Value, result: Value, a: Value, b: Value) -> Value:
    return b.apply("equal", 0).where(0, d * b * a.apply("pow", b - 1))


def _by_exponent(d: Value, result: Value, a: Value, b: Value) -> Value:
    return (a.apply("equal", 0) * (b >= 0)).where(0, d * result * a.apply("log"))


def _radius_squared(a: Value, b: Value) -> Value:
    """But 1 at the origin, where an angle then has the gradient zero."""
    square = a * a + b * b
    return square.apply("equal", 0).where(1, square)


OPERATIONS = {
    "copy": Operation(lambda x: x, (_same,)),
    "detach": Operation(Tensor.detach, (None,)),
    "add": Operation(torch.add, (_same, _same)),
    "sub": Operation(torch.sub, (_same, lambda d, *_: -d)),
    "neg": Operation(torch.neg, (lambda d, *_: -d,)),
    "mul": Operation(torch.mul, (lambda d, r, a, b: d * b, lambda d, r, a, b: d * a)),
    "div": Operation(torch.div, (lambda d, r, a, b: d / b, lambda d, r, a, b: -d * (r / b)), 4),
    "fmod": Operation(torch.fmod, (_same, lambda d, r, a, b: -d * (a / b).apply("trunc")), 200),
    "less": _test(torch.lt),
    "at_most": _test(torch.le),
    "equal": _test(torch.eq),
    "where": Operation(
        lambda c, a, b: torch.where(c != 0, a, b),
        (None, lambda d, r, c, a, b: c.where(d, 0), lambda d, r, c, a, b: c.where(0, d)),
    ),
    "floor": Operation(torch.floor, (None,)),
    "trunc": Operation(torch.trunc, (None,)),
    "round": Operation(torch.round, (None,)),
    "abs": Operation(torch.abs, (lambda d, r, x: d * ((x > 0) - (x < 0)),)),
    "sqrt": Operation(torch.sqrt, (lambda d, r, x: d / (r + r),), 6),
    "pow": Operation(torch.pow, (_by_base, _by_exponent), 60),
    "exp": Operation(torch.exp, (lambda d, r, x: d * r,), 20),
    "expm1": Operation(torch.expm1, (lambda d, r, x: d * x.apply("exp"),), 20),
    "log": Operation(torch.log, (lambda d, r, x: d / x,), 30),
    "log1p": Operation(torch.log1p, (lambda d, r, x: d / (x + 1),), 35),
    "sin": Operation(torch.sin, (lambda d, r, x: d * x.apply("cos"),), 20),
    "cos": Operation(torch.cos, (lambda d, r, x: -d * x.apply("sin"),), 20),
    "atan": Operation(torch.atan, (lambda d, r, x: d / (x * x + 1),), 200),
    "atan2": Operation(
        torch.atan2,
        (lambda d, r, a, b: d * b / _radius_squared(a, b), lambda d, r, a, b: -d * a / _radius_squared(a, b)),
        200,
    ),
    "erf": Operation(torch.erf, (lambda d, r, x: d * (-x * x).apply("exp") * (2 / math.sqrt(math.pi)),), 50),
    "tanh": Operation(torch.tanh, (lambda d, r, x: d * (1 - r * r),), 20),
    "sigmoid": Operation(torch.sigmoid, (lambda d, r, x: d * r * (1 - r),), 25),
    "softplus": Operation(
        lambda x: functional.softplus(x, threshold=40), (lambda d, r, x: d * x.apply("sigmoid"),), 45
    ),
    "relu": Operation(torch.relu, (lambda d, r, x: (r <= 0).where(0, d),)),
    "elu": Operation(functional.elu, (lambda d, r, x: (r > 0).where(d, d * (r + 1)),), 20),
}


@lru_cache(maxsize=256)
def cost_of(graph: Graph) -> tuple[int, int]:
    """For one evaluation of one sample: the multiplications in dot products, and about the time of all."""
    nodes = [node for node in graph.needed_for([graph.slope]) if node.operands]
    products = sum(node.operands[0].size for node in nodes if node.op == "dot")
    return products, products + sum(
        node.size * OPERATIONS[node.op].cost for node in nodes if node.op != "dot"
    )
