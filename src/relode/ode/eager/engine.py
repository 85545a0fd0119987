"""Solves and their gradients in PyTorch."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from relode.compiler.internals import is_traced
from relode.compiler.tracing.recorded import Recording
from relode.ode.eager.adaptive import Controller
from relode.ode.eager.adjoint import retrace
from relode.ode.eager.captured import (
    Captured,
    Noticing,
    check_repeated,
    random_state,
    same_random_state,
    scope_of,
    undisturbed,
)
from relode.ode.eager.checkpoint import Checkpoints
from relode.ode.eager.stepping import Keep, integrate
from relode.ode.fields.base import ControlledField
from relode.ode.methods import failures
from relode.ode.methods.grid import Grid, Knots
from relode.ode.methods.step_control import StepControl
from relode.ode.methods.steppers import Adapted, Retracing, Solution, Stepper
from relode.ode.methods.tableaus import Tableau
from relode.ode.problem import Problem, Scheme
from relode.ode.solvers import Stats


class EagerEngine:
    """One solve of a problem. If it has been recorded, the `recording`'s value is its first evaluation."""

    def __init__(self, problem: Problem, stats: Stats, recording: Recording | None = None) -> None:
        self.problem, self.stats, self.recording = problem, stats, recording
        self.pending = [] if recording is None else [recording.value]
        self.call: Callable[..., Tensor] = problem.field
        self.keep: Keep | None = None
        # The state of the random numbers before the first evaluation and after it, and that evaluation's value.
        self.random = (
            random_state(problem.y0.device)
            if recording is None or problem.y0.is_cuda
            else (recording.random,)
        )
        self.first: tuple[Any, Tensor] | None = None
        self.wants_first = False

    @property
    def reads_time(self) -> bool:
        return self.recording is not None and self.recording.reads_time

    def solve(self, stepper: Stepper, checkpoints: bool) -> Tensor:
        if checkpoints and len(stepper.grid):
            self.keep = kept = Checkpoints(self.random)
            solution, captured = self._without_graph(stepper, True)

            def backward(states: Tensor, cotangents: Tensor) -> list[Tensor]:
                self.stats.backward_evaluations += solution.stages
                scheme = Scheme(self.problem, solution.steps(), solution.tableau)
                return kept.backward(scheme, captured, states[-1], cotangents)

            return _Attach.apply(
                ("checkpoint", captured, backward, solution.states, None), self.problem.y0, *captured.weights
            )
        y0 = self.problem.y0
        is_differentiated = torch.is_grad_enabled() and (y0.requires_grad or self._has_weights())
        solution = stepper.run(self, y0, is_differentiated)
        if solution.states.requires_grad and not is_traced():
            solution.states.register_hook(partial(count_backward, self.stats, solution.stages))
        return solution.states

    def solve_for_adjoint(self, stepper: Stepper, plan: Retracing) -> Tensor:
        solution, captured = self._without_graph(stepper, False)
        y0, first = self.problem.y0.detach(), self.first
        is_random = first is not None and not same_random_state(first[0], random_state(y0.device))

        def backward(states: Tensor, cotangents: Tensor) -> list[Tensor]:
            if is_random:
                failures.warn_of_random_adjoint()
            elif first is not None and stepper.grid.sizes[0].any():
                with captured.precision():
                    forward = Scheme(self.problem, stepper.grid, stepper.tableau)
                    value = forward.evaluate(0, 0.0, states[0].clone(), {})
                check_repeated(value, first[1], "adjoint")
            with failures.in_the_adjoint():
                scheme = Scheme(self.problem, stepper.grid, stepper.tableau)._replace(
                    field=self._evaluate_backward
                )
                return retrace(scheme, plan, captured, self.problem.parts, states, cotangents)

        return _Attach.apply(
            ("adjoint", captured, backward, solution.states, plan.outputs), self.problem.y0, *captured.weights
        )

    def march(self, grid: Grid, tableau: Tableau, y0: Tensor) -> Tensor:
        return integrate(self._scheme(grid, tableau), y0, self.keep)

    def adapt(self, segments: Grid, tableau: Tableau, control: StepControl, y0: Tensor) -> Adapted:
        scheme, controller = (
            self._scheme(segments, tableau),
            Controller(segments, tableau, control, self.problem.parts, self.keep),
        )
        places = np.ones(len(segments.outputs)) if segments.places is None else segments.places
        if not segments.sizes[0].any():
            self.pending.clear()  # it was for a segment in which there is nothing to do
        states, state, memo = [y0], y0, dict[Any, Any]()
        edges = np.searchsorted(segments.outputs, np.arange(1, len(segments) + 2))
        for segment in range(len(segments)):
            own, slope = (
                places[edges[segment] : edges[segment + 1]].tolist(),
                partial(scheme.evaluate, segment, memo=memo),
            )
            state, outputs = controller.cross(segment, slope, segments.sizes[segment], state, own)
            states += outputs
        assert controller.after_first_step is not None
        return Adapted(
            torch.stack(states),
            Knots(*map(np.array, zip(*controller.knots, strict=True))),
            controller.after_first_step,
        )

    @contextmanager
    def aside(self) -> Iterator[None]:
        keep, stats = self.keep, self.stats
        self.keep, self.stats = None, Stats()
        try:
            with torch.no_grad(), undisturbed(scope_of(self.problem.field), self.problem.y0.device):
                yield
        finally:
            self.keep, self.stats = keep, stats

    def _has_weights(self) -> bool:
        if (self.recording is not None and self.recording.trainable) or self.problem.trainable_inputs:
            return True
        field = self.problem.field
        return isinstance(field, torch.nn.Module) and any(
            weight.requires_grad for weight in field.parameters()
        )

    def _without_graph(self, stepper: Stepper, is_differentiated: bool) -> tuple[Solution, Captured]:
        problem = self.problem
        noticing = Noticing(
            [*problem.trainable_inputs, *(self.recording.trainable if self.recording else ())]
        )
        if not isinstance(problem.field, ControlledField) or self.recording:
            self.call = partial(noticing.call, problem.field)
        self.pending, self.wants_first = [value.detach() for value in self.pending], not is_differentiated
        with torch.no_grad():
            solution = stepper.run(self, problem.y0.detach(), is_differentiated)
        self.recording, self.call = None, problem.field
        return solution, Captured(problem.field, noticing.found.values(), problem.y0.device)

    def _scheme(self, grid: Grid, tableau: Tableau) -> Scheme:
        return Scheme(self.problem, grid, tableau).changed(field=self._evaluate)

    def _evaluate(self, *arguments: Any) -> Tensor:
        self.stats.forward_evaluations += 1
        value = self.pending.pop() if self.pending else self.call(*arguments)
        if self.wants_first and isinstance(value, Tensor):
            self.first, self.wants_first = (
                (random_state(value.device), value.detach().to(arguments[1].dtype, copy=True)),
                False,
            )
        return value

    def _evaluate_backward(self, *arguments: Any) -> Tensor:
        self.stats.backward_evaluations += 1
        return self.problem.field(*arguments)


def count_backward(stats: Stats, evaluations: int, _: Tensor) -> None:
    """A hook on a tensor's gradient."""
    stats.backward_evaluations += evaluations


class _Attach(torch.autograd.Function):
    """Gives states that were computed without a graph their backward pass. The caller sees those in `outputs`."""

    @staticmethod
    def forward(ctx: Any, parts: tuple[Any, ...], y0: Tensor, *weights: Tensor) -> Tensor:
        ctx.mode, ctx.captured, ctx.run, states, outputs = parts
        # With the weights, so that autograd notices any that are changed in between.
        ctx.save_for_backward(states[-1:].clone() if outputs is None else states, *weights)
        return states.clone() if outputs is None else states[torch.from_numpy(outputs)]

    @staticmethod
    def backward(ctx: Any, cotangents: Tensor) -> tuple[Tensor | None, ...]:
        failures.refuse_second_derivatives(ctx.mode)
        states = ctx.saved_tensors[0]
        with ctx.captured.again():
            return (None, *ctx.run(states, cotangents))
