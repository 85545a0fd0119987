"""The kernel that simulates records with their sensitivities, and sums the normal equations of their residuals.

A job is one record at one set of parameters. Each takes its own steps, and none that fails stops the others.
"""

import math
from typing import NamedTuple

import numpy as np

from relode.ode.cpu.compiling import kernel, part
from relode.ode.cpu.controlled import size_factor
from relode.ode.cpu.newton import forget
from relode.ode.cpu.record_slopes import Code, Work, chain, live_index, place, run
from relode.ode.cpu.record_steps import Method, copy, explicit_step, implicit_step, stiffness
from relode.ode.cpu.record_switches import Switches, cross, first_change, look, settle
from relode.ode.methods import radau
from relode.ode.methods.step_control import (
    DONE,
    NO_OUTPUT,
    NO_SLOPE,
    NO_START,
    SLIDING,
    SPENT,
    STABILITY_EDGE,
    STALLED,
)

# A record is stiff after so many steps at the edge of stability, with no run of the second number within it.
STIFF_STEPS, CALM_STEPS = 15, 6
# The entries of a `pace`: the next step, whether it is implicit, and those two counts.
SIZE, IS_IMPLICIT, STIFF_COUNT, CALM_COUNT = range(4)
STEPS_PER_ROW = 20  # by which each row adds to a record's budget
# Shares of the interval between two rows: how closely a switch is found, and the finest search for hidden ones.
SWITCH_ACCURACY, FINEST_SEARCH = 1e-11, 1 / 256
SLIDING_SWITCHES = 40  # in a row, with no time between them: the state is caught on the switch
IMPLICIT_ORDER = radau.ERROR_ORDER


class Rows(NamedTuple):
    """Record r has the rows from `firsts[r]` up to `lasts[r]`. `drives` are polynomials up to the next row.

    A residual is `weights`·(observed − `targets`), of logarithms if `is_log`. At a row with a node, multiple shooting
    starts the state afresh, and adds the residuals `continuity`·(state − node)/`sizes`.
    """

    firsts: np.ndarray
    lasts: np.ndarray
    times: np.ndarray
    drives: np.ndarray
    doses: np.ndarray
    targets: np.ndarray
    weights: np.ndarray
    is_log: bool
    nodes: np.ndarray  # each row's, or -1
    sizes: np.ndarray
    continuity: float


class Jobs(NamedTuple):
    """The coordinates are the parameters', then the nodes', in `sizes`. A node that is NaN is set to the state."""

    records: np.ndarray
    values: np.ndarray
    scales: np.ndarray
    nodes: np.ndarray
    losses: np.ndarray
    gradients: np.ndarray  # Jᵀr
    matrices: np.ndarray  # JᵀJ
    endings: np.ndarray  # the status, the time, the explicit steps, and the implicit ones
    kept: np.ndarray  # unless empty, what is observed at each row, with its sensitivities


class Readings(NamedTuple):
    """Memory for the routines that run at rows."""

    value: np.ndarray
    start: np.ndarray
    jump: np.ndarray
    observe: np.ndarray
    observed: np.ndarray
    derivatives: np.ndarray
    pace: np.ndarray

    @classmethod
    def of(cls, code: Code, width: int) -> "Readings":
        count, columns = code.states, code.states + code.parameters
        jacobians = (np.zeros((rows, columns)) for rows in (count, count, code.observed))
        value, observed = np.zeros(max(count, code.observed)), np.zeros((code.observed, width))
        return cls._make([value, *jacobians, observed, np.zeros(width - 1), np.zeros(4)])


@part
def _watch_stiffness(method: Method, work: Work, pace: np.ndarray, size: float) -> None:
    if stiffness(work, len(method.fractions), size) > STABILITY_EDGE:
        pace[STIFF_COUNT] += 1
        pace[CALM_COUNT] = 0
        if pace[STIFF_COUNT] >= STIFF_STEPS:
            pace[IS_IMPLICIT] = True
    else:
        pace[CALM_COUNT] += 1
        if pace[CALM_COUNT] >= CALM_STEPS:
            pace[STIFF_COUNT] = 0


@part
def _advance(
    code: Code,
    method: Method,
    work: Work,
    switches: Switches,
    pace: np.ndarray,
    ending: np.ndarray,
    budget: float,
) -> int:
    """From one row to the next."""
    length, last, elapsed, limit, caught = work.clock[1], work.slopes[len(work.slopes) - 1], 0.0, math.inf, 0
    accuracy = SWITCH_ACCURACY * length + 2.0**-50 * abs(work.clock[0])
    is_fixed, switched = len(method.error) == 0, -math.inf
    if is_fixed:
        pace[SIZE] = length / max(method.steps, math.ceil(length / method.max_step * (1 - 1e-9)))
    elif pace[SIZE] == 0:
        pace[SIZE] = length / 10
    settle(code, work, switches, 0.0)
    for i in range(code.states):
        if not math.isfinite(work.slopes[0, i, 0]):
            return NO_SLOPE
    budget = min(budget, ending[2] + ending[3] + method.budget)
    while elapsed < length:
        size, ending[1] = min(pace[SIZE], method.max_step, limit), work.clock[0] + elapsed
        is_last = size * (1 + 1e-9) >= length - elapsed
        if is_last:
            size = length - elapsed
        if ending[2] + ending[3] >= budget:
            return SPENT
        if size <= 2.0**-50 * elapsed or size < 1e-100 * length:
            return STALLED
        is_implicit = pace[IS_IMPLICIT] > 0
        if is_implicit:
            error, order = implicit_step(code, method, work, elapsed, size), IMPLICIT_ORDER
        else:
            error, order = explicit_step(code, method, work, elapsed, size), method.order
        ending[2 + int(is_implicit)] += 1
        if is_fixed and error != 0:
            return STALLED
        factor = size_factor(error, order)
        if not is_fixed and (factor < 1 or size * factor > pace[SIZE]):
            pace[SIZE] = size * factor
        if not error <= 1:
            continue
        if method.may_turn_implicit and not is_implicit:
            _watch_stiffness(method, work, pace, size)
        for i in range(code.states):
            if (
                work.new[i, 0] < 0 and work.sources[i] == 0
            ):  # its slope was taken at zero, where it has arrived
                for column in range(work.new.shape[1]):
                    work.new[i, column] = 0.0
        which = -1
        if code.switches:
            look(code, work, switches, work.new, last, elapsed + size, switches.after)
            which, share, bends = first_change(code, work, switches, size)
            if bends and size > FINEST_SEARCH * length:
                limit = size / 2
                continue
            if which >= 0 and (1 - share) * size > accuracy:
                limit = share * size + accuracy / 2
                continue
            limit = 2 * limit if which < 0 else math.inf
            copy(switches.after, switches.before)
        elapsed = length if is_last else elapsed + size
        copy(work.new, work.state)
        copy(last, work.slopes[0])
        for i in range(code.states):
            work.peaks[i] = max(work.peaks[i], abs(work.state[i, 0]))
        if which >= 0:
            cross(code, work, switches, which, elapsed)
            caught, switched = caught + 1 if elapsed - switched < 1e4 * accuracy else 0, elapsed
            if caught > SLIDING_SWITCHES:
                return SLIDING
    return DONE


@part
def _add(jobs: Jobs, job: int, residual: float, derivatives: np.ndarray, parameters: int, shift: int) -> None:
    """One residual. Its `derivatives` past the parameters' belong `shift` coordinates further on."""
    jobs.losses[job] += residual * residual
    for a in range(len(derivatives)):
        if derivatives[a] != 0:
            row = a + shift * (a >= parameters)
            jobs.gradients[job, row] += derivatives[a] * residual
            for b in range(parameters):
                jobs.matrices[job, row, b] += derivatives[a] * derivatives[b]
            for b in range(parameters, len(derivatives)):
                jobs.matrices[job, row, b + shift] += derivatives[a] * derivatives[b]


@part
def _restart(code: Code, rows: Rows, work: Work, readings: Readings, jobs: Jobs, job: int, node: int) -> None:
    count, parameters, derivatives = code.states, code.parameters, readings.derivatives
    shift = max(node - 1, 0) * count
    for i in range(count):
        if math.isnan(jobs.nodes[job, node, i]):
            jobs.nodes[job, node, i] = work.state[i, 0] / rows.sizes[i]
        weight, own = rows.continuity, parameters + node * count + i
        residual = weight * (work.state[i, 0] / rows.sizes[i] - jobs.nodes[job, node, i])
        for a in range(len(derivatives)):
            derivatives[a] = weight * work.state[i, 1 + a] / rows.sizes[i]
            other = a + shift * (a >= parameters)
            jobs.matrices[job, own, other] -= weight * derivatives[a]
            jobs.matrices[job, other, own] -= weight * derivatives[a]
            work.state[i, 1 + a] = 0.0
        _add(jobs, job, residual, derivatives, parameters, shift)
        jobs.gradients[job, own] -= weight * residual
        jobs.matrices[job, own, own] += weight * weight
        work.state[i, 0], work.state[i, 1 + parameters + i] = (
            jobs.nodes[job, node, i] * rows.sizes[i],
            rows.sizes[i],
        )


@part
def _measure(
    code: Code, rows: Rows, work: Work, readings: Readings, jobs: Jobs, job: int, row: int, node: int
) -> bool:
    outputs, derivatives = rows.targets.shape[1], readings.derivatives
    observed = jobs.kept[row] if len(jobs.kept) else readings.observed[:outputs]
    run(code.observe, work, readings.value, readings.observe)
    chain(work, readings.value, readings.observe, work.state, observed)
    for i in range(outputs):
        if not math.isnan(rows.targets[row, i]):
            value, factor, total = observed[i, 0], rows.weights[i], 0.0
            if rows.is_log:
                value, factor = math.log(value), factor / value
            for a in range(len(derivatives)):
                derivatives[a] = factor * observed[i, 1 + a]
                total += derivatives[a] ** 2
            residual = rows.weights[i] * (value - rows.targets[row, i])
            if not total + residual**2 < 1e280:
                return False
            _add(jobs, job, residual, derivatives, code.parameters, node * code.states)
    return True


@part
def _simulate(
    code: Code,
    method: Method,
    rows: Rows,
    work: Work,
    switches: Switches,
    readings: Readings,
    jobs: Jobs,
    job: int,
) -> int:
    first, last, ending = rows.firsts[jobs.records[job]], rows.lasts[jobs.records[job]], jobs.endings[job]
    pace, node = readings.pace, 0
    pace[SIZE], pace[IS_IMPLICIT], pace[STIFF_COUNT], pace[CALM_COUNT] = 0, method.is_implicit, 0, 0
    forget(work.newton)
    for i in range(code.parameters):
        work.sources[code.states + i], work.scales[i] = jobs.values[job, i], jobs.scales[job, i]
    for row in range(first, last):
        ending[1] = work.clock[0] = rows.times[row]
        copy(rows.drives[row], work.drive)
        work.sources[live_index(code)] = 1.0
        place(code, work, work.state, 0.0)
        if row == first:
            run(code.start, work, readings.value, readings.start)
            chain(work, readings.value, readings.start, work.new, work.state)
            for i in range(code.states):
                work.peaks[i] = abs(work.state[i, 0])
                if not math.isfinite(work.peaks[i]):
                    return NO_START
        elif rows.nodes[row] >= 0:
            node = rows.nodes[row]
            _restart(code, rows, work, readings, jobs, job, node)
        place(code, work, work.state, 0.0)
        if not _measure(code, rows, work, readings, jobs, job, row, node):
            return NO_OUTPUT
        has_dose = False
        for i in range(code.doses):
            work.sources[live_index(code) - code.doses + i] = rows.doses[row, i]
            has_dose |= not math.isnan(rows.doses[row, i])
        if has_dose:
            run(code.jump, work, readings.value, readings.jump)
            chain(work, readings.value, readings.jump, work.state, work.new)
            copy(work.new, work.state)
        if row + 1 < last and rows.times[row + 1] > rows.times[row]:
            work.clock[1] = rows.times[row + 1] - rows.times[row]
            budget = method.record_budget + STEPS_PER_ROW * (last - first)
            status = _advance(code, method, work, switches, pace, ending, budget)
            if status:
                return status
    return DONE


@kernel
def simulate(
    code: Code, method: Method, rows: Rows, work: Work, switches: Switches, readings: Readings, jobs: Jobs
) -> None:
    for job in range(len(jobs.records)):
        jobs.endings[job, 0] = _simulate(code, method, rows, work, switches, readings, jobs, job)
