"""Solves and their gradients on the kernels."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from relode import limits
from relode.compiler.graph.field import GraphField, Unguarded
from relode.compiler.internals import has_storage
from relode.compiler.llvm.loops import VECTOR
from relode.errors import SolveError
from relode.ode.cpu.launch import Gradients, Launch, Tape
from relode.ode.cpu.own_systems import OwnStepsLaunch
from relode.ode.cpu.systems import SystemLaunch
from relode.ode.drive import Drive
from relode.ode.eager.stepping import integrate
from relode.ode.fields.chain import ChainField
from relode.ode.methods import failures
from relode.ode.methods.engine import Adapted, Nudge, Procedure, Retraced, Retracing, Solution
from relode.ode.methods.grid import Grid
from relode.ode.methods.retracing import adjoint_gradients
from relode.ode.methods.step_control import StepControl
from relode.ode.methods.tableaus import Tableau
from relode.ode.problem import Problem, Scheme
from relode.ode.solvers import Stats

# After adaptive steps, each block's records are computed again in one go if they take at most this many numbers.
MOST_RECOMPUTED = 2**22


class FusedEngine(NamedTuple):
    """For a field that has a graph. Given steps `keep` their "records" or "checkpoints". Aside there are no `stats`."""

    launch: Launch
    problem: Problem
    stats: Stats | None
    reads_time: bool
    keep: str | None = None

    @classmethod
    def of(
        cls, field: GraphField, problem: Problem, stats: Stats, reads_time: bool, is_implicit: bool
    ) -> "FusedEngine":
        return cls(
            Launch(field, problem.y0, problem.drive, one_by_one=is_implicit), problem, stats, reads_time
        )

    def solve(self, procedure: Procedure) -> Tensor:
        y0, sources = self._start(procedure), self.launch.sources
        if procedure.weights is not None and set(map(id, procedure.weights)) != set(map(id, sources)):
            y0, *sources = _Restricted.apply(sources, y0, *procedure.weights, *self.problem.trainable_inputs)
        if not torch.is_grad_enabled() or not any(source.requires_grad for source in (y0, *sources)):
            states = procedure.stepper.run(self, y0, False).states
            return procedure.retracing.seen(states) if procedure.retracing else states
        keep = {"direct": "records", "checkpoint": "checkpoints", "adjoint": None}[procedure.gradient]
        # A copy, since the caller may write to y0 before the backward pass reads it.
        return _Solve.apply((self._replace(keep=keep), procedure), y0.clone(), *sources)

    def march(self, grid: Grid, tableau: Tableau, y0: Tensor) -> Solution:
        launch, keep = self.launch, self.keep
        bound = launch.bind(grid, tableau)
        if keep and launch.blocks * len(grid) * bound.records * VECTOR > limits.ACTIVATIONS:
            keep = "checkpoints"  # they give the same bits
        rows, tape = launch.forward(bound, launch.rows(y0), keep)
        self._count(bound.iterated or grid.evaluations(tableau))
        states = launch.states(rows)
        if self._is_guarded and not math.isfinite(failures.largest(states, -1)):
            raise Unguarded
        return Solution(states, grid, tableau, tape=tape if keep else None)

    def adapt(self, segments: Grid, tableau: Tableau, control: StepControl, y0: Tensor) -> Adapted:
        launch = self.launch
        system = _system_for(control)(launch, self.problem.parts, self._count)
        try:
            rows, found = system.forward(segments, tableau, control, launch.rows(y0))
        except SolveError:
            if self._is_guarded:
                raise Unguarded from None
            raise
        solution = Solution(launch.states(rows), segments, tableau, found.knots)
        return Adapted(solution, after_first_step=launch.states(found.ends[0]))

    def retrace(self, plan: Retracing, stored: Tensor, cotangents: Tensor) -> Retraced:
        launch = self.launch
        kind = _system_for(plan.stepper.control)
        system = kind(launch, self.problem.parts, lambda count: self._count_backward(count, count))
        gradients, arrived = system.retrace(
            plan, launch.rows(stored), launch.rows(cotangents, with_own=False)
        )
        return Retraced(launch.gradients(gradients), launch.states(arrived))

    @contextmanager
    def aside(self, nudge: Nudge | None = None) -> Iterator["FusedEngine"]:
        launch = self.launch
        if nudge:
            launch = Launch(
                launch.field.nudged(nudge), self.problem.y0, self.problem.drive, one_by_one=launch.lanes == 1
            )
        yield self._replace(launch=launch, stats=None, keep=None)

    def pull(self, solution: Solution, y0: Tensor, cotangents: Tensor) -> list[Tensor]:
        """The exact gradient of the steps taken. Without a tape they are taken again."""
        launch, grid, tape = self.launch, solution.steps(), solution.tape
        bound, rows, passes = launch.bind(grid, solution.tableau, "pull"), launch.rows(y0), 0
        has_checkpoints = self.keep == "checkpoints"
        if tape is None and (has_checkpoints or len(grid) * bound.records * VECTOR > MOST_RECOMPUTED):
            tape, passes = launch.forward(bound, rows, "checkpoints")[1], 1
        tape = tape or Tape(launch.nothing, len(grid))
        # Only under checkpoints would PyTorch have called the field again.
        values = (passes + 1) * grid.evaluations(solution.tableau) if has_checkpoints else 0
        self._count_backward(solution.stages, values)
        start, weights = launch.backward(bound, rows, tape, launch.rows(cotangents, with_own=False))
        return launch.gradients(Gradients(start, weights, launch.input_gradient(bound, grid)))

    def pull_in_pytorch(
        self, solution: Solution, plan: Retracing | None, inputs: Sequence[Tensor], cotangents: Tensor
    ) -> list[Tensor | None]:
        """Second derivatives and batched cotangents need PyTorch's graph, so the steps are repeated there."""
        higher, launch = torch.is_grad_enabled(), self.launch
        with torch.enable_grad():
            # Views keep the derivatives partial even where y0 itself was computed from the weights.
            y0, *sources = views = [each.view_as(each) for each in inputs]
            coefficients = sources.pop() if launch.pulls_inputs else launch.inputs
            problem = self.problem._replace(
                field=launch.field.eager(sources, torch.from_numpy(launch.weights[launch.parameters :])),
                drive=None if coefficients is None else Drive(coefficients),
            )
            states = integrate(Scheme(problem, solution.steps(), solution.tableau), y0)
            states = plan.seen(states) if plan else states
        self._count_backward(solution.stages, 0)
        wanted = [view for view in views if view.requires_grad]
        if not states.requires_grad:
            return [None] * len(views)
        found = iter(torch.autograd.grad(states, wanted, cotangents, create_graph=higher, allow_unused=True))
        return [next(found) if view.requires_grad else None for view in views]

    @property
    def _is_guarded(self) -> bool:
        return self.launch.field.is_guarded and self.stats is not None

    def _start(self, procedure: Procedure) -> Tensor:
        """y0. Under checkpoints and the adjoint, it gives the parameters that the field leaves unused a zero."""
        field, y0 = self.problem.field, self.problem.y0
        if procedure.gradient == "direct" or procedure.weights is not None:
            return y0
        if not isinstance(field, torch.nn.Module) or isinstance(self.launch.field, ChainField):
            return y0
        used = set(map(id, self.launch.field.sources))
        unused = [weight for weight in field.parameters() if weight.requires_grad and id(weight) not in used]
        return _WithZeros.apply(y0, *unused) if unused else y0

    def _count(self, evaluations: int) -> None:
        if self.stats is not None:
            self.stats.forward_evaluations += evaluations
            self.launch.field.count(evaluations)

    def _count_backward(self, products: int, values: int) -> None:
        """A counter in the field sees the `values`."""
        if self.stats is not None:
            self.stats.backward_evaluations += products
            self.launch.field.count(values)


def _system_for(control: StepControl | None) -> type[SystemLaunch]:
    return OwnStepsLaunch if control and control.per_sample else SystemLaunch


class _WithZeros(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y0: Tensor, *unused: Tensor) -> Tensor:
        ctx.unused = unused
        return y0.clone()

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor, ...]:
        return cotangent, *map(torch.zeros_like, ctx.unused)


class _Restricted(torch.autograd.Function):
    """y0 and the kernels' `sources` again, whose gradients now reach `weights` and nothing else."""

    @staticmethod
    def forward(ctx: Any, sources: Sequence[Tensor], y0: Tensor, *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.sources, ctx.weights = sources, weights
        return tuple(each.detach() for each in (y0, *sources))

    @staticmethod
    def backward(ctx: Any, start: Tensor, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        if not ctx.weights:
            return None, start
        moving = [pair for pair in zip(ctx.sources, gradients, strict=True) if pair[0].requires_grad]
        if not moving:
            return None, start, *map(torch.zeros_like, ctx.weights)
        sources, seeds = zip(*moving, strict=True)
        options = {"retain_graph": True, "create_graph": torch.is_grad_enabled(), "materialize_grads": True}
        return None, start, *torch.autograd.grad(sources, ctx.weights, seeds, **options)


class _Solve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parts: tuple[FusedEngine, Procedure], y0: Tensor, *sources: Tensor) -> Tensor:
        engine, procedure = parts
        plan = procedure.retracing
        solution = procedure.stepper.run(engine, y0, procedure.steps_serve_gradient)
        states, tape = solution.states, solution.tape
        # As a saved tensor, what is kept is freed by the backward pass, not with the last reference to the result.
        ctx.parts = (
            engine,
            procedure,
            solution._replace(states=y0.new_empty(0), tape=None),
            tape and tape.section,
        )
        ctx.save_for_backward(states if plan else tape and torch.from_numpy(tape.array), y0, *sources)
        return plan.seen(states) if plan else states

    @staticmethod
    def backward(ctx: Any, cotangents: Tensor) -> tuple[Tensor | None, ...]:
        (engine, procedure, solution, section), (kept, *inputs) = ctx.parts, ctx.saved_tensors
        plan, is_built_in = procedure.retracing, isinstance(engine.launch.field, ChainField)
        if (plan and not procedure.has_higher_derivatives) or (procedure.checkpoints and not is_built_in):
            failures.refuse_second_derivatives(procedure.gradient)
        if torch.is_grad_enabled() or not has_storage(cotangents):
            return (None, *engine.pull_in_pytorch(solution, plan, inputs, cotangents))
        if plan is not None:
            with failures.in_the_adjoint(procedure.failure):
                return (None, *adjoint_gradients(engine, plan, solution._replace(states=kept), cotangents))
        tape = None if kept is None else Tape(kept.numpy(), section)
        return (None, *engine.pull(solution._replace(tape=tape), inputs[0], cotangents))
