"""The activations on vectors, without branches or calls, to within a few units in the last place."""

import math

from relode.ode.fused.compiling import inlined, part
from relode.ode.fused.simd import (
    Vector,
    Vectors,
    lane_count,
    nearest_integer,
    power_of_two,
    scalars,
    where_less,
)

TANH, RELU, SOFTPLUS, SIN = range(4)

# ln 2 and π in parts whose leading ones have so few bits that small multiples of them are exact.
LN2 = (355 / 512, -2.1219444005469057e-4)
PI = (201 / 64, 2029 / 2**21, math.pi - 201 / 64 - 2029 / 2**21 + math.sin(math.pi))
LARGEST_REDUCED_ANGLE = 8192.0
SINE = tuple((-1) ** k / math.factorial(2 * k + 1) for k in reversed(range(11)))
COSINE = tuple((-1) ** k / math.factorial(2 * k) for k in reversed(range(12)))
ARTANH = tuple(1 / (2 * k + 1) for k in reversed(range(17)))


@inlined
def _polynomial(coefficients: tuple[float, ...], x: Vector) -> Vector:
    value = x * coefficients[0] + coefficients[1]
    for k in range(2, len(coefficients)):
        value = value * x + coefficients[k]
    return value


@inlined
def _exponential(x: Vector) -> tuple[Vector, Vector, Vector]:
    """eˣ = scale·(even + odd)/(even − odd): a power of two times the (6, 6) Padé approximant of the rest."""
    k = nearest_integer(x * (1 / math.log(2)))
    r = x - k * LN2[0] - k * LN2[1]
    square = r * r
    even = ((square * (1 / 665280) + 1 / 792) * square + 5 / 44) * square + 1
    odd = ((square * (1 / 15840) + 1 / 66) * square + 1 / 2) * r
    return power_of_two(k), even, odd


@inlined
def _tanh(x: Vector) -> Vector:
    """(e²ˣ − 1)/(e²ˣ + 1), arranged so that nothing cancels near zero."""
    x = where_less(x, -20.0, -20.0, where_less(20.0, x, 20.0, x))
    scale, even, odd = _exponential(x + x)
    return ((scale - 1) * even + (scale + 1) * odd) / ((scale + 1) * even + (scale - 1) * odd)


@inlined
def _softplus(x: Vector) -> tuple[Vector, Vector]:
    """max(x, 0) + log(1 + e) with e = exp(−|x|) and log(1 + e) = 2 artanh(e/(2 + e)); and the slope."""
    negative = where_less(x, 0.0, x, 0.0 - x)
    scale, even, odd = _exponential(where_less(negative, -80.0, -80.0, negative))
    e = where_less(negative, -80.0, 0.0, scale * (even + odd) / (even - odd))
    s = e / (e + 2)
    return where_less(x, 0.0, 0.0, x) + 2 * s * _polynomial(ARTANH, s * s), where_less(x, 0.0, e, 1.0) / (
        e + 1
    )


@part
def _sine(values: Vectors, slopes: Vectors, count: int) -> None:
    for i in range(count):
        x = values[i]
        slopes[i] = where_less(LARGEST_REDUCED_ANGLE**2, x * x, 1.0, 0.0)
        angle, slope, large = scalars(values + i), scalars(slopes + i), False
        for lane in range(lane_count(values)):
            large |= slope[lane] != 0
        if large:
            for lane in range(lane_count(values)):
                angle[lane], slope[lane] = math.sin(angle[lane]), math.cos(angle[lane])
            continue
        k = nearest_integer(x * (1 / math.pi))
        r = x - k * PI[0] - k * PI[1] - k * PI[2]
        parity = k - 2 * nearest_integer(k * 0.5)
        sign = 1 - 2 * parity * parity
        values[i], slopes[i] = sign * r * _polynomial(SINE, r * r), sign * _polynomial(COSINE, r * r)


@part
def activate(kind: int, values: Vectors, count: int) -> None:
    """Apply σ in place. Where σ′ cannot be had from σ, it is kept in the next `count` vectors."""
    if kind == TANH:
        for i in range(count):
            values[i] = _tanh(values[i])
    elif kind == RELU:
        for i in range(count):
            values[i] = where_less(values[i], 0.0, 0.0, values[i])
    elif kind == SOFTPLUS:
        for i in range(count):
            values[i], values[count + i] = _softplus(values[i])
    else:
        _sine(values, values + count, count)


@inlined
def scale_by_slope(kind: int, values: Vectors, count: int, factors: Vectors) -> None:
    """factors *= σ′, from what `activate` left in `values`."""
    for i in range(count):
        if kind == TANH:
            factors[i] *= 1 - values[i] * values[i]
        elif kind == RELU:
            factors[i] = where_less(0.0, values[i], factors[i], 0.0)
        else:
            factors[i] *= values[count + i]
