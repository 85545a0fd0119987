"""The calls that a field makes to PyTorch, noted down as it really runs."""

import sys
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from types import CodeType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode

from relode.compiler.graph.interpreter import Interpreter
from relode.compiler.internals import SET_GRAD_ENABLED
from relode.compiler.tracing.effects import Watch, place_of


def functions_named(names: Iterable[str], spaces: Sequence[Any] = (Tensor, torch)) -> list[Any]:
    """As a mode is given them: a property comes as its getter."""
    found = [getattr(space, name) for name in names for space in spaces if hasattr(space, name)]
    return [each if callable(each) else each.__get__ for each in found if not isinstance(each, ModuleType)]


# Questions whose answers are the same at every evaluation.
QUESTIONS = """shape size dim ndim ndimension numel nelement __len__ dtype device layout is_cuda is_cpu is_sparse
is_nested is_floating_point is_complex element_size get_device __hash__"""
QUERIES = frozenset(functions_named(QUESTIONS.split())) | {SET_GRAD_ENABLED}
REQUIRES_GRAD = frozenset(functions_named(("requires_grad", "is_leaf")))


class Ref:
    """A tensor among a call's arguments, by its place in the trace. There is one object for each place."""

    def __init__(self, index: int) -> None:
        self.index = index


class NumberRef:
    """A Python number or a NumPy array among a call's arguments, by its place in the trace's `numbers`."""

    def __init__(self, index: int, kind: type) -> None:
        self.index, self.kind = index, kind


_ref, _number_ref = cache(Ref), cache(NumberRef)


class Call(NamedTuple):
    """The arguments are frozen: hashable, with a `Ref` for each tensor and a `NumberRef` for each number."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    keywords: tuple[tuple[str, Any], ...]
    results: tuple[int, ...]
    has_grad: bool


class Trace(TorchFunctionMode):
    """`tensors` starts with the field's arguments. Traces that match in `key` differ only in the values of their
    tensors and `numbers`."""

    def __init__(self, arguments: Sequence[Tensor], watch: Watch | None) -> None:
        self.tensors: list[Tensor] = []
        self.numbers: list[Any] = []
        self.calls: list[Call] = []
        self.places: list[tuple[CodeType, int] | None] = []
        self.watch, self.arguments, self.has_grad = watch, len(arguments), torch.is_grad_enabled()
        self.was_told_no_grad = False  # an answer that later evaluations may not get
        self._indices: dict[int, int] = {}
        self._kinds: list[Any] = []
        for argument in arguments:
            self.index(argument)

    def key(self, result: int) -> tuple[Any, ...]:
        return tuple(self.calls), tuple(self._kinds), result, self.arguments, self.has_grad

    def key_without_sizes(self, result: int) -> tuple[Any, ...]:
        kinds = tuple((*kind, arrangement is None) for *kind, arrangement in self._kinds)
        return tuple(self.calls), kinds, result, self.arguments, self.has_grad

    def before(
        self, function: Any, arguments: tuple[Any, ...], keywords: tuple[tuple[str, Any], ...]
    ) -> None:
        """Is shown a call that is about to be made, frozen."""

    def index(self, tensor: Tensor) -> int:
        index = self._indices.get(id(tensor))
        if index is None:
            index = self._indices[id(tensor)] = len(self.tensors)
            self.tensors.append(tensor)  # which also keeps its id from being used again
            self._kinds.append((type(tensor), tensor.dtype, tensor.requires_grad, _arrangement(tensor)))
        return index

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if function in QUERIES:
            return function(*arguments, **keywords or {})
        if function in REQUIRES_GRAD:
            self.was_told_no_grad |= not arguments[0].requires_grad
            return function(*arguments)
        hook = self.watch and self.watch.hook
        if hook:
            sys.setprofile(None)
        try:
            frozen = tuple(map(self._frozen, arguments))
            named = tuple((name, self._frozen(value)) for name, value in keywords.items()) if keywords else ()
            self.before(function, frozen, named)
            result = function(*arguments, **keywords or {})
            if isinstance(result, Tensor):
                results: tuple[int, ...] = (self.index(result),)
            else:
                parts = result if isinstance(result, tuple | list) else ()
                results = tuple(self.index(part) for part in parts if isinstance(part, Tensor))
            self.calls.append(Call(function, frozen, named, results, torch.is_grad_enabled()))
            self.places.append(place_of(sys._getframe(1)))
        finally:
            if hook:
                sys.setprofile(hook)
        return result

    def _frozen(self, value: Any) -> Any:
        kind: Any = type(value)
        if value is None:
            return None
        if kind is int or kind is float or kind is np.ndarray:
            self.numbers.append(value.copy() if kind is np.ndarray else value)
            return _number_ref(len(self.numbers) - 1, kind)
        if isinstance(value, Tensor):
            return _ref(self.index(value))
        if isinstance(value, tuple | list):
            return (list if kind is list else tuple, *map(self._frozen, value))
        if kind is slice:
            return (slice, *map(self._frozen, (value.start, value.stop, value.step)))
        if kind is bool:
            return (bool, value)
        if isinstance(value, np.generic):
            return self._frozen(value.item())
        if kind is range:
            return self._frozen(np.asarray(value))
        return value if isinstance(value, ATOMS) else (object, kind.__name__)


def _arrangement(tensor: Tensor) -> tuple[torch.Size, tuple[int, ...]] | None:
    """Of an ordinary tensor on the CPU. A lazy layer's weight has no shape yet."""
    if not tensor.is_cpu or tensor.layout is not torch.strided or tensor.is_nested:
        return None
    return None if is_lazy(tensor) else (tensor.shape, tensor.stride())


ATOMS = (str, complex, type(...), torch.dtype, torch.device, torch.layout, torch.memory_format, Interpreter)


def thawed(value: Any, tensor: Callable[[int], Any]) -> Any:
    """A frozen argument again, with `tensor(index)` for each `Ref`."""
    if isinstance(value, Ref):
        return tensor(value.index)
    if not isinstance(value, tuple):
        return value
    kind, *items = value
    if kind is object:
        raise TypeError(f"an argument is a {items[0]}")
    items = [thawed(item, tensor) for item in items]
    return kind(items) if kind in (list, tuple) else kind(*items)


def refs_in(value: Any, kind: type[Ref | NumberRef] = Ref) -> list[int]:
    if isinstance(value, kind):
        return [value.index]
    return [index for item in value for index in refs_in(item, kind)] if isinstance(value, tuple) else []


def name_of(function: Any) -> str:
    name = getattr(function, "__name__", type(function).__name__)
    return (
        function.__self__.__name__ if name == "__get__" and hasattr(function.__self__, "__name__") else name
    )
