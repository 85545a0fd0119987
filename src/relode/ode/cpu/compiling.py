"""Compiling the steppers once for all fields, and keeping them on disk."""

import hashlib
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from numba import config, njit
from numba.core import event

from relode.errors import InputError
from relode.ode.cpu.cache import KernelCache
from relode.ode.cpu.internals import NO_REFERENCE_COUNTS, define_part, use_cache
from relode.timing import off_the_clock

Function = TypeVar("Function", bound=Callable[..., Any])
# No reference counts, since nothing is allocated, and no checks for division by zero.
OPTIONS: dict[str, Any] = NO_REFERENCE_COUNTS | {
    "error_model": "numpy",
    "no_cfunc_wrapper": True,
    "nogil": True,
}
# Numba notices edits only to the file that a kernel is in, so the cache is named after all of them.
FOLDER = Path(__file__).parent
FILES = [
    *sorted(FOLDER.glob("*.py")),
    *(FOLDER.parent / "methods" / name for name in ("step_control.py", "radau.py")),
]
SOURCES = hashlib.sha256(b"".join(path.read_bytes() for path in FILES))


def part(function: Function) -> Function:
    """Lets kernels call `function`, which Python can still call too."""
    define_part(function, inline=False)
    return function


def inlined(function: Function) -> Function:
    define_part(function, inline=True)
    return function


class _Notice(event.Listener):
    def __init__(self) -> None:
        self.kernels: set[Any] = set()
        self.text: str | None = (
            "relode is compiling its kernels for this machine: some seconds, the first time only."
        )

    def on_start(self, compilation: Any) -> None:
        if self.text and compilation.data["dispatcher"] in self.kernels:
            print(self.text, file=sys.stderr, flush=True)
            self.text = None

    def on_end(self, compilation: Any) -> None:
        pass


_notice = _Notice()
event.register("numba:compile", _notice)


def _in_turn(kept: KernelCache, load_or_compile: Callable[[Any], Any], signature: Any) -> Any:
    with off_the_clock(), kept.in_turn():
        return load_or_compile(signature)


def _refuse(*_: Any) -> None:
    raise InputError(
        "This needs relode's compiled kernels, and NUMBA_DISABLE_JIT forbids compiling. Unset it."
    )


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile on first use. Numba caches beside the source, or in the user's cache if that is read-only."""
    # Python cannot run their vector instructions.
    if config.DISABLE_JIT:  # type: ignore[attr-defined]
        return _refuse
    function.__qualname__ += "_" + SOURCES.hexdigest()[:12]
    compiled: Any = njit(function, **OPTIONS)
    try:
        kept = KernelCache(function)
        use_cache(compiled, kept, wrapper=partial(_in_turn, kept))
    except RuntimeError:
        _notice.text = "relode is compiling its kernels, and has nowhere to keep them. Set NUMBA_CACHE_DIR."
    _notice.kernels.add(compiled)
    return compiled
