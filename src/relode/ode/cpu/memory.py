"""Memory for the kernels, aligned to the cache lines."""

import math
import weakref

import numpy as np
import torch

from relode.compiler.internals import is_profiled

# Touching fresh pages costs several times what a small field's steps do, so large blocks are used again.
LEAST_KEPT, MOST_KEPT = 2**20, 2**28
LEAST_ALIGNED = 4096  # PyTorch aligns, but takes ten times as long as NumPy to allocate
TYPES = {np.float32: torch.float32, np.float64: torch.float64}

# By id, oldest first. Blocks come back at any moment and on any thread, so each change is one atomic call.
_spare: dict[int, np.ndarray] = {}


def empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    # Under PyTorch's profiler everything is allocated afresh, and by PyTorch, so that it is counted.
    profiled = is_profiled()
    if size < LEAST_ALIGNED and not profiled:
        return np.empty(shape, dtype)
    if size < LEAST_KEPT or profiled:
        return torch.empty(shape, dtype=TYPES[dtype.type], device="cpu").numpy()
    block = _take(size)
    # Every view of the result refers to `lent`, so the block comes back when the last of them is gone.
    lent = np.frombuffer(block.data[:size], dtype)
    weakref.finalize(lent, _keep, block).atexit = False
    return lent.reshape(shape)


def _take(size: int) -> np.ndarray:
    for key, block in reversed(_spare.copy().items()):
        if size <= len(block) <= 2 * size and _spare.pop(key, None) is not None:
            return block
    block = np.empty(size + 64, np.uint8)  # NumPy asks for huge pages
    return block[-block.ctypes.data % 64 :]


def _keep(block: np.ndarray) -> None:
    _spare[id(block)], room = block, MOST_KEPT
    for key, kept in reversed(_spare.copy().items()):
        if len(kept) <= room:
            room -= len(kept)
        else:
            _spare.pop(key, None)
