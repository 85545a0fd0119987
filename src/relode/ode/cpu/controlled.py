"""The kernel that chooses its own steps, for the solve itself and for the continuous adjoint.

All samples take the same steps, so the unknowns x are one vector: every block's y, and for the adjoint then every
block's z, the gradient g, and any gradient for the present segment's inputs. A plan's steps are here segments, each
crossed as s runs from 0 to 1. A method without an error estimate crosses each in one step.
"""

import math
from typing import NamedTuple

from numpy import ndarray

from relode.compiler.llvm.loops import VECTOR
from relode.ode.cpu import implicit, steps
from relode.ode.cpu.compiling import inlined, kernel, part
from relode.ode.cpu.newton import Newton, of_sample
from relode.ode.cpu.simd import Vectors, lane_of, lane_sum, larger_size, moved, scalars, vectors
from relode.ode.cpu.steps import Field, Plan, Work, copy, fill
from relode.ode.cpu.threads import Team, in_shares
from relode.ode.methods import step_control
from relode.ode.methods.step_control import (
    DONE,
    FIRST_GUESS,
    PAUSED,
    SPENT,
    STALLED,
    STALLED_AT_NAN,
    StepControl,
)

size_factor = part(step_control.size_factor)
next_size, trial_size = part(step_control.next_size), part(step_control.trial_size)
first_size, is_too_small = part(step_control.first_size), part(step_control.is_too_small)
# The entries of `progress`, from which a paused solve goes on.
SEGMENT, PLACE, STRIDE, OUTPUT, TRIES, EVALUATIONS, ACCEPTED = range(7)


class Events(NamedTuple):
    """Before a segment y becomes `stored[resets[segment]]`, and for the adjoint z gains `jumps[jumped[segment]]`,
    unless the index is negative."""

    is_adjoint: bool
    resets: ndarray
    jumped: ndarray
    stored: ndarray
    jumps: ndarray


class System(NamedTuple):
    """The error's norm is the largest root mean square of a part of x: entry i is in `parts[i]`, which has
    1 / `shares[part]` entries. Sizes count vectors."""

    blocks: int
    length: int  # of x
    parts: ndarray
    whole: ndarray  # for each vector, the part that holds all of it, or −1
    shares: ndarray
    sums: ndarray  # room for one number for each part
    tolerances: ndarray  # unless empty, each entry's rtol and then each entry's atol
    parameters: int  # that are in play at a time
    inputs: int  # the size of one block's gradient for the inputs
    team: Team
    workspace: int  # what each of the team's shares has: the `Work`, the records of a step, and a gradient
    events: Events


@inlined
def _inputs_in(system: System, x: Vectors, block: int) -> Vectors:
    return x + (system.length - (system.blocks - block) * system.inputs)


@inlined
def _gradient_in(field: Field, plan: Plan, work: Work) -> Vectors:
    return work.rest + len(plan.fractions) * field.record


@part
def _share_of_slope(
    share: int,
    field: Field,
    plan: Plan,
    system: System,
    memory: Vectors,
    segment: int,
    s: float,
    x: Vectors,
    out: Vectors,
) -> None:
    work, states = steps.work_at(memory + share * system.workspace, field, plan), system.blocks * field.state
    record, gradient, shares = work.rest, _gradient_in(field, plan, work), system.team.shares
    if system.events.is_adjoint:
        fill(gradient, (system.parameters * field.gradient_lanes + VECTOR - 1) // VECTOR, 0.0)
    for block in range(share * system.blocks // shares, (share + 1) * system.blocks // shares):
        at = block * field.state
        copy(x + at, record, field.state)
        steps.spread(plan.sizes[segment], block, field.lanes, work.sizes)
        steps.evaluate(field, plan, work, block, segment, s, record, out + at)
        for i in range(field.state):
            out[at + i] *= work.sizes[i & (field.pitch - 1)]
        if system.events.is_adjoint:
            for i in range(field.state):
                work.spare[i] = (0.0 - work.sizes[i & (field.pitch - 1)]) * x[states + at + i]
            shifted = moved(gradient, -steps.first_node(plan, segment) * field.node * field.gradient_lanes)
            steps.multiply(
                field.product, field, plan, work, segment, record, work.spare, out + (states + at), shifted
            )
            if system.inputs:
                steps.add_input_gradient(field, plan, work, block, segment, s, _inputs_in(system, out, block))


@part
def _slope(
    field: Field,
    plan: Plan,
    system: System,
    memory: Vectors,
    segment: int,
    s: float,
    x: Vectors,
    out: Vectors,
) -> None:
    """out = dx/ds: y′ = f, z′ = −(∂f/∂y)ᵀz and g′ = −(∂f/∂θ)ᵀz, each times the segment's length."""
    states = 2 * system.blocks * field.state
    if system.events.is_adjoint:
        fill(out + states, system.length - states, 0.0)
    in_shares(system.team, _share_of_slope, (field, plan, system, memory, segment, s, x, out))
    total = scalars(moved(out + states, steps.first_node(plan, segment) * field.node))
    for share in range(system.team.shares if system.events.is_adjoint else 0):
        gradient = _gradient_in(field, plan, steps.work_at(memory + share * system.workspace, field, plan))
        if field.gradient_lanes == 1:
            for i in range(system.parameters):
                total[i] += scalars(gradient)[i]
        else:
            for i in range(system.parameters):
                total[i] += lane_sum(gradient[i])


@part
def _try_implicitly(
    every: Newton,
    field: Field,
    plan: Plan,
    system: System,
    memory: Vectors,
    segment: int,
    span: tuple[float, float],
    slopes: Vectors,
    new: Vectors,
    error: Vectors,
) -> None:
    """Move `new` over that `span` of the segment, and write its `error` and the last of the `slopes`."""
    work, last = steps.work_at(memory, field, plan), slopes + (len(plan.fractions) - 1) * system.length
    for block in range(system.blocks):
        at, newton = block * field.state, of_sample(every, block)
        size = implicit.attempt(newton, field, plan, work, block, segment, span, new + at, work.rest)
        per_time = (span[1] - span[0]) / size if size else 0.0
        implicit.write_error(newton, field, size, slopes + at, per_time, error + at)
        for i in range(field.state):
            last[at + i] = work.slopes[3 * field.state + i] * (1 / per_time if size else 0.0)


@part
def _norm(system: System, control: StepControl, error: Vectors, before: Vectors, after: Vectors) -> float:
    for index in range(len(system.sums)):
        system.sums[index] = 0.0
    tolerances = vectors(system.tolerances, 0)
    for i in range(system.length):
        size = larger_size(before[i], after[i])
        if system.tolerances.size:
            ratios = error[i] / (tolerances[system.length + i] + tolerances[i] * size)
        else:
            ratios = error[i] / (control.atol + control.rtol * size)
        squares = ratios * ratios
        if system.whole[i] >= 0:
            system.sums[system.whole[i]] += lane_sum(squares)
        else:
            for lane in range(VECTOR):
                system.sums[system.parts[i * VECTOR + lane]] += lane_of(squares, lane)
    largest = 0.0
    for index in range(len(system.sums)):
        if system.shares[index] > 0:
            mean = system.sums[index] * system.shares[index]
            largest = max(largest, mean) if mean < math.inf else math.inf
    return math.sqrt(largest)


@part
def _add(out: Vectors, start: Vectors, factor: float, x: Vectors, count: int) -> None:
    for i in range(count):
        out[i] = start[i] + factor * x[i]


@part
def _combine(
    out: Vectors, start: Vectors, factor: float, weights: ndarray, size: float, slopes: Vectors, count: int
) -> None:
    """out = factor·start + size·Σ weights·slopes, in one pass."""
    for i in range(count):
        total = factor * start[i]
        for stage in range(len(weights)):
            if weights[stage] != 0:
                total += size * weights[stage] * slopes[stage * count + i]
        out[i] = total


@inlined
def _store(field: Field, system: System, x: Vectors, rows: ndarray) -> None:
    for block in range(system.blocks):
        steps.store(x + block * field.state, block, field.lanes, rows)


@part
def enter(field: Field, events: Events, segment: int, block: int, y: Vectors, z: Vectors) -> None:
    if events.resets[segment] >= 0:
        steps.load(events.stored[events.resets[segment]], block, field.lanes, y, field.state)
    if events.is_adjoint and events.jumped[segment] >= 0:
        steps.add(events.jumps[events.jumped[segment]], block, field.lanes, z)


@inlined
def _leave(field: Field, plan: Plan, system: System, segment: int, x: Vectors) -> None:
    """Hand over the gradient for the segment's inputs."""
    for block in range(system.blocks if system.inputs else 0):
        total, gained = steps.input_gradient_at(field, plan, block, segment), _inputs_in(system, x, block)
        _add(total, total, 1.0, gained, system.inputs)
        fill(gained, system.inputs, 0.0)


@inlined
def _place(plan: Plan, output: int, segment: int) -> float:
    """How far through a segment an output lies, or more than 1 if it is in none or a later one."""
    return plan.places[output] if output < len(plan.outputs) and plan.outputs[output] == segment + 1 else 2.0


@kernel
def adapt(
    memory: ndarray,
    field: Field,
    plan: Plan,
    newton: Newton | None,
    system: System,
    control: StepControl,
    order: int,
    progress: ndarray,
    knots: ndarray,
    states: ndarray,
    ends: ndarray,
) -> int:
    """Go on from `progress` until done, failed, or `knots` (2, steps) is full. x is at the start of `memory`.

    Memory: x, two more like it, one for each stage, and the workspaces. It starts as zeros.
    `states`, unless empty, gets y at the outputs. `ends` gets y after the first step and where this call ends, and z.
    """
    count, stages, is_adaptive = system.length, len(plan.fractions), len(plan.error) > 0
    x = vectors(memory, 0)
    new, error, slopes = x + count, x + 2 * count, x + 3 * count
    workspaces = slopes + stages * count
    segment, s, stride, output = (
        int(progress[SEGMENT]),
        progress[PLACE],
        progress[STRIDE],
        int(progress[OUTPUT]),
    )
    tries, status, taken, has_slope, size, length = progress[TRIES], DONE, 0, s > 0, 0.0, 0.0
    ratio = 0.0
    while segment < len(plan.rows):
        if taken == knots.shape[1]:
            status = PAUSED
            break
        if size == 0:
            for block in range(system.blocks if s == 0 else 0):
                y = x + block * field.state
                enter(field, system.events, segment, block, y, y + system.blocks * field.state)
            length = 0.0
            for span in plan.sizes[segment]:
                length = max(length, abs(span))
        if not has_slope and (length > 0 or not is_adaptive):
            _slope(field, plan, system, workspaces, segment, s, x, slopes)
            progress[EVALUATIONS] += 1
            has_slope = True
        end = 1.0
        if length == 0 and is_adaptive:
            copy(x, new, count)
        else:
            if not is_adaptive:
                size = 1.0
            elif size == 0 and stride:
                size = min(stride / length, 2.0)
            elif size == 0 and control.estimates_first_step:
                slope = _norm(system, control, slopes, x, x)
                trial = trial_size(_norm(system, control, x, x, x), slope, length)
                _add(new, x, trial, slopes, count)
                _slope(field, plan, system, workspaces, segment, trial, new, error)
                progress[EVALUATIONS] += 1
                _add(error, error, -1.0, slopes, count)
                size = first_size(trial, slope, _norm(system, control, error, x, x), length, order)
            elif size == 0:
                size = FIRST_GUESS
            if is_adaptive:
                size = min(size, control.max_step / length)
                stride, tries = size * length, tries + 1
                if is_too_small(size, s):
                    status = STALLED if ratio < math.inf else STALLED_AT_NAN
                    break
                if tries > control.budget + length / control.max_step:
                    status = SPENT
                    break
                end = min(s + size, 1.0, _place(plan, output + 1, segment) if control.reads_time else 1.0)
                size = size if end == s + size else end - s
            if newton is None:
                for stage in range(1, stages + 1):
                    _combine(new, x, 1.0, plan.halves[0, stage, :stage], end - s, slopes, count)
                    if stage < stages:
                        place = end if plan.fractions[stage] >= 1 else s + plan.fractions[stage] * size
                        _slope(field, plan, system, workspaces, segment, place, new, slopes + stage * count)
                progress[EVALUATIONS] += stages - 1
                if is_adaptive:
                    _combine(error, new, 0.0, plan.error, size, slopes, count)
            else:
                copy(x, new, count)
                _try_implicitly(
                    newton, field, plan, system, workspaces, segment, (s, end), slopes, new, error
                )
            if is_adaptive:
                ratio = _norm(system, control, error, x, new)
                size = next_size(size, ratio, order)
                if ratio > 1:
                    continue
        while _place(plan, output, segment) <= end:
            if states.size and plan.places[output] < end:
                copy(x, error, count)
                for stage in range(stages):
                    weight = steps.dense_weight(plan.dense, stage, (plan.places[output] - s) / (end - s))
                    _add(error, error, (end - s) * weight, slopes + stage * count, count)
            if states.size:
                _store(field, system, error if plan.places[output] < end else new, states[output])
            output, tries = output + 1, 0.0
        copy(new, x, count)
        copy(slopes + (stages - 1) * count, slopes, count)
        if progress[ACCEPTED] + taken == 0:
            _store(field, system, x, ends[0])
        knots[0, taken], knots[1, taken] = segment, end
        s, has_slope, taken = end, True, taken + 1
        if end == 1:
            _leave(field, plan, system, segment, x)
            segment, s, size, tries, has_slope = segment + 1, 0.0, 0.0, 0.0, False
        elif taken == knots.shape[1]:
            stride = size * length
    _store(field, system, x, ends[1])
    if system.events.is_adjoint:
        _store(field, system, x + system.blocks * field.state, ends[2])
    progress[SEGMENT], progress[PLACE], progress[STRIDE], progress[OUTPUT] = segment, s, stride, output
    progress[TRIES] = tries
    progress[ACCEPTED] += taken
    return status
