"""Solves and their gradients on the kernels."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from relode import limits
from relode.compiler.graph.field import GraphField
from relode.compiler.internals import has_storage
from relode.compiler.llvm.loops import VECTOR
from relode.errors import SolveError
from relode.ode.cpu.launch import Launch, Tape
from relode.ode.cpu.systems import SystemLaunch
from relode.ode.eager.stepping import integrate
from relode.ode.fields.chain import ChainField
from relode.ode.methods import failures
from relode.ode.methods.grid import Grid
from relode.ode.methods.step_control import StepControl
from relode.ode.methods.steppers import Adapted, Retracing, Solution, Stepper
from relode.ode.methods.tableaus import Tableau
from relode.ode.problem import Problem, Scheme
from relode.ode.solvers import Stats

# After adaptive steps, each block's records are computed again in one go if they take at most this many numbers.
MOST_RECOMPUTED = 2**22


class FusedEngine:
    """One solve of a problem whose field has a graph."""

    def __init__(self, field: GraphField, problem: Problem, stats: Stats, reads_time: bool) -> None:
        self.field, self.problem, self.stats, self.reads_time = field, problem, stats, reads_time
        self.launch = Launch(field, problem.y0, problem.drive)
        self.keep: str | None = None
        self.tape: Tape | None = None
        self.is_aside = False
        self.failure = SolveError  # of the adjoint's backward solve
        self.mode, self.refuses_higher = "direct", False

    def solve(self, stepper: Stepper, checkpoints: bool) -> Tensor:
        if checkpoints:
            self.mode, self.refuses_higher = "checkpoint", not isinstance(self.field, ChainField)
        self.keep = "checkpoints" if checkpoints else "records"
        return self.attached(stepper, None, self._start(), self.field.sources)

    def solve_for_adjoint(self, stepper: Stepper, plan: Retracing) -> Tensor:
        self.mode, self.refuses_higher = "adjoint", True
        return self.attached(stepper, plan, self._start(), self.field.sources)

    def attached(
        self, stepper: Stepper, plan: Retracing | None, y0: Tensor, sources: Sequence[Tensor]
    ) -> Tensor:
        """The states, with a backward pass to `y0` and `sources`, which hold the field's own values."""
        if torch.is_grad_enabled() and (y0.requires_grad or any(source.requires_grad for source in sources)):
            return _Solve.apply((self, stepper, plan), y0, *sources)
        self.keep = None
        return _seen(stepper.run(self, y0, False).states, plan)

    def march(self, grid: Grid, tableau: Tableau, y0: Tensor) -> Tensor:
        launch, keep = self.launch, self.keep
        bound = launch.bind(grid, tableau)
        if keep and launch.blocks * len(grid) * bound.records * VECTOR > limits.ACTIVATIONS:
            keep = "checkpoints"  # they give the same bits
        states, tape = launch.forward(bound, launch.rows(y0), keep)
        self.tape = tape if keep else self.tape
        self._count(grid.evaluations(tableau))
        return launch.states(states)

    def adapt(self, segments: Grid, tableau: Tableau, control: StepControl, y0: Tensor) -> Adapted:
        launch = self.launch
        states, found = SystemLaunch(launch, self.problem.parts, self._count).forward(
            segments, tableau, control, launch.rows(y0)
        )
        return Adapted(launch.states(states), found.knots, launch.states(found.ends[0]))

    @contextmanager
    def aside(self) -> Iterator[None]:
        keep, self.keep, self.is_aside = self.keep, None, True
        try:
            yield
        finally:
            self.keep, self.is_aside = keep, False

    def pull(self, solution: Solution, y0: Tensor, tape: Tape | None, cotangents: Tensor) -> list[Tensor]:
        """The exact gradient of the steps taken. Without a `tape` they are taken again."""
        launch, grid = self.launch, solution.steps()
        bound, rows, passes = launch.bind(grid, solution.tableau, "pull"), launch.rows(y0), 1
        if tape is None and (
            self.mode == "checkpoint" or len(grid) * bound.records * VECTOR > MOST_RECOMPUTED
        ):
            tape, passes = launch.forward(bound, rows, "checkpoints")[1], 2
        tape = tape or Tape(launch.nothing, len(grid))
        evaluations, passes = grid.evaluations(solution.tableau), passes + (tape.section > 0)
        self.stats.backward_evaluations += solution.stages
        if self.mode == "checkpoint":
            self.field.count((passes - 1) * evaluations)
        return launch.gradients(*launch.backward(bound, rows, tape, launch.rows(cotangents, with_own=False)))

    def retrace(self, plan: Retracing, stored: Tensor, cotangents: Tensor) -> list[Tensor]:
        def count(evaluations: int) -> None:
            self.stats.backward_evaluations += evaluations
            self.field.count(evaluations)

        launch = self.launch
        with failures.in_the_adjoint(self.failure):
            found = SystemLaunch(launch, self.problem.parts, count).retrace(
                plan, launch.rows(stored), launch.rows(cotangents, with_own=False)
            )
        return launch.gradients(*found)

    def pull_in_pytorch(
        self, solution: Solution, plan: Retracing | None, inputs: Sequence[Tensor], cotangents: Tensor
    ) -> list[Tensor | None]:
        """Second derivatives and batched cotangents need PyTorch's graph, so the steps are repeated there."""
        higher, launch = torch.is_grad_enabled(), self.launch
        with torch.enable_grad():
            # Views keep the derivatives partial even where y0 itself was computed from the weights.
            y0, *sources = views = [each.view_as(each) for each in inputs]
            field = self.field.eager(sources, torch.from_numpy(launch.weights[launch.parameters :]))
            scheme = Scheme(self.problem, solution.steps(), solution.tableau).changed(field=field)
            states = _seen(integrate(scheme, y0), plan)
        self.stats.backward_evaluations += solution.stages
        wanted = [view for view in views if view.requires_grad]
        if not states.requires_grad:
            return [None] * len(views)
        found = iter(torch.autograd.grad(states, wanted, cotangents, create_graph=higher, allow_unused=True))
        return [next(found) if view.requires_grad else None for view in views]

    def _start(self) -> Tensor:
        """y0. Under checkpoints and the adjoint, it gives the parameters that the field leaves unused a zero."""
        field, y0 = self.problem.field, self.problem.y0
        if (
            self.mode == "direct"
            or not isinstance(field, torch.nn.Module)
            or isinstance(self.field, ChainField)
        ):
            return y0
        used = set(map(id, self.field.sources))
        unused = [weight for weight in field.parameters() if weight.requires_grad and id(weight) not in used]
        return _WithZeros.apply(y0, *unused) if unused else y0

    def _count(self, evaluations: int) -> None:
        if not self.is_aside:
            self.stats.forward_evaluations += evaluations
            self.field.count(evaluations)


def _seen(states: Tensor, plan: Retracing | None) -> Tensor:
    """Without those that only the adjoint asked for."""
    return (
        states if plan is None or len(plan.outputs) == len(states) else states[torch.from_numpy(plan.outputs)]
    )


class _WithZeros(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y0: Tensor, *unused: Tensor) -> Tensor:
        ctx.unused = unused
        return y0.clone()

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor, ...]:
        return cotangent, *map(torch.zeros_like, ctx.unused)


class _Solve(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, parts: tuple[FusedEngine, Stepper, Retracing | None], y0: Tensor, *sources: Tensor
    ) -> Tensor:
        engine, stepper, plan = parts
        solution = stepper.run(engine, y0, plan is None)
        states, tape, engine.tape = solution.states, engine.tape, None
        ctx.parts = engine, solution._replace(states=y0.new_empty(0)), plan, tape and tape.section
        # As a saved tensor, the tape is freed by the backward pass, not with the last reference to the result.
        ctx.save_for_backward(states if plan else tape and torch.from_numpy(tape.array), y0, *sources)
        return _seen(states, plan)

    @staticmethod
    def backward(ctx: Any, cotangents: Tensor) -> tuple[Tensor | None, ...]:
        (engine, solution, plan, section), (kept, *inputs) = ctx.parts, ctx.saved_tensors
        if engine.refuses_higher:
            failures.refuse_second_derivatives(engine.mode)
        if torch.is_grad_enabled() or not has_storage(cotangents):
            return (None, *engine.pull_in_pytorch(solution, plan, inputs, cotangents))
        if plan is not None:
            return (None, *engine.retrace(plan, kept, cotangents))
        return (
            None,
            *engine.pull(
                solution, inputs[0], None if kept is None else Tape(kept.numpy(), section), cotangents
            ),
        )
