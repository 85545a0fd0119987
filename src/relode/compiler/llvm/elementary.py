"""The graph's operations on vectors, without branches, to within a few units in the last place."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from relode.compiler.llvm.ir import Vector

# ln 2 and π in parts whose leading ones have so few bits that small multiples of them are exact.
LN2 = (355 / 512, -2.1219444005469057e-4)
PI = (201 / 64, 2029 / 2**21, math.pi - 201 / 64 - 2029 / 2**21 + math.sin(math.pi))
LARGEST_REDUCED_ANGLE = 8192.0
# Taylor series, the lowest power first, of as many terms as float64 needs. Float32 takes the first half and two.
EXPONENTIAL = tuple(1 / math.factorial(k + 1) for k in range(13))
SINE = tuple((-1) ** k / math.factorial(2 * k + 1) for k in range(11))
ARTANH = tuple(1 / (2 * k + 1) for k in range(17))
ERF = tuple(2 / math.sqrt(math.pi) * (-1) ** k / math.factorial(k) / (2 * k + 1) for k in range(13))
# erf has its series below the first of these, and is 1 in float64 above the second.
ERF_RANGE = (0.5, 6.0)


def _polynomial(coefficients: Sequence[float], x: Vector) -> Vector:
    value = x.like(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        value = value * x + coefficient
    return value


def _series(coefficients: Sequence[float], x: Vector) -> Vector:
    return _polynomial(
        coefficients if x.function.bits == 64 else coefficients[: len(coefficients) // 2 + 2], x
    )


def _within(x: Vector, low: float, high: float) -> Vector:
    x = (x < low).where(low, x)
    return (x > high).where(high, x)


def _format(x: Vector) -> tuple[int, int]:
    """The bits of the mantissa, and the exponent's bias."""
    return (52, 1023) if x.function.bits == 64 else (23, 127)


def _power_of_two(k: Vector) -> Vector:
    """2ᵏ for a whole k in the range of normal numbers, by shifting k into the exponent's bits."""
    mantissa, bias = _format(k)
    return (k + float(2**mantissa + bias)).on_bits("shl", mantissa)


def _reduced(x: Vector) -> tuple[Vector, Vector]:
    """The whole k and the small r with x = k·ln 2 + r."""
    k = (x * (1 / math.log(2))).intrinsic("rint")
    return k, x - k * LN2[0] - k * LN2[1]


def _exp(x: Vector) -> Vector:
    """The power of two comes in two factors, so that the result underflows and overflows as it should."""
    reach = 1.2 * math.log(2) * _format(x)[1]
    k, r = _reduced(_within(x, -reach, reach))
    half = (k * 0.5).intrinsic("floor")
    return (_series(EXPONENTIAL, r) * r + 1) * _power_of_two(half) * _power_of_two(k - half)


def _expm1(x: Vector) -> Vector:
    k, r = _reduced(_within(x, -40.0, math.log(2) * (_format(x)[1] + 1.4)))
    half = _power_of_two(k - 1)
    return (half * (_series(EXPONENTIAL, r) * r) + (half - 0.5)) * 2


def _tanh(x: Vector) -> Vector:
    """(e²ˣ − 1)/(e²ˣ + 1) by the (6, 6) Padé approximant of eʳ, arranged so that nothing cancels near zero."""
    x = _within(x, -20.0, 20.0)
    k, r = _reduced(x + x)
    scale, square = _power_of_two(k), r * r
    even = _polynomial((1, 5 / 44, 1 / 792, 1 / 665280), square)
    odd = _polynomial((1 / 2, 1 / 66, 1 / 15840), square) * r
    below, above = scale - 1, scale + 1
    return (below * even + above * odd) / (above * even + below * odd)


def _softplus(x: Vector) -> Vector:
    """max(x, 0) + log(1 + e) with e = exp(−|x|), and log(1 + e) = 2 artanh(e/(2 + e))."""
    e = _exp(-x.intrinsic("fabs"))
    s = e / (e + 2)
    return (x < 0).where(0, x) + 2 * s * _series(ARTANH, s * s)


def _log(x: Vector) -> Vector:
    """x = 2ᵏ·m with m near 1, and log m = 2 artanh((m − 1)/(m + 1))."""
    mantissa, bias = _format(x)
    is_tiny = x < 2.0 ** (1 - bias)
    normal = is_tiny.where(x * 2.0**mantissa, x)
    whole = (bias + mantissa) << mantissa  # the bits of 2 to the power of `mantissa`
    k = normal.on_bits("lshr", mantissa).on_bits("or", whole) - float(2**mantissa + bias)
    m = normal.on_bits("and", 2**mantissa - 1).on_bits("or", bias << mantissa)
    is_high = m > math.sqrt(2)
    k, m = is_high.where(k + 1, k) - is_tiny.where(mantissa, 0), is_high.where(m * 0.5, m)
    s = (m - 1) / (m + 1)
    value = k * LN2[0] + (k * LN2[1] + 2 * s * _series(ARTANH[:11], s * s))
    value = (x < math.inf).where(value, x)
    return (x > 0).where(value, x.compare("oeq", 0).where(-math.inf, math.nan))


def _log1p(x: Vector) -> Vector:
    """The logarithm of the rounded sum, corrected to first order for the rounding."""
    rounded = x + 1
    correction = (x - (rounded - 1)) / rounded
    return _log(rounded) + correction.compare("ord", 0).where(correction, 0)


def _pow(a: Vector, b: Vector) -> Vector:
    size, half = _exp(b * _log(a.intrinsic("fabs"))), b * 0.5
    signed = half.compare("oeq", half.intrinsic("rint")).where(size, -size)
    value = (a < 0).where(b.compare("oeq", b.intrinsic("rint")).where(signed, math.nan), size)
    return b.compare("oeq", 0).where(1, a.compare("oeq", 1).where(1, value))


def _wave(x: Vector, name: str, phase: float) -> Vector:
    """sin(x + phase·π). The C library takes angles too large to reduce here."""
    function, k = x.function, (x * (1 / math.pi) + phase).intrinsic("rint")
    turns = k - phase
    r = x - turns * PI[0] - turns * PI[1] - turns * PI[2]
    parity = k - 2 * (k * 0.5).intrinsic("rint")
    result = function.variable(x.width)
    function.store((1 - 2 * parity * parity) * r * _series(SINE, r * r), result)
    with (is_large := x.intrinsic("fabs") > LARGEST_REDUCED_ANGLE).if_any():
        function.store(is_large.where(function.library(name, x), function.load(result, x.width)), result)
    return function.load(result, x.width)


@cache
def _erfc_fit() -> tuple[list[Any], float, float]:
    """exp(x²)·erfc(x) on ERF_RANGE, as a polynomial in offset + scale/(x + 2)."""
    scaled = np.vectorize(lambda w: math.exp((1 / w - 2) ** 2) * math.erfc(1 / w - 2))
    fit = Chebyshev.interpolate(scaled, 19, [1 / (x + 2) for x in reversed(ERF_RANGE)])
    offset, scale = fit.mapparms()
    return Chebyshev(fit.coef).convert(kind=Polynomial).coef.tolist(), offset, scale


def _erf(x: Vector) -> Vector:
    size, (coefficients, offset, scale) = x.intrinsic("fabs"), _erfc_fit()
    far = _within(size, *ERF_RANGE)
    value = 1 - _exp(-far * far) * _polynomial(coefficients, scale / (far + 2) + offset)
    return (size < ERF_RANGE[0]).where(x * _series(ERF, x * x), (x < 0).where(-value, value))


def _intrinsic(name: str) -> Callable[[Vector], Vector]:
    return lambda x: x.intrinsic(name)


def _test(condition: str) -> Callable[[Vector, Vector], Vector]:
    return lambda a, b: a.compare(condition, b).where(1, 0)


CODE: dict[str, Callable[..., Vector]] = {
    "copy": lambda x: x,
    "detach": lambda x: x,
    "add": operator.add,
    "sub": operator.sub,
    "neg": operator.neg,
    "mul": operator.mul,
    "div": operator.truediv,
    "fmod": lambda a, b: a.function.library("fmod", a, b),
    "less": _test("olt"),
    "at_most": _test("ole"),
    "equal": _test("oeq"),
    "where": lambda c, a, b: c.compare("une", 0).where(a, b),
    "floor": _intrinsic("floor"),
    "trunc": _intrinsic("trunc"),
    "round": _intrinsic("rint"),
    "abs": _intrinsic("fabs"),
    "sqrt": _intrinsic("sqrt"),
    "pow": _pow,
    "exp": _exp,
    "expm1": _expm1,
    "log": _log,
    "log1p": _log1p,
    "sin": lambda x: _wave(x, "sin", 0.0),
    "cos": lambda x: _wave(x, "cos", 0.5),
    "atan": lambda x: x.function.library("atan", x),
    "atan2": lambda a, b: a.function.library("atan2", a, b),
    "erf": _erf,
    "tanh": _tanh,
    "sigmoid": lambda x: 1 / (1 + _exp(-x)),
    "softplus": _softplus,
    "relu": lambda x: (x < 0).where(0, x),
    "elu": lambda x: (x > 0).where(x, _expm1(x)),
}
