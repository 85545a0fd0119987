"""torchdiffeq's three functions, on the kernels where they can be, and by torchdiffeq itself where not."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from relode.compiler.internals import adjoint_parameters, is_traced, was_written
from relode.compiler.tracing.recorded import Recording
from relode.errors import SolveError
from relode.ode.backends import Choice, check_backend, recorded_choice, state_obstacle
from relode.ode.eager.captured import random_state, same_random_state
from relode.ode.eager.engine import count_backward
from relode.ode.methods import failures
from relode.ode.methods.steppers import Retracing, Stepper, check_resolved
from relode.ode.problem import Problem
from relode.ode.solve import engine_for, outside_the_compiler
from relode.ode.solvers import Stats
from relode.ode.torchdiffeq.options import Unsupported, read_method, read_output_times
from relode.ode.tuples import joined, parted

State = Tensor | tuple[Tensor, ...]
Options = dict[str, Any] | None
ADAPTIVE = (None, "dopri5", "dopri8", "bosh3", "fehlberg2", "adaptive_heun")
CALLBACKS = [
    f"callback_{name}{end}" for name in ("step", "accept_step", "reject_step") for end in ("", "_adjoint")
]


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
    call = _Call(func, y0, t, backend, stats)
    arguments = {"rtol": rtol, "atol": atol, "method": method, "options": options, "event_fn": event_fn}
    if steppers := call.prepare(arguments):
        return call.on_kernels(steppers[0], None, None)
    import torchdiffeq  # it loads SciPy's integrators

    return call.delegate(torchdiffeq.odeint, arguments)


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
    call = _Call(func, y0, t, backend, stats)
    arguments = {"rtol": rtol, "atol": atol, "method": method, "options": options, "event_fn": event_fn}
    own = {"rtol": adjoint_rtol, "atol": adjoint_atol, "method": adjoint_method, "options": adjoint_options}
    weights = None if adjoint_params is None else tuple(adjoint_params)
    if weights is None and isinstance(func, nn.Module):
        weights = adjoint_parameters(func)
    obstacle = None
    if weights is None or (
        adjoint_method not in (None, method) and options is not None and adjoint_options is None
    ):
        obstacle = "the arguments are not valid"
    backward = {name: arguments[name] if value is None else value for name, value in own.items()}
    steppers = call.prepare(arguments, backward, obstacle)
    if adjoint_params is None and weights is not None:
        call.check_reached(weights)
    if steppers and weights is not None:
        is_seminorm = (adjoint_options or {}).get("norm") == "seminorm"
        return call.on_kernels(steppers[0], Retracing(steppers[1], np.arange(len(t)), is_seminorm), weights)
    import torchdiffeq

    arguments |= {f"adjoint_{name}": value for name, value in own.items()}
    return call.delegate(torchdiffeq.odeint_adjoint, arguments | {"adjoint_params": weights}, is_adjoint=True)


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
        odeint_interface = partial(odeint_interface, stats=stats)
    return torchdiffeq.odeint_event(
        func,
        y0,
        t0,
        event_fn=event_fn,
        reverse_time=reverse_time,
        odeint_interface=odeint_interface,
        **kwargs,
    )


class _Call:
    """One call of a function above. It also stands in for `func` before torchdiffeq, to count the evaluations and to
    answer the first from the recording."""

    def __init__(self, func: Any, y0: Any, t: Any, backend: str, stats: Stats | None) -> None:
        check_backend(backend)
        self.func, self.y0, self.t, self.backend = func, y0, t, backend
        self.stats, self.is_counted = stats or Stats(), stats is not None
        self.state: Tensor
        self.shapes: list[tuple[int, ...]]
        self.choice = Choice(None)
        self.pending: list[Any] = []
        self.is_backward = self.watches_random = False
        self.random: Any = None

    def prepare(
        self, forward: dict[str, Any], backward: dict[str, Any] | None = None, obstacle: str | None = None
    ) -> list[Stepper]:
        """The steppers for the kernels, or none if torchdiffeq is to run."""
        steppers = []
        try:
            if reason := obstacle or self._obstacle(forward["event_fn"]):
                raise Unsupported(reason)
            times, dtype = read_output_times(self.t), self.state.dtype
            steppers = [
                read_method(times, dtype, forward, False),
                *([read_method(times, dtype, backward, True)] if backward else []),
            ]
            self.choice = self._record(float(times[0]))
        except Unsupported as reason:
            self.choice = Choice(None, str(reason))
        return steppers if self.choice.settle(self.backend, self.stats).field else []

    def check_reached(self, weights: Sequence[Tensor]) -> None:
        used = self.choice.recording.trainable if self.choice.recording and torch.is_grad_enabled() else []
        if not all(_is_made_of(tensor, weights) for tensor in used):
            failures.warn(
                "The field uses a tensor that needs a gradient and is not among its parameters, so the adjoint "
                "gives it none. Name it in adjoint_params, or detach it."
            )

    def on_kernels(self, stepper: Stepper, plan: Retracing | None, weights: Sequence[Tensor] | None) -> State:
        engine = engine_for(self.choice, Problem(self.func, self.state, shapes=self.shapes), self.stats)
        self.choice = Choice(None)  # its recording refers back to this call
        y0, sources, engine.failure = self.state, engine.field.sources, FailedStep
        if weights is not None and torch.is_grad_enabled():
            weights = [weight for weight in weights if weight.requires_grad]
            if set(map(id, weights)) != set(map(id, sources)):
                y0, *sources = _Restricted.apply(sources, y0, *weights)
        try:
            states = (
                engine.solve(stepper, False) if plan is None else engine.attached(stepper, plan, y0, sources)
            )
        except SolveError as error:
            raise FailedStep(str(error), error.reason, error.time) from None
        return parted(states, self.shapes) if self.shapes else states

    def delegate(
        self, function: Callable[..., Any], arguments: dict[str, Any], is_adjoint: bool = False
    ) -> Any:
        self.choice, self.watches_random = (
            Choice(None),
            is_adjoint and torch.is_grad_enabled() and not is_traced(),
        )
        if is_adjoint:
            self.pending = [_detached(value) for value in self.pending]
        result = function(self, self.y0, self.t, **arguments)
        self.is_backward = True
        if self.random is not None and not same_random_state(self.random, random_state(self.t.device)):
            failures.warn_of_random_adjoint()
        is_plain = all(isinstance(arguments[name], float) for name in ("rtol", "atol")) and not is_traced()
        if (
            is_plain
            and arguments["method"] in ADAPTIVE
            and isinstance(result, Tensor)
            and not torch.jit.is_tracing()
        ):
            check_resolved(result, arguments["rtol"], arguments["atol"])
        return result

    def __call__(self, t: Tensor, y: State) -> Any:
        if self.is_backward:
            self.stats.backward_evaluations += 1
        else:
            self.stats.forward_evaluations += 1
        value = self.pending.pop() if self.pending else self.func(t, y)
        if self.watches_random:
            self.random, self.watches_random = random_state(t.device), False
        if self.is_counted and not self.is_backward:
            self._count_its_product(value)
        # torchdiffeq's fixed steps would hold several stages in a buffer that the field writes again.
        is_reused = type(value) is Tensor and was_written(value)
        return value.clone() if is_reused else value

    def _count_its_product(self, value: Any) -> None:
        """Backpropagation through torchdiffeq's steps calls no field, but passes each value that it needs."""
        parts = value if isinstance(value, tuple | list) else [value]
        moving = [part for part in parts if isinstance(part, Tensor) and part.grad_fn is not None]
        if moving and not is_traced():
            moving[0].register_hook(partial(count_backward, self.stats, 1))

    def __getattr__(self, name: str) -> Any:
        if name in CALLBACKS:
            return getattr(self.func, name)
        raise AttributeError(name)

    def _obstacle(self, event_fn: Any) -> str | None:
        func, y0 = self.func, self.y0
        if self.backend == "torch":
            return "backend=torch was asked for"
        if event_fn is not None:
            return "the kernels have no events"
        if _has_callbacks(func):
            return "the field has callbacks"
        parts = y0 if isinstance(y0, tuple) else (y0,)
        if not parts or not all(isinstance(part, Tensor) and part.dtype == parts[0].dtype for part in parts):
            return "y0 is not a tensor, or a tuple of tensors of one dtype"
        if reason := next(filter(None, map(state_obstacle, parts)), None):
            return reason
        self.state, self.shapes = (
            (joined(y0), [tuple(part.shape) for part in y0]) if isinstance(y0, tuple) else (y0, [])
        )
        return None

    def _record(self, start: float) -> Choice:
        state = self.state
        arguments = [torch.scalar_tensor(start, dtype=state.dtype, device="cpu"), state]
        recording = Recording(self.func, self._flat_call, arguments, self.shapes or [tuple(state.shape)])
        if recording.value is None:
            return Choice(None, "the field's value does not have the state's shape", recording)
        return recorded_choice(recording, self.backend == "fused")

    def _flat_call(self, t: Tensor, y: Tensor) -> Tensor | None:
        """The slope in the shape of y, or None. Any value is kept for torchdiffeq as it came."""
        value = self.func(t, parted(y, self.shapes) if self.shapes else y)
        self.pending = self.pending or [value]
        if self.shapes:
            fits = (
                isinstance(value, tuple | list)
                and len(value) == len(self.shapes)
                and all(
                    isinstance(part, Tensor) and part.numel() == torch.Size(shape).numel()
                    for part, shape in zip(value, self.shapes, strict=True)
                )
            )
            return joined(value) if fits else None
        if not isinstance(value, Tensor) or value.is_complex() or value.ndim > y.ndim:
            return None
        if value.shape == y.shape:
            return value
        fits = all(own in (1, wanted) for own, wanted in zip(value.shape[::-1], y.shape[::-1], strict=False))
        return value.expand(y.shape) if fits else None


def _has_callbacks(func: Any) -> bool:
    """A module is slow to say that it lacks an attribute, so its dictionaries are asked instead."""
    if isinstance(func, nn.Module) and type(func).__getattr__ is nn.Module.__getattr__:
        return any(not vars(owner).keys().isdisjoint(CALLBACKS) for owner in (func, *type(func).__mro__))
    return any(hasattr(func, name) for name in CALLBACKS)


def _is_made_of(tensor: Tensor, weights: Sequence[Tensor]) -> bool:
    """Whether all of its gradient ends in the `weights`."""
    if any(tensor is weight for weight in weights):
        return True
    seen = {get_gradient_edge(weight).node for weight in weights if weight.requires_grad} | {None}
    pending: list[Any] = [get_gradient_edge(tensor).node]
    while pending:
        if (node := pending.pop()) not in seen:
            if not node.next_functions:
                return False
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
    return True


def _detached(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return tuple(map(_detached, value))
    return value.detach() if isinstance(value, Tensor) else value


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
