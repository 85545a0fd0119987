"""Calling the kernel that chooses its own steps."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch

from relode.compiler.llvm.loops import VECTOR
from relode.compiler.llvm.program import vectors_for
from relode.ode.cpu import controlled
from relode.ode.cpu.launch import LONG_WORK, Bound, Gradients, Launch
from relode.ode.cpu.steps import work_size
from relode.ode.cpu.threads import team_for
from relode.ode.methods import failures
from relode.ode.methods.engine import Retracing
from relode.ode.methods.grid import Grid, Knots
from relode.ode.methods.step_control import DONE, PAUSED, StepControl
from relode.ode.methods.tableaus import Tableau

# The kernel comes back after so many steps, or sooner if they are long, which lets Python see a Ctrl-C.
STEPS_AT_A_TIME = 2048
# Multiplications that a thread must have in each evaluation, before sharing it pays.
LEAST_SHARED_EVALUATION = 100_000
PAGE = 128  # vectors by which the threads' memories stay apart, or one would prefetch the other's
NO_CONTROL = StepControl(0.0, 0.0)


class Crossed(NamedTuple):
    """`ends` holds y after the first step, y at the end, and z there. The adjoint has no `knots`."""

    knots: Knots | None
    ends: np.ndarray
    gradient: np.ndarray


class SystemLaunch:
    """`parts` are the sizes of the flat state's parts, and `count` is told the evaluations that a call made."""

    def __init__(self, launch: Launch, parts: Sequence[int], count: Callable[[int], None]) -> None:
        self.launch, self.parts, self.count = launch, tuple(parts), count

    def forward(
        self, segments: Grid, tableau: Tableau, control: StepControl, y0: np.ndarray
    ) -> tuple[np.ndarray, Crossed]:
        states = self.launch.empty(len(segments.outputs), *y0.shape)
        states[0], resets = y0, np.full(len(segments), -1)
        resets[0] = 0
        events = controlled.Events(
            is_adjoint=False, resets=resets, jumped=resets, stored=states, jumps=states
        )
        bound = self.launch.bind(segments, tableau)
        return states, self._cross(bound, segments, tableau.order, control, events, states)

    def retrace(
        self, plan: Retracing, stored: np.ndarray, cotangents: np.ndarray
    ) -> tuple[Gradients, np.ndarray]:
        """The gradients, and y as it arrived at each stored state but the last."""
        launch, (grid, resets, jumped), tableau = self.launch, plan.events(), plan.stepper.tableau
        control, arrivals = plan.stepper.control or NO_CONTROL, launch.empty(*stored.shape)
        events = controlled.Events(
            is_adjoint=True, resets=resets, jumped=jumped, stored=stored, jumps=cotangents
        )
        bound = launch.bind(grid, tableau, "pull", pulls_state=control.per_sample)
        found = self._cross(bound, grid, tableau.order, control, events, arrivals, plan.seminorm)
        if not (np.isfinite(found.ends[2]).all() and np.isfinite(found.gradient).all()):
            raise failures.non_finite(float(grid.points[-1, 0]), "Try more steps. ")
        gradients = Gradients(
            found.ends[2] + cotangents[0], found.gradient, launch.input_gradient(bound, grid)
        )
        return gradients, arrivals[:0:-1].copy()

    def _cross(
        self,
        bound: Bound,
        grid: Grid,
        order: int,
        control: StepControl,
        events: controlled.Events,
        states: np.ndarray,
        seminorm: bool = False,
    ) -> Crossed:
        """`states` gets y at the outputs."""
        launch, (_, field, plan, newton) = self.launch, bound
        system, scalar_control = (
            self._system(bound, control, events, seminorm),
            control._replace(components=None),
        )
        vectors = (3 + len(plan.fractions)) * system.length + system.team.shares * system.workspace
        memory = launch.empty(vectors * VECTOR)
        memory.fill(0)
        progress, ends = np.zeros(7), np.empty((3, launch.field.samples, launch.width), launch.dtype)
        progress[controlled.STRIDE], progress[controlled.OUTPUT] = control.first_step, 1
        status, found = PAUSED, []
        at_a_time = min(STEPS_AT_A_TIME, LONG_WORK // launch.step_work(bound) + 1)
        while status == PAUSED:
            knots, before = np.empty((2, at_a_time)), progress[controlled.ACCEPTED]
            status = controlled.adapt(
                memory, field, plan, newton, system, scalar_control, order, progress, knots, states, ends
            )
            if not events.is_adjoint:
                found.append(knots[:, : int(progress[controlled.ACCEPTED] - before)])
        self.count(int(progress[controlled.EVALUATIONS]) + bound.iterated)
        if status != DONE:
            where = int(progress[controlled.SEGMENT]), float(progress[controlled.PLACE])
            raise failures.stopped(
                status, grid, *where, torch.from_numpy(ends[1, :, : launch.moving]), control.budget
            )
        first = 2 * launch.blocks * field.state * VECTOR
        if events.is_adjoint:
            return Crossed(None, ends, memory[first : first + launch.parameters].copy())
        segments, places = found[0] if len(found) == 1 else np.concatenate(found, axis=1)
        return Crossed(Knots(segments.astype(np.int64), places), ends, launch.nothing)

    def _system(
        self, bound: Bound, control: StepControl, events: controlled.Events, seminorm: bool
    ) -> controlled.System:
        launch, (program, field, plan, _), samples = self.launch, bound, self.launch.field.samples
        layout, (_, _, terms, size) = launch.field.layout, field.input_gradient.shape
        adjoint = AdjointSizes(tuple(launch.sizes), launch.field.nodes, terms * field.inputs, not seminorm)
        parts, whole, shares = _parts(
            sizes=self.parts,
            layout=None if layout is None or len(self.parts) == 1 else layout[0].tobytes(),
            samples=samples,
            width=launch.width,
            lanes=launch.lanes,
            adjoint=adjoint if events.is_adjoint else None,
        )
        tolerances = launch.nothing.reshape(-1)
        if control.components is not None:
            rows = launch.rows(torch.from_numpy(control.components).view(2, *launch.shape), with_own=False)
            tolerances = np.concatenate([_by_block(each, launch.lanes) for each in rows], dtype=launch.dtype)
        threads = min(
            torch.get_num_threads(), launch.blocks, samples * program.cost // LEAST_SHARED_EVALUATION
        )
        gradient = vectors_for(program.parameters * field.gradient_lanes) if events.is_adjoint else 0
        workspace = work_size(field, plan) + bound.records + gradient
        return controlled.System(
            blocks=launch.blocks,
            length=len(whole),
            parts=parts,
            whole=whole,
            shares=shares,
            sums=np.empty(len(shares)),
            tolerances=tolerances,
            parameters=program.parameters,
            inputs=terms * size // VECTOR,
            team=team_for(threads),
            workspace=workspace if threads < 2 else (workspace // PAGE + 2) * PAGE,
            events=events,
        )


class AdjointSizes(NamedTuple):
    """Of the `weights` at one of the `nodes`, and of a sample's `inputs` on one segment. Their error may not count."""

    weights: tuple[int, ...]
    nodes: int
    inputs: int
    counts: bool


def _by_block(rows: np.ndarray, lanes: int) -> np.ndarray:
    """Rows (samples, width) as the kernels hold a state, with zeros for the padding."""
    blocks = -(-len(rows) // lanes)
    size, full = lanes * rows.shape[1], np.zeros((blocks * lanes, rows.shape[1]), rows.dtype)
    full[: len(rows)] = rows
    padded = np.zeros((blocks, vectors_for(size) * VECTOR), rows.dtype)
    padded[:, :size] = full.reshape(blocks, lanes, -1).swapaxes(1, 2).reshape(blocks, size)
    return padded.reshape(-1)


@lru_cache(maxsize=32)
def _parts(
    sizes: tuple[int, ...],
    layout: bytes | None,
    samples: int,
    width: int,
    lanes: int,
    adjoint: AdjointSizes | None,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A `System`'s `parts`, `whole` and `shares`. Part 0 holds what does not count: padding, and values that never move.

    `layout` is where the first sample lies in the flat state.
    """
    moving = sum(sizes) // samples
    places = np.arange(moving) if layout is None else np.frombuffer(layout, np.int64)
    of_state = np.searchsorted(np.cumsum(sizes), places, "right") + 1

    def for_all_samples(*columns: np.ndarray) -> np.ndarray:
        row = np.concatenate(columns)
        return _by_block(np.broadcast_to(row, (samples, len(row))), lanes)

    pieces = [for_all_samples(of_state, np.zeros(width - moving, int))]
    if adjoint is not None:
        # The parts of the gradients for each sample's own values, for its inputs, and for the weights.
        own, inputs, *weights = (2 * len(sizes) + 1 + np.arange(2 + len(adjoint.weights))) * adjoint.counts
        pieces.append(for_all_samples(of_state + len(sizes), np.full(width - moving, own)))
        of_gradient = np.tile(np.repeat(weights, adjoint.weights), adjoint.nodes)
        pieces.append(np.pad(of_gradient, (0, -len(of_gradient) % VECTOR)))
        # Each input of a lone sample takes a whole vector.
        of_input = np.pad([inputs], (0, 0 if lanes > 1 else VECTOR - 1))
        pieces.append(for_all_samples(np.tile(of_input, adjoint.inputs)))
    parts = np.concatenate(pieces).astype(np.int32)
    entries = np.bincount(parts)
    entries[0] = 0
    by_vector = parts.reshape(-1, VECTOR)
    whole = np.where((by_vector == by_vector[:, :1]).all(axis=1), by_vector[:, 0], -1).astype(np.int32)
    return parts, whole, (entries > 0) / np.maximum(entries, 1)
