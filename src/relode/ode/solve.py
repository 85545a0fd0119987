"""One call for every solver, gradient mode and backend."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from relode.errors import InputError, suggest
from relode.ode import failures
from relode.ode.adaptive import Route
from relode.ode.adjoint import Adjoint
from relode.ode.backends import check_backend, use_kernels
from relode.ode.captured import Captured
from relode.ode.checkpoint import adaptive_sections, fixed_sections, solve_in_sections
from relode.ode.drive import Drive
from relode.ode.grid import check_times
from relode.ode.legs import Leg, breakpoints, cut
from relode.ode.moment import Moment
from relode.ode.problem import Times, check_precision, make_scheme, read_inputs, read_times
from relode.ode.solvers import Adaptive, FixedStep, Solver, Stats
from relode.ode.stepping import Field, Scheme, evaluate, integrate

GRADIENTS = ("direct", "adjoint", "checkpoint")
DEFAULT_SOLVER = Adaptive()


def solve(
    field: Field,
    y0: Tensor,
    times: Times,
    *,
    solver: Solver = DEFAULT_SOLVER,
    gradient: str = "direct",
    adjoint_solver: Solver | None = None,
    inputs: Tensor | Drive | None = None,
    hold: str | None = None,
    backend: str = "auto",
    stats: Stats | None = None,
) -> Tensor:
    """Solve y′ = field(t, y) from y(times[0]) = y0, and return y at `times`: (len(times), *y0.shape).

    Args:
        field: a module or function `field(t, y)`, or `field(t, y, u)` if there are `inputs`.
        y0: the initial state, with samples as rows. Results follow its dtype and device.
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
    if gradient not in GRADIENTS:
        raise InputError(f"'{gradient}' is not a gradient mode. {suggest(gradient, GRADIENTS)}")
    if not isinstance(solver, FixedStep | Adaptive) or not isinstance(
        adjoint_solver, FixedStep | Adaptive | None
    ):
        raise InputError("A solver must be a relode.FixedStep or a relode.Adaptive.")
    if adjoint_solver is not None and gradient != "adjoint":
        raise InputError(f"adjoint_solver has no use with gradient='{gradient}'.")
    check_backend(backend, solver, gradient)
    points = read_times(times, y0)
    drive = read_inputs(inputs, hold, points, y0)
    check_precision(field, y0)
    stats = stats or Stats()
    stats.backend = "torch"
    if isinstance(solver, Adaptive):
        return _adaptive(field, y0, points, solver, drive, gradient, adjoint_solver, stats)
    scheme = make_scheme(field, y0, points, solver, drive)
    if gradient == "adjoint" and torch.is_grad_enabled() and len(points) > 1:
        # Leapfrog cannot solve the adjoint equation; the midpoint rule has the same order.
        same = replace(solver, method="midpoint") if solver.tableau.second_half else solver
        return _fixed_adjoint(scheme, y0, points, adjoint_solver or same, stats)
    return solve_scheme(scheme, y0, gradient, backend if gradient != "adjoint" else "torch", stats)


def solve_scheme(scheme: Scheme, y0: Tensor, gradient: str, backend: str, stats: Stats) -> Tensor:
    """A fixed-step solve with its exact discrete gradient."""
    stats.forward_evaluations += scheme.evaluations
    if use_kernels(backend, scheme, y0):
        from relode.ode import fused

        stats.backend = "fused"
        return fused.solve(scheme, y0, gradient == "checkpoint", stats)
    stats.backend = "torch"
    if gradient == "checkpoint" and torch.is_grad_enabled():
        captured = _capture(scheme.field, scheme.drive, scheme.grid.points, y0)
        states = solve_in_sections(captured, list(fixed_sections(scheme)), y0, stats)
    else:
        states = _count_backward(integrate(scheme, y0), scheme.evaluations, stats)
    failures.check_states(scheme, states, integrate)
    return states


def _adaptive(
    field: Field,
    y0: Tensor,
    times: np.ndarray,
    solver: Adaptive,
    drive: Drive | None,
    gradient: str,
    adjoint_solver: Solver | None,
    stats: Stats,
) -> Tensor:
    check_times(times)
    if not y0.isfinite().all():
        raise failures.non_finite(float(times[0, 0]), "It is so already in y0. ")
    breaks = breakpoints(field)
    # Within the steps of these two methods, torchdiffeq's interpolation misses the tolerance by far.
    at_outputs = drive is not None or solver.method in ("dopri8", "bosh3")
    route = Route(field, drive, cut(times, breaks, at_outputs), solver, stats)
    if gradient == "direct" or not torch.is_grad_enabled() or len(times) == 1:
        return _count_backward(route.integrate(y0)[0], route.stepper.evaluations, stats)
    captured = _capture(field, drive, times, y0)
    if gradient == "checkpoint":
        with torch.no_grad():
            route.integrate(y0)
        before = route.stepper.evaluations
        states = solve_in_sections(captured, list(adaptive_sections(route)), y0, stats)
        stats.forward_evaluations += route.stepper.evaluations - before
        return states
    legs = cut(times, breaks, at_outputs=True)

    def forward(state: Tensor) -> tuple[Tensor, Tensor]:
        states, ends = route.integrate(state)
        at_break = {leg.end.tobytes(): end for leg, end in zip(route.legs, ends, strict=True)}
        stored = [states[leg.interval + 1] if leg.outputs else at_break[leg.end.tobytes()] for leg in legs]
        return states, torch.stack(stored)

    return Adjoint(captured, drive, legs, forward, adjoint_solver or solver, stats).solve(y0)


def _fixed_adjoint(scheme: Scheme, y0: Tensor, times: np.ndarray, solver: Solver, stats: Stats) -> Tensor:
    grid = scheme.grid
    stops = grid.outputs
    if times.shape[1] == 1:
        nearest = [np.abs(grid.points[:, 0] - time).argmin() for time in breakpoints(scheme.field)]
        stops = np.union1d(stops, np.array(nearest, dtype=np.int64))
    is_output = np.isin(stops, grid.outputs)
    legs = []
    for (first, last), ends_at_output in zip(pairwise(stops), is_output[1:], strict=True):
        place = (
            int(grid.intervals[first]),
            float(grid.offsets[first, 0]),
            float(grid.shares[first:last, 0].sum()),
        )
        legs.append(Leg(grid.points[first], grid.points[last], (1.0,) if ends_at_output else (), *place))

    def forward(state: Tensor) -> tuple[Tensor, Tensor]:
        states = solve_scheme(scheme.section(0, len(grid), stops), state, "direct", "torch", stats)
        return states[torch.from_numpy(is_output)], states[1:]

    captured = _capture(scheme.field, scheme.drive, times, y0)
    return Adjoint(captured, scheme.drive, legs, forward, solver, stats).solve(y0)


def _capture(field: Field, drive: Drive | None, times: np.ndarray, y0: Tensor) -> Captured:
    """Probe at both ends of the span, in case the field uses a tensor only for part of it."""
    probe = y0.new_zeros(())
    with torch.random.fork_rng([y0.device] if y0.is_cuda else []):
        for time in (times[0], times[-1]) if len(times) > 1 else ():
            probe = (
                probe
                + evaluate(field, drive, Moment(time, time, time, {}), 0, np.zeros(1), y0.detach()).sum()
            )
    return Captured(field, probe)


def _count_backward(states: Tensor, evaluations: int, stats: Stats) -> Tensor:
    def count(_: Tensor) -> None:
        stats.backward_evaluations += evaluations

    if states.requires_grad and not failures.is_traced():
        states.register_hook(count)
    return states
