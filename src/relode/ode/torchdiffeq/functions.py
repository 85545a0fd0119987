"""torchdiffeq's three functions: on relode's engines, and by torchdiffeq itself for what those lack."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from relode.compiler.internals import is_traced
from relode.errors import SolveError
from relode.ode.backends import Choice, check_backend, run
from relode.ode.methods.engine import Procedure, Retracing
from relode.ode.moving_times import movable, with_moving_times
from relode.ode.problem import Problem
from relode.ode.solve import outside_the_compiler
from relode.ode.solvers import Stats
from relode.ode.step_time import outside_the_step
from relode.ode.switches import with_switches
from relode.ode.tolerances import StateShape
from relode.ode.torchdiffeq.call import CALLBACKS, Call, Method, State
from relode.ode.torchdiffeq.options import Setting, Unsupported, read_method, read_output_times
from relode.ode.tuples import Adapter, joined, parted

Options = dict[str, Any] | None


class FailedStep(SolveError, AssertionError):
    """torchdiffeq fails by assertion, so that is what programs catch."""


@outside_the_compiler
def odeint(
    func: Callable[..., Any],
    y0: State,
    t: Tensor,
    *,
    rtol: Any = 1e-7,
    atol: Any = 1e-9,
    method: str | None = None,
    options: Options = None,
    event_fn: Callable[..., Tensor] | None = None,
    backend: str = "auto",
    stats: Stats | None = None,
) -> Any:
    """`torchdiffeq.odeint`. `backend` is as in `solve`, and `stats` gets the backend, its reason and the counts."""
    return _solve(Call(func, y0, t, Method(method, rtol, atol, options), event_fn), backend, stats)


@outside_the_compiler
def odeint_adjoint(
    func: Callable[..., Any],
    y0: State,
    t: Tensor,
    *,
    rtol: Any = 1e-7,
    atol: Any = 1e-9,
    method: str | None = None,
    options: Options = None,
    event_fn: Callable[..., Tensor] | None = None,
    adjoint_rtol: Any = None,
    adjoint_atol: Any = None,
    adjoint_method: str | None = None,
    adjoint_options: Options = None,
    adjoint_params: Iterable[Tensor] | None = None,
    backend: str = "auto",
    stats: Stats | None = None,
) -> Any:
    """`torchdiffeq.odeint_adjoint`, with `backend` and `stats` as in `odeint`."""
    call = Call(
        func=func,
        y0=y0,
        t=t,
        forward=Method(method, rtol, atol, options),
        event_fn=event_fn,
        adjoint=Method(adjoint_method, adjoint_rtol, adjoint_atol, adjoint_options),
        adjoint_params=None if adjoint_params is None else tuple(adjoint_params),
    )
    return _solve(call, backend, stats)


@outside_the_compiler
def odeint_event(
    func: Callable[..., Any],
    y0: State,
    t0: Tensor,
    *,
    event_fn: Callable[..., Tensor],
    reverse_time: bool = False,
    odeint_interface: Callable[..., Any] = odeint,
    backend: str = "auto",
    stats: Stats | None = None,
    **kwargs: Any,
) -> Any:
    """`torchdiffeq.odeint_event`, which does the work: the kernels have no events."""
    import torchdiffeq

    check_backend(backend)
    Choice(None, "the kernels have no events").settle(backend, stats)
    if odeint_interface in (odeint, odeint_adjoint):
        odeint_interface = partial(odeint_interface, backend=backend, stats=stats)
    return torchdiffeq.odeint_event(
        func,
        y0,
        t0,
        event_fn=event_fn,
        reverse_time=reverse_time,
        odeint_interface=odeint_interface,
        **kwargs,
    )


def _solve(call: Call, backend: str, stats: Stats | None) -> Any:
    check_backend(backend)
    try:
        if backend == "torch":
            raise Unsupported("backend=torch was asked for")
        problem, procedure, times = _translated(call)
    except Unsupported as reason:
        from relode.ode.torchdiffeq.delegation import delegate  # it loads SciPy's integrators

        Choice(None, str(reason)).settle(backend, stats)
        return delegate(call, stats)
    try:
        states = with_switches(run(problem, procedure, backend, stats or Stats()), problem, times)
    except SolveError as error:
        raise FailedStep(str(error), error.reason, error.time) from None
    return parted(states, problem.shapes) if problem.shapes else states


def _translated(call: Call) -> tuple[Problem, Procedure, np.ndarray]:
    """The call in relode's terms, and its output times."""
    if reason := _obstacle(call):
        raise Unsupported(reason)
    y0, times, moving = call.y0, read_output_times(call.t), movable(call.t)
    state, shapes = (joined(y0), [tuple(part.shape) for part in y0]) if isinstance(y0, tuple) else (y0, [])
    problem = Problem(_Lenient(call.func, shapes), state, shapes=shapes)
    points = times.astype(np.float64)[:, None]
    shape = StateShape(tuple(state.shape), tuple(shapes))
    setting = Setting(times.tobytes(), times.dtype, state.dtype, shape, times_move=moving is not None)
    forward = read_method(setting, call.forward)
    if moving is not None:
        problem = with_moving_times(problem, moving, points, hold=None)
    if call.adjoint is None:
        return problem, Procedure(forward), points
    backward = read_method(setting, call.backward, is_adjoint=True)
    if not torch.is_grad_enabled():
        return problem, Procedure(forward), points
    is_seminorm = (call.adjoint.options or {}).get("norm") == "seminorm"
    named = call.adjoint_params
    procedure = Procedure(
        stepper=forward,
        retracing=Retracing(backward, np.arange(len(times)), is_seminorm),
        weights=None if named is None else [weight for weight in named if weight.requires_grad],
        has_higher_derivatives=True,
        failure=FailedStep,
    )
    return problem, procedure, points


def _obstacle(call: Call) -> str | None:
    if call.event_fn is not None:
        return "the kernels have no events"
    if _has_callbacks(call.func):
        return "the field has callbacks"
    if call.is_refused:
        return "the arguments are not valid"
    if is_traced() or torch.jit.is_tracing():
        return "the kernels cannot be traced by torch.func, forward-mode autograd or the compiler"
    if not call.parts or not all(type(part) in (Tensor, nn.Parameter) for part in call.parts):
        return "y0 is not a plain tensor, or a tuple of them"
    for part in call.parts:
        if part.dtype not in (torch.float32, torch.float64):
            return f"the kernels take float32 and float64, not {part.dtype}"
        if part.layout is not torch.strided or not part.numel():
            return "the state is sparse or empty"
    return None


def _has_callbacks(func: Any) -> bool:
    """A module is slow to say that it lacks an attribute, so its dictionaries are asked instead."""
    if isinstance(func, nn.Module) and type(func).__getattr__ is nn.Module.__getattr__:
        return any(not vars(owner).keys().isdisjoint(CALLBACKS) for owner in (func, *type(func).__mro__))
    return any(hasattr(func, name) for name in CALLBACKS)


class _Lenient(Adapter):
    """As in torchdiffeq, the field's value need only broadcast to the state, and a tuple's parts need only fill it."""

    def forward(self, t: Tensor, y: Tensor) -> Tensor:
        value = outside_the_step(self.field, t, parted(y, self.shapes) if self.shapes else y)
        if self.shapes and isinstance(value, tuple | list):
            return joined(value)
        if isinstance(value, int | float):
            return torch.full_like(y, value)
        if not isinstance(value, Tensor) or self.shapes or value.shape == y.shape or value.ndim > y.ndim:
            return value
        fits = all(
            size in (1, wanted) for size, wanted in zip(value.shape[::-1], y.shape[::-1], strict=False)
        )
        return value.expand(y.shape) if fits else value
