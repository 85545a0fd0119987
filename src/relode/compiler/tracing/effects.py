"""Watching one call of a field for anything that it does other than compute with tensors.

Every Python function that runs is seen. What it can name is compared before and after, and each built-in function
that it calls must be known to be harmless. Whatever is in doubt counts as a side effect.
"""

import contextlib
import cProfile
import enum
import gc
import inspect
import os
import sys
import typing
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

import numpy as np
from torch.autograd.function import FunctionMeta
from torch.jit import ScriptModule

from relode.compiler.internals import MODULE_CALL, has_forward_mode
from relode.compiler.tracing.bytecode import ANY_NAME, Code, read_code
from relode.compiler.tracing.harmless import is_harmless
from relode.compiler.tracing.scope import CONTAINERS, MISSING, NO_NAMES, OWN, TORCH, Binding, Scope

USER, TRUSTED = "user", "trusted"
FUNCTION = "a custom autograd.Function"
# Parts of PyTorch that compute or differentiate behind the recorder's back.
UNSEEN = {
    "autograd/function.py": FUNCTION,
    "autograd/forward_ad.py": "forward-mode autograd",
    "_functorch/": "torch.func",
    "_dynamo/": "torch.compile",
    "distributed/": "torch.distributed",
    "utils/checkpoint.py": "torch.utils.checkpoint",
    "utils/tensorboard/": "TensorBoard",
}
# The standard library's modules that PyTorch's own functions pass through.
PLUMBING = {module.__file__ for module in (contextlib, enum, inspect, typing)} | {"<frozen abc>"}


@cache
def _kind_of_file(name: str) -> str:
    if name.startswith(TORCH):
        within = name.removeprefix(TORCH).replace(os.sep, "/")
        return next((what for path, what in UNSEEN.items() if within.startswith(path)), TRUSTED)
    return TRUSTED if name.startswith(OWN) or name in PLUMBING else USER


def place_of(frame: FrameType | None) -> tuple[CodeType, int] | None:
    """The innermost line of the user's code, within the watched call."""
    while frame is not None and frame.f_code is not Watch.run.__code__:
        if _kind_of_file(frame.f_code.co_filename) is USER:
            return frame.f_code, frame.f_lineno
        frame = frame.f_back
    return None


def describe(place: tuple[CodeType, int] | None) -> str:
    return "the field" if place is None else f"{Path(place[0].co_filename).name}:{place[1]}"


class Stopped(BaseException):
    """Ends a call. It is no `Exception`, which the field might catch."""


class Watch:
    """After `run`, `reason` names the first side effect, and `counters` lists what was only counted up.

    One that `stops` ends the call before anything in doubt, and then gives None.
    """

    def __init__(self, field: Any, stops: bool = False) -> None:
        self.scope, self.codes, self.stops = Scope(), list[Code](), stops
        self.has_set_up = False  # whether its only side effect was to give values to names that had none
        self.reason: str | None = None
        self.counters: list[tuple[Binding, float]] = []
        self.is_blind = False  # whether something may have computed unseen
        self.hook: Callable[[FrameType, str, Any], None] | None = self._notice
        self._last: tuple[CodeType, int] | None = None
        self._had_forward_mode = has_forward_mode()
        self.scope.visit(field, NO_NAMES)

    def run(self, call: Callable[[], Any]) -> Any:
        previous: Any = sys.getprofile()
        if not (previous is None or callable(previous) or isinstance(previous, cProfile.Profile)):
            self.reason, self.hook = "a profiler is running, so the field's side effects cannot be seen", None
            return call()
        collects = gc.isenabled()
        gc.disable()  # or some other object's finaliser could run now, and be taken for the field's doing
        sys.setprofile(self.hook)
        try:
            result = call()
        except Stopped:
            result = None
        finally:
            previous.enable() if isinstance(previous, cProfile.Profile) else sys.setprofile(previous)
            self.hook = None
            if collects:
                gc.enable()
        if self.scope.opaque is not None:
            self.is_blind = True
            self.reason = self.reason or f"{describe(self._last)} can reach {_doubted(self.scope.opaque)}"
        self.reason = self.reason or self._changed_state()
        return result

    def _notice(self, frame: FrameType, event: str, argument: Any) -> None:
        code = frame.f_code
        kind = _kind_of_file(code.co_filename)
        if kind is TRUSTED and event != "call":  # as most events are
            return
        if event == "call" and self._had_forward_mode and not has_forward_mode() and kind in (USER, TRUSTED):
            # In newer PyTorch `apply` has no Python frame, and its call is not seen if a partial makes it.
            self.refuse(frame, f"uses {FUNCTION} or inference mode")
        elif kind is TRUSTED:
            if code is MODULE_CALL and isinstance(frame.f_locals["self"], ScriptModule):
                self.refuse(frame, "uses TorchScript")
        elif kind is not USER:
            self.refuse(frame, f"uses {kind}")
        elif event == "call":
            self._enter(frame)
        elif event == "c_call" and isinstance(argument.__self__, FunctionMeta):
            self.refuse(frame, f"uses {FUNCTION}")
        elif event == "c_call" and not is_harmless(argument):
            self.refuse(frame, f"calls {argument.__name__}, which may have a side effect")
        elif event == "c_call" and argument is getattr and ANY_NAME not in read_code(code).names:
            self.refuse(frame, "calls getattr by another name")
        elif event == "return" and frame.f_back and _kind_of_file(frame.f_back.f_code.co_filename) is USER:
            self.scope.visit(argument, read_code(frame.f_back.f_code).names)

    def _enter(self, frame: FrameType) -> None:
        if frame.f_globals.get("__name__", "").startswith("namedtuple_"):
            return  # it only packs its arguments
        code, scope = read_code(frame.f_code), self.scope
        self.codes.append(code)
        if scope.opaque is None:
            self._last = frame.f_code, frame.f_lineno
        for name, value in frame.f_locals.items():
            if name != ".0":  # the iterator of a comprehension
                scope.visit(value, code.names)
        scope.bind_globals(frame.f_globals, code.names)
        for name in code.imports:
            scope.visit(sys.modules.get(name), code.names)
            scope.visit(sys.modules.get(name.partition(".")[0]), code.names)
        if code.rebinds_closure:
            if frame.f_code in scope.functions:
                scope.bind_closure(scope.functions[frame.f_code], code.names)
            else:
                self.refuse(frame, "assigns to a variable of an enclosing function")
        if self.stops and scope.opaque is not None:
            raise Stopped

    def refuse(self, frame: FrameType | None, what: str) -> None:
        self.reason, self.hook, self.is_blind = f"{describe(place_of(frame))} {what}", None, True
        sys.setprofile(None)
        if self.stops:
            raise Stopped

    def _changed_state(self) -> str | None:
        container = self.scope.changed_container()
        stored = dict[str, Any]()  # with the old values
        for binding, old in self.scope.changes():
            new, name = binding.get(), binding.name
            is_counted = any(name in code.counts for code in self.codes)
            if not is_counted or old is MISSING or not {type(old), type(new)} <= {int, float}:
                stored[name] = old
            elif any(name in code.uses or ANY_NAME in code.names for code in self.codes):
                return f"the field counts {name} up, and also uses it"
            else:
                self.counters.append((binding, new - old))
        stored |= {binding.name: MISSING for binding in self.scope.new_names()}
        if stored:
            self.has_set_up = container is None and all(
                old is MISSING or old is None or old is False for old in stored.values()
            )
            return f"the field stores a value in {next(iter(stored))}"
        return (
            None
            if container is None
            else f"the field changes a {type(container).__name__} that outlives the call"
        )


def _doubted(value: Any) -> str:
    kind = type(getattr(value, "__self__", value)).__name__
    is_large = isinstance(value, (*CONTAINERS, np.ndarray))
    return f"a {kind}, {'whose items cannot all be checked' if is_large else 'whose work cannot be recorded'}"
