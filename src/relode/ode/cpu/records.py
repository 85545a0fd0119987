"""The kernel that simulates records with their sensitivities.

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
    """Record r begins at the row `firsts[r]`. `drives` are polynomials up to the next row."""

    firsts: np.ndarray
    times: np.ndarray
    drives: np.ndarray
    doses: np.ndarray


class Readout(NamedTuple):
    """What is wanted of each record, from its rows before `lasts`: `counts` values, each with its derivatives.

    `places` (rows, the first of what is observed) says where each goes among them, or is -1. At a row with a node,
    multiple shooting starts the state afresh. The gaps state/`sizes` − node are the record's last values.
    """

    lasts: np.ndarray
    places: np.ndarray
    counts: np.ndarray
    nodes: np.ndarray  # each row's, or -1
    gaps: np.ndarray  # for each record, the place of its first
    sizes: np.ndarray


class Jobs(NamedTuple):
    """The coordinates are the parameters', then the nodes', in `sizes`. A node that is NaN is set to the state."""

    records: np.ndarray
    values: np.ndarray
    scales: np.ndarray  # each parameter's derivative by its coordinate
    nodes: np.ndarray
    offsets: np.ndarray  # where each job's values begin among the results
    endings: np.ndarray  # the status, the time, the explicit steps, and the implicit ones


class Readings(NamedTuple):
    """Memory for the routines that run at rows."""

    value: np.ndarray
    start: np.ndarray
    jump: np.ndarray
    observe: np.ndarray
    observed: np.ndarray
    pace: np.ndarray

    @classmethod
    def of(cls, code: Code, width: int) -> "Readings":
        count, columns = code.states, code.states + code.parameters
        return cls(
            value=np.zeros(max(count, code.observed)),
            start=np.zeros((count, columns)),
            jump=np.zeros((count, columns)),
            observe=np.zeros((code.observed, columns)),
            observed=np.zeros((code.observed, width)),
            pace=np.zeros(4),
        )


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
def _store(code: Code, source: np.ndarray, factor: float, node: int, result: np.ndarray) -> None:
    """A value and its derivatives, of which those past the parameters' are by this node."""
    for column in range(1 + code.parameters):
        result[column] = factor * source[column]
    for column in range(1 + code.parameters, len(source)):
        result[column + node * code.states] = factor * source[column]


@part
def _restart(
    code: Code, sizes: np.ndarray, work: Work, nodes: np.ndarray, node: int, gaps: np.ndarray
) -> None:
    first = 1 + code.parameters
    for i in range(code.states):
        if math.isnan(nodes[node, i]):
            nodes[node, i] = work.state[i, 0] / sizes[i]
        gap = gaps[node * code.states + i]
        _store(code, work.state[i], 1 / sizes[i], max(node - 1, 0), gap)
        gap[0] -= nodes[node, i]
        gap[first + node * code.states + i] = -1.0
        for column in range(work.state.shape[1]):
            work.state[i, column] = 0.0
        work.state[i, 0], work.state[i, first + i] = nodes[node, i] * sizes[i], sizes[i]


@part
def _observe(
    code: Code, places: np.ndarray, work: Work, readings: Readings, node: int, results: np.ndarray
) -> None:
    is_wanted = False
    for i in range(len(places)):
        is_wanted |= places[i] >= 0
    if not is_wanted:
        return
    observed = readings.observed[: len(places)]
    run(code.observe, work, readings.value, readings.observe)
    chain(work, readings.value, readings.observe, work.state, observed)
    for i in range(len(places)):
        if places[i] >= 0:
            _store(code, observed[i], 1.0, node, results[places[i]])


@part
def _simulate(
    code: Code,
    method: Method,
    rows: Rows,
    readout: Readout,
    work: Work,
    switches: Switches,
    readings: Readings,
    jobs: Jobs,
    job: int,
    results: np.ndarray,
) -> int:
    record, ending = jobs.records[job], jobs.endings[job]
    first, last = rows.firsts[record], readout.lasts[record]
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
        elif readout.nodes[row] >= 0:
            node = readout.nodes[row]
            _restart(code, readout.sizes, work, jobs.nodes[job], node, results[readout.gaps[record] :])
        place(code, work, work.state, 0.0)
        _observe(code, readout.places[row], work, readings, node, results)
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
    code: Code,
    method: Method,
    rows: Rows,
    readout: Readout,
    work: Work,
    switches: Switches,
    readings: Readings,
    jobs: Jobs,
    results: np.ndarray,
) -> None:
    """Each row of `results` gets a value, and its derivatives by the job's coordinates."""
    for job in range(len(jobs.records)):
        jobs.endings[job, 0] = _simulate(
            code, method, rows, readout, work, switches, readings, jobs, job, results[jobs.offsets[job] :]
        )
