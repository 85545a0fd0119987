"""The kernel in which each sample chooses its own steps, for the solve itself and for the continuous adjoint.

A block's lanes try their steps together, and wait for each other at the end of each segment. A try is an ordinary
step of a `trial` plan, in which each sample's times are written anew. The adjoint's steps are chosen by y and z. The
gradient, which the samples share, then gets the part of those that were accepted.
"""

import math
from typing import NamedTuple

from numpy import ndarray

from relode.ode.cpu import implicit, steps
from relode.ode.cpu.compiling import inlined, kernel, part
from relode.ode.cpu.controlled import Events, enter, is_too_small
from relode.ode.cpu.newton import Newton, of_sample
from relode.ode.cpu.simd import Vectors, scalars, vectors
from relode.ode.cpu.steps import Field, Plan, Work, add_scaled, copy, fill
from relode.ode.methods import step_control
from relode.ode.methods.step_control import DONE, PAUSED, SPENT, STALLED, STALLED_AT_NAN, StepControl

own_end, own_stride = part(step_control.own_end), part(step_control.own_stride)


class Course(NamedTuple):
    """Each sample's way through the segments. All but the first four have the samples as their last axis."""

    order: int
    moving: int  # the entries of a sample's state whose error counts
    control: StepControl
    rounds: ndarray  # (blocks, segments): the tries of each block
    statuses: ndarray  # PAUSED until a sample is done or has failed, and if `ends` is too short for it
    segments: ndarray
    places: ndarray
    tried: ndarray  # where its present try ends
    strides: ndarray
    errors: ndarray
    tries: ndarray
    tolerances: ndarray  # (2, 1 or `moving`, 1 or samples)
    counts: ndarray  # of its steps in each segment
    totals: ndarray
    ends: ndarray  # of those steps, unless it is empty


class Results(NamedTuple):
    """`states` has y at the outputs, and `last` y after the first step, y at the end, and z there."""

    states: ndarray
    last: ndarray


@inlined
def _span(plan: Plan, segment: int, sample: int) -> float:
    return plan.sizes[segment, min(sample, plan.sizes.shape[1] - 1)]


@part
def _propose(plan: Plan, trial: Plan, course: Course, segment: int, sample: int) -> int:
    """Write a sample's next try into `trial`. One that has crossed the segment takes a step of size zero."""
    column, place, span = (
        min(sample, plan.sizes.shape[1] - 1),
        course.places[sample],
        _span(plan, segment, sample),
    )
    end, control = 1.0, course.control
    if place < 1:
        end = own_end(place, course.strides[sample], abs(span), control.max_step)
        course.tries[sample] += 1
        if end < 1 and is_too_small(end - place, place):
            return STALLED if course.errors[sample] < math.inf else STALLED_AT_NAN
        if course.tries[sample] > control.budget + abs(span) / control.max_step:
            return SPENT
    start, share = plan.points[segment, column], plan.shares[segment, column]
    course.tried[sample] = end
    trial.points[segment, sample] = start + place * span
    trial.points[segment + 1, sample] = plan.points[segment + 1, column] if end == 1 else start + end * span
    trial.sizes[segment, sample] = (end - place) * span
    trial.offsets[segment, sample] = plan.offsets[segment, column] + place * share
    trial.shares[segment, sample] = (end - place) * share
    return DONE


@inlined
def _write_error(field: Field, plan: Plan, work: Work, error: Vectors) -> None:
    fill(error, field.state, 0.0)
    for stage in range(len(plan.fractions)):
        slope = work.slopes + stage * field.state
        add_scaled(error, error, plan.error[stage], work.sizes, field.pitch, slope, field.state)


@part
def _judge(
    course: Course, lanes: int, samples: range, error: Vectors, before: Vectors, after: Vectors
) -> None:
    """Raise each sample's error to the root mean square of this one, in tolerances."""
    _, entries, columns = course.tolerances.shape
    for sample in samples:
        total, column = 0.0, min(sample, columns - 1)
        for i in range(course.moving):
            at, entry = i * lanes + sample - samples.start, min(i, entries - 1)
            size = max(abs(scalars(before)[at]), abs(scalars(after)[at]))
            allowed = course.tolerances[1, entry, column] + course.tolerances[0, entry, column] * size
            total += (scalars(error)[at] / allowed) ** 2
        found = math.sqrt(total / course.moving) if total < math.inf else math.inf
        course.errors[sample] = max(course.errors[sample], found)


@part
def _decide(trial: Plan, course: Course, segment: int, samples: range, is_adjoint: bool) -> bool:
    """Accept or reject each try, and leave the sizes of the accepted ones in `trial`. Says whether there is any.

    A NaN in one lane would spoil the adjoint's gradient, so the others then try their steps again.
    """
    is_spoilt, has_moved = False, False
    for sample in samples:
        is_spoilt |= is_adjoint and course.errors[sample] == math.inf
    for sample in samples:
        end, error, taken = course.tried[sample], course.errors[sample], abs(trial.sizes[segment, sample])
        if is_spoilt and error < math.inf:
            course.tries[sample] -= 1
        elif taken:
            course.strides[sample] = own_stride(course.strides[sample], taken, end == 1, error, course.order)
        if course.places[sample] == 1 or is_spoilt or (error > 1 and taken):
            trial.sizes[segment, sample] = 0.0
            continue
        if len(course.ends):
            course.ends[course.totals[sample], sample] = end
        course.places[sample], has_moved = end, True
        course.counts[segment, sample] += 1
        course.totals[sample] += 1
    return has_moved


@part
def _take_moved(
    field: Field, trial: Plan, segment: int, samples: range, source: Vectors, out: Vectors, width: int
) -> None:
    """Copy the lanes of the samples that have moved. Spare lanes follow the last sample."""
    for lane in range(field.lanes):
        if trial.sizes[segment, min(samples.start + lane, samples.stop - 1)] != 0:
            for i in range(width):
                scalars(out)[i * field.lanes + lane] = scalars(source)[i * field.lanes + lane]


@inlined
def _reverse(trial: Plan, segment: int, samples: range) -> None:
    for sample in samples:
        trial.sizes[segment, sample] = -trial.sizes[segment, sample]


@part
def _add_gradient(
    field: Field,
    trial: Plan,
    work: Work,
    block: int,
    segment: int,
    z: Vectors,
    seed: Vectors,
    records: Vectors,
    gradient: Vectors,
) -> None:
    """g′ = −(∂f/∂θ)ᵀz over the accepted steps, whose sizes are reversed. `work` still holds z's slopes."""
    stages = len(trial.fractions)
    steps.spread(trial.sizes[segment], block, field.lanes, work.sizes)
    for stage in range(stages):
        weight = trial.halves[0, stages, stage]
        if weight != 0:
            steps.combine(field, trial, work, stage, z, seed)
            for i in range(field.state):
                seed[i] *= weight * work.sizes[i & (field.pitch - 1)]
            steps.pull(field, trial, work, block, segment, stage, records, seed, gradient)


@part
def _begin_round(plan: Plan, trial: Plan, course: Course, segment: int, samples: range) -> int:
    """DONE if the tries are written, and else why the block stops."""
    for sample in samples:
        is_full = 0 < len(course.ends) <= course.totals[sample]
        status = PAUSED if is_full else _propose(plan, trial, course, segment, sample)
        if status != DONE:
            course.statuses[sample], course.segments[sample] = status, segment
            return status
        course.errors[sample] = 0.0
    return DONE


@inlined
def _has_crossed(course: Course, samples: range) -> bool:
    crossed = True
    for sample in samples:
        crossed &= course.places[sample] == 1
    return crossed


@kernel
def adapt(
    begin: int,
    end: int,
    memory: ndarray,
    field: Field,
    plan: Plan,
    newton: Newton | None,
    trial: Plan,
    events: Events,
    course: Course,
    results: Results,
    count: int,
) -> None:
    """For the blocks that are PAUSED, from the start.

    Memory: `count` vectors of gradient, six states, and a step's records.
    """
    gradient, (_, total, width) = vectors(memory, 0), results.last.shape
    work, size, stages = steps.work_in(gradient + count, field, plan), field.state, len(plan.fractions)
    y, z, new_y, new_z = work.rest, work.rest + size, work.rest + 2 * size, work.rest + 3 * size
    error, first_slope, records = work.rest + 4 * size, work.rest + 5 * size, work.rest + 6 * size
    fill(gradient, count, 0.0)
    for block in range(begin, end):
        samples = range(block * field.lanes, min((block + 1) * field.lanes, total))
        if course.statuses[samples.start] != PAUSED:
            continue
        fill(work.rest, 6 * size, 0.0)
        for sample in samples:
            course.strides[sample] = course.errors[sample] = course.totals[sample] = 0
        status, output = DONE, 1
        for segment in range(len(plan.rows)):
            enter(field, events, segment, block, y, z)
            course.rounds[block, segment] = 0
            for sample in samples:
                course.places[sample] = course.tries[sample] = course.counts[segment, sample] = 0
            if not events.is_adjoint:
                copy(y, records, size)
                steps.evaluate(field, plan, work, block, segment, 0.0, records, first_slope)
            while not _has_crossed(course, samples):
                if field.stop[0]:
                    return
                status = _begin_round(plan, trial, course, segment, samples)
                if status != DONE:
                    break
                course.rounds[block, segment] += 1
                copy(y, new_y, size)
                if newton is None:
                    copy(first_slope, work.slopes, size)
                    steps.advance(
                        field, trial, work, block, segment, new_y, records, 0 if events.is_adjoint else 1
                    )
                    _write_error(field, plan, work, error)
                else:
                    own = of_sample(newton, block)
                    taken = implicit.attempt(
                        own, field, trial, work, block, segment, (0.0, 1.0), new_y, records
                    )
                    implicit.write_error(own, field, taken, first_slope, 1.0, error)
                _judge(course, field.lanes, samples, error, y, new_y)
                if events.is_adjoint:
                    _reverse(trial, segment, samples)
                    copy(z, new_z, size)
                    steps.carry(
                        field.pull_state, field, trial, work, block, segment, new_z, records, gradient
                    )
                    _write_error(field, plan, work, error)
                    _judge(course, field.lanes, samples, error, z, new_z)
                if not _decide(trial, course, segment, samples, events.is_adjoint):
                    continue
                _take_moved(field, trial, segment, samples, new_y, y, width)
                if events.is_adjoint:
                    _add_gradient(field, trial, work, block, segment, z, error, records, gradient)
                    _take_moved(field, trial, segment, samples, new_z, z, width)
                else:
                    _take_moved(
                        field, trial, segment, samples, work.slopes + (stages - 1) * size, first_slope, width
                    )
                for sample in samples:
                    for i in range(width if course.totals[sample] == 1 else 0):
                        results.last[0, sample, i] = scalars(y)[i * field.lanes + sample - samples.start]
            if status != DONE:
                break
            if plan.outputs[output] == segment + 1:
                steps.store(y, block, field.lanes, results.states[output])
                output += 1
        steps.store(y, block, field.lanes, results.last[1])
        steps.store(z, block, field.lanes, results.last[2])
        for sample in samples:
            if course.statuses[sample] == PAUSED and status != PAUSED:
                course.statuses[sample] = DONE
