"""The Python state that a field's code can name: attributes, closures and globals."""

import dis
import functools
import os
import sys
import types
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from enum import Enum
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from relode.compiler.internals import registries

MISSING: Any = frozenset({"missing"})  # the value of a name that is not bound
TORCH = f"{Path(torch.__file__).parent}{os.sep}"
OWN = tuple(f"{Path(__file__).parents[2] / package}{os.sep}" for package in ("compiler", "ode"))
# Packages whose globals no program rebinds, and which would lead through whole libraries.
LIBRARIES = {"numpy", "scipy", "pandas", "matplotlib", "torchdiffeq", *sys.stdlib_module_names}
# Values that hold no state for code to change behind PyTorch's back.
PLAIN: tuple[type, ...] = (
    *(Tensor, int, float, complex, str, bytes, types.NoneType, types.EllipsisType, slice, range, frozenset),
    *(Enum, PurePath, torch.dtype, torch.device, torch.finfo, np.generic, np.dtype, np.ufunc, type(np.sum)),
    *(types.BuiltinFunctionType, types.MethodDescriptorType),
)
# Code with one of these instructions or methods may change a submodule that it reaches by index. Its names then
# include EVERY_CHILD.
WRITES = {
    "STORE_ATTR",
    "STORE_SUBSCR",
    "append",
    "extend",
    "insert",
    "add",
    "update",
    "setdefault",
    "pop",
    "clear",
}
EVERY_CHILD = "*"
# Only so many items of a container are followed, and only a smaller array is compared.
MOST_ITEMS, MOST_COMPARED = 256, 2**16


class Code(NamedTuple):
    """The `names` in a function; those that it `counts` up, as in `self.nfe += 1`; and those it `uses` otherwise."""

    names: tuple[str, ...]
    counts: frozenset[str]
    uses: frozenset[str]
    rebinds_closure: bool


class Binding(NamedTuple):
    """A name in a dictionary, or the content of a closure's cell."""

    owner: Any
    name: Any

    def get(self) -> Any:
        if not isinstance(self.owner, types.CellType):
            return self.owner.get(self.name, MISSING)
        try:
            return self.owner.cell_contents
        except ValueError:
            return MISSING

    def set(self, value: Any) -> None:
        if isinstance(self.owner, types.CellType):
            self.owner.cell_contents = value
        elif value is MISSING:
            self.owner.pop(self.name, None)
        else:
            self.owner[self.name] = value


@functools.lru_cache(maxsize=4096)
def read_code(code: types.CodeType) -> Code:
    listing = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    named = {
        place
        for place, each in enumerate(listing)
        if each.opname.endswith(("_ATTR", "_METHOD", "_GLOBAL", "_NAME"))
        or (each.opname.endswith("_DEREF") and each.argval in code.co_freevars)
    }
    counts = set()
    for place in sorted(named):
        load, amount, addition, *rest = [*listing[place : place + 6], *listing[-1:] * 2]
        if (
            load.opname.startswith("LOAD")
            and type(amount.argval) in (int, float)
            and addition.argrepr in ("+", "+=")
        ):
            for offset, each in enumerate(rest, start=3):
                if each.opname == load.opname.replace("LOAD", "STORE") and each.argval == load.argval:
                    named -= {place, place + offset}
                    counts.add(load.argval)
                if not each.opname.startswith(("SWAP", "LOAD")):
                    break
    rebinds = any(each.opname == "STORE_DEREF" and each.argval in code.co_freevars for each in listing)
    inner = [
        name for each in code.co_consts if isinstance(each, types.CodeType) for name in read_code(each).names
    ]
    is_writing = not WRITES.isdisjoint((*code.co_names, *(each.opname for each in listing)))
    names = dict.fromkeys((*code.co_names, *inner, *[EVERY_CHILD] * is_writing))
    return Code(tuple(names), frozenset(counts), frozenset(listing[place].argval for place in named), rebinds)


class Scope:
    """What has been found so far, with the values that it had then.

    `opaque` is the first object whose state cannot be seen, such as NumPy's random generator. A scope that
    `follows_calls` also enters every function and submodule that it finds.
    """

    def __init__(self, follows_calls: bool = False) -> None:
        self.follows_calls = follows_calls
        self.bindings: dict[tuple[int, Any], tuple[Binding, Any]] = {}
        self.contents: dict[int, tuple[Any, Any]] = {}
        self.functions: dict[types.CodeType, types.FunctionType] = {}
        self.modules: list[nn.Module] = []
        self.opaque: Any = None
        self._seen: dict[tuple[int, int], Any] = {}

    def visit(self, value: Any, names: tuple[str, ...]) -> None:
        """Note `value`, and whatever code with these `names` can reach through it."""
        kind: Any = type(value)
        if _is_plain(kind) or (id(value), id(names)) in self._seen:
            return
        self._seen[id(value), id(names)] = value
        if isinstance(value, nn.Module):
            self._visit_module(value, names)
        elif isinstance(value, types.ModuleType):
            if value.__name__.partition(".")[0] not in ("torch", "math"):
                self.bind(vars(value), [name for name in names if name in vars(value)], names)
        elif isinstance(value, list | tuple | dict | set | deque):
            self._visit_container(value, names)
        elif isinstance(value, np.ndarray):
            if value.size <= MOST_COMPARED:
                self.contents.setdefault(id(value), (value, value.tobytes()))
        elif isinstance(value, types.FunctionType):
            self._visit_function(value, names)
        elif isinstance(value, types.MethodType) and isinstance(value.__func__, types.FunctionType):
            self.visit(value.__func__, names)
            self.visit(value.__self__, value.__func__.__code__.co_names if self.follows_calls else names)
        elif isinstance(value, functools.partial):
            for part in (value.func, *value.args, *value.keywords.values()):
                self.visit(part, names)
        elif isinstance(value, type):
            if not value.__module__.startswith(("torch", "builtins")):
                self.contents.setdefault(id(value), (vars(value), _items(vars(value))))
        elif hasattr(value, "__dict__") and _has_python_call(type(value)):
            self._visit_object(value, names)
        elif self.opaque is None:
            self.opaque = value

    def bind(self, owner: Any, keys: Iterable[Any], names: tuple[str, ...]) -> None:
        for key in keys:
            binding = Binding(owner, key)
            value = self.bindings.setdefault((id(owner), key), (binding, binding.get()))[1]
            if value is not MISSING:
                self.visit(value, names)

    def bind_closure(self, function: types.FunctionType, names: tuple[str, ...]) -> None:
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            self.bind(cell, [name], names)

    def changes(self) -> Iterator[tuple[Binding, Any]]:
        """The bindings that have another value now, with the old one."""
        return ((binding, old) for binding, old in self.bindings.values() if binding.get() is not old)

    def changed_container(self) -> Any:
        for container, before in self.contents.values():
            if isinstance(container, np.ndarray):
                if container.tobytes() != before:
                    return container
            elif before != _items(container):
                return container
        return None

    @contextmanager
    def restored(self) -> Iterator[None]:
        """For a while, each binding has its old value again. A number that is counted up meanwhile keeps the gain."""
        changes = [(binding, old, binding.get()) for binding, old in self.changes()]
        for binding, old, _ in changes:
            binding.set(old)
        try:
            yield
        finally:
            for binding, old, newer in changes:
                is_count = type(old) is type(newer) is type(binding.get()) is int
                binding.set(newer + binding.get() - old if is_count else newer)

    def _visit_module(self, module: nn.Module, names: tuple[str, ...]) -> None:
        if self.follows_calls and (id(module), 0) not in self._seen:
            self._seen[id(module), 0] = module
            self.modules.append(module)
            self.bind(vars(module), ["training"], ())
            for part in registries(module):
                self.bind(part, list(part), ())
            self.visit(module.forward, ())
        for part in registries(module):
            if part:
                self.bind(part, filter(part.__contains__, names), names)
        if isinstance(module, nn.ModuleList | nn.ModuleDict | nn.Sequential) and EVERY_CHILD in names:
            for child in module.children():
                self.visit(child, names)
        self._visit_object(module, names)

    def _visit_object(self, value: Any, names: tuple[str, ...]) -> None:
        self.bind(vars(value), names, names)
        for name in (*names, "__call__") if self.follows_calls else ():
            member = getattr(type(value), name, None)
            member = member.fget if isinstance(member, property) else member
            if isinstance(member, types.FunctionType):
                self.visit(member, ())
                self.visit(value, member.__code__.co_names)

    def _visit_function(self, function: types.FunctionType, names: tuple[str, ...]) -> None:
        code = function.__code__
        if code.co_filename.startswith(TORCH):
            return
        self.functions[code] = function
        self.bind(vars(function), names, names)
        package = (function.__module__ or "").partition(".")[0]
        if self.follows_calls and package not in LIBRARIES and not code.co_filename.startswith(OWN):
            for own in (code, *(each for each in code.co_consts if isinstance(each, types.CodeType))):
                self.bind(
                    function.__globals__,
                    [name for name in own.co_names if name in function.__globals__],
                    own.co_names,
                )
                self.bind_closure(function, own.co_names)
                self.visit(function.__defaults__, own.co_names)
                self.visit(function.__kwdefaults__, own.co_names)

    def _visit_container(self, container: Any, names: tuple[str, ...]) -> None:
        if not isinstance(container, tuple):
            self.contents.setdefault(id(container), (container, _items(container)))
        if len(container) > MOST_ITEMS:
            return
        if isinstance(container, dict):
            self.bind(container, list(container), names)
        else:
            for item in container:
                self.visit(item, names)


@functools.lru_cache(maxsize=1024)
def _is_plain(kind: Any) -> bool:
    return issubclass(kind, PLAIN)


def _items(container: Any) -> tuple[int, list[Any]]:
    """The length and the last items, which compare by identity."""
    values = container.values() if hasattr(container, "values") else container
    last = deque(values, MOST_ITEMS) if len(container) <= MOST_COMPARED else ()
    return len(container), [_Same(value) for value in last]


class _Same:
    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: Any) -> bool:
        return self.value is other.value


def _has_python_call(kind: type) -> bool:
    """Or none at all. A compiled one could compute without being seen."""
    call = next((vars(base)["__call__"] for base in kind.__mro__ if "__call__" in vars(base)), None)
    return call is None or isinstance(call, types.FunctionType)
