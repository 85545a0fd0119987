"""A field as it was during the forward solve, for gradient modes that evaluate it again later."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from relode.compiler.internals import gradient_hooks, is_older, next_node_number, uncompiled
from relode.compiler.tracing.scope import Scope
from relode.ode.methods import failures
from relode.ode.problem import Field

Random = tuple[Tensor, ...]


def random_state(device: torch.device) -> Random:
    return torch.get_rng_state(), *([torch.cuda.get_rng_state(device)] if device.type == "cuda" else [])


def set_random_state(state: Random, device: torch.device) -> None:
    torch.set_rng_state(state[0])
    if device.type == "cuda":
        torch.cuda.set_rng_state(state[1], device)


def same_random_state(one: Random, other: Random) -> bool:
    return all(map(torch.equal, one, other))


@contextmanager
def undisturbed(scope: Scope, device: torch.device) -> Iterator[None]:
    """Afterwards the random numbers and the modules' running statistics are as they were."""
    tracking = [
        module
        for module in scope.modules
        if module.training and getattr(module, "track_running_stats", False)
    ]
    buffers = [(buffer, buffer.clone()) for module in tracking for buffer in module.buffers(recurse=False)]
    random = random_state(device)
    try:
        yield
    finally:
        set_random_state(random, device)
        for buffer, before in buffers:
            buffer.data.copy_(before)


@contextmanager
def without_trace(field: Field, device: torch.device) -> Iterator[None]:
    """For a solve that only checks another: afterwards the field's attributes, such as a counter, are as they were."""
    scope = Scope.of(field)
    try:
        with torch.no_grad(), undisturbed(scope, device):
            yield
    finally:
        for binding, old in list(scope.changes()):
            binding.set(old)


class Substituting(TorchFunctionMode):
    """Has a field compute with other values for some `weights`, which other threads may be using as they are."""

    def __init__(self, weights: Iterable[Tensor], substitute: Callable[[Tensor], Tensor]) -> None:
        self.substitutes = {id(weight): substitute(weight) for weight in weights}

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        named = {name: self._substituted(value) for name, value in (keywords or {}).items()}
        return function(*map(self._substituted, arguments), **named)

    def _substituted(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self._substituted, value))
        return self.substitutes.get(id(value), value)


class Noticing(TorchFunctionMode):
    """Calls a field without a gradient, and gathers in `found` every tensor from outside that it uses and that needs
    one: parameters, an encoder's output in an attribute, a tensor that matters only for part of the span."""

    def __init__(self, known: Iterable[Tensor]) -> None:
        self.found = {id(tensor): tensor for tensor in known}
        self._first_node = next_node_number()
        self._made: dict[int, Any] = {}

    def call(self, field: Field, *arguments: Any) -> Any:
        self._made = {id(argument): argument for argument in arguments}
        with self, uncompiled():
            value = field(*arguments)
        self._notice([value])
        self._made = {}
        return value

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        self._notice(arguments)
        if keywords:
            self._notice(keywords.values())
        result = function(*arguments, **keywords or {})
        for part in result if isinstance(result, tuple) else (result,):
            if isinstance(part, Tensor):
                self._made[id(part)] = part
        return result

    def _notice(self, values: Iterable[Any]) -> None:
        for value in values:
            if isinstance(value, Tensor):
                is_new = value.requires_grad and id(value) not in self._made and id(value) not in self.found
                if is_new and is_older(value, self._first_node):
                    self.found[id(value)] = value
            elif isinstance(value, list | tuple):
                self._notice(value)


class Captured:
    """Made just after the forward solve. `weights` are the tensors that get a gradient: those that are `named`, or
    else the field's parameters and all that it was `found` to use."""

    def __init__(
        self,
        field: Field,
        found: Iterable[Tensor],
        device: torch.device,
        named: Sequence[Tensor] | None = None,
    ) -> None:
        self.scope, self.device = Scope.of(field), device
        own = (weight for module in self.scope.modules for weight in module.parameters(recurse=False))
        # Parameters are named even if unseen, as in TorchScript.
        listed = own if isinstance(field, torch.nn.Module) else ()
        weights = (*listed, *found) if named is None else named
        self.weights = list({id(weight): weight for weight in weights if weight.requires_grad}.values())
        self.autocast = torch.get_autocast_dtype(device.type), torch.is_autocast_enabled(device.type)

    @contextmanager
    def again(self) -> Iterator[None]:
        """The field has the attributes, closures and precision that it had, and autograd stops at the weights.

        What lies behind them is the outer backward pass's business: it would otherwise count twice where one weight
        is made from another, and their hooks would run at every evaluation.
        """
        with ExitStack() as stack:
            stack.enter_context(self.scope.restored())
            stack.enter_context(undisturbed(self.scope, self.device))
            for weight in self.weights:
                if weight.grad_fn is not None:
                    stack.callback(weight.grad_fn.register_prehook(lambda grads: (None,) * len(grads)).remove)
                if hooks := gradient_hooks(weight):
                    stack.callback(hooks.update, dict(hooks))
                    hooks.clear()
            yield

    def precision(self) -> torch.autocast:
        return torch.autocast(self.device.type, *self.autocast, cache_enabled=False)


def check_repeated(found: Tensor, expected: Tensor, mode: str) -> None:
    slack = torch.finfo(expected.dtype).eps ** (1 / 3) * failures.largest(expected)
    if failures.largest(found.detach() - expected) > slack:
        failures.warn(
            f"The field does not repeat its forward solve, so the gradient of gradient='{mode}' is wrong. It has a "
            "memory, or something that it reads was changed in place. Use gradient='direct'."
        )
