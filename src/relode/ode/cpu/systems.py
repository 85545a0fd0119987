"""Calling the kernel that chooses its own steps."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch

from relode.compiler.llvm.loops import VECTOR
from relode.compiler.llvm.program import vectors_for
from relode.ode.cpu import controlled
from relode.ode.cpu.launch import LONG_WORK, Launch
from relode.ode.cpu.steps import work_size
from relode.ode.methods import failures
from relode.ode.methods.engine import Retracing
from relode.ode.methods.grid import Grid, Knots
from relode.ode.methods.step_control import DONE, PAUSED, StepControl
from relode.ode.methods.tableaus import Tableau

# The kernel comes back after so many steps, or sooner if they are long, which lets Python see a Ctrl-C.
STEPS_AT_A_TIME = 2048
NO_CONTROL = StepControl(0.0, 0.0)


class Crossed(NamedTuple):
    """`ends` holds y after the first step, y at the end, and z there."""

    knots: Knots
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
        return states, self._cross(segments, tableau, control, None, (resets, resets, states, states), states)

    def retrace(
        self, plan: Retracing, stored: np.ndarray, cotangents: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The gradients for y0's rows and the flat weights, and y as it arrived at each stored state but the last."""
        (grid, resets, jumps), stepper = plan.events(), plan.stepper
        events = resets, jumps, stored, cotangents
        arrivals = self.launch.empty(*stored.shape)
        found = self._cross(grid, stepper.tableau, stepper.control or NO_CONTROL, plan, events, arrivals)
        if not (np.isfinite(found.ends[2]).all() and np.isfinite(found.gradient).all()):
            raise failures.non_finite(float(grid.points[-1, 0]), "Try more steps. ")
        return found.ends[2] + cotangents[0], found.gradient, arrivals[:0:-1].copy()

    def _cross(
        self,
        grid: Grid,
        tableau: Tableau,
        control: StepControl,
        adjoint: Retracing | None,
        events: tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray],
        states: np.ndarray,
    ) -> Crossed:
        launch, is_adjoint = self.launch, adjoint is not None
        program, field, plan = bound = launch.bind(grid, tableau, "pull" if is_adjoint else None)
        layout = (
            None if launch.field.layout is None or len(self.parts) == 1 else launch.field.layout[0].tobytes()
        )
        weights = (tuple(launch.sizes), launch.field.nodes, not adjoint.seminorm) if adjoint else None
        parts, whole, shares = _parts(
            self.parts, layout, launch.field.samples, launch.width, launch.lanes, weights
        )
        length = len(parts) // VECTOR
        system = controlled.System(
            launch.blocks,
            length,
            parts,
            whole,
            shares,
            np.empty(len(shares)),
            is_adjoint,
            program.parameters,
            *events,
        )
        gradient = vectors_for(program.parameters * field.gradient_lanes) if is_adjoint else 0
        memory = launch.empty(
            ((3 + tableau.stages) * length + work_size(field, plan) + field.record + gradient) * VECTOR
        )
        memory.fill(0)
        progress, ends = np.zeros(7), np.empty((3, launch.field.samples, launch.width), launch.dtype)
        progress[controlled.STRIDE], progress[controlled.OUTPUT] = control.first_step, 1
        status, found = PAUSED, []
        at_a_time = min(STEPS_AT_A_TIME, LONG_WORK // launch.step_work(bound) + 1)
        while status == PAUSED:
            knots, before = np.empty((2, at_a_time)), progress[controlled.ACCEPTED]
            status = controlled.adapt(
                memory,
                field,
                plan,
                system,
                control,
                tableau.order,
                progress,
                knots,
                states,
                ends,
            )
            if not is_adjoint:
                found.append(knots[:, : int(progress[controlled.ACCEPTED] - before)])
        self.count(int(progress[controlled.EVALUATIONS]))
        if status != DONE:
            where = int(progress[controlled.SEGMENT]), float(progress[controlled.PLACE])
            raise failures.stopped(
                status, grid, *where, torch.from_numpy(ends[1, :, : launch.moving]), control.budget
            )
        segments, places = np.concatenate(found, axis=1) if found else np.empty((2, 0))
        first = 2 * launch.blocks * field.state * VECTOR
        return Crossed(
            Knots(segments.astype(np.int64), places), ends, memory[first : first + launch.parameters].copy()
        )


@lru_cache(maxsize=32)
def _parts(
    sizes: tuple[int, ...],
    layout: bytes | None,
    samples: int,
    width: int,
    lanes: int,
    weights: tuple[tuple[int, ...], int, bool] | None,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A `System`'s `parts`, `whole` and `shares`. Part 0 holds what does not count: padding, and values that never move.

    `layout` is where the first sample lies in the flat state. `weights` is None without an adjoint, and else their
    sizes at one node, the nodes, and whether they count.
    """
    moving, blocks = sum(sizes) // samples, -(-samples // lanes)
    places = np.arange(moving) if layout is None else np.frombuffer(layout, np.int64)
    of_state = np.searchsorted(np.cumsum(sizes), places, "right") + 1

    def by_block(of_column: np.ndarray) -> np.ndarray:
        rows = np.zeros((blocks * lanes, width), np.int32)
        rows[:samples, : len(of_column)] = of_column
        entries = rows.reshape(blocks, lanes, width).swapaxes(1, 2).reshape(blocks, -1)
        return np.pad(entries, ((0, 0), (0, -entries.shape[1] % VECTOR))).reshape(-1)

    pieces = [by_block(of_state)]
    if weights is not None:
        of_weights, nodes, counts = weights
        own = 2 * len(sizes) + 1  # the part of the gradient for each sample's own values
        pieces.append(by_block(np.append(of_state + len(sizes), np.full(width - moving, own * counts))))
        of_gradient = np.tile(np.repeat(own + 1 + np.arange(len(of_weights)), of_weights), nodes) * counts
        pieces.append(np.pad(of_gradient, (0, -len(of_gradient) % VECTOR)))
    parts = np.concatenate(pieces).astype(np.int32)
    entries = np.bincount(parts)
    entries[0] = 0
    by_vector = parts.reshape(-1, VECTOR)
    whole = np.where((by_vector == by_vector[:, :1]).all(axis=1), by_vector[:, 0], -1).astype(np.int32)
    return parts, whole, (entries > 0) / np.maximum(entries, 1)
