"""Laying steps and inputs out for the kernels."""

import math
from typing import Any

import numpy as np
from torch import Tensor

from relode.compiler.llvm.loops import VECTOR
from relode.compiler.llvm.program import Program
from relode.errors import InputError
from relode.ode.cpu.steps import Plan
from relode.ode.drive import Drive
from relode.ode.fields.chain import Schedule
from relode.ode.methods.grid import Grid
from relode.ode.methods.tableaus import Tableau

MOST_PLANS = 16  # that a grid keeps


def plan_for(
    grid: Grid,
    tableau: Tableau,
    schedule: Schedule,
    program: Program,
    drive: Drive | None,
    inputs: Tensor | None,
    samples: int,
) -> Plan:
    """`inputs` are the joined coefficients of the `drive`."""
    if grid.points.shape[1] not in (1, samples):
        raise InputError(f"There are times for {grid.points.shape[1]} trajectories, but {samples} states.")
    key = (
        tableau,
        schedule.graph if schedule.first is not None else None,
        program.lanes,
        program.dtype,
        program.width,
    )
    plan = grid.tables.get(key)
    if plan is None:
        if len(grid.tables) >= MOST_PLANS:
            grid.tables.clear()
        plan = grid.tables[key] = _plan(grid, tableau, schedule, program)
    if drive is None or inputs is None:
        return plan
    coefficients = inputs.numpy(force=True)
    coefficients = coefficients.reshape(*coefficients.shape[:2], -1, coefficients.shape[-1]).swapaxes(2, 3)
    if len(coefficients) <= grid.intervals.max() or coefficients.shape[3] not in (1, samples):
        raise InputError("The inputs do not cover every interval and trajectory of the solve.")
    if schedule.first is None:
        if (program.lanes, program.dtype) not in drive.tables:
            drive.tables[program.lanes, program.dtype] = _table(coefficients, program)
        return plan._replace(inputs=drive.tables[program.lanes, program.dtype])
    by_step = coefficients[grid.intervals]
    if schedule.signals is not None:
        (steps, terms, inputs, count), signals = by_step.shape, schedule.signals
        both = np.zeros((steps, terms, inputs + signals.shape[1], max(count, signals.shape[2])))
        both[:, :, :inputs], both[:, 0, inputs:] = by_step, signals
        by_step = both
    return plan._replace(inputs=_table(by_step, program))


def _plan(grid: Grid, tableau: Tableau, schedule: Schedule, program: Program) -> Plan:
    """Numba compiles anew for an array that is strided or read-only."""
    second_half = np.zeros(program.state * VECTOR if tableau.second_half else 0, program.dtype)
    second_half[program.width // 2 * program.lanes :] = 1
    signals = schedule.signals
    arrays: dict[str, Any] = {
        "points": grid.points,
        "sizes": grid.sizes,
        "offsets": grid.offsets,
        "shares": grid.shares,
        "outputs": grid.outputs,
        "places": np.ones(len(grid.outputs)) if grid.places is None else grid.places,
        "fractions": np.array(tableau.fractions, np.float64),
        "halves": tableau.halves,
        "dense": tableau.dense,
        "error": np.array(tableau.error, np.float64),
        "second_half": second_half,
        "rows": grid.intervals if schedule.first is None else np.arange(len(grid)),
        "first": np.empty(0, np.int64) if schedule.first is None else schedule.first,
        "inputs": np.empty((0, 0, 0, 0), program.dtype)
        if signals is None
        else _table(signals[:, None], program),
    }
    return Plan(margin=grid.margin, **{name: x if x.flags.carray else x.copy() for name, x in arrays.items()})


def _table(array: np.ndarray, program: Program) -> np.ndarray:
    """(rows, terms, inputs, 1 or samples) → (1 or blocks, rows, terms, inputs × lanes). Spare lanes repeat the last
    sample, and a lone sample fills a whole vector."""
    samples, lanes = array.shape[-1], program.lanes
    blocks = -(-samples // lanes)
    chosen = np.minimum(
        np.arange(blocks)[:, None] * lanes + np.arange(program.pitch * VECTOR) % lanes, samples - 1
    )
    by_block = np.array(np.moveaxis(array[..., chosen], 3, 0), dtype=program.dtype, order="C")
    return by_block.reshape(blocks, *array.shape[:2], -1)


def untabled(
    table: np.ndarray, program: Program, samples: int, intervals: np.ndarray | None, shape: tuple[int, ...]
) -> np.ndarray:
    """From a gradient that is laid out as `_table` is to one for coefficients of this `shape`.

    If the table has a row for each step, those lie in the `intervals`.
    """
    blocks, rows, terms, _ = table.shape
    by_lane = table.reshape(blocks, rows, terms, program.inputs, -1)[..., : shape[-1], : program.lanes]
    by_sample = by_lane.transpose(1, 2, 0, 4, 3).reshape(rows, terms, -1, shape[-1])[:, :, :samples]
    found = by_sample if math.prod(shape[2:-1]) == samples else by_sample.sum(axis=2, keepdims=True)
    if intervals is not None:
        by_step, found = found, np.zeros((shape[0], *found.shape[1:]), found.dtype)
        np.add.at(found, intervals, by_step)
    return np.ascontiguousarray(found).reshape(shape)
