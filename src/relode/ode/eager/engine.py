"""Solves and their gradients in PyTorch."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from relode import limits
from relode.compiler.internals import is_traced
from relode.compiler.tracing.recorded import Recording
from relode.errors import InputError
from relode.ode.eager.adaptive import Controller
from relode.ode.eager.adjoint import retrace
from relode.ode.eager.captured import (
    Captured,
    Noticing,
    Random,
    Substituting,
    check_repeated,
    random_state,
    same_random_state,
    without_trace,
)
from relode.ode.eager.checkpoint import Checkpoints
from relode.ode.eager.own_steps import OwnSteps
from relode.ode.eager.stepping import integrate
from relode.ode.fields.base import ControlledField
from relode.ode.methods import failures
from relode.ode.methods.engine import Adapted, Nudge, Procedure, Retraced, Retracing, Solution
from relode.ode.methods.grid import Grid, Knots
from relode.ode.methods.retracing import adjoint_gradients
from relode.ode.methods.step_control import StepControl
from relode.ode.methods.tableaus import Tableau
from relode.ode.problem import Field, Problem, Scheme
from relode.ode.solvers import Stats


class Evaluations:
    """Stands for a field in its forward solve: it counts, and gives a recorded value as the first."""

    def __init__(
        self, field: Field, stats: Stats, recorded: Tensor | None = None, keeps_first: bool = False
    ) -> None:
        self.field, self.stats, self.recorded, self.keeps_first = field, stats, recorded, keeps_first
        self.first: tuple[Random, Tensor] | None = None  # the random numbers after the first value, and that

    def __call__(self, *arguments: Any) -> Tensor:
        self.stats.forward_evaluations += 1
        value, self.recorded = self.field(*arguments) if self.recorded is None else self.recorded, None
        if self.keeps_first and self.first is None and isinstance(value, Tensor):
            self.first = random_state(value.device), value.detach().to(arguments[1].dtype, copy=True)
        return value


class EagerEngine(NamedTuple):
    """For any field. `weights` are those known to need a gradient. Steps are kept as checkpoints if the random numbers
    before the first evaluation are given as `checkpoints_from`."""

    problem: Problem
    evaluate: Evaluations
    weights: Sequence[Tensor]
    reads_time: bool = False
    recording: Recording | None = None
    checkpoints_from: Random | None = None

    @classmethod
    def of(cls, problem: Problem, stats: Stats, recording: Recording | None) -> "EagerEngine":
        """If the field has been recorded, that was its first evaluation."""
        if recording is None:
            return cls(problem, Evaluations(problem.field, stats), problem.trainable_inputs)
        evaluate = Evaluations(problem.field, stats, recording.value)
        return cls(
            problem,
            evaluate,
            [*problem.trainable_inputs, *recording.trainable],
            recording.reads_time,
            recording,
        )

    def solve(self, procedure: Procedure) -> Tensor:
        if procedure.retracing is not None:
            return self._solve_for_adjoint(procedure, procedure.retracing)
        if procedure.checkpoints and len(procedure.stepper.grid):
            return self._solve_with_checkpoints(procedure)
        y0 = self.problem.y0
        is_differentiated = torch.is_grad_enabled() and bool(
            y0.requires_grad or self.weights or self._parameters()
        )
        if is_differentiated and y0.is_cpu and procedure.stepper.control is None:
            _check_kept(procedure.stepper.grid.evaluations(procedure.stepper.tableau) * y0.numel())
        solution = procedure.stepper.run(self, y0, is_differentiated)
        if solution.states.requires_grad and not is_traced():
            solution.states.register_hook(partial(count_backward, self.evaluate.stats, solution.stages))
        return solution.states

    def march(self, grid: Grid, tableau: Tableau, y0: Tensor) -> Solution:
        tape = self._tape()
        return Solution(integrate(self._scheme(grid, tableau), y0, tape), grid, tableau, tape=tape)

    def adapt(self, segments: Grid, tableau: Tableau, control: StepControl, y0: Tensor) -> Adapted:
        scheme, tape = self._scheme(segments, tableau), self._tape()
        if control.per_sample:
            return _adapt_each(scheme, control, y0, tape)
        controller = Controller(segments, tableau, control, self.problem.parts, tape)
        places = np.ones(len(segments.outputs)) if segments.places is None else segments.places
        if not segments.sizes[0].any():
            self.evaluate.recorded = None  # it was for a segment in which there is nothing to do
        states, state, memo = [y0], y0, dict[Any, Any]()
        edges = np.searchsorted(segments.outputs, np.arange(1, len(segments) + 2))
        for segment in range(len(segments)):
            within = places[edges[segment] : edges[segment + 1]].tolist()
            slope = partial(scheme.evaluate, segment, memo=memo)
            state, outputs = controller.cross(segment, slope, segments.sizes[segment], state, within)
            states += [output.clone() if output is state else output for output in outputs]
        assert controller.after_first_step is not None
        knots = Knots(*map(np.array, zip(*controller.knots, strict=True)))
        return Adapted(
            Solution(torch.stack(states), segments, tableau, knots, tape), controller.after_first_step
        )

    def retrace(self, plan: Retracing, stored: Tensor, cotangents: Tensor) -> Retraced:
        return retrace(self.problem, plan, self.weights, stored, cotangents, self.evaluate.stats)

    @contextmanager
    def aside(self, nudge: Nudge | None = None) -> Iterator["EagerEngine"]:
        field = self.problem.field
        with without_trace(field, self.problem.y0.device):
            weights = [
                weight
                for weight in self.weights
                if not any(weight is x for x in self.problem.trainable_inputs)
            ]
            with Substituting(weights or self._parameters(), nudge) if nudge else nullcontext():
                yield self._replace(evaluate=Evaluations(field, Stats()), checkpoints_from=None)

    def _solve_with_checkpoints(self, procedure: Procedure) -> Tensor:
        problem, recording, stats = self.problem, self.recording, self.evaluate.stats
        is_recorded = recording is not None and not problem.y0.is_cuda
        random = (recording.random,) if recording and is_recorded else random_state(problem.y0.device)
        solution, captured, _ = self._replace(checkpoints_from=random)._without_graph(procedure)

        def backward(_: Tensor, final: Tensor, cotangents: Tensor) -> list[Tensor]:
            failures.refuse_second_derivatives("checkpoint")
            stats.backward_evaluations += solution.stages
            scheme = Scheme(problem, solution.steps(), solution.tableau)
            return solution.tape.backward(scheme, captured, final, cotangents)

        attachment = Attachment(captured, solution.states, solution.states[-1].clone(), backward)
        solution = solution._replace(states=problem.y0.new_empty(0))
        return _Attach.apply(attachment, problem.y0.clone(), *captured.weights)

    def _solve_for_adjoint(self, procedure: Procedure, plan: Retracing) -> Tensor:
        solution, captured, first = self._without_graph(procedure)
        problem, stepper = self.problem, procedure.stepper
        is_random = first is not None and not same_random_state(first[0], random_state(problem.y0.device))
        if is_random and torch.is_grad_enabled() and (captured.weights or problem.y0.requires_grad):
            failures.warn_of_random_adjoint()
        engine = EagerEngine(problem, Evaluations(problem.field, self.evaluate.stats), captured.weights)

        def backward(y0: Tensor, stored: Tensor, cotangents: Tensor) -> Sequence[Tensor | None]:
            if not procedure.has_higher_derivatives:
                failures.refuse_second_derivatives("adjoint")
            with captured.precision():
                if first is not None and not is_random and stepper.grid.sizes[0].any():
                    with engine.aside():
                        value = Scheme(problem, stepper.grid, stepper.tableau).evaluate(
                            0, 0.0, stored[0].clone(), {}
                        )
                    check_repeated(value, first[1], "adjoint")
                if torch.is_grad_enabled():
                    return engine._through_the_steps(solution, plan, y0, cotangents)
                with failures.in_the_adjoint(procedure.failure):
                    if is_random:  # No path could be retraced.
                        return engine.retrace(plan, stored, cotangents).gradients
                    return adjoint_gradients(engine, plan, solution._replace(states=stored), cotangents)

        attachment = Attachment(captured, plan.seen(solution.states), solution.states, backward)
        solution = solution._replace(states=problem.y0.new_empty(0))
        return _Attach.apply(attachment, problem.y0.clone(), *captured.weights)

    def _through_the_steps(
        self, solution: Solution, plan: Retracing, y0: Tensor, cotangents: Tensor
    ) -> list[Tensor | None]:
        """The gradients of the forward steps, with a graph of their own. They stay partial where y0 has a history."""
        start = y0.view_as(y0) if y0.requires_grad else y0.detach().requires_grad_()
        states = plan.seen(integrate(Scheme(self.problem, solution.steps(), solution.tableau), start))
        self.evaluate.stats.backward_evaluations += solution.stages
        with start.grad_fn.register_prehook(lambda _: (None,)) if start.grad_fn else nullcontext():
            return list(
                torch.autograd.grad(
                    states, [start, *self.weights], cotangents, create_graph=True, allow_unused=True
                )
            )

    def _without_graph(self, procedure: Procedure) -> tuple[Solution, Captured, tuple[Random, Tensor] | None]:
        """The last is `Evaluations.first`."""
        problem, recorded, noticing = self.problem, self.evaluate.recorded, Noticing(self.weights)
        is_known = procedure.weights is not None or (
            isinstance(problem.field, ControlledField) and not self.recording
        )
        evaluate = Evaluations(
            field=problem.field if is_known else partial(noticing.call, problem.field),
            stats=self.evaluate.stats,
            recorded=None if recorded is None else recorded.detach(),
            keeps_first=procedure.retracing is not None,
        )
        with torch.no_grad():
            solution = procedure.stepper.run(
                self._replace(evaluate=evaluate), problem.y0.detach(), procedure.steps_serve_gradient
            )
        named = None if procedure.weights is None else [*procedure.weights, *problem.trainable_inputs]
        return (
            solution,
            Captured(problem.field, noticing.found.values(), problem.y0.device, named),
            evaluate.first,
        )

    def _parameters(self) -> list[Tensor]:
        field = self.problem.field
        return (
            [x for x in field.parameters() if x.requires_grad] if isinstance(field, torch.nn.Module) else []
        )

    def _scheme(self, grid: Grid, tableau: Tableau) -> Scheme:
        return Scheme(self.problem._replace(field=self.evaluate), grid, tableau)

    def _tape(self) -> Checkpoints | None:
        return None if self.checkpoints_from is None else Checkpoints(self.checkpoints_from)


def _adapt_each(scheme: Scheme, control: StepControl, y0: Tensor, tape: Checkpoints | None) -> Adapted:
    segments, states, memo = scheme.grid, [y0], dict[Any, Any]()

    def slope(grid: Grid, place: float, state: Tensor) -> Tensor:
        return scheme._replace(grid=grid).evaluate(0, place, state, memo)

    def keep(_: Grid, start: Tensor) -> None:
        if tape:
            tape(len(steps.rounds), start)

    steps = OwnSteps(segments, scheme.tableau, control, slope, keep, len(y0))
    for segment in range(len(segments)):
        states.append(steps.cross(segment, states[-1]))
    assert steps.after_first_step is not None
    at_outputs = torch.stack([states[output] for output in segments.outputs])
    return Adapted(Solution(at_outputs, segments, scheme.tableau, steps.knots, tape), steps.after_first_step)


def _check_kept(numbers: int) -> None:
    """Backpropagation keeps at least the state of each evaluation."""
    if numbers > limits.ACTIVATIONS:
        raise InputError(
            f"The gradient would keep {numbers:.2g} numbers, past the limit of {limits.ACTIVATIONS:.2g}. Use a smaller "
            "batch, fewer steps, checkpoints or the adjoint."
        )


def count_backward(stats: Stats, evaluations: int, _: Tensor) -> None:
    """A hook on a tensor's gradient."""
    stats.backward_evaluations += evaluations


class Attachment(NamedTuple):
    """`states` that were computed without a graph, and `backward(y0, kept, cotangents)`: the gradients for y0 and the
    captured weights."""

    captured: Captured
    states: Tensor
    kept: Tensor
    backward: Callable[[Tensor, Tensor, Tensor], Sequence[Tensor | None]]


class _Attach(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, attachment: Attachment, y0: Tensor, *weights: Tensor) -> Tensor:
        ctx.captured, ctx.run = attachment.captured, attachment.backward
        # With the weights, so that autograd notices any that are changed in between.
        ctx.save_for_backward(y0, attachment.kept, *weights)
        return attachment.states.clone()

    @staticmethod
    def backward(ctx: Any, cotangents: Tensor) -> tuple[Tensor | None, ...]:
        y0, kept, *_ = ctx.saved_tensors
        with ctx.captured.again():
            return (None, *ctx.run(y0, kept, cotangents))
