"""One call for every solver, gradient mode and backend."""

import sys
from collections.abc import Callable
from functools import cache, partial, wraps
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from relode.errors import InputError, RelodeError, suggest
from relode.ode.arguments import (
    Times,
    breakpoints,
    check_method,
    check_precision,
    read_inputs,
    read_times,
    time_dtype,
)
from relode.ode.backends import check_backend, run
from relode.ode.drive import Drive
from relode.ode.fields.base import ControlledField
from relode.ode.methods import failures
from relode.ode.methods.engine import Procedure, Retracing, Stepper
from relode.ode.methods.steppers import FixedStepper
from relode.ode.moving_times import movable, with_moving_times
from relode.ode.problem import Problem, Scheme
from relode.ode.solvers import Adaptive, Solver, Stats
from relode.ode.switches import with_switches
from relode.ode.tolerances import StateShape
from relode.ode.tuples import TupleField, joined, joined_by_row, parted, parted_by_row, shapes_of

GRADIENTS = ("direct", "adjoint", "checkpoint")
DEFAULT_SOLVER = Adaptive()
Function = TypeVar("Function", bound=Callable[..., Any])


def outside_the_compiler(function: Function) -> Function:
    """`torch.compile` breaks its graph here. Its module takes seconds to load, so nothing is done until it is."""
    disabled = cache(lambda: torch.compiler.disable(function))

    @wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(function)(*arguments, **keywords)
        return (disabled() if "torch._dynamo" in sys.modules else function)(*arguments, **keywords)

    return cast(Function, call)


@outside_the_compiler
def solve(
    field: Callable[..., Any],
    y0: Tensor | tuple[Tensor, ...],
    times: Times,
    *,
    solver: Solver = DEFAULT_SOLVER,
    gradient: str = "direct",
    adjoint_solver: Solver | None = None,
    inputs: Tensor | Drive | None = None,
    hold: str | None = None,
    backend: str = "auto",
    stats: Stats | None = None,
) -> Any:
    """Solve y′ = field(t, y) from y(times[0]) = y0, and return y at `times`: (len(times), *y0.shape).

    Args:
        field: a module or function `field(t, y)`, or `field(t, y, u)` if there are `inputs`.
        y0: the initial state, with samples as rows. Results follow its dtype and device. If it is a tuple of
            tensors, so are the field's y and value, and the result.
        times: (T,), or (T, batch) to give each trajectory its own; `t` then has shape (batch, 1).
        solver: a `FixedStep` or an `Adaptive`.
        gradient: "direct" backpropagates through the steps; "checkpoint" gives the same gradient in
            O(√steps) memory; "adjoint" solves the adjoint equation, by `adjoint_solver` if given.
        inputs: u at `times`, (T, m) or (T, batch, m).
        hold: u between `times`: "zoh" (the default), "linear" or "cubic".
        backend: "fused" for the compiled kernels, "torch", or "auto" for the faster that applies.
        stats: a `Stats` to add the evaluation counts to.

    Raises:
        SolveError: the state became non-finite, blew up, or used up the step budget.
    """
    check_choices(solver, gradient, adjoint_solver, backend)
    if torch.jit.is_tracing():
        raise InputError("torch.jit.trace cannot follow a solve. Use torch.export, with fixed steps.")
    shapes = shapes_of(y0) if isinstance(y0, tuple) else []
    own_steps = solver.per_sample or (adjoint_solver or solver).per_sample
    join, part = (joined_by_row, parted_by_row) if own_steps else (joined, parted)
    state, field = (join(y0), TupleField(field, shapes)) if isinstance(y0, tuple) else (y0, field)
    moving = movable(times)
    points = read_times(times if moving is None else moving.detach(), state)
    check_precision(field, state)
    if own_steps and not state.ndim:
        raise InputError("With per_sample, y0 must have the samples as its first axis.")
    problem = Problem(
        field=field,
        y0=state,
        drive=read_inputs(inputs, hold, points, state),
        time_dtype=time_dtype(points, state),
        shapes=() if own_steps else shapes,
        own_times=points.shape[1] > 1,
        own_steps=own_steps,
    )
    if moving is not None and len(points) > 1:
        problem = with_moving_times(problem, moving, points, hold)
    stepper: Stepper = solver.stepper(
        points, partial(breakpoints, field), problem.drive is not None, StateShape(tuple(state.shape), shapes)
    )
    plan = None
    check_method(field, stepper.tableau)
    if isinstance(field, ControlledField) and field.control.nodes > 1:
        stepper = stepper.as_layers()
    if gradient == "adjoint" and torch.is_grad_enabled() and len(points) > 1:
        stepper, segments = stepper.with_stops(points, breakpoints(field))
        plan = Retracing((adjoint_solver or solver.backward).stepper_over(segments), segments.outputs)
        if plan.stepper.tableau.second_half:
            # Leapfrog needs two halves that drive each other, which (y, z, g) does not have.
            raise InputError(
                "Leapfrog cannot solve the adjoint equation. Give the adjoint a solver of its own."
            )
    procedure = Procedure(stepper, plan, checkpoints=gradient == "checkpoint" and torch.is_grad_enabled())
    stats = stats or Stats()
    try:
        states = run(problem, procedure, backend, stats)
    except RuntimeError as error:
        if problem.time_dtype is None or isinstance(error, RelodeError):
            raise
        states = run(problem._replace(time_dtype=None), procedure, backend, stats)
        failures.warn(
            f"The field fails with t in float64 ({error}), and {state.dtype} rounds these times by over a "
            "thousandth of their gaps. Count them from the first."
        )
    states = with_switches(states, problem, points)
    return part(states, shapes) if shapes else states


def check_choices(solver: Solver, gradient: str, adjoint_solver: Solver | None, backend: str) -> None:
    if gradient not in GRADIENTS:
        raise InputError(f"'{gradient}' is not a gradient mode. {suggest(gradient, GRADIENTS)}")
    if not isinstance(solver, Solver) or not isinstance(adjoint_solver or solver, Solver):
        raise InputError("A solver must be a relode.FixedStep or a relode.Adaptive.")
    if adjoint_solver is not None and gradient != "adjoint":
        raise InputError(f"adjoint_solver has no use with gradient='{gradient}'.")
    check_backend(backend)


def solve_scheme(scheme: Scheme, y0: Tensor, gradient: str, backend: str, stats: Stats) -> Tensor:
    """A fixed-step solve with its exact discrete gradient, for an optimiser, whose trial points may be unstable."""
    stepper = FixedStepper(scheme.grid, scheme.tableau).as_layers()
    procedure = Procedure(stepper, checkpoints=gradient == "checkpoint" and torch.is_grad_enabled())
    return run(scheme.problem._replace(y0=y0), procedure, backend, stats)
