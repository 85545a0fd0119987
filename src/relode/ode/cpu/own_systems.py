"""Calling the kernel in which each sample chooses its own steps."""

from typing import Any

import numpy as np
import torch

from relode import limits
from relode.ode.cpu import own_steps
from relode.ode.cpu.controlled import Events
from relode.ode.cpu.launch import Bound
from relode.ode.cpu.systems import Crossed, SystemLaunch
from relode.ode.methods import failures
from relode.ode.methods.grid import Grid, Knots
from relode.ode.methods.step_control import DONE, PAUSED, StepControl

# There is first room for so many steps of a sample, beyond two for each segment. A block that needs more begins again,
# with that many times the room.
FIRST_ROOM, MORE_ROOM = 1024, 8


class OwnStepsLaunch(SystemLaunch):
    def _cross(
        self,
        bound: Bound,
        grid: Grid,
        order: int,
        control: StepControl,
        events: Events,
        states: np.ndarray,
        seminorm: bool = False,
    ) -> Crossed:
        launch, (_, field, plan, newton), samples = self.launch, bound, self.launch.field.samples
        room = 2 * len(grid) + FIRST_ROOM
        course = self._course(len(grid), order, control, 0 if events.is_adjoint else room)
        times: dict[str, Any] = {
            name: np.empty((len(getattr(plan, name)), samples))
            for name in ("points", "sizes", "offsets", "shares")
        }
        results = own_steps.Results(states, np.empty((3, samples, launch.width), launch.dtype))
        count = launch.gradient_size(bound) if events.is_adjoint else 0
        vectors = count + 6 * field.state + bound.records
        while True:
            arguments = newton, plan._replace(**times), events, course, results, count
            memory = launch.run(own_steps.adapt, bound, vectors, *arguments, steps=room)
            if (course.statuses != PAUSED).all() or (course.statuses > PAUSED).any():
                break
            failures.check_own_steps(room * samples)
            room = min(MORE_ROOM * room, limits.GRID // samples + 1)
            ends = np.empty((room, samples))
            ends[: len(course.ends)] = course.ends
            course = course._replace(ends=ends)
        self._count_rounds(bound, course.rounds.max(axis=0), events.is_adjoint)
        if (failed := np.flatnonzero(course.statuses > PAUSED)).size:
            row = failed[0].item()
            where = course.segments[row].item(), course.places[row].item()
            state = torch.from_numpy(results.last[1, row, : launch.moving])
            raise failures.stopped_in_row(
                row, course.statuses[row].item(), grid, *where, state, control.budget
            )
        assert (course.statuses == DONE).all()
        if events.is_adjoint:
            return Crossed(None, results.last, launch.summed_gradient(bound, memory))
        return Crossed(Knots.of_samples(course.ends, course.counts), results.last, launch.nothing)

    def _course(self, segments: int, order: int, control: StepControl, room: int) -> own_steps.Course:
        launch, samples = self.launch, self.launch.field.samples
        tolerances = (
            np.array([control.rtol, control.atol]) if control.components is None else control.components
        )
        by_sample = tolerances.reshape(2, 1 if control.components is None else samples, -1)
        return own_steps.Course(
            order=order,
            moving=launch.moving,
            control=control._replace(components=None),
            rounds=np.zeros((launch.blocks, segments), np.int64),
            statuses=np.full(samples, PAUSED),
            segments=np.zeros(samples, np.int64),
            places=np.zeros(samples),
            tried=np.zeros(samples),
            strides=np.zeros(samples),
            errors=np.zeros(samples),
            tries=np.zeros(samples),
            tolerances=by_sample.swapaxes(1, 2).copy(),
            counts=np.zeros((segments, samples), np.int64),
            totals=np.zeros(samples, np.int64),
            ends=np.empty((room, samples)),
        )

    def _count_rounds(self, bound: Bound, rounds: np.ndarray, is_adjoint: bool) -> None:
        """As if all samples had tried their steps together, as they do in PyTorch."""
        stages, tries = len(bound.plan.fractions), int(rounds.sum())
        if is_adjoint:
            self.count(tries * stages)
        else:
            self.count(len(rounds) + (bound.iterated or tries * (stages - 1)))
