"""Laying a scheme out for the kernels."""

import numpy as np
import torch

from relode.ode.controls import Control
from relode.ode.drive import Drive
from relode.ode.fused.steps import Plan
from relode.ode.grid import Grid
from relode.ode.stepping import Scheme
from relode.ode.tableaus import Tableau

# A block of 32 trajectories hides the loops' overhead; a few trajectories would leave most of it idle.
NARROW, WIDE = 4, 32
SCALARS = {torch.float32: np.float32, torch.float64: np.float64}


def make_plan(scheme: Scheme, control: Control, width: int, trajectories: int, dtype: torch.dtype) -> Plan:
    lanes, scalar = NARROW if trajectories <= 3 * NARROW else WIDE, SCALARS[dtype]
    key = (id(scheme.tableau), control, width, lanes, dtype, scheme.drive is None)
    if key not in scheme.grid.tables:
        scheme.grid.tables[key] = _plan(
            scheme.grid, scheme.tableau, control, width, lanes, scalar, scheme.drive
        )
    plan = scheme.grid.tables[key]
    if scheme.drive is None:
        return plan
    if lanes not in scheme.drive.tables:
        coefficients = scheme.drive.coefficients.numpy()
        intervals, terms, inputs = *coefficients.shape[:2], coefficients.shape[-1]
        by_trajectory = coefficients.reshape(intervals, terms, -1, inputs).swapaxes(2, 3)
        scheme.drive.tables[lanes] = _table(by_trajectory, lanes, scalar)
    return plan._replace(drive=scheme.drive.tables[lanes])


def _plan(
    grid: Grid, tableau: Tableau, control: Control, width: int, lanes: int, scalar: type, drive: Drive | None
) -> Plan:
    steps = slice(None) if control.nodes > 1 else slice(1)
    start, end = grid.points[:-1, None][steps], grid.points[1:, None][steps]
    first, shares = control.mix(start, end, grid.stage_times(tableau.fractions)[steps])
    unused = _table(np.zeros((1, 1)), lanes, scalar)
    fractions = unused
    if drive is not None:
        offsets, lengths = (_compact(array)[:, None] for array in (grid.offsets, grid.shares))
        fractions = _table(offsets + np.array(tableau.fractions)[:, None] * lengths, lanes, scalar)
    return Plan(
        like=(scalar(0),) * lanes,
        tableau=tableau.by_component(width).astype(scalar),
        outputs=grid.outputs,
        intervals=grid.intervals,
        sizes=_table(np.diff(grid.points, axis=0), lanes, scalar),
        fractions=fractions,
        drive=unused,
        first=np.ascontiguousarray(first),
        shares=_table(shares, lanes, scalar),
    )


def _compact(array: np.ndarray) -> np.ndarray:
    """One column in place of many equal ones."""
    return array[:, :1] if (array == array[:, :1]).all() else array


def _table(array: np.ndarray, lanes: int, scalar: type) -> np.ndarray:
    """(rows, ..., 1 or trajectories) → (blocks, rows, vectors × lanes). Spare lanes repeat the last trajectory."""
    trajectories = array.shape[-1]
    blocks = -(-trajectories // lanes)
    padded = array.reshape(len(array), -1, trajectories)[
        ..., np.minimum(np.arange(blocks * lanes), trajectories - 1)
    ]
    by_block = padded.reshape(len(array), -1, blocks, lanes).transpose(2, 0, 1, 3)
    return np.array(by_block, dtype=scalar, order="C").reshape(blocks, len(array), -1)
