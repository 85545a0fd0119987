"""One Runge–Kutta step for a block of trajectories, with its transpose and its differential."""

from typing import Any, NamedTuple

import numpy as np

from relode.ode.fused.compiling import inlined, part
from relode.ode.fused.interface import Mix, pull, push, value
from relode.ode.fused.simd import Vectors, lane_count, scalars, vectors


class Plan(NamedTuple):
    """A grid and its inputs, laid out for blocks of len(like) trajectories.

    A table has shape (blocks, rows, vectors × lanes); an axis of length one serves all blocks or rows.
    """

    like: tuple[float, ...]
    tableau: np.ndarray  # (stages + 1, stages, state)
    outputs: np.ndarray
    intervals: np.ndarray
    sizes: np.ndarray  # a table with one vector for each step
    fractions: np.ndarray  # a table: how far through its interval each stage of each step is
    drive: np.ndarray  # a table: (degree + 1) × inputs coefficients for each interval
    first: np.ndarray  # (steps or 1, stages): the first node in play
    shares: np.ndarray  # a table: stages × nodes in play for each step


@inlined
def _row(table: np.ndarray, block: int, row: int, like: Any) -> Vectors:
    blocks, rows, length = table.shape
    return vectors(table, ((block if blocks > 1 else 0) * rows + (row if rows > 1 else 0)) * length, like)


@inlined
def _mix(plan: Plan, block: int, step: int, stage: int) -> Mix:
    count = plan.shares.shape[2] // (len(plan.like) * plan.tableau.shape[1])
    first = plan.first[step if len(plan.first) > 1 else 0, stage]
    return first, count, _row(plan.shares, block, step, plan.like) + stage * count


@inlined
def _combine(
    plan: Plan, block: int, step: int, stage: int, state: Vectors, slopes: Vectors, out: Vectors
) -> None:
    """out = state + h Σₗ a[stage, l]·slopes[l]."""
    size, width = _row(plan.sizes, block, step, plan.like)[0], plan.tableau.shape[2]
    for i in range(width):
        total = state[i]
        for earlier in range(stage):
            if plan.tableau[stage, earlier, i] != 0:
                total += plan.tableau[stage, earlier, i] * size * slopes[earlier * width + i]
        out[i] = total


@inlined
def advance(
    field: Any,
    plan: Plan,
    weights: np.ndarray,
    block: int,
    step: int,
    state: Vectors,
    records: Vectors,
    work: Vectors,
) -> None:
    """Move `state` one step on, leaving a record of each stage."""
    stages, width = plan.tableau.shape[1], field.state
    for stage in range(stages):
        record = records + stage * field.slot
        _combine(plan, block, step, stage, state, work, record)
        if field.inputs:
            coefficients = _row(plan.drive, block, plan.intervals[step], plan.like)
            degree = plan.drive.shape[2] // (len(plan.like) * field.inputs) - 1
            for i in range(field.inputs):
                total = coefficients[degree * field.inputs + i]
                for k in range(degree - 1, -1, -1):
                    fraction = _row(plan.fractions, block, step, plan.like)[stage]
                    total = total * fraction + coefficients[k * field.inputs + i]
                record[width + i] = total
        value(
            field,
            weights,
            _mix(plan, block, step, stage),
            record,
            work + stage * width,
            work + stages * width,
        )
    _combine(plan, block, step, stages, state, work, state)


@inlined
def retreat(
    field: Any,
    plan: Plan,
    weights: np.ndarray,
    block: int,
    step: int,
    adjoint: Vectors,
    records: Vectors,
    work: Vectors,
    gradient: Vectors,
) -> None:
    """Move `adjoint` one step back, adding the step's part of the gradient: the transpose of `carry`."""
    stages, width = plan.tableau.shape[1], field.state
    size = _row(plan.sizes, block, step, plan.like)[0]
    for stage in range(stages - 1, -1, -1):
        for i in range(width):
            total = plan.tableau[stages, stage, i] * adjoint[i]
            for later in range(stage + 1, stages):
                if plan.tableau[later, stage, i] != 0:
                    total += plan.tableau[later, stage, i] * work[later * width + i]
            work[stage * width + i] = size * total
        record, mix = records + stage * field.slot, _mix(plan, block, step, stage)
        pull(field, weights, mix, record, work + stage * width, work + stages * width, gradient)
    for stage in range(stages):
        for i in range(width):
            adjoint[i] += work[stage * width + i]


@inlined
def carry(
    field: Any,
    plan: Plan,
    weights: np.ndarray,
    block: int,
    step: int,
    tangent: Vectors,
    records: Vectors,
    work: Vectors,
    change: np.ndarray,
) -> None:
    """Move `tangent` one step on, as the weights move by `change`."""
    stages, width = plan.tableau.shape[1], field.state
    for stage in range(stages):
        _combine(plan, block, step, stage, tangent, work, work + stage * width)
        record, mix = records + stage * field.slot, _mix(plan, block, step, stage)
        push(field, weights, mix, record, work + stage * width, work + stages * width, change)
    _combine(plan, block, step, stages, tangent, work, tangent)


@part
def load(rows: np.ndarray, block: int, out: Vectors) -> None:
    """A block of `rows` (trajectories, width) as vectors. Spare lanes repeat the last trajectory."""
    lanes, flat = lane_count(out), scalars(out)
    for lane in range(lanes):
        for i in range(rows.shape[1]):
            flat[i * lanes + lane] = rows[min(block * lanes + lane, len(rows) - 1), i]


@part
def add(rows: np.ndarray, block: int, out: Vectors) -> None:
    """Add a block of `rows`, and nothing to spare lanes."""
    lanes, flat = lane_count(out), scalars(out)
    for lane in range(min(lanes, len(rows) - block * lanes)):
        for i in range(rows.shape[1]):
            flat[i * lanes + lane] += rows[block * lanes + lane, i]


@part
def store(source: Vectors, block: int, rows: np.ndarray) -> None:
    lanes, flat = lane_count(source), scalars(source)
    for lane in range(min(lanes, len(rows) - block * lanes)):
        for i in range(rows.shape[1]):
            rows[block * lanes + lane, i] = flat[i * lanes + lane]


@inlined
def fill(out: Vectors, count: int, number: float) -> None:
    for i in range(count):
        out[i] = number


@inlined
def copy(source: Vectors, out: Vectors, count: int) -> None:
    for i in range(count):
        out[i] = source[i]
