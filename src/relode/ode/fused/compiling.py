"""Compiling the kernels once, and keeping them on disk."""

import hashlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from numba import njit
from numba.core import event
from numba.extending import register_jitable

# No reference counts, since nothing is allocated, and no checks for division by zero.
OPTIONS = {"_nrt": False, "error_model": "numpy"}
# Numba notices edits only to the file that a kernel is in, so the cache is named after all of them.
SOURCES = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))))

part = register_jitable(**OPTIONS)
inlined = register_jitable(forceinline=True, **OPTIONS)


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


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile on first use. Numba caches beside the source, or in the user's cache if that is read-only."""
    function.__qualname__ += "_" + SOURCES.hexdigest()[:12]
    try:
        compiled = njit(function, cache=True, nogil=True, **OPTIONS)
    except RuntimeError:
        compiled = njit(function, nogil=True, **OPTIONS)
        _notice.text = "relode is compiling its kernels, and has nowhere to keep them. Set NUMBA_CACHE_DIR."
    _notice.kernels.add(compiled)
    return compiled
