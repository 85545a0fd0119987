"""Radau's step and its transpose for any field. A block is one sample, whose factors are its own.

The iteration goes on nearly to round-off, so that the solve is smooth in its weights, and its gradient exact.
"""

import math

from relode.ode.cpu import newton as equations
from relode.ode.cpu import steps
from relode.ode.cpu.compiling import inlined, part
from relode.ode.cpu.newton import CHANGE, FORWARD, RATE, TRANSPOSED, Newton, needs_jacobian, of_sample
from relode.ode.cpu.simd import Vectors, scalars
from relode.ode.cpu.steps import Field, Plan, Work, copy, fill

# A step that was accepted converges again. If this share of it is left nonetheless, its result is NaN.
UNCONVERGED = 0.01


@part
def _write_jacobian(
    newton: Newton, field: Field, plan: Plan, work: Work, step: int, record: Vectors, direction: int
) -> None:
    count, seed = len(newton.jacobian), work.slopes + field.state
    fill(seed, field.state, 0.0)
    for i in range(count):
        scalars(seed)[i] = 1.0
        steps.multiply(field.pull_state, field, plan, work, step, record, seed, work.spare, work.spare)
        scalars(seed)[i] = 0.0
        for k in range(count):
            if direction == FORWARD:
                newton.jacobian[i, k] = scalars(work.spare)[k]
            else:
                newton.jacobian[k, i] = scalars(work.spare)[k]


@part
def attempt(
    newton: Newton,
    field: Field,
    plan: Plan,
    work: Work,
    block: int,
    step: int,
    span: tuple[float, float],
    state: Vectors,
    records: Vectors,
) -> float:
    """Move `state` over that `span` of a step, leaving a record of each stage, and the last slope. Returns the size."""
    count, (start, end) = len(newton.start), span
    size = (end - start) * plan.sizes[step, min(block, plan.sizes.shape[1] - 1)]
    if size == 0:
        return size
    for i in range(count):
        newton.start[i, 0] = scalars(state)[i]
    equations.begin(newton, size, FORWARD)
    while True:
        for stage in range(1, 4):
            record, slope = records + stage * field.record, work.slopes + stage * field.state
            copy(state, record, field.state)
            for i in range(count):
                scalars(record)[i] += newton.increments[stage - 1, i, 0]
            place = end if stage == 3 else start + plan.fractions[stage] * (end - start)
            steps.evaluate(field, plan, work, block, step, place, record, slope)
            for i in range(count):
                newton.slopes[stage - 1, i, 0] = scalars(slope)[i]
        if needs_jacobian(newton):
            _write_jacobian(newton, field, plan, work, step, records + field.record, FORWARD)
        if equations.correct(newton, size, field.precision):
            break
    for i in range(count):
        scalars(state)[i] += newton.increments[2, i, 0]
    return size


@part
def write_error(
    newton: Newton, field: Field, size: float, slope: Vectors, scale: float, out: Vectors
) -> None:
    """Of the attempt that was just made, from `scale` times the `slope` at its start."""
    fill(out, field.state, 0.0)
    if size != 0:
        errors = newton.real_right
        for i in range(len(errors)):
            errors[i, 0] = scale * scalars(slope)[i]
        equations.estimate_error(newton, size, errors)
        for i in range(len(errors)):
            scalars(out)[i] = errors[i, 0]


@inlined
def _has_converged(newton: Newton) -> bool:
    return newton.progress[CHANGE] * newton.progress[RATE] < UNCONVERGED


@part
def advance(
    every: Newton,
    field: Field,
    plan: Plan,
    work: Work,
    block: int,
    step: int,
    state: Vectors,
    records: Vectors,
) -> None:
    """As `steps.advance`. Factors are not kept past a checkpoint's place, so that checkpoints change no bit."""
    newton = of_sample(every, block)
    if step % steps.section_length(len(plan.rows)) == 0:
        equations.forget(newton)
    if attempt(newton, field, plan, work, block, step, (0.0, 1.0), state, records) and not _has_converged(
        newton
    ):
        fill(state, field.state, math.nan)


@part
def retreat(
    every: Newton,
    field: Field,
    plan: Plan,
    work: Work,
    block: int,
    step: int,
    adjoint: Vectors,
    records: Vectors,
    gradient: Vectors,
) -> None:
    """As `steps.retreat`. The slopes' cotangents K solve A⁻ᵀK = h·(JᵢᵀKᵢ + the `adjoint`, at the last stage)."""
    size = plan.sizes[step, min(block, plan.sizes.shape[1] - 1)]
    newton, seed = of_sample(every, block), work.slopes
    if (step + 1) % steps.section_length(len(plan.rows)) == 0:
        equations.forget(newton)
    if size == 0:
        return
    count = len(newton.start)
    fill(seed, field.state, 0.0)
    for i in range(count):
        newton.start[i, 0] = 0.0
    equations.begin(newton, size, TRANSPOSED)
    while True:
        for stage in range(3):
            for i in range(count):
                scalars(seed)[i] = newton.increments[stage, i, 0]
            record = records + (stage + 1) * field.record
            steps.multiply(field.pull_state, field, plan, work, step, record, seed, work.spare, work.spare)
            for i in range(count):
                newton.slopes[stage, i, 0] = scalars(work.spare)[i]
        for i in range(count):
            newton.slopes[2, i, 0] += scalars(adjoint)[i]
        if needs_jacobian(newton):
            _write_jacobian(newton, field, plan, work, step, records + 2 * field.record, TRANSPOSED)
        if equations.correct(newton, size, field.precision):
            break
    for stage in range(3):
        for i in range(count):
            scalars(seed)[i] = newton.increments[stage, i, 0] if _has_converged(newton) else math.nan
        steps.pull(field, plan, work, block, step, stage + 1, records, seed, gradient)
        for i in range(field.state):
            adjoint[i] += work.spare[i]
