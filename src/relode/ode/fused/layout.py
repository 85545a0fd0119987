"""Laying a scheme out for the kernels."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from relode.errors import InputError
from relode.ode.controls import Control
from relode.ode.drive import Drive
from relode.ode.fields.dense import DenseField
from relode.ode.fused import dense, kernels, shallow
from relode.ode.fused.steps import Plan
from relode.ode.grid import Grid
from relode.ode.stepping import Scheme
from relode.ode.tableaus import Tableau

# A block of 32 trajectories hides the loops' overhead; a few trajectories would leave most of it idle.
NARROW, WIDE = 4, 32
MOST_LAYOUTS = 8  # that a grid keeps
SCALARS = {torch.float32: np.float32, torch.float64: np.float64}


class Layout(NamedTuple):
    """`places` is where the field wants each of its `weights`, if not in order. `record` and `scratch` count
    the vectors in one step's records and working memory, and `work` is about the number of multiplications."""

    field: Any
    plan: Plan
    lanes: int
    blocks: int
    weights: int
    places: np.ndarray | None
    record: int
    scratch: int
    work: int


def lay_out(scheme: Scheme, y0: Tensor) -> Layout:
    field, grid, tableau, drive = scheme
    assert isinstance(field, DenseField)
    field.check(y0, None if drive is None else drive.coefficients)
    count = y0.numel() // y0.shape[-1]
    key = (id(tableau), field.chain, field.activation, field.control, count, y0.dtype)
    layout = grid.tables.get(key)
    if layout is None:
        if len(grid.tables) >= MOST_LAYOUTS:
            grid.tables.clear()
        layout = grid.tables[key] = _layout(scheme, field, count, SCALARS[y0.dtype])
    if drive is None:
        return layout
    if (layout.lanes, y0.dtype) not in drive.tables:
        coefficients = drive.coefficients.numpy()
        intervals, terms, inputs = *coefficients.shape[:2], coefficients.shape[-1]
        by_trajectory = coefficients.reshape(intervals, terms, -1, inputs).swapaxes(2, 3)
        drive.tables[layout.lanes, y0.dtype] = _table(by_trajectory, layout.lanes, SCALARS[y0.dtype])
    table = drive.tables[layout.lanes, y0.dtype]
    if table.shape[1] <= grid.intervals[-1] or drive.coefficients[0, 0].numel() not in (
        field.chain.inputs,
        field.chain.inputs * count,
    ):
        raise InputError("The inputs do not cover every interval and trajectory of the solve.")
    return layout._replace(plan=layout.plan._replace(drive=table))


def _layout(scheme: Scheme, field: DenseField, count: int, scalar: type) -> Layout:
    chain, nodes = field.chain, field.control.nodes
    if scheme.grid.points.shape[1] not in (1, count):
        raise InputError(
            f"There are times for {scheme.grid.points.shape[1]} trajectories, but {count} states."
        )
    described: Any
    if shallow.suits(chain, nodes, count):
        lanes, (described, places) = 1, shallow.describe(chain, field.activation)
    else:
        lanes = NARROW if count <= 3 * NARROW else WIDE
        described, places = dense.describe(chain, field.activation, nodes), None
    plan = _plan(scheme.grid, scheme.tableau, field.control, chain.state, lanes, scalar, scheme.drive)
    return Layout(
        field=described,
        plan=plan,
        lanes=lanes,
        blocks=-(-count // lanes),
        weights=nodes * chain.weights,
        places=places,
        record=kernels.record_size(described, plan),
        scratch=kernels.work_size(described, plan),
        work=count * scheme.evaluations * (chain.weights + 20 * described.slot),
    )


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
    """(rows, ..., 1 or trajectories) → (blocks, rows, vectors × lanes). Spare lanes repeat the last."""
    trajectories = array.shape[-1]
    blocks = -(-trajectories // lanes)
    padded = array.reshape(len(array), -1, trajectories)[
        ..., np.minimum(np.arange(blocks * lanes), trajectories - 1)
    ]
    by_block = padded.reshape(len(array), -1, blocks, lanes).transpose(2, 0, 1, 3)
    return np.array(by_block, dtype=scalar, order="C").reshape(blocks, len(array), -1)
