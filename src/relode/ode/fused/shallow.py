"""One hidden layer for a lone trajectory, with the hidden units in the lanes instead of the trajectories."""

from functools import cache
from typing import NamedTuple

import numpy as np

from relode.ode.fields.base import ACTIVATIONS
from relode.ode.fields.dense import Chain
from relode.ode.fused import interface
from relode.ode.fused.activations import SOFTPLUS, activate, scale_by_slope
from relode.ode.fused.compiling import inlined
from relode.ode.fused.interface import Mix, implements
from relode.ode.fused.simd import Vectors, lane_sum, regrouped, scalars, splat, vectors

UNITS = 8
GROUP = (0,) * UNITS


class Shallow(NamedTuple):
    """The weights are rows of `groups` × UNITS numbers: the columns of W₀, then b₀, then the rows of W₁. After
    them comes b₁. A record holds y and u, then (yᵖ, u), then the hidden units."""

    state: int
    inputs: int
    slot: int
    scratch: int
    activation: int
    power: int
    groups: int


def suits(chain: Chain, nodes: int, trajectories: int) -> bool:
    plain = len(chain.sizes) == 3 and nodes == 1 and not chain.linear and not chain.activate_output
    return plain and trajectories == 1 and chain.sizes[1] >= 2 * UNITS


@cache
def describe(chain: Chain, activation: str) -> tuple[Shallow, np.ndarray]:
    """The field, and the place of each of W₀, b₀, W₁ and b₁'s entries among its weights. The rest are zero."""
    (width, hidden, state), kind = chain.sizes, list(ACTIVATIONS).index(activation)
    groups = -(-hidden // UNITS)
    rows = np.arange((width + 1 + state) * groups * UNITS).reshape(-1, groups * UNITS)
    places = [rows[:width, :hidden].T, rows[width:, :hidden], rows.size + np.arange(state)]
    slot = 2 * width + groups * UNITS * (2 if kind >= SOFTPLUS else 1)
    field = Shallow(state, chain.inputs, slot, groups * UNITS, kind, chain.power, groups)
    return field, np.concatenate(places, axis=None)


@inlined
def _spread(
    field: Shallow, rows: Vectors, factors: Vectors, count: int, start: Vectors, keep: bool, out: Vectors
) -> None:
    """out = Σᵢ factors[i]·rows[i], plus `start` if that is to be kept."""
    for group in range(field.groups):
        total = start[group] if keep else splat(0.0, out)
        for i in range(count):
            total += scalars(factors)[i] * rows[i * field.groups + group]
        out[group] = total


@inlined
def _dot(field: Shallow, rows: Vectors, row: int, units: Vectors) -> float:
    total = splat(0.0, units)
    for group in range(field.groups):
        total += rows[row * field.groups + group] * units[group]
    return lane_sum(total)


@inlined
def _slope_of_power(field: Shallow, x: float) -> float:
    slope = 1.0 * field.power
    for _ in range(field.power - 1):
        slope *= x
    return slope


@implements(interface.value, Shallow)
def value(
    field: Shallow, weights: np.ndarray, mix: Mix, record: Vectors, result: Vectors, scratch: Vectors
) -> None:
    width, rows = field.state + field.inputs, vectors(weights, 0, GROUP)
    for i in range(width):
        raised = record[i]
        for _ in range(field.power - 1 if i < field.state else 0):
            raised *= record[i]
        record[width + i] = raised
    hidden = regrouped(record + 2 * width, GROUP)
    _spread(field, rows, record + width, width, rows + width * field.groups, True, hidden)
    activate(field.activation, hidden, field.groups)
    for i in range(field.state):
        result[i] = _dot(field, rows, width + 1 + i, hidden) + weights[len(weights) - field.state + i]


@implements(interface.pull, Shallow)
def pull(
    field: Shallow,
    weights: np.ndarray,
    mix: Mix,
    record: Vectors,
    result: Vectors,
    scratch: Vectors,
    gradient: Vectors,
) -> None:
    width, groups, rows = field.state + field.inputs, field.groups, vectors(weights, 0, GROUP)
    hidden, delta = regrouped(record + 2 * width, GROUP), regrouped(scratch, GROUP)
    sums = regrouped(gradient, GROUP)
    _spread(field, rows + (width + 1) * groups, result, field.state, delta, False, delta)
    scale_by_slope(field.activation, hidden, groups, delta)
    for i in range(width + 1):
        factor = scalars(record)[width + i] if i < width else 1
        for group in range(groups):
            sums[i * groups + group] += factor * delta[group]
    for i in range(field.state):
        cotangent = scalars(result)[i]
        for group in range(groups):
            sums[(width + 1 + i) * groups + group] += cotangent * hidden[group]
        gradient[len(weights) - field.state + i] += cotangent
        result[i] = _dot(field, rows, i, delta) * _slope_of_power(field, scalars(record)[i])


@implements(interface.push, Shallow)
def push(
    field: Shallow,
    weights: np.ndarray,
    mix: Mix,
    record: Vectors,
    result: Vectors,
    scratch: Vectors,
    change: np.ndarray,
) -> None:
    width, rows, changes = field.state + field.inputs, vectors(weights, 0, GROUP), vectors(change, 0, GROUP)
    hidden, moved = regrouped(record + 2 * width, GROUP), regrouped(scratch, GROUP)
    for i in range(field.state):
        result[i] *= _slope_of_power(field, scalars(record)[i])
    _spread(field, changes, record + width, width, changes + width * field.groups, True, moved)
    _spread(field, rows, result, field.state, moved, True, moved)
    scale_by_slope(field.activation, hidden, field.groups, moved)
    for i in range(field.state):
        total = _dot(field, rows, width + 1 + i, moved) + _dot(field, changes, width + 1 + i, hidden)
        result[i] = total + change[len(change) - field.state + i]
