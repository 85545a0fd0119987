"""Whole solves with given steps, for any field, over the blocks of samples from `begin` up to `end`.

`memory` is one thread's own: the `Work` of the steps, and then what each kernel says. Nothing is allocated here.
With a `newton` the steps are Radau's. Numba compiles each kernel for one kind of step, and leaves out the other.
"""

from numpy import ndarray

from relode.compiler.llvm.loops import VECTOR
from relode.ode.cpu import implicit, steps
from relode.ode.cpu.compiling import inlined, kernel
from relode.ode.cpu.newton import Newton
from relode.ode.cpu.simd import Vectors, scalars, vectors
from relode.ode.cpu.steps import Field, Plan, add_scaled, advance, copy, fill, load, store, store_chosen


@inlined
def _kept(tape: ndarray, block: int) -> Vectors:
    return vectors(tape, block * tape.shape[1])


@kernel
def forward(
    begin: int,
    end: int,
    memory: ndarray,
    field: Field,
    plan: Plan,
    newton: Newton | None,
    y0: ndarray,
    states: ndarray,
    tape: ndarray,
    section: int,
) -> None:
    """Fill `states`. Memory: a state and one step's records.

    A `tape` that is not empty keeps every step's records, or with a `section` the state at the start of each.
    """
    work, size = steps.work_in(vectors(memory, 0), field, plan), len(plan.fractions) * field.record
    state = work.rest
    for block in range(begin, end):
        load(y0, block, field.lanes, state, field.state)
        step, records = 0, state + field.state
        for output in range(len(plan.outputs)):
            while step < plan.outputs[output]:
                if tape.size and not section:
                    records = _kept(tape, block) + step * size
                elif tape.size and step % section == 0:
                    copy(state, _kept(tape, block) + step // section * field.state, field.state)
                if field.stop[0]:
                    return
                if newton is None:
                    advance(field, plan, work, block, step, state, records, 0)
                else:
                    implicit.advance(newton, field, plan, work, block, step, state, records)
                step += 1
            if plan.places[output] < 1:
                steps.interpolate(field, plan, work, plan.places[output], records, work.spare)
            store(work.spare if plan.places[output] < 1 else state, block, field.lanes, states[output])


@kernel
def backward(
    begin: int,
    end: int,
    memory: ndarray,
    field: Field,
    plan: Plan,
    newton: Newton | None,
    y0: ndarray,
    cotangents: ndarray,
    tape: ndarray,
    section: int,
    start_gradient: ndarray,
    count: int,
    chosen: ndarray,
    each: ndarray,
) -> None:
    """Jᵀ·cotangents by backward substitution. Memory: `count` vectors of gradient, two states, a section's records.

    With a `section`, its records are computed again; the first one's from y0, so that it needs no tape. The gradient
    is left at the start of `memory`, with its lanes to be summed. If `each` (samples, 1, weights) is not empty, it
    gets the `chosen` entries of each sample's own gradient instead.
    """
    gradient = vectors(memory, 0)
    work, size = steps.work_in(gradient + count, field, plan), len(plan.fractions) * field.record
    adjoint, state, total = work.rest, work.rest + field.state, len(plan.rows)
    length = section if section else total
    fill(gradient, count, 0.0)
    for block in range(end - 1, begin - 1, -1):  # the last records written are still in the cache
        fill(adjoint, field.state, 0.0)
        output = len(plan.outputs) - 1
        for first in range((total - 1) // length * length, -1, -length):
            last, records = min(first + length, total), _kept(tape, block)
            if section:
                if first:
                    copy(records + first // section * field.state, state, field.state)
                else:
                    load(y0, block, field.lanes, state, field.state)
                records = state + field.state
                for step in range(first, last):
                    if field.stop[0]:
                        return
                    if newton is None:
                        advance(field, plan, work, block, step, state, records + (step - first) * size, 0)
                    else:
                        implicit.advance(
                            newton, field, plan, work, block, step, state, records + (step - first) * size
                        )
            for step in range(last - 1, first - 1, -1):
                if field.stop[0]:
                    return
                while plan.outputs[output] == step + 1 and plan.places[output] >= 1:
                    steps.add(cotangents[output], block, field.lanes, adjoint)
                    output -= 1
                if newton is not None:
                    of_step = records + (step - first) * size
                    implicit.retreat(newton, field, plan, work, block, step, adjoint, of_step, gradient)
                    continue
                steps.begin_retreat(field, plan, work, block, step, adjoint)
                while plan.outputs[output] == step + 1:
                    fill(work.spare, field.state, 0.0)
                    steps.add(cotangents[output], block, field.lanes, work.spare)
                    steps.add(cotangents[output], block, field.lanes, adjoint)
                    for stage in range(len(plan.fractions)):
                        weight = steps.dense_weight(plan.dense, stage, plan.places[output])
                        seed = work.slopes + stage * field.state
                        add_scaled(seed, seed, weight, work.sizes, field.pitch, work.spare, field.state)
                    output -= 1
                steps.retreat(
                    field, plan, work, block, step, adjoint, records + (step - first) * size, gradient
                )
        steps.add(cotangents[0], block, field.lanes, adjoint)
        store(adjoint, block, field.lanes, start_gradient)
        if each.size:
            store_chosen(gradient, chosen, block, field.lanes, each, 0)
            fill(gradient, count, 0.0)


@kernel
def tangent(
    begin: int,
    end: int,
    memory: ndarray,
    field: Field,
    plan: Plan,
    tape: ndarray,
    start_change: ndarray,
    change: ndarray,
    result: ndarray,
) -> None:
    """J·(change, start_change) by forward substitution, for outputs at the ends of steps.

    Memory: a state.
    """
    work, size = steps.work_in(vectors(memory, 0), field, plan), len(plan.fractions) * field.record
    for block in range(begin, end):
        load(start_change, block, field.lanes, work.rest, field.state)
        step = 0
        for output in range(len(plan.outputs)):
            while step < plan.outputs[output]:
                if field.stop[0]:
                    return
                records = _kept(tape, block) + step * size
                steps.carry(
                    field.product, field, plan, work, block, step, work.rest, records, vectors(change, 0)
                )
                step += 1
            store(work.rest, block, field.lanes, result[output])


@kernel
def jacobian(
    begin: int,
    end: int,
    memory: ndarray,
    field: Field,
    plan: Plan,
    y0: ndarray,
    states: ndarray,
    width: int,
    count: int,
    chosen: ndarray,
    result: ndarray,
    final: ndarray,
) -> None:
    """S = ∂y/∂(θ, y₀) of each sample, whose first `width` numbers move. Memory: two S, two states, an interval's records.

    A row of S is `count` vectors for θ, and then a state. `result` (samples, outputs, entries) gets the leading ones
    of the entries `chosen`, and `final` (samples, 1, entries) all of them at the last output.
    Backward sweeps over an interval give its own Jacobians R = ∂y/∂θ and T = ∂y/∂y; then S ← T·S + (R, 0).
    """
    work, size = steps.work_in(vectors(memory, 0), field, plan), len(plan.fractions) * field.record
    lanes, length = field.lanes, count + field.state
    old, new = work.rest, work.rest + width * length
    state = new + width * length
    adjoint = state + field.state
    records = adjoint + field.state
    for block in range(begin, end):
        load(y0, block, lanes, state, field.state)
        fill(old, width * length, 0.0)
        for i in range(width):
            for lane in range(lanes):
                scalars(old)[(i * length + count) * VECTOR + i * lanes + lane] = 1.0
        for output in range(len(plan.outputs)):
            if field.stop[0]:
                return
            if output:
                first, last = plan.outputs[output - 1], plan.outputs[output]
                for step in range(first, last):
                    advance(field, plan, work, block, step, state, records + (step - first) * size, 0)
                for i in range(width):
                    row = new + i * length
                    fill(row, length, 0.0)
                    fill(adjoint, field.state, 0.0)
                    for lane in range(lanes):
                        scalars(adjoint)[i * lanes + lane] = 1.0
                    for step in range(last - 1, first - 1, -1):
                        steps.begin_retreat(field, plan, work, block, step, adjoint)
                        steps.retreat(
                            field, plan, work, block, step, adjoint, records + (step - first) * size, row
                        )
                    for k in range(width):
                        factors = adjoint + k * field.pitch
                        if lanes == 1:
                            factors = work.fraction
                            factors[0] = scalars(adjoint)[k]
                        add_scaled(row, row, 1.0, factors, field.pitch, old + k * length, length)
                old, new = new, old
            store(state, block, lanes, states[output])
            store_chosen(old, chosen, block, lanes, result, output)
        store_chosen(old, chosen, block, lanes, final, 0)
