"""Calling the kernels with tensors, on as many threads as PyTorch uses."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from relode.compiler.graph.field import GraphField
from relode.compiler.llvm.loops import VECTOR
from relode.compiler.llvm.program import Program, program_for, vectors_for
from relode.ode.costs import lanes_for
from relode.ode.cpu import kernels
from relode.ode.cpu.memory import empty
from relode.ode.cpu.newton import EVALUATIONS, Newton
from relode.ode.cpu.plans import plan_for, untabled
from relode.ode.cpu.steps import Field, Plan, section_length, work_size
from relode.ode.cpu.threads import interruptibly, side_by_side
from relode.ode.drive import Drive
from relode.ode.fields.chain import schedule_of
from relode.ode.methods import radau
from relode.ode.methods.grid import Grid
from relode.ode.methods.tableaus import Tableau

# Multiplications that a thread must have to do before waking it pays.
LEAST_WORK = 4_000_000
# What calling the field costs, and the work past which Ctrl-C is not to wait: a tenth of a second at worst.
CALL_WORK, LONG_WORK = 500, 500_000_000
NEWTON_WORK = 8  # what an implicit step costs, in explicit ones and in cubes of the width
# A gradient up to this long keeps a vector of sums for each weight, which are added up at the end. A longer one would
# far outgrow the first-level cache, and is summed over the lanes at once, by matrix products.
MOST_SUMMED_LATE = 2048
NEWTON_PRECISION = {
    size: float(np.finfo(f"f{size}").eps) ** radau.DIGITS for size in (4, 8)
}  # by a number's bytes
NO_CHOICE = np.empty(0, np.int64)


class Bound(NamedTuple):
    """The kernels' arguments for some steps. `program` keeps the machine code alive."""

    program: Program
    field: Field
    plan: Plan
    newton: Newton | None

    @property
    def records(self) -> int:
        """The vectors in the records of one step."""
        return len(self.plan.fractions) * self.field.record

    @property
    def iterated(self) -> int:
        """The evaluations of Newton's iterations so far, for the sample that needed the most."""
        return 0 if self.newton is None else int(self.newton.progress[:, EVALUATIONS].max())


class Tape(NamedTuple):
    """What a backward pass reads: all records, or the state at the start of each `section` of steps."""

    array: np.ndarray
    section: int = 0


class Gradients(NamedTuple):
    """The kernels' own: rows for y0, and the `weights`' flat."""

    start: np.ndarray
    weights: np.ndarray
    inputs: Tensor | None = None


class Launch:
    """A field at its present weights, which are copied. The kernels' states are rows (samples, width), where the
    field's own values for each sample follow y. Implicit steps take the samples `one_by_one`."""

    def __init__(self, field: GraphField, y0: Tensor, drive: Drive | None, one_by_one: bool = False) -> None:
        self.field, self.drive, self.shape, samples = field, drive, y0.shape, field.samples
        self.inputs = None if drive is None else drive.joined()
        self.pulls_inputs = self.inputs is not None and self.inputs.requires_grad
        start = y0.numpy(force=True)
        self.dtype, self.moving = start.dtype, start.size // samples
        self.lanes = 1 if one_by_one else lanes_for(samples)
        self.blocks = -(-samples // self.lanes)
        self.own = None if field.own is None else field.own.numpy(force=True)
        self.width = self.moving + (0 if self.own is None else self.own.shape[1])
        self.sizes = [weight.numel() // field.nodes for weight in field.weights]
        self.parameters = sum(self.sizes) * field.nodes
        self.nothing = np.empty((0, 0), self.dtype)
        self.weights = self.flat(field.weights, field.data)

    @property
    def sources(self) -> Sequence[Tensor]:
        """What gets a gradient, other than y0."""
        return (
            [*self.field.sources, self.inputs]
            if self.inputs is not None and self.pulls_inputs
            else self.field.sources
        )

    def flat(self, weights: Sequence[Tensor], data: Sequence[Tensor | float] = ()) -> np.ndarray:
        """Node by node."""
        arrays: list[Any] = [
            each.numpy(force=True) if isinstance(each, Tensor) else each for each in (*weights, *data)
        ]
        if self.field.nodes > 1:
            return np.concatenate([array.reshape(self.field.nodes, -1) for array in arrays], axis=1).reshape(
                -1
            )
        return np.concatenate(arrays or [self.nothing], axis=None, dtype=self.dtype, casting="unsafe")

    def order(self) -> np.ndarray:
        """Where each entry of the weights, one tensor after another, is in `flat`."""
        places = np.arange(self.parameters).reshape(self.field.nodes, -1)
        return np.concatenate(np.split(places, np.cumsum(self.sizes), axis=1), axis=None)

    def gradients(self, found: Gradients) -> list[Tensor]:
        """For y0 and the `sources`."""
        tensors, by_node, first = [self.states(found.start)], found.weights.reshape(self.field.nodes, -1), 0
        for weight, size in zip(self.field.weights, self.sizes, strict=True):
            part = np.ascontiguousarray(by_node[:, first : first + size])
            tensors.append(torch.from_numpy(part.reshape(weight.shape)))
            first += size
        if self.own is not None:
            tensors.append(torch.from_numpy(found.start[:, self.moving :]))
        return tensors if found.inputs is None else [*tensors, found.inputs]

    def input_gradient(self, bound: Bound, grid: Grid) -> Tensor | None:
        """After a backward pass over the steps of `grid`."""
        if self.inputs is None or not self.pulls_inputs:
            return None
        intervals = grid.intervals if len(bound.plan.first) else None
        table = bound.field.input_gradient
        return torch.from_numpy(
            untabled(table, bound.program, self.field.samples, intervals, self.inputs.shape)
        )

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

    def bind(
        self,
        grid: Grid,
        tableau: Tableau,
        product: str | None = None,
        each: bool = False,
        pulls_state: bool = False,
    ) -> Bound:
        """With the routine `product`. For the gradient of `each` sample its lanes are not folded."""
        schedule = schedule_of(self.field, grid, tableau.fractions)
        program = program_for(schedule.graph, self.dtype, self.lanes, self.pulls_inputs)
        plan = plan_for(grid, tableau, schedule, program, self.drive, self.inputs, self.field.samples)
        lanes = self._gradient_lanes(program, each) if product == "pull" else 1
        value = program.compiled("value")
        other = program.compiled(product, lanes) if product else value
        pull_state = program.compiled("pull state") if pulls_state or tableau.is_implicit else value
        has_input_gradient = self.pulls_inputs and product == "pull"
        field = Field(
            value=value.code.address,
            product=other.code.address,
            pull_state=pull_state.code.address,
            lanes=self.lanes,
            pitch=program.pitch,
            state=program.state,
            record=program.record,
            scratch=max(value.scratch, other.scratch, pull_state.scratch),
            inputs=program.inputs,
            is_timed=program.is_timed,
            node=self.parameters // self.field.nodes,
            gradient_lanes=lanes,
            precision=NEWTON_PRECISION[self.dtype.itemsize],
            weights=self.weights,
            input_gradient=np.zeros(
                (self.blocks, *plan.inputs.shape[1:]) if has_input_gradient else (0,) * 4, self.dtype
            ),
            stop=np.zeros(1, bool),
        )
        return Bound(
            program, field, plan, Newton.of(self.moving, 1, (self.blocks,)) if tableau.is_implicit else None
        )

    def forward(self, bound: Bound, y0: np.ndarray, keep: str | None = None) -> tuple[np.ndarray, Tape]:
        """The states. To `keep` "records" or "checkpoints" allows products."""
        steps, tape = len(bound.plan.rows), Tape(self.nothing)
        if keep == "records":
            tape = Tape(self.empty(self.blocks, steps * bound.records * VECTOR))
        elif keep == "checkpoints":
            section = section_length(steps)
            size = -(-steps // section) * bound.field.state * VECTOR
            tape = Tape(self.empty(self.blocks, size), section)
        states = self.empty(len(bound.plan.outputs), *y0.shape)
        self.run(kernels.forward, bound, bound.field.state + bound.records, bound.newton, y0, states, *tape)
        return states, tape

    def backward(
        self, bound: Bound, y0: np.ndarray, tape: Tape, cotangents: np.ndarray, each: bool = False
    ) -> tuple[np.ndarray, np.ndarray]:
        """Jᵀ·cotangents for y0, and for the weights: summed and flat, or in their own order for `each` sample."""
        lanes, start, count = bound.field.gradient_lanes, np.empty_like(y0), self.gradient_size(bound)
        chosen = self.order() * lanes if each else NO_CHOICE
        own = self.empty(len(y0), 1, self.parameters) if each else self.nothing[None]
        vectors = count + 2 * bound.field.state + tape.section * bound.records
        memory = self.run(
            kernels.backward, bound, vectors, bound.newton, y0, cotangents, *tape, start, count, chosen, own
        )
        return start, own[:, 0] if each else self.summed_gradient(bound, memory)

    def gradient_size(self, bound: Bound) -> int:
        """In vectors. They are an even number, so that what follows starts a line of the cache."""
        return 2 * vectors_for(-(-self.parameters * bound.field.gradient_lanes // 2))

    def summed_gradient(self, bound: Bound, memory: np.ndarray) -> np.ndarray:
        """Over the lanes, and over the threads at the start of whose `memory` it lies."""
        lanes = bound.field.gradient_lanes
        sums = memory[:, : self.parameters * lanes].reshape(len(memory), self.parameters, lanes)
        return sums[0, :, 0].copy() if sums.size == self.parameters else np.einsum("twl->w", sums)

    def tangent(self, bound: Bound, tape: Tape, start_change: np.ndarray, change: np.ndarray) -> np.ndarray:
        result = self.empty(len(bound.plan.outputs), *start_change.shape)
        self.run(kernels.tangent, bound, bound.field.state, tape.array, start_change, change, result)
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
        self.run(kernels.jacobian, bound, vectors, y0, states, width, count, chosen, result, final)
        return (
            states,
            result.reshape(samples, len(outputs), rows, columns),
            final.reshape(samples, width, columns),
        )

    def step_work(self, bound: Bound) -> int:
        """About the time of one step of all samples, in multiplications. A lone sample takes a whole vector."""
        evaluation = bound.program.cost * max(self.lanes, VECTOR) + CALL_WORK
        work = len(bound.plan.fractions) * evaluation
        return self.blocks * (work if bound.newton is None else NEWTON_WORK * (work + self.moving**3))

    def empty(self, *shape: int) -> np.ndarray:
        return empty(shape, self.dtype)

    def _gradient_lanes(self, program: Program, each: bool) -> int:
        if each:
            return self.lanes
        return 1 if program.parameters > MOST_SUMMED_LATE else min(self.lanes, VECTOR)

    def run(
        self,
        kernel: Callable[..., Any],
        bound: Bound,
        vectors: int,
        *arguments: Any,
        steps: int | None = None,
    ) -> np.ndarray:
        """Each thread takes a fixed share of the blocks, so the same thread count gives the same bits.

        `steps` is about their number, if those of the plan are to be divided.
        """
        program, field, plan, _ = bound
        size, blocks, steps = (
            (work_size(field, plan) + vectors) * VECTOR,
            self.blocks,
            steps or len(plan.rows),
        )
        work = self.field.samples * steps * len(plan.fractions) * program.cost
        threads = max(min(torch.get_num_threads(), blocks, work // LEAST_WORK), 1)
        # Neighbouring threads stay a page apart, or one's prefetching would take the other's cache lines.
        memory = self.empty(threads, size + (1024 if threads > 1 else 0))

        def share(thread: int) -> None:
            first, last = thread * blocks // threads, (thread + 1) * blocks // threads
            kernel(first, last, memory[thread], field, plan, *arguments)

        run = partial(share, 0) if threads == 1 else partial(side_by_side, share, threads)
        if steps * self.step_work(bound) > LONG_WORK:
            interruptibly(run, field.stop)
        else:
            run()
        return memory
