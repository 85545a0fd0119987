"""Calling the kernels with tensors, on as many threads as PyTorch uses."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from relode.compiler.graph.field import GraphField
from relode.compiler.llvm.loops import VECTOR
from relode.compiler.llvm.program import Program, program_for, vectors_for
from relode.ode.cpu import kernels
from relode.ode.cpu.memory import empty
from relode.ode.cpu.plans import plan_for
from relode.ode.cpu.steps import Field, Plan, work_size
from relode.ode.cpu.threads import interruptibly, side_by_side
from relode.ode.drive import Drive
from relode.ode.fields.chain import schedule_of
from relode.ode.methods.grid import Grid
from relode.ode.methods.tableaus import Tableau

# Multiplications that a thread must have to do before waking it pays.
LEAST_WORK = 4_000_000
# What calling the field costs, and the work past which Ctrl-C is not to wait: a tenth of a second at worst.
CALL_WORK, LONG_WORK = 500, 500_000_000
# Up to LONE samples go one by one. From MANY on, a block of WIDE makes the most of each weight that is loaded.
LONE, MANY, WIDE = 2, 25, 32
# A gradient up to this long keeps a vector of sums for each weight, which are added up at the end. A longer one would
# far outgrow the first-level cache, and is summed over the lanes at once, by matrix products.
MOST_SUMMED_LATE = 2048
NO_CHOICE = np.empty(0, np.int64)


class Bound(NamedTuple):
    """The kernels' arguments for some steps. `program` keeps the machine code alive."""

    program: Program
    field: Field
    plan: Plan

    @property
    def records(self) -> int:
        """The vectors in the records of one step."""
        return len(self.plan.fractions) * self.field.record


class Tape(NamedTuple):
    """What a backward pass reads: all records, or the state at the start of each `section` of steps."""

    array: np.ndarray
    section: int = 0


class Launch:
    """A field at its present weights, which are copied. The kernels' states are rows (samples, width), where the
    field's own values for each sample follow y."""

    def __init__(self, field: GraphField, y0: Tensor, drive: Drive | None) -> None:
        self.field, self.drive, self.shape, samples = field, drive, y0.shape, field.samples
        start = y0.numpy(force=True)
        self.dtype, self.moving = start.dtype, start.size // samples
        self.lanes = 1 if samples <= LONE else VECTOR if samples < MANY else WIDE
        self.blocks = -(-samples // self.lanes)
        self.own = None if field.own is None else field.own.numpy(force=True)
        self.width = self.moving + (0 if self.own is None else self.own.shape[1])
        self.sizes = [weight.numel() // field.nodes for weight in field.weights]
        self.parameters = sum(self.sizes) * field.nodes
        self.nothing = np.empty((0, 0), self.dtype)
        self.weights = self.flat(field.weights, field.data)

    def flat(self, weights: Sequence[Tensor], data: Sequence[Tensor | np.ndarray] = ()) -> np.ndarray:
        """Node by node."""
        arrays = [each.numpy(force=True) if isinstance(each, Tensor) else each for each in (*weights, *data)]
        if self.field.nodes > 1:
            return np.concatenate([array.reshape(self.field.nodes, -1) for array in arrays], axis=1).reshape(
                -1
            )
        return np.concatenate(arrays or [self.nothing], axis=None, dtype=self.dtype, casting="unsafe")

    def order(self) -> np.ndarray:
        """Where each entry of the weights, one tensor after another, is in `flat`."""
        places = np.arange(self.parameters).reshape(self.field.nodes, -1)
        return np.concatenate(np.split(places, np.cumsum(self.sizes), axis=1), axis=None)

    def gradients(self, start: np.ndarray, flat: np.ndarray) -> list[Tensor]:
        """For y0 and the field's sources, from the kernels' rows and flat gradient."""
        found, by_node, first = [self.states(start)], flat.reshape(self.field.nodes, -1), 0
        for weight, size in zip(self.field.weights, self.sizes, strict=True):
            found.append(
                torch.from_numpy(np.ascontiguousarray(by_node[:, first : first + size]).reshape(weight.shape))
            )
            first += size
        return found if self.own is None else [*found, torch.from_numpy(start[:, self.moving :])]

    def rows(self, states: Tensor, with_own: bool = True) -> np.ndarray:
        """States, or with zeros for the own values their cotangents or tangents, with any leading axes."""
        array, layout = states.numpy(force=True), self.field.layout
        lead = array.shape[: array.ndim - len(self.shape)]
        rows = (
            array.reshape(*lead, -1, self.moving) if layout is None else array.reshape(*lead, -1)[..., layout]
        )
        if self.own is not None:
            rows = np.concatenate(
                [
                    rows,
                    np.broadcast_to(self.own if with_own else self.dtype.type(0), (*lead, *self.own.shape)),
                ],
                axis=-1,
            )
        return rows if rows.flags.c_contiguous and rows.flags.writeable else rows.copy()

    def states(self, rows: np.ndarray) -> Tensor:
        lead, layout = rows.shape[:-2], self.field.layout
        if layout is not None:
            flat = np.empty((*lead, layout.size), self.dtype)
            flat[..., layout] = rows[..., : self.moving]
            rows = flat
        elif self.own is not None:
            rows = np.ascontiguousarray(rows[..., : self.moving])
        return torch.from_numpy(rows.reshape((*lead, *self.shape)))

    def bind(self, grid: Grid, tableau: Tableau, product: str | None = None, each: bool = False) -> Bound:
        """With the routine `product`. For the gradient of `each` sample its lanes are not folded."""
        schedule = schedule_of(self.field, grid, tableau.fractions)
        program = program_for(schedule.graph, self.dtype, self.lanes)
        lanes = self._gradient_lanes(program, each) if product == "pull" else 1
        value = program.compiled("value")
        other = program.compiled(product, lanes) if product else value
        field = Field(
            value=value.code.address,
            product=other.code.address,
            lanes=self.lanes,
            pitch=program.pitch,
            state=program.state,
            record=program.record,
            scratch=max(value.scratch, other.scratch),
            inputs=program.inputs,
            is_timed=program.is_timed,
            node=self.parameters // self.field.nodes,
            gradient_lanes=lanes,
            weights=self.weights,
            stop=np.zeros(1, bool),
        )
        return Bound(
            program, field, plan_for(grid, tableau, schedule, program, self.drive, self.field.samples)
        )

    def forward(self, bound: Bound, y0: np.ndarray, keep: str | None = None) -> tuple[np.ndarray, Tape]:
        """The states. To `keep` "records" or "checkpoints" allows products."""
        steps, tape = len(bound.plan.rows), Tape(self.nothing)
        if keep == "records":
            tape = Tape(self.empty(self.blocks, steps * bound.records * VECTOR))
        elif keep == "checkpoints":
            section = math.isqrt(max(steps - 1, 0)) + 1
            size = -(-steps // section) * bound.field.state * VECTOR
            tape = Tape(self.empty(self.blocks, size), section)
        states = self.empty(len(bound.plan.outputs), *y0.shape)
        self._run(kernels.forward, bound, bound.field.state + bound.records, y0, states, *tape)
        return states, tape

    def backward(
        self, bound: Bound, y0: np.ndarray, tape: Tape, cotangents: np.ndarray, each: bool = False
    ) -> tuple[np.ndarray, np.ndarray]:
        """Jᵀ·cotangents for y0, and for the weights: summed and flat, or in their own order for `each` sample."""
        lanes, start = bound.field.gradient_lanes, np.empty_like(y0)
        count = vectors_for(self.parameters * lanes)
        chosen = self.order() * lanes if each else NO_CHOICE
        own = self.empty(len(y0), 1, self.parameters) if each else self.nothing[None]
        vectors = count + 2 * bound.field.state + tape.section * bound.records
        memory = self._run(kernels.backward, bound, vectors, y0, cotangents, *tape, start, count, chosen, own)
        if each:
            return start, own[:, 0]
        sums = memory[:, : self.parameters * lanes].reshape(len(memory), self.parameters, lanes)
        return start, sums[0, :, 0].copy() if sums.size == self.parameters else np.einsum("twl->w", sums)

    def tangent(self, bound: Bound, tape: Tape, start_change: np.ndarray, change: np.ndarray) -> np.ndarray:
        result = self.empty(len(bound.plan.outputs), *start_change.shape)
        self._run(kernels.tangent, bound, bound.field.state, tape.array, start_change, change, result)
        return result

    def jacobian(self, bound: Bound, y0: np.ndarray, rows: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The states; the first `rows` rows of ∂y/∂(weights, y0) at every output; and all at the last."""
        (samples, _), outputs, width = y0.shape, bound.plan.outputs, self.moving
        count, columns = vectors_for(self.parameters * self.lanes), self.parameters + width
        length = count + bound.field.state
        in_row = np.concatenate([self.order() * self.lanes, count * VECTOR + np.arange(width) * self.lanes])
        chosen = (np.arange(width)[:, None] * length * VECTOR + in_row).reshape(-1)
        states, result = (
            self.empty(len(outputs), *y0.shape),
            self.empty(samples, len(outputs), rows * columns),
        )
        final = self.empty(samples, 1, width * columns)
        vectors = 2 * (width * length + bound.field.state) + int(np.diff(outputs).max()) * bound.records
        self._run(kernels.jacobian, bound, vectors, y0, states, width, count, chosen, result, final)
        return (
            states,
            result.reshape(samples, len(outputs), rows, columns),
            final.reshape(samples, width, columns),
        )

    def step_work(self, bound: Bound) -> int:
        """About the time of one step of all samples, in multiplications. A lone sample takes a whole vector."""
        evaluation = bound.program.cost * max(self.lanes, VECTOR) + CALL_WORK
        return self.blocks * len(bound.plan.fractions) * evaluation

    def empty(self, *shape: int) -> np.ndarray:
        return empty(shape, self.dtype)

    def _gradient_lanes(self, program: Program, each: bool) -> int:
        if each:
            return self.lanes
        return 1 if program.parameters > MOST_SUMMED_LATE else min(self.lanes, VECTOR)

    def _run(self, kernel: Callable[..., Any], bound: Bound, vectors: int, *arguments: Any) -> np.ndarray:
        """Each thread takes a fixed share of the blocks, so the same thread count gives the same bits."""
        program, field, plan = bound
        size, blocks = (work_size(field, plan) + vectors) * VECTOR, self.blocks
        work = self.field.samples * len(plan.rows) * len(plan.fractions) * program.cost
        threads = max(min(torch.get_num_threads(), blocks, work // LEAST_WORK), 1)
        # Neighbouring threads stay a page apart, or one's prefetching would take the other's cache lines.
        memory = self.empty(threads, size + (1024 if threads > 1 else 0))

        def share(thread: int) -> None:
            first, last = thread * blocks // threads, (thread + 1) * blocks // threads
            kernel(first, last, memory[thread], field, plan, *arguments)

        run = partial(share, 0) if threads == 1 else partial(side_by_side, share, threads)
        if len(plan.rows) * self.step_work(bound) > LONG_WORK:
            interruptibly(run, field.stop)
        else:
            run()
        return memory
