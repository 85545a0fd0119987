"""The rules for functions that compute entry by entry."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from relode.compiler.graph import functions
from relode.compiler.graph.graph import Value
from relode.compiler.tracing.flow import Unrecordable
from relode.compiler.tracing.operands import Context, Operand
from relode.compiler.tracing.rules.table import rule
from relode.compiler.tracing.trace import NumberRef


def _elementwise(compute: Callable[..., Value], c: Context, *operands: Any, other: Any = None) -> Any:
    return c.each(compute, *operands, *([] if other is None else [other]))


def _op(name: str) -> Callable[[Value], Value]:
    return lambda x: x.apply(name)


def _truth(x: Value) -> Value:
    return x.where(1, 0)


def _is_one(number: float) -> bool:
    return number == 1


def _hardsigmoid(x: Value) -> Value:
    return (x <= -3).where(0, (x >= 3).where(1, x / 6 + 0.5))


FORMULAS: dict[str, Callable[..., Value]] = {
    **{name: _op(name) for name in ("exp", "expm1", "log", "log1p", "sqrt", "sin", "cos", "tanh", "erf")},
    **{name: _op(name) for name in ("floor", "round", "trunc", "relu")},
    "abs absolute __abs__": _op("abs"),
    "neg negative __neg__": _op("neg"),
    "sigmoid expit": _op("sigmoid"),
    "atan arctan": _op("atan"),
    "atan2 arctan2": lambda a, b: a.apply("atan2", b),
    "ceil": lambda x: -(-x).apply("floor"),
    "frac": lambda x: x - x.apply("trunc"),
    "sign sgn": functions.sign,
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / x.apply("sqrt"),
    "log2": lambda x: x.apply("log") / math.log(2),
    "log10": lambda x: x.apply("log") / math.log(10),
    "tan": lambda x: x.apply("sin") / x.apply("cos"),
    "sinh": lambda x: (x.apply("expm1") - (-x).apply("expm1")) * 0.5,
    "cosh": lambda x: (x.apply("exp") + (-x).apply("exp")) * 0.5,
    "silu": lambda x: x * x.apply("sigmoid"),
    "mish": lambda x: x * x.apply("softplus").apply("tanh"),
    "selu": lambda x: 1.0507009873554805 * (x > 0).where(x, 1.6732632423543772 * x.apply("elu")),
    "softsign": lambda x: x / (x.apply("abs") + 1),
    "tanhshrink": lambda x: x - x.apply("tanh"),
    "logsigmoid log_sigmoid": lambda x: -(-x).apply("softplus"),
    "relu6": lambda x: (x <= 0).where(0, (x >= 6).where(6, x)),
    "hardsigmoid": _hardsigmoid,
    "__rsub__": lambda a, b: b - a,
    "__rtruediv__ __rdiv__": lambda a, b: b / a,
    "__rpow__": lambda a, b: functions.power(b, a),
    "fmod": lambda a, b: a.apply("fmod", b),
    "remainder __mod__": functions.remainder,
    "floor_divide __floordiv__": functions.floor_divide,
    "heaviside": lambda a, b: a.apply("equal", 0).where(b, a > 0).apply("detach"),
    "lerp": lambda a, b, weight: a + weight * (b - a),
}
PREDICATES: dict[str, Callable[..., Value]] = {
    "mul multiply __mul__ __rmul__": operator.mul,
    "maximum": functions.maximum,
    "minimum": functions.minimum,
    "lt less __lt__": operator.lt,
    "gt greater __gt__": operator.gt,
    "le less_equal __le__": operator.le,
    "ge greater_equal __ge__": operator.ge,
    "eq __eq__": lambda a, b: a.apply("equal", b),
    "ne not_equal __ne__": lambda a, b: 1 - a.apply("equal", b),
    "logical_and": lambda a, b: a.where(_truth(b), 0),
    "logical_or": lambda a, b: a.where(1, _truth(b)),
    "logical_not": lambda a: a.where(0, 1),
    "isnan": lambda a: 1 - a.apply("equal", a),
    "isfinite": lambda a: a.apply("abs") < math.inf,
    "masked_fill": lambda x, mask, value: mask.where(value, x),
}
BITWISE = {
    "bitwise_and __and__ __rand__": PREDICATES["logical_and"],
    "bitwise_or __or__ __ror__": PREDICATES["logical_or"],
    "bitwise_not __invert__": PREDICATES["logical_not"],
}


def _bitwise(compute: Callable[..., Value], c: Context, *operands: Any) -> Any:
    if not all(
        x.real.dtype == torch.bool if isinstance(x, Operand) else isinstance(x, bool) for x in operands
    ):
        raise Unrecordable("works on the bits of integers")
    return c.each(compute, *operands)


for _table, _lower in ((FORMULAS, _elementwise), (PREDICATES, _elementwise), (BITWISE, _bitwise)):
    for _names, _compute in _table.items():
        rule(_names, _table is not FORMULAS)(partial(_lower, _compute))


@rule("add __add__ __radd__")
def _add(c: Context, a: Any, other: Any, *, alpha: float = 1) -> Any:
    return c.each(operator.add, a, other if alpha == 1 else c.each(operator.mul, other, alpha))


@rule("sub subtract __sub__")
def _sub(c: Context, a: Any, other: Any, *, alpha: float = 1) -> Any:
    return c.each(operator.sub, a, other if alpha == 1 else c.each(operator.mul, other, alpha))


@rule("div divide true_divide __truediv__ __div__")
def _div(c: Context, a: Any, other: Any, *, rounding_mode: str | None = None) -> Any:
    ways = {
        None: operator.truediv,
        "floor": functions.floor_divide,
        "trunc": lambda a, b: (a / b).apply("trunc"),
    }
    return c.each(ways[rounding_mode], a, other)


@rule("addcmul")
def _addcmul(c: Context, start: Any, a: Any, b: Any, *, value: float = 1) -> Any:
    return _add(c, start, c.each(operator.mul, a, b), alpha=value)


def _is_multiplied(exponent: float) -> bool:
    """Whether a power is quicker, and more exact, without the logarithm."""
    return exponent == 0.5 or (exponent % 1 == 0 and abs(exponent) <= functions.MOST_MULTIPLIED_POWER)


@rule("pow __pow__")
def _pow(c: Context, base: Any, exponent: Any) -> Any:
    if isinstance(exponent, NumberRef) and c.ask(exponent, _is_multiplied):
        return c.each(partial(functions.power, exponent=c.ask(exponent)), base)
    return c.each(functions.power, base, exponent)


@rule("clamp clip")
def _clamp(c: Context, x: Any, min: Any = None, max: Any = None) -> Any:
    x = x if min is None else c.each(functions.clamp, x, min)
    return x if max is None else c.each(lambda x, high: functions.clamp(x, None, high), x, max)


rule("clamp_min")(lambda c, x, min: _clamp(c, x, min))
rule("clamp_max")(lambda c, x, max: _clamp(c, x, None, max))
rule("where", True, (torch,))(lambda c, condition, input, other: c.each(Value.where, condition, input, other))
rule("where", True, (Tensor,))(lambda c, x, condition, other: c.each(Value.where, condition, x, other))


@rule("hardtanh")
def _hardtanh(c: Context, x: Any, min_val: float = -1.0, max_val: float = 1.0) -> Any:
    return c.each(lambda x, low, high: (x <= low).where(low, (x >= high).where(high, x)), x, min_val, max_val)


@rule("leaky_relu")
def _leaky_relu(c: Context, x: Any, negative_slope: Any = 0.01) -> Any:
    return c.each(lambda x, slope: (x > 0).where(x, slope * x), x, negative_slope)


@rule("prelu")
def _prelu(c: Context, x: Operand, weight: Operand) -> Any:
    slopes = c.array(weight)
    return _leaky_relu(c, x, slopes.reshape((-1, *[1] * (x.real.ndim - 2)) if slopes.size > 1 else ()))


@rule("elu")
def _elu(c: Context, x: Any, alpha: float = 1.0) -> Any:
    if c.ask(alpha, _is_one):
        return c.each(_op("elu"), x)
    return c.each(lambda x, alpha: (x > 0).where(x, alpha * x.apply("elu")), x, alpha)


@rule("celu")
def _celu(c: Context, x: Any, alpha: float = 1.0) -> Any:
    if not c.ask(alpha, lambda alpha: alpha > 0):
        return None
    return c.each(lambda x, alpha: (x > 0).where(x, alpha * (x / alpha).apply("elu")), x, alpha)


@rule("softplus")
def _softplus(c: Context, x: Any, beta: Any = 1.0, threshold: Any = 20.0) -> Any:
    def scaled(x: Value, threshold: Value, beta: Value) -> Value:
        return ((steep := x * beta) > threshold).where(x, steep.apply("softplus") / beta)

    if c.ask(beta, _is_one):
        return c.each(lambda x, threshold: (x > threshold).where(x, x.apply("softplus")), x, threshold)
    return c.each(scaled, x, threshold, beta)


@rule("gelu")
def _gelu(c: Context, x: Any, approximate: str = "none") -> Any:
    if approximate == "none":
        return c.each(lambda x: 0.5 * x * (1 + (x * math.sqrt(0.5)).apply("erf")), x)
    return c.each(
        lambda x: 0.5 * x * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)).apply("tanh")), x
    )
