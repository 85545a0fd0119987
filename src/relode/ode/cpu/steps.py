"""One Runge–Kutta step for a block of samples, with its transpose and its differential, for any field.

A block's state holds the lanes of its first number, then those of the second, and so on. Sizes count vectors.
"""

import math
from typing import NamedTuple

import numpy as np

from relode.compiler.llvm.loops import VECTOR
from relode.ode.cpu.compiling import inlined, part
from relode.ode.cpu.simd import Vectors, call, moved, scalars, vectors
from relode.ode.methods import step_control

time_at, clear_of_ends = part(step_control.time_at), part(step_control.clear_of_ends)


class Field(NamedTuple):
    """A `Program` at some weights. `value`, `product` and `pull_state` are the addresses of its routines."""

    value: int
    product: int
    pull_state: int
    lanes: int
    pitch: int  # the vectors that the lanes of a time or an input take
    state: int
    record: int
    scratch: int
    inputs: int
    is_timed: bool
    node: int  # the weights from one node of a control to the next
    gradient_lanes: int
    precision: float  # to which an implicit step is solved
    weights: np.ndarray
    input_gradient: np.ndarray  # unless empty, laid out as a `Plan`'s inputs are, for every block
    stop: np.ndarray  # one flag, which another thread sets to end the kernel at its next step


class Plan(NamedTuple):
    """A `Grid`, a `Tableau` and the inputs. Step j reads the row `rows[j]` of `first` and `inputs`."""

    points: np.ndarray
    sizes: np.ndarray
    offsets: np.ndarray
    shares: np.ndarray
    outputs: np.ndarray
    places: np.ndarray
    fractions: np.ndarray
    halves: np.ndarray
    dense: np.ndarray
    error: np.ndarray  # empty for a fixed-step method
    second_half: np.ndarray  # for a partitioned method, a block's state that is 1 in the second half
    rows: np.ndarray
    first: np.ndarray  # the first node in play; empty if there is one node
    inputs: np.ndarray  # (1 or blocks, rows, terms, inputs × pitch × VECTOR): a polynomial's coefficients
    margin: float


class Work(NamedTuple):
    """A thread's memory for steps. `rest` is what follows it."""

    sizes: Vectors
    fraction: Vectors
    share: Vectors
    spare: Vectors
    slopes: Vectors
    scratch: Vectors
    rest: Vectors


def work_size(field: Field, plan: Plan) -> int:
    return 3 * field.pitch + (len(plan.fractions) + 1) * field.state + field.scratch


@inlined
def work_at(memory: Vectors, field: Field, plan: Plan) -> Work:
    spare = memory + 3 * field.pitch
    scratch = spare + (len(plan.fractions) + 1) * field.state
    return Work(
        memory,
        memory + field.pitch,
        memory + 2 * field.pitch,
        spare,
        spare + field.state,
        scratch,
        scratch + field.scratch,
    )


@inlined
def work_in(memory: Vectors, field: Field, plan: Plan) -> Work:
    """The states start as zeros, since the field leaves a lone sample's padding alone."""
    work = work_at(memory, field, plan)
    fill(work.spare, (len(plan.fractions) + 1) * field.state, 0.0)
    return work


@inlined
def fill(out: Vectors, count: int, number: float) -> None:
    for i in range(count):
        out[i] = number


@inlined
def copy(source: Vectors, out: Vectors, count: int) -> None:
    for i in range(count):
        out[i] = source[i]


@inlined
def add_scaled(
    out: Vectors, start: Vectors, factor: float, sizes: Vectors, pitch: int, x: Vectors, count: int
) -> None:
    """out = start + factor·sizes·x, where `sizes` has a number for each lane."""
    for i in range(count):
        out[i] = start[i] + factor * sizes[i & (pitch - 1)] * x[i]


@part
def spread(row: np.ndarray, block: int, lanes: int, out: Vectors) -> None:
    """A block's lanes of a `row` that has one entry, or one for each sample."""
    if len(row) == 1 or lanes == 1:
        fill(out, (lanes + VECTOR - 1) // VECTOR, row[min(block, len(row) - 1)])
    else:
        for lane in range(lanes):
            scalars(out)[lane] = row[min(block * lanes + lane, len(row) - 1)]


@part
def _write_times(
    start: np.ndarray,
    end: np.ndarray,
    place: float,
    inside: bool,
    margin: float,
    block: int,
    lanes: int,
    out: Vectors,
) -> None:
    if len(start) == 1:
        time = time_at(start[0], end[0], place, inside)
        fill(
            out,
            (lanes + VECTOR - 1) // VECTOR,
            clear_of_ends(time, start[0], end[0], margin) if margin else time,
        )
    else:
        for lane in range(lanes):
            sample = min(block * lanes + lane, len(start) - 1)
            scalars(out)[lane] = time_at(start[sample], end[sample], place, inside)


@inlined
def _write_fraction(field: Field, plan: Plan, work: Work, block: int, step: int, place: float) -> None:
    """How far through its interval each lane is."""
    spread(plan.offsets[step], block, field.lanes, work.fraction)
    spread(plan.shares[step], block, field.lanes, work.share)
    for i in range(field.pitch):
        work.fraction[i] += place * work.share[i]


@part
def section_length(steps: int) -> int:
    """The steps between two checkpoints: the root of their number, rounded up."""
    return int(math.sqrt(max(steps - 1, 0))) + 1


@inlined
def first_node(plan: Plan, step: int) -> int:
    return plan.first[plan.rows[step]] if len(plan.first) else 0


@inlined
def evaluate(
    field: Field, plan: Plan, work: Work, block: int, step: int, place: float, record: Vectors, out: Vectors
) -> None:
    """out = f, at the state in `record` and `place` of the way through a step."""
    count, signals = field.inputs * field.pitch, record + field.state
    if count:
        blocks, rows, terms, length = plan.inputs.shape
        row = vectors(plan.inputs, ((block if blocks > 1 else 0) * rows + plan.rows[step]) * terms * length)
        if terms > 1:
            _write_fraction(field, plan, work, block, step, place)
        copy(row + (terms - 1) * count, signals, count)
        for term in range(terms - 2, -1, -1):
            add_scaled(signals, row + term * count, 1.0, work.fraction, field.pitch, signals, count)
    if field.is_timed:
        inside = len(plan.error) > 0
        _write_times(
            plan.points[step],
            plan.points[step + 1],
            place,
            inside,
            plan.margin,
            block,
            field.lanes,
            signals + count,
        )
    weights = vectors(field.weights, first_node(plan, step) * field.node)
    call(field.value, (record, out, work.scratch, work.spare, weights, work.spare))


@inlined
def multiply(
    routine: int,
    field: Field,
    plan: Plan,
    work: Work,
    step: int,
    record: Vectors,
    seed: Vectors,
    out: Vectors,
    other: Vectors,
) -> None:
    """The field's product with `seed`. `other` is the gradient, or the change of the weights."""
    first = first_node(plan, step) * field.node
    own = moved(other, first * field.gradient_lanes)
    call(routine, (record, out, work.scratch, seed, vectors(field.weights, first), own))


@inlined
def input_gradient_at(field: Field, plan: Plan, block: int, step: int) -> Vectors:
    _, rows, terms, length = field.input_gradient.shape
    return vectors(field.input_gradient, (block * rows + plan.rows[step]) * terms * length)


@part
def add_input_gradient(
    field: Field, plan: Plan, work: Work, block: int, step: int, place: float, out: Vectors
) -> None:
    """From the inputs' cotangents, which the last product has left, to those of their coefficients."""
    count = field.inputs * field.pitch
    _write_fraction(field, plan, work, block, step, place)
    for term in range(field.input_gradient.shape[2]):
        for i in range(count):
            out[term * count + i] += work.scratch[i]
            work.scratch[i] *= work.fraction[i & (field.pitch - 1)]


@inlined
def pull(
    field: Field,
    plan: Plan,
    work: Work,
    block: int,
    step: int,
    stage: int,
    records: Vectors,
    seed: Vectors,
    gradient: Vectors,
) -> None:
    """`work.spare` = (∂f/∂y)ᵀ·seed at a stage. The gradients of the weights and the inputs get their parts."""
    multiply(
        field.product, field, plan, work, step, records + stage * field.record, seed, work.spare, gradient
    )
    if field.input_gradient.size:
        total = input_gradient_at(field, plan, block, step)
        add_input_gradient(field, plan, work, block, step, plan.fractions[stage], total)


@inlined
def _add_term(
    field: Field, plan: Plan, work: Work, row: int, stage: int, start: Vectors, x: Vectors, out: Vectors
) -> None:
    """out = start + h·a[row, stage]·x."""
    factor = plan.halves[0, row, stage]
    add_scaled(out, start, factor, work.sizes, field.pitch, x, field.state)
    if plan.halves[1, row, stage] != factor:
        second, further = vectors(plan.second_half, 0), plan.halves[1, row, stage] - factor
        for i in range(field.state):
            out[i] += further * second[i] * work.sizes[i & (field.pitch - 1)] * x[i]


@inlined
def _is_term(plan: Plan, row: int, stage: int) -> bool:
    return plan.halves[0, row, stage] != 0 or plan.halves[1, row, stage] != 0


@inlined
def combine(field: Field, plan: Plan, work: Work, row: int, state: Vectors, out: Vectors) -> None:
    """out = state + h Σₗ a[row, l]·slopes[l]."""
    start, is_empty = state, True
    for stage in range(row):
        if _is_term(plan, row, stage):
            _add_term(field, plan, work, row, stage, start, work.slopes + stage * field.state, out)
            start, is_empty = out, False
    if is_empty:
        copy(state, out, field.state)


@inlined
def dense_weight(dense: np.ndarray, stage: int, place: float) -> float:
    weight = 0.0
    for power in range(len(dense) - 1, -1, -1):
        weight = (weight + dense[power, stage]) * place
    return weight


@inlined
def advance(
    field: Field, plan: Plan, work: Work, block: int, step: int, state: Vectors, records: Vectors, known: int
) -> None:
    """Move `state` one step on, leaving a record of each stage, and the slopes. So many of those are `known`."""
    stages = len(plan.fractions)
    spread(plan.sizes[step], block, field.lanes, work.sizes)
    for stage in range(known, stages + 1):
        record = records + stage * field.record if stage < stages else state
        combine(field, plan, work, stage, state, record)
        slope = work.slopes + stage * field.state
        if stage < stages:
            evaluate(field, plan, work, block, step, plan.fractions[stage], record, slope)


@inlined
def interpolate(field: Field, plan: Plan, work: Work, place: float, records: Vectors, out: Vectors) -> None:
    """The state `place` of the way through the step that was just taken."""
    copy(records, out, field.state)
    for stage in range(len(plan.fractions)):
        weight = dense_weight(plan.dense, stage, place)
        add_scaled(out, out, weight, work.sizes, field.pitch, work.slopes + stage * field.state, field.state)


@inlined
def begin_retreat(field: Field, plan: Plan, work: Work, block: int, step: int, adjoint: Vectors) -> None:
    """Set the slopes' cotangents from that of the step's end. Outputs within the step may then add to them."""
    stages = len(plan.fractions)
    spread(plan.sizes[step], block, field.lanes, work.sizes)
    fill(work.spare, field.state, 0.0)
    for stage in range(stages):
        _add_term(field, plan, work, stages, stage, work.spare, adjoint, work.slopes + stage * field.state)


@inlined
def retreat(
    field: Field,
    plan: Plan,
    work: Work,
    block: int,
    step: int,
    adjoint: Vectors,
    records: Vectors,
    gradient: Vectors,
) -> None:
    """Move `adjoint` one step back, adding the step's part of the gradient: the transpose of `carry`."""
    for stage in range(len(plan.fractions) - 1, -1, -1):
        seed = work.slopes + stage * field.state
        pull(field, plan, work, block, step, stage, records, seed, gradient)
        for i in range(field.state):
            adjoint[i] += work.spare[i]
        for earlier in range(stage):
            if _is_term(plan, stage, earlier):
                seed = work.slopes + earlier * field.state
                _add_term(field, plan, work, stage, earlier, seed, work.spare, seed)


@inlined
def carry(
    routine: int,
    field: Field,
    plan: Plan,
    work: Work,
    block: int,
    step: int,
    tangent: Vectors,
    records: Vectors,
    change: Vectors,
) -> None:
    """Move `tangent` one step on by the products of `routine`, as the weights move by `change`."""
    stages = len(plan.fractions)
    spread(plan.sizes[step], block, field.lanes, work.sizes)
    for stage in range(stages):
        combine(field, plan, work, stage, tangent, work.spare)
        record, out = records + stage * field.record, work.slopes + stage * field.state
        multiply(routine, field, plan, work, step, record, work.spare, out, change)
    combine(field, plan, work, stages, tangent, tangent)


@part
def load(rows: np.ndarray, block: int, lanes: int, out: Vectors, count: int) -> None:
    """A block of `rows` (samples, width) as `count` vectors. Spare lanes repeat the last sample."""
    out[count - 1] = 0.0
    for lane in range(lanes):
        for i in range(rows.shape[1]):
            scalars(out)[i * lanes + lane] = rows[min(block * lanes + lane, len(rows) - 1), i]


@part
def add(rows: np.ndarray, block: int, lanes: int, out: Vectors) -> None:
    """Add a block of `rows`, and nothing to spare lanes."""
    for lane in range(min(lanes, len(rows) - block * lanes)):
        for i in range(rows.shape[1]):
            scalars(out)[i * lanes + lane] += rows[block * lanes + lane, i]


@part
def store(source: Vectors, block: int, lanes: int, rows: np.ndarray) -> None:
    for lane in range(min(lanes, len(rows) - block * lanes)):
        for i in range(rows.shape[1]):
            rows[block * lanes + lane, i] = scalars(source)[i * lanes + lane]


@part
def store_chosen(
    source: Vectors, chosen: np.ndarray, block: int, lanes: int, rows: np.ndarray, row: int
) -> None:
    """rows[sample, row] gets the sample's lane of the numbers that start at the places `chosen`."""
    for lane in range(min(lanes, len(rows) - block * lanes)):
        out = rows[block * lanes + lane, row]
        for i in range(len(out)):
            out[i] = scalars(source)[chosen[i] + lane]
