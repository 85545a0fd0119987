"""Whole solves, for any field, over the blocks of trajectories from `begin` up to `end`.

`memory` is one thread's own: `work` vectors for the steps, and then what each kernel says. Nothing is
allocated here.
"""

from typing import Any

import numpy as np
from numpy import ndarray

from relode.ode.fused.compiling import inlined, kernel
from relode.ode.fused.simd import Vectors, scalars, vectors
from relode.ode.fused.steps import Plan, add, advance, carry, copy, fill, load, retreat, store


@inlined
def work_size(field: Any, plan: Plan) -> int:
    return plan.tableau.shape[1] * field.state + field.scratch


@inlined
def record_size(field: Any, plan: Plan) -> int:
    """The vectors in the records of one step."""
    return plan.tableau.shape[1] * field.slot


@inlined
def _kept(tape: ndarray, block: int, plan: Plan) -> Vectors:
    return vectors(tape, block * tape.shape[1], plan.like)


@kernel
def forward(
    begin: int,
    end: int,
    memory: ndarray,
    field: Any,
    plan: Plan,
    weights: ndarray,
    y0: ndarray,
    states: ndarray,
    tape: ndarray,
    section: int,
) -> bool:
    """Fill `states`, and say whether they are finite. Memory: a state and one step's records.

    A `tape` that is not empty keeps every step's records, or with a `section` the state at the start of each.
    """
    work = vectors(memory, 0, plan.like)
    state = work + work_size(field, plan)
    finite = True
    for block in range(begin, end):
        load(y0, block, state)
        step = 0
        for output in range(len(plan.outputs)):
            while step < plan.outputs[output]:
                records = state + field.state
                if tape.size and not section:
                    records = _kept(tape, block, plan) + step * record_size(field, plan)
                elif tape.size and step % section == 0:
                    copy(state, _kept(tape, block, plan) + step // section * field.state, field.state)
                advance(field, plan, weights, block, step, state, records, work)
                step += 1
            store(state, block, states[output])
        for i in range(field.state * len(plan.like)):
            finite &= np.isfinite(scalars(state)[i])
    return finite


@kernel
def backward(
    begin: int,
    end: int,
    memory: ndarray,
    field: Any,
    plan: Plan,
    weights: ndarray,
    cotangents: ndarray,
    tape: ndarray,
    section: int,
    start_gradient: ndarray,
    each: ndarray,
    like: Any,
) -> None:
    """Jᵀ·cotangents by backward substitution. Memory: the weights' gradient, two states, a section's records.

    The gradient is left at the start of `memory`, with len(like) lanes to be summed. If `each` (trajectories,
    weights) is not empty, it gets each trajectory's own gradient instead.
    """
    gradient = vectors(memory, 0, like)
    work = vectors(memory, len(weights) * len(like), plan.like)
    adjoint = work + work_size(field, plan)
    state, steps, size = adjoint + field.state, len(plan.intervals), record_size(field, plan)
    length = section if section else steps
    fill(gradient, len(weights), 0.0)
    for block in range(end - 1, begin - 1, -1):  # the last records written are still in the cache
        fill(adjoint, field.state, 0.0)
        output = len(plan.outputs) - 1
        for first in range((steps - 1) // length * length, -1, -length):
            last, records = min(first + length, steps), _kept(tape, block, plan)
            if section:
                copy(records + first // section * field.state, state, field.state)
                records = state + field.state
                for step in range(first, last):
                    advance(field, plan, weights, block, step, state, records + (step - first) * size, work)
            for step in range(last - 1, first - 1, -1):
                if plan.outputs[output] == step + 1:
                    add(cotangents[output], block, adjoint)
                    output -= 1
                retreat(
                    field,
                    plan,
                    weights,
                    block,
                    step,
                    adjoint,
                    records + (step - first) * size,
                    work,
                    gradient,
                )
        add(cotangents[0], block, adjoint)
        store(adjoint, block, start_gradient)
        if each.size:
            store(gradient, block, each)
            fill(gradient, len(weights), 0.0)


@kernel
def tangent(
    begin: int,
    end: int,
    memory: ndarray,
    field: Any,
    plan: Plan,
    weights: ndarray,
    tape: ndarray,
    start_change: ndarray,
    change: ndarray,
    result: ndarray,
) -> None:
    """J·(change, start_change) by forward substitution. Memory: a state."""
    work = vectors(memory, 0, plan.like)
    moved = work + work_size(field, plan)
    for block in range(begin, end):
        load(start_change, block, moved)
        step = 0
        for output in range(len(plan.outputs)):
            while step < plan.outputs[output]:
                records = _kept(tape, block, plan) + step * record_size(field, plan)
                carry(field, plan, weights, block, step, moved, records, work, change)
                step += 1
            store(moved, block, result[output])


@kernel
def jacobian(
    begin: int,
    end: int,
    memory: ndarray,
    field: Any,
    plan: Plan,
    weights: ndarray,
    y0: ndarray,
    states: ndarray,
    result: ndarray,
    final: ndarray,
) -> None:
    """S = ∂y/∂(θ, y₀) of each trajectory: its leading rows in `result` (trajectories, outputs, rows ×
    columns), and all of the last one in `final`. Memory: two S, two states, an interval's records.

    Backward sweeps over an interval give its own Jacobians R = ∂y/∂θ and T = ∂y/∂y; then S ← T·S + (R, 0).
    """
    width, size, count = field.state, record_size(field, plan), len(weights)
    columns, lanes = count + width, len(plan.like)
    work = vectors(memory, 0, plan.like)
    old = work + work_size(field, plan)
    new = old + width * columns
    state = new + width * columns
    adjoint = state + width
    records = adjoint + width
    for block in range(begin, end):
        load(y0, block, state)
        fill(old, width * columns, 0.0)
        for i in range(width):
            old[i * columns + count + i] = 1.0
        for output in range(len(plan.outputs)):
            if output:
                first, last = plan.outputs[output - 1], plan.outputs[output]
                for step in range(first, last):
                    advance(field, plan, weights, block, step, state, records + (step - first) * size, work)
                for i in range(width):
                    row = new + i * columns
                    fill(row, columns, 0.0)
                    fill(adjoint, width, 0.0)
                    adjoint[i] = 1.0
                    for step in range(last - 1, first - 1, -1):
                        retreat(
                            field,
                            plan,
                            weights,
                            block,
                            step,
                            adjoint,
                            records + (step - first) * size,
                            work,
                            row,
                        )
                    for k in range(width):
                        factor = adjoint[k]
                        for column in range(columns):
                            row[column] += factor * old[k * columns + column]
                old, new = new, old
            store(state, block, states[output])
            flat = scalars(old)
            for lane in range(min(lanes, len(y0) - block * lanes)):
                entries = result[block * lanes + lane, output]
                for entry in range(len(entries)):
                    entries[entry] = flat[entry * lanes + lane]
        store(old, block, final)
