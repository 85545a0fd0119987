"""The Python state that a field's code can reach: attributes, classes, containers, closures and globals."""

import functools
import operator
import os
import sys
import types
from collections import deque, namedtuple
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from enum import Enum
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from relode.compiler.graph.interpreter import Interpreter
from relode.compiler.internals import registries
from relode.compiler.tracing.bytecode import ANY_NAME, NEW_NAMES, read_code
from relode.compiler.tracing.harmless import is_harmless

Names = frozenset[str]
NO_NAMES: Names = frozenset()
MISSING: Any = frozenset({"missing"})  # the value of a name that is not bound
TORCH = f"{Path(torch.__file__).parent}{os.sep}"
OWN = tuple(f"{Path(__file__).parents[2] / package}{os.sep}" for package in ("compiler", "ode"))
# Packages whose globals no program rebinds, and which would lead through whole libraries.
LIBRARIES = {"numpy", "scipy", "pandas", "matplotlib", "torchdiffeq", *sys.stdlib_module_names}
# Values that hold no state for code to change. A property's own code is seen when it runs.
PLAIN: tuple[type, ...] = (
    *(int, float, complex, str, bytes, types.NoneType, types.EllipsisType, slice, range, Enum, PurePath),
    *(torch.dtype, torch.device, torch.finfo, np.generic, np.dtype, np.ufunc, type(np.sum), Interpreter),
    *(property, functools.cached_property, type(namedtuple("Pair", "first").first)),  # type: ignore[attr-defined]
    *(types.MethodDescriptorType, types.WrapperDescriptorType, types.GetSetDescriptorType),
)
CONTAINERS = (list, tuple, dict, set, frozenset, deque)
# Code reaches the submodules of these by index, and those of any module through these methods.
MODULE_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
LISTS_CHILDREN = frozenset(
    ("children", "named_children", "modules", "named_modules", "get_submodule", "apply")
)
# More would take milliseconds at every solve: the items of a container that are followed, those that are only
# compared, and the bytes of an array.
MOST_FOLLOWED, MOST_COMPARED, MOST_BYTES = 1024, 2**17, 2**23
# An object that is larger than one with only a dictionary has slots, or the fields of a compiled class.
PLAIN_SIZE = max(type("Plain", (), {}).__basicsize__, types.SimpleNamespace.__basicsize__)


class Binding(NamedTuple):
    """A name in a dictionary or on a class, or the content of a closure's cell."""

    owner: Any
    name: Any

    def get(self) -> Any:
        owner = self.owner
        if not isinstance(owner, types.CellType):
            return (vars(owner) if isinstance(owner, type) else owner).get(self.name, MISSING)
        try:
            return owner.cell_contents
        except ValueError:
            return MISSING

    def set(self, value: Any) -> None:
        owner, name = self
        if isinstance(owner, types.CellType):
            owner.cell_contents = value
        elif isinstance(owner, type):
            delattr(owner, name) if value is MISSING else setattr(owner, name, value)
        elif value is MISSING:
            owner.pop(name, None)
        else:
            owner[name] = value


class Scope:
    """What has been found so far, with the values that it had then.

    `opaque` is the first object whose state cannot be seen, such as NumPy's random generator, or is too large to be
    compared. A scope that `follows_calls` also enters every function and submodule that it finds.
    """

    def __init__(self, follows_calls: bool = False) -> None:
        self.follows_calls = follows_calls
        self.bindings: dict[tuple[int, Any], tuple[Binding, Any]] = {}
        self.contents: dict[int, tuple[Any, list[Any] | bytes]] = {}
        self.namespaces: dict[
            int, tuple[Any, int]
        ] = {}  # dictionaries and classes, with how many names they had
        self.functions: dict[types.CodeType, types.FunctionType] = {}
        self.modules: list[nn.Module] = []
        self.opaque: Any = None
        self._seen: dict[tuple[int, Names | None], Any] = {}

    @classmethod
    def of(cls, field: Any) -> "Scope":
        """All that a call of `field` may read, found without one."""
        scope = cls(follows_calls=True)
        scope.visit(field, NO_NAMES)
        # A function may be handed any of the objects as an argument.
        names = NO_NAMES.union(*(read_code(code).names for code in scope.functions if _is_users(code)))
        scope.follows_calls = False
        for value in {id(value): value for value in scope._seen.values()}.values():
            if not isinstance(value, types.FunctionType | types.MethodType | types.ModuleType):
                scope.visit(value, names - {ANY_NAME, NEW_NAMES})
        return scope

    def visit(self, value: Any, names: Names) -> None:
        """Note `value`, and whatever code with these `names` can reach through it."""
        kind: Any = type(value)
        if _is_plain(kind) or (id(value), names) in self._seen:
            return
        if isinstance(value, Tensor) and not vars(value) and NEW_NAMES not in names:
            return
        self._seen[id(value), names] = value
        if isinstance(value, nn.Module):
            self._visit_module(value, names)
        elif isinstance(value, Tensor):  # What is done to its numbers is in the trace.
            self._visit_container(vars(value), names)
        elif isinstance(value, types.FunctionType):
            self._visit_function(value, names)
        elif isinstance(value, types.ModuleType):
            self._visit_python_module(value, names)
        elif isinstance(value, CONTAINERS):
            self._visit_container(value, names)
            if hasattr(value, "__dict__"):
                self._visit_object(value, names)
        elif isinstance(value, np.ndarray):
            self._visit_array(value)
        elif isinstance(value, type):
            self._visit_class(value, names)
        elif not self._visit_wrapper(value, names):
            if hasattr(value, "__dict__") and _has_only_attributes(kind):
                self._visit_object(value, names)
            else:
                self._doubt(value)

    def bind(self, owner: Any, keys: Iterable[Any], names: Names) -> None:
        for key in keys:
            binding = Binding(owner, key)
            value = self.bindings.setdefault((id(owner), key), (binding, binding.get()))[1]
            if value is not MISSING:
                self.visit(value, names)

    def bind_named(self, owner: Any, names: Names) -> None:
        """What code with these `names` can read or store in a dictionary, or on a class."""
        held: Mapping[str, Any] = vars(owner) if isinstance(owner, type) else owner
        if NEW_NAMES in names or ANY_NAME in names:
            self.namespaces.setdefault(id(owner), (owner, len(held)))
        if ANY_NAME in names:
            self.bind(owner, [name for name in held if not name.startswith(("__", "_abc_"))], names)
        self.bind(owner, held.keys() & names, names)

    def bind_globals(self, held: dict[str, Any], names: Names) -> None:
        """Code reaches them only by name, since `globals` is not harmless."""
        if NEW_NAMES in names:
            self.namespaces.setdefault(id(held), (held, len(held)))
        self.bind(held, held.keys() & names, names)

    def bind_closure(self, function: types.FunctionType, names: Names) -> None:
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            self.bind(cell, [name], names)

    def changes(self) -> Iterator[tuple[Binding, Any]]:
        """The bindings that have another value now, with the old one."""
        return ((binding, old) for binding, old in self.bindings.values() if binding.get() is not old)

    def new_names(self) -> list[Binding]:
        """The attributes and globals that have been made since."""
        return [
            Binding(owner, name)
            for owner, before in self.namespaces.values()
            if len(held := vars(owner) if isinstance(owner, type) else owner) > before
            for name in list(held)[before:]
        ]

    def take_back(self) -> None:
        """Undo every change to what has been found."""
        for binding in self.new_names():
            binding.set(MISSING)
        for binding, old in list(self.changes()):
            binding.set(old)
        for container, before in self.contents.values():
            if not _holds(container, before):
                _refill(container, before)

    def changed_container(self) -> Any:
        return next(
            (container for container, before in self.contents.values() if not _holds(container, before)), None
        )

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

    def _doubt(self, value: Any) -> None:
        if self.opaque is None:
            self.opaque = value

    def _visit_module(self, module: nn.Module, names: Names) -> None:
        if self.follows_calls and (id(module), None) not in self._seen:
            self._seen[id(module), None] = module
            self.modules.append(module)
            self.bind(vars(module), ["training"], NO_NAMES)
            for part in registries(module):
                self.bind(part, list(part), NO_NAMES)
            self.visit(module.forward, NO_NAMES)
        if not names and not self.follows_calls:
            return
        for part in registries(module):
            if part or NEW_NAMES in names:
                self.bind_named(part, names)
        if names and (isinstance(module, MODULE_CONTAINERS) or not LISTS_CHILDREN.isdisjoint(names)):
            for child in registries(module)[-1].values():
                self.visit(child, names)
        self._visit_object(module, names)

    def _visit_object(self, value: Any, names: Names) -> None:
        self.bind_named(vars(value), names)
        self.visit(type(value), names)
        for name in (*names, "__call__") if self.follows_calls else ():
            member = getattr(type(value), name, None)
            member = member.fget if isinstance(member, property) else member
            if isinstance(member, types.FunctionType) and not member.__code__.co_filename.startswith(TORCH):
                self.visit(member, NO_NAMES)
                self.visit(value, read_code(member.__code__).names)

    def _visit_class(self, kind: Any, names: Names) -> None:
        for base in _changeable_bases(kind):
            self.bind_named(base, names)

    def _visit_python_module(self, module: types.ModuleType, names: Names) -> None:
        if module.__name__.partition(".")[0] in ("torch", "math"):
            return
        if ANY_NAME in names:
            self._doubt(module)
        self.bind_named(vars(module), names - {ANY_NAME})

    def _visit_function(self, function: types.FunctionType, names: Names) -> None:
        code = function.__code__
        if code.co_filename.startswith(TORCH):
            return
        self.functions[code] = function
        if vars(function) or NEW_NAMES in names:
            self.bind_named(vars(function), names)
        package = (function.__module__ or "").partition(".")[0]
        if self.follows_calls and package not in LIBRARIES and _is_users(code):
            own = read_code(code).names
            self.bind_globals(function.__globals__, own)
            self.bind_closure(function, own)
            self.visit(function.__defaults__, own)
            self.visit(function.__kwdefaults__, own)

    def _visit_wrapper(self, value: Any, names: Names) -> bool:
        """Says whether `value` is a method or a partial, or a built-in function."""
        if isinstance(value, types.MethodType) and isinstance(value.__func__, types.FunctionType):
            own = read_code(value.__func__.__code__).names
            self.visit(value.__func__, names)
            self.visit(value.__self__, own if self.follows_calls else names)
        elif isinstance(value, staticmethod | classmethod):
            self.visit(value.__func__, names)
        elif isinstance(value, functools.partial):
            # A call that a partial makes is not seen.
            if isinstance(value.func, types.BuiltinFunctionType) and not is_harmless(value.func):
                self._doubt(value)
            for part in (value.func, *value.args, *value.keywords.values()):
                self.visit(part, names)
        elif isinstance(value, types.BuiltinFunctionType):
            if not isinstance(value.__self__, types.ModuleType) and not is_harmless(value, by_owner=False):
                self.visit(value.__self__, names)
        else:
            return False
        return True

    def _visit_array(self, array: np.ndarray) -> None:
        if array.dtype.hasobject or (array.flags.writeable and array.nbytes > MOST_BYTES):
            self._doubt(array)
        elif array.flags.writeable and id(array) not in self.contents:
            self.contents[id(array)] = array, array.tobytes()

    def _visit_container(self, container: Any, names: Names) -> None:
        if len(container) > MOST_COMPARED:
            self._doubt(container)
            return
        items = _items(container)
        if not isinstance(container, tuple | frozenset):
            self.contents.setdefault(id(container), (container, items))
        if len(container) > MOST_FOLLOWED:
            if not all(_is_plain(kind) or kind is Tensor for kind in set(map(type, items))):
                self._doubt(container)
        elif isinstance(container, dict):
            self.bind(container, list(container), names)
        else:
            for item in items:
                self.visit(item, names)


def _is_users(code: types.CodeType) -> bool:
    return not code.co_filename.startswith(OWN)


@functools.lru_cache(maxsize=1024)
def _is_plain(kind: Any) -> bool:
    return issubclass(kind, PLAIN)


@functools.lru_cache(maxsize=1024)
def _changeable_bases(kind: Any) -> tuple[type, ...]:
    return tuple(
        base
        for base in kind.__mro__
        if str(base.__module__).partition(".")[0] not in ("torch", "builtins", "collections", "abc", "typing")
    )


def _items(container: Any) -> list[Any]:
    return [*container, *dict.values(container)] if isinstance(container, dict) else list(container)


def _holds(container: Any, before: list[Any] | bytes) -> bool:
    if isinstance(before, bytes):
        return container.tobytes() == before
    items = _items(container)
    return len(items) == len(before) and all(map(operator.is_, items, before))


def _refill(container: Any, before: list[Any] | bytes) -> None:
    if isinstance(before, bytes):
        container[...] = np.frombuffer(before, container.dtype).reshape(container.shape)
        return
    container.clear()
    if isinstance(container, dict):
        container.update(dict(zip(before, before[len(before) // 2 :], strict=False)))
    else:
        (container.update if isinstance(container, set) else container.extend)(before)


@functools.lru_cache(maxsize=1024)
def _has_only_attributes(kind: Any) -> bool:
    """And no compiled call, which could compute without being seen."""
    call = next((vars(base)["__call__"] for base in kind.__mro__ if "__call__" in vars(base)), None)
    return kind.__basicsize__ <= PLAIN_SIZE and (call is None or isinstance(call, types.FunctionType))
