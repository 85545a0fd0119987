"""Polynomials and analytic functions as nets of constant width, with a bound on the error."""

import math
from dataclasses import dataclass
from functools import cache, reduce
from numbers import Real

import numpy as np
import torch
from torch import nn

from relode.errors import InputError
from relode.relu import chebyshev
from relode.relu.algebra import Net, affine, beside, carry
from relode.relu.checks import Interval, checked_interval
from relode.relu.products import product
from relode.relu.targets import Target, resolve
from relode.relu.tents import UNIT

MAX_DEGREE = 256
MAX_LAYERS = 4096
SIGNED = (-1.0, 1.0)


@dataclass(frozen=True)
class Report:
    """The size of a net, and its error bound on the interval."""

    proven: float  # |net − polynomial|, round-off included
    round_off: float  # the part of `proven` that floating-point arithmetic causes
    estimated: float  # |polynomial − function|, judged from samples; 0 for a polynomial
    degree: int
    width: int
    depth: int
    nonzero_weights: int  # biases included

    @property
    def bound(self) -> float:
        return self.proven + self.estimated


def polynomial_net(
    target: Target, interval: Interval = UNIT, tolerance: float = 1e-6, dtype: torch.dtype = torch.float64
) -> nn.Sequential:
    """A plain net of width at most 9, (n, 1) -> (n, 1), within `tolerance` of `target` on the interval.

    `target` is a list of coefficients with the constant term first, a smooth function, or a name from
    `targets.TARGETS`. `approximate` also gives the error bound. Outside the interval the net is wrong.
    """
    return approximate(target, interval, tolerance, dtype)[0]


def approximate(
    target: Target, interval: Interval = UNIT, tolerance: float = 1e-6, dtype: torch.dtype = torch.float64
) -> tuple[nn.Sequential, Report]:
    """The net of `polynomial_net`, and a report whose bound is at most `tolerance`."""
    function, interval = resolve(target), checked_interval(interval)
    if isinstance(tolerance, bool) or not (isinstance(tolerance, Real) and 0 < float(tolerance) < math.inf):
        raise InputError(f"The tolerance is {tolerance!r}. Give a positive number, such as 1e-6.")
    if dtype not in (torch.float32, torch.float64):
        raise InputError(f"No error bound is proven for {dtype!r}. Use torch.float64 or torch.float32.")
    if callable(function):
        series, estimated = _truncate(*chebyshev.from_function(function, interval), tolerance)
    elif len(function) > MAX_DEGREE + 1:
        raise InputError(
            f"The degree is {len(function) - 1}, past the limit of {MAX_DEGREE}. Use fewer terms."
        )
    else:
        series, estimated = chebyshev.from_monomials(function, interval), 0.0
    precision, size = torch.finfo(dtype), float(np.abs(series).max())
    if not precision.tiny**0.75 < interval[1] - interval[0] < precision.max**0.75:
        raise InputError(f"The interval's length is too close to the limits of {dtype}. Rescale the input.")
    if size and not precision.tiny**0.75 < size < precision.max**0.75:
        raise InputError(
            f"Values near {size:.1e} are too close to the limits of {dtype}. Rescale the function."
        )

    if len(series) > 2:
        net, round_off = _within(series, interval, tolerance - estimated, precision.eps / 2)
    else:
        line = _as_line(series, interval) if callable(function) else np.append(function, 0.0)[:2]
        net = affine(interval, line[1], line[0])
        round_off = 4 * precision.eps * float(np.abs(line) @ [1, np.abs(interval).max()])
    proven = float(net.error[0]) + round_off
    if not proven + estimated <= tolerance:
        remedy = "Raise the tolerance above that" + (" or use float64." if dtype == torch.float32 else ".")
        raise InputError(
            f"The tolerance {tolerance:g} is below what {dtype} allows for this function and interval, "
            f"about {2 * (round_off + estimated):.1e}. {remedy}"
        )
    if net.depth > MAX_LAYERS:
        raise InputError(
            f"The net would have {net.depth} layers, past the limit of {MAX_LAYERS}. "
            "Raise the tolerance or shorten the interval."
        )
    module = net.sequential(dtype)
    nonzero = sum(int(parameter.count_nonzero()) for parameter in module.parameters())
    return module, Report(proven, round_off, estimated, len(series) - 1, net.width, net.depth, nonzero)


def _truncate(series: np.ndarray, misfit: float, tolerance: float) -> tuple[np.ndarray, float]:
    """The shortest start of the series whose tail is within tolerance/4 or is noise, and its error."""
    tails = np.append(np.cumsum(np.abs(series[:0:-1]))[::-1], 0.0)  # tails[n] = Σ |cₖ| over k > n
    noise = min(4 * tails[len(series) // 2], 1e-12 * np.abs(series).sum())
    degree = int(np.argmax(tails <= max(tolerance / 4, noise)))
    if degree > MAX_DEGREE:
        raise InputError(
            f"The function is not smooth enough to reach {tolerance:g} within the degree limit of "
            f"{MAX_DEGREE}. Shorten the interval, or raise the tolerance to {5 * tails[MAX_DEGREE]:.1e}."
        )
    return series[: degree + 1], float(tails[degree]) + misfit


def _as_line(series: np.ndarray, interval: Interval) -> np.ndarray:
    """c₀ + c₁·t as a constant and a slope in x."""
    slope = 2 * series[1:].sum() / (interval[1] - interval[0])
    return np.array([series[0] - slope * sum(interval) / 2, slope])


def _within(series: np.ndarray, interval: Interval, budget: float, unit: float) -> tuple[Net, float]:
    """`_clenshaw` with as much of the budget for the products as their round-off leaves."""
    floor = unit * np.abs(series).max()
    net, round_off = _clenshaw(series, interval, max(0.9 * budget, floor), unit)
    if round_off < budget < net.error[0] + round_off:
        return _clenshaw(series, interval, max((budget - round_off) / 2, floor), unit)
    return net, round_off


def _clenshaw(series: np.ndarray, interval: Interval, budget: float, unit: float) -> tuple[Net, float]:
    """Σₖ cₖ·Tₖ(t) to within `budget`, and a bound on its round-off at the unit round-off `unit`.

    Clenshaw's recurrence is bₖ = cₖ + 2t·bₖ₊₁ − bₖ₊₂, and the sum is b₀ with t in place of 2t. An error δₖ
    in step k is the same as a change of cₖ, so the errors add up to at most Σ δₖ and never grow. For the
    same reason |bₖ| ≤ Σⱼ (j − k + 1)(|cⱼ| + δⱼ) over j ≥ k. The net holds bₖ divided by a power of two
    above that, so steps with small bₖ need only shallow products, and scaling is exact.
    """
    degree = len(series) - 1
    share = min(budget, np.abs(series).max()) / (degree - 1)
    sizes, scales = np.abs(series), np.zeros(degree + 3)
    for k in range(degree, -1, -1):
        sizes[k] += share
        reach = np.arange(1, degree - k + 2) @ sizes[k:] if k else sizes.sum()
        scales[k] = 2.0 ** math.ceil(math.log2(1.001 * reach))
        sizes[k] += _step_round_off(scales[k], scales[k + 1], scales[k + 2], 64) * unit

    # t = 2(x − a)/(b − a) − 1 errs by 4 roundings of its terms and 1 of the clamp, and |Tₖ′| ≤ k².
    drift = 5 * (4 * np.abs(interval).max() / (interval[1] - interval[0])) + 2
    round_off = drift * (np.arange(degree + 1) ** 2 @ np.abs(series))
    # bₙ = cₙ and bₙ₋₁ = cₙ₋₁ + 2t·cₙ are affine in t.
    tops = scales[degree - 1 : degree + 1]
    slope, constants = 2 * series[-1] / tops[0], series[-2:] / tops
    steps = [_clamp(interval).map([[1], [slope], [0]], [0, *constants]).knowing(range=SIGNED)]
    round_off += 12 * tops.sum()

    error = 0.0
    for k in range(degree - 2, -1, -1):
        scale, last, before = scales[k : k + 3]
        factor = 2 * last if k else last
        depth = max(1, math.ceil(math.log(factor / share, 4) + 1e-9))
        recurrence = [[1, 0, 0, 0], [0, 0, -before / scale, factor / scale], [0, 1, 0, 0]]
        step = _multiply(depth).map(recurrence, [0, series[k] / scale, 0]).knowing(range=SIGNED)
        error += scale * step.error[1]
        round_off += _step_round_off(scale, factor / 2, before, depth)
        steps.append(step)
    net = reduce(Net.then, steps).map([0, scales[0], 0])
    return net.knowing(error=error), float(round_off * unit)


def _clamp(interval: Interval) -> Net:
    """t = relu(2 − relu(1 − t)) − 1 as a function of x: no rounding can take it outside [−1, 1]."""
    lower, upper = interval
    net = affine(interval, -2 / (upper - lower), 2 * upper / (upper - lower))
    return net.relu().map(-1, 2).relu().map(1, -1).knowing(range=SIGNED)


@cache
def _multiply(depth: int) -> Net:
    """(t, b, b′) ↦ (t, b, b′, t·b) on [−1, 1]³. A first layer holds the inputs, so each is rounded once."""
    state = [SIGNED] * 3
    copies = carry(state).map(np.eye(3)[[0, 1, 2, 0, 1]])
    return copies.then(beside(carry(state), product(depth, SIGNED, SIGNED)))


def _step_round_off(scale: float, last: float, before: float, depth: int) -> float:
    """A bound on the round-off in one bₖ, in unit round-offs, from the scales of bₖ, bₖ₊₁ and bₖ₊₂.

    All weights of a step are powers of two, so only additions round, in whatever order they are made, and
    carried values are copied exactly. In a square on [−1, 1], each iterate tⱼ errs by at most 14 and moves
    the result by 8·4⁻ʲ times that, under 38 in all; the running sum errs by 2 a layer and 3 besides.
    A product has two squares. The row that forms bₖ makes 7 additions, of terms whose sizes total at most
    10 for the product, 2·scale for the constants and 3·before for bₖ₊₂; the bias rounds these two 4 times.
    """
    return 2 * last * (2 * (41 + 2 * depth) + 70) + 12 * (2 * scale + 3 * before)
