"""The kernels on disk. Machine code runs as it is loaded, so each file is checked first."""

import hashlib
import pickle
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from typing import Any
from uuid import uuid4

import numba
from filelock import FileLock

from relode.ode.cpu.internals import Cache, dumps

DIGEST_BYTES = hashlib.sha256().digest_size
# Longer than any kernel takes to compile.
MOST_WAITED_SECONDS = 120


class CheckedFiles:
    """One file for each signature of a kernel, which begins with the digest of the rest."""

    def __init__(self, folder: str, kernel: str) -> None:
        self.folder, self.kernel = Path(folder), kernel

    def load(self, key: Any) -> Any:
        """None has the kernel compiled, and saved again."""
        try:
            stored = self._path(key).read_bytes()
        except OSError:
            return None
        digest, content = stored[:DIGEST_BYTES], stored[DIGEST_BYTES:]
        if digest != hashlib.sha256(content).digest():
            _say(f"relode's kernels in {self.folder} are damaged, and are compiled again.")
            return None
        return pickle.loads(content)

    def save(self, key: Any, compiled: Any) -> None:
        content, draft = dumps(compiled), self.folder / f"{uuid4().hex}.tmp"
        try:
            draft.write_bytes(hashlib.sha256(content).digest() + content)
            draft.replace(self._path(key))
        finally:
            draft.unlink(missing_ok=True)

    def _path(self, key: Any) -> Path:
        name = hashlib.sha256(repr((numba.__version__, key)).encode()).hexdigest()[:16]
        return self.folder / f"{self.kernel}.{name}.nbc"


class KernelCache(Cache):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function, files=CheckedFiles)

    def save_overload(self, signature: Any, compiled: Any) -> None:
        try:
            super().save_overload(signature, compiled)
        except OSError as error:
            _say(f"relode goes on without keeping its kernels in {self.cache_path}: {error.strerror}.")

    def in_turn(self) -> ExitStack:
        """Taking turns lets the jobs of a sweep share one compilation."""
        held = ExitStack()
        with suppress(OSError, NotImplementedError):  # a timeout, or a file system without locks
            held.enter_context(FileLock(Path(self.cache_path, "relode.lock"), timeout=MOST_WAITED_SECONDS))
        return held


@cache
def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
