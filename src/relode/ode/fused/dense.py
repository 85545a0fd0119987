"""The chain of dense layers, for the kernels."""

from functools import cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from relode.ode.fields.base import ACTIVATIONS
from relode.ode.fields.dense import Chain
from relode.ode.fused import interface
from relode.ode.fused.activations import SOFTPLUS, activate, scale_by_slope
from relode.ode.fused.compiling import inlined
from relode.ode.fused.interface import Mix, implements
from relode.ode.fused.simd import Vector, Vectors, add_product, prefetch, splat

# The columns of Dense.layers. The last two are places in the record; a layer with no activation has
# no place for its result there, and one with no bias has none among the weights.
ROWS, COLUMNS, MATRIX, BIAS, SOURCE, TARGET = range(6)
ABSENT = -1
AHEAD = 4  # records


class Dense(NamedTuple):
    state: int
    inputs: int
    slot: int
    scratch: int
    activation: int
    power: int
    depth: int
    layers: np.ndarray  # `depth` rows, and one more for the linear part, if any


@cache
def describe(chain: Chain, activation: str, nodes: int) -> Dense:
    kind, depth, width = list(ACTIVATIONS).index(activation), len(chain.sizes) - 1, chain.sizes[0]
    source = 0 if chain.power == 1 else width
    slot, weights, layers = source + width, 0, []
    for layer, (columns, rows) in enumerate(pairwise(chain.sizes)):
        active = layer < depth - 1 or chain.activate_output
        layers.append(
            (rows, columns, weights, weights + nodes * rows * columns, source, slot if active else ABSENT)
        )
        weights += nodes * rows * (columns + 1)
        source, slot = slot, slot + active * rows * (2 if kind >= SOFTPLUS else 1)
    if chain.linear:
        layers.append((chain.state, width, weights, ABSENT, 0, ABSENT))
    return Dense(
        chain.state, chain.inputs, slot, 3 * max(chain.sizes), kind, chain.power, depth, np.array(layers)
    )


@inlined
def _power(x: Vector, exponent: int) -> Vector:
    value = x
    for _ in range(exponent - 1):
        value *= x
    return value


@inlined
def _two_products(
    weights: np.ndarray,
    first: int,
    second: int,
    stride: int,
    x: Vectors,
    count: int,
    one: Vector,
    other: Vector,
) -> tuple[Vector, Vector]:
    """Add the products of two rows of weights with x. Side by side they share loads and hide latency."""
    for i in range(count):
        entry = x[i]
        one += weights[np.uintp(first + i * stride)] * entry
        other += weights[np.uintp(second + i * stride)] * entry
    return one, other


@inlined
def _affine(
    field: Dense, layer: int, weights: np.ndarray, mix: Mix, x: Vectors, out: Vectors, add: bool, bias: bool
) -> None:
    """out [+]= Σₙ shareₙ·(Wₙ·x [+ bₙ])."""
    first, count, shares = mix
    rows, columns = field.layers[layer, ROWS], field.layers[layer, COLUMNS]
    for k in range(count):
        matrix = field.layers[layer, MATRIX] + (first + k) * rows * columns
        offset = field.layers[layer, BIAS] + (first + k) * rows
        for row in range(0, rows, 2):
            below = row + 1 if row + 1 < rows else row
            one = splat(weights[np.uintp(offset + row)], x) if bias else splat(0.0, x)
            other = splat(weights[np.uintp(offset + below)], x) if bias else splat(0.0, x)
            one, other = _two_products(
                weights, matrix + row * columns, matrix + below * columns, 1, x, columns, one, other
            )
            _put(out, row, below, one, other, shares[k], count > 1, add or k > 0)


@inlined
def _put(
    out: Vectors, first: int, second: int, one: Vector, other: Vector, share: Vector, mixed: bool, add: bool
) -> None:
    if mixed:
        one, other = one * share, other * share
    if add:
        one, other = one + out[first], other + out[second]
    out[first], out[second] = one, other


@inlined
def _transposed(
    field: Dense,
    layer: int,
    weights: np.ndarray,
    mix: Mix,
    x: Vectors,
    delta: Vectors,
    out: Vectors,
    gradient: Vectors,
) -> None:
    """The products of one layer's Jacobians with `delta`: out = Wᵀ·delta, and gradient += delta·(xᵀ, 1)."""
    first, count, shares = mix
    rows, columns, zero = field.layers[layer, ROWS], field.layers[layer, COLUMNS], splat(0.0, x)
    # A processor does not foresee a walk backward through the records, so earlier ones are asked for now.
    early = x + -AHEAD * field.slot
    for k in range(count):
        matrix, bias = field.layers[layer, MATRIX] + (first + k) * rows * columns, field.layers[layer, BIAS]
        for column in range(0, columns, 2):
            prefetch(early + column)
            prefetch(early + (column + 1))
            beside = column + 1 if column + 1 < columns else column
            one, other = _two_products(
                weights, matrix + column, matrix + beside, columns, delta, rows, zero, zero
            )
            _put(out, column, beside, one, other, shares[k], count > 1, k > 0)
        for row in range(rows):
            prefetch(early + (columns + row))
            entry = delta[row] * shares[k] if count > 1 else delta[row]
            for column in range(columns):
                add_product(gradient, matrix + row * columns + column, entry, x[column])
            if bias != ABSENT:
                add_product(gradient, bias + (first + k) * rows + row, entry, splat(1.0, x))


@implements(interface.value, Dense)
def value(
    field: Dense, weights: np.ndarray, mix: Mix, record: Vectors, result: Vectors, scratch: Vectors
) -> None:
    if field.power > 1:
        width = field.state + field.inputs
        for i in range(width):
            record[width + i] = _power(record[i], field.power if i < field.state else 1)
    for layer in range(len(field.layers)):
        rows, target, linear = field.layers[layer, ROWS], field.layers[layer, TARGET], layer == field.depth
        out = result if target == ABSENT else record + target
        _affine(field, layer, weights, mix, record + field.layers[layer, SOURCE], out, linear, not linear)
        if target != ABSENT:
            activate(field.activation, out, rows)
            if layer == field.depth - 1:
                for i in range(rows):
                    result[i] = out[i]


@implements(interface.pull, Dense)
def pull(
    field: Dense,
    weights: np.ndarray,
    mix: Mix,
    record: Vectors,
    result: Vectors,
    scratch: Vectors,
    gradient: Vectors,
) -> None:
    third = field.scratch // 3
    delta, through_linear = result, scratch + 2 * third
    for layer in range(len(field.layers) - 1, -1, -1):
        target = field.layers[layer, TARGET]
        if target != ABSENT:
            scale_by_slope(field.activation, record + target, field.layers[layer, ROWS], delta)
        out = through_linear if layer == field.depth else scratch + layer % 2 * third
        _transposed(field, layer, weights, mix, record + field.layers[layer, SOURCE], delta, out, gradient)
        if layer < field.depth:
            delta = out
    for i in range(field.state):
        total = delta[i]
        if field.power > 1:
            total *= field.power * _power(record[i], field.power - 1)
        result[i] = total + through_linear[i] if len(field.layers) > field.depth else total


@inlined
def _differential(
    field: Dense,
    layer: int,
    weights: np.ndarray,
    change: np.ndarray,
    mix: Mix,
    x: Vectors,
    dx: Vectors,
    out: Vectors,
) -> None:
    """d(W·x + b) = W·dx + dW·x + db, added to `out` for the linear part."""
    linear = layer == field.depth
    _affine(field, layer, weights, mix, dx, out, linear, False)
    _affine(field, layer, change, mix, x, out, True, not linear)


@implements(interface.push, Dense)
def push(
    field: Dense,
    weights: np.ndarray,
    mix: Mix,
    record: Vectors,
    result: Vectors,
    scratch: Vectors,
    change: np.ndarray,
) -> None:
    third = field.scratch // 3
    tangent, plain = scratch + third, scratch + 2 * third
    for i in range(field.state + field.inputs):
        plain[i] = result[i] if i < field.state else splat(0.0, result)
        tangent[i] = (
            plain[i] * field.power * _power(record[i], field.power - 1) if field.power > 1 else plain[i]
        )
    for layer in range(len(field.layers)):
        out = result if layer >= field.depth - 1 else scratch + layer % 2 * third
        source, target = record + field.layers[layer, SOURCE], field.layers[layer, TARGET]
        _differential(
            field, layer, weights, change, mix, source, plain if layer == field.depth else tangent, out
        )
        if target != ABSENT:
            scale_by_slope(field.activation, record + target, field.layers[layer, ROWS], out)
        tangent = out
