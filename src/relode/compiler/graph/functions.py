"""Functions that are made of the operations, with PyTorch's values and derivatives at kinks."""

import numpy as np

from relode.compiler.graph.graph import Operand, Value

# Higher whole powers go through the logarithm.
MOST_MULTIPLIED_POWER = 64


def power(x: Value, exponent: Operand) -> Value:
    if isinstance(exponent, Value):
        return x.apply("pow", exponent)
    if exponent == 0.5:
        return x.apply("sqrt")
    if abs(exponent) > MOST_MULTIPLIED_POWER or exponent % 1:
        return x.apply("pow", exponent)
    if exponent < 0:
        # In the other order, the gradient at infinity would be NaN.
        return power(1 / x, -exponent)
    if exponent < 2:
        return x if exponent else x.graph.apply("where", 1, 1, x)
    half = power(x, exponent // 2)
    return half * half * x if exponent % 2 else half * half


def sign(x: Value) -> Value:
    return (x > 0) - (x < 0)


def maximum(a: Value, b: Operand) -> Value:
    """The mean at a tie shares the gradient out, and passes a NaN on."""
    return (a < b).where(b, (a > b).where(a, a * 0.5 + b * 0.5))


def minimum(a: Value, b: Operand) -> Value:
    return (a > b).where(b, (a < b).where(a, a * 0.5 + b * 0.5))


def clamp(x: Value, low: "Operand | None" = None, high: "Operand | None" = None) -> Value:
    x = x if low is None else (x < low).where(low, x)
    return x if high is None else (x > high).where(high, x)


def remainder(a: Value, b: Value) -> Value:
    """With the sign of b."""
    rest = a.apply("fmod", b)
    return (rest * sign(b) < 0).where(rest + b, rest)


def floor_divide(a: Value, b: Value) -> Value:
    return ((a - remainder(a, b)) / b).apply("round")


def norm(x: Value) -> Value:
    """The Euclidean norm over the last axis, with the gradient zero at zero."""
    square = x.dot(x)
    vanishes = square.apply("equal", 0)
    return vanishes.where(0, vanishes.where(1, square).apply("sqrt"))


def largest(x: Value) -> Value:
    """The maximum over the last axis. Entries that tie for it share the gradient equally."""
    top = _top(x)
    gaps = x - top
    ties = gaps.apply("equal", 0)  # An infinite maximum has none.
    return top[..., 0] + ties.where(gaps, 0).sum() / clamp(ties.sum(), 1)


def _top(x: Value) -> Value:
    """The maximum as an axis of length 1, without a gradient."""
    top = x.apply("detach")
    while (count := top.shape[-1]) > 1:
        top = maximum(top[..., : (count + 1) // 2], top[..., count // 2 :])
    return top


def cumulative_sum(x: Value) -> Value:
    """Over the last axis, by doubling the reach of each entry's sum."""
    reach = 1
    while reach < x.shape[-1]:
        sums = x[..., reach:] + x[..., :-reach]
        x, reach = Value(x.graph, np.concatenate([x.slots[..., :reach], sums.slots], axis=-1)), 2 * reach
    return x


def standardised(x: Value, epsilon: Operand) -> Value:
    count = x.shape[-1]
    centred = x - (x.sum() / count)[..., None]
    return centred / (centred.dot(centred) / count + epsilon).apply("sqrt")[..., None]


def softmax(x: Value) -> Value:
    weights = (x - _top(x)).apply("exp")
    return weights / weights.sum()[..., None]


def look_up(table: Value, index: Value) -> Value:
    """table[..., index], counted from the end if negative. The other entries may be NaN."""
    count = table.shape[-1]
    place = (index < 0).where(index + count, index)
    return place[..., None].apply("equal", table.graph.constant(range(count))).where(table, 0).sum()
