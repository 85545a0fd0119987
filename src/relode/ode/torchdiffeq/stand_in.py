"""What torchdiffeq is given in place of the user's field."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from relode.compiler.internals import is_traced, uncompiled, was_written
from relode.compiler.tracing.flow import reads_time
from relode.compiler.tracing.trace import Trace
from relode.ode.eager.captured import Captured, Noticing, Random, random_state, undisturbed
from relode.ode.eager.engine import count_backward
from relode.ode.solvers import Stats
from relode.ode.torchdiffeq.call import CALLBACKS


class StandIn:
    """Counts into `stats` if there are any, and notes what the checks of a solve need.

    Those are the `starts` of the accepted steps if it `is_adaptive`, whether the field reads the time, and the tensors
    that it uses in its first evaluation, or with `watches_all` in every one. Once `captured` is set, calls belong to
    the adjoint's backward solve. A stand-in that only checks another `has_callbacks` of its own alone.
    """

    def __init__(
        self,
        func: Any,
        stats: Stats | None,
        *,
        is_adaptive: bool,
        watches_all: bool = False,
        has_callbacks: bool = True,
    ) -> None:
        self.func, self.stats, self.watches_all, self.has_callbacks = func, stats, watches_all, has_callbacks
        self.is_adaptive, self.starts, self.noticing = is_adaptive, list[float](), Noticing([])
        self.reads_time, self.is_first = False, not (is_traced() or torch.jit.is_tracing())
        self.random: Random | None = None  # after the first evaluation
        self.captured: Captured | None = None
        self.last_size = 0.0  # of the last step, which may reach far past the last output

    def __call__(self, t: Tensor, y: Any) -> Any:
        if self.captured is not None:
            return self._backward(self.captured, t, y)
        if self.is_first:
            value = self._first(t, y)
        else:
            value = self.noticing.call(self.func, t, y) if self.watches_all else self.func(t, y)
        if self.stats is not None:
            self._count(self.stats, value)
        # torchdiffeq's fixed steps would hold several stages in a buffer that the field writes again.
        return value.clone() if type(value) is Tensor and was_written(value) else value

    def __getattr__(self, name: str) -> Any:
        own = getattr(self.func, name, None) if name in CALLBACKS and self.has_callbacks else None
        if name == "callback_accept_step" and self.is_adaptive and not is_traced():
            return partial(self._accept, own)
        if own is None:
            raise AttributeError(name)
        return own

    def _accept(self, callback: Callable[..., None] | None, start: Tensor, state: Any, size: Tensor) -> None:
        self.starts.append(start.item())
        self.last_size = abs(size.item())
        if callback:
            callback(start, state, size)

    def _first(self, t: Tensor, y: Any) -> Any:
        self.is_first = False
        with (trace := Trace([t], None)), uncompiled():
            value = self.noticing.call(self.func, t, y)
        parts = value if isinstance(value, tuple | list) else [value]
        self.reads_time = any(
            reads_time(trace, trace.index(part)) for part in parts if isinstance(part, Tensor)
        )
        self.random = random_state(t.device)
        return value

    def _backward(self, captured: Captured, t: Tensor, y: Any) -> Any:
        """The field has the attributes that it had in the forward solve, and keeps its running statistics."""
        if self.stats is not None:
            self.stats.backward_evaluations += 1
        with captured.scope.restored(), undisturbed(captured.scope, t.device):
            return self.func(t, y)

    @staticmethod
    def _count(stats: Stats, value: Any) -> None:
        """Backpropagation through torchdiffeq's steps calls no field, but passes each value that it needs."""
        stats.forward_evaluations += 1
        parts = value if isinstance(value, tuple | list) else [value]
        moving = [part for part in parts if isinstance(part, Tensor) and part.grad_fn is not None]
        if moving and not is_traced():
            moving[0].register_hook(partial(count_backward, stats, 1))
