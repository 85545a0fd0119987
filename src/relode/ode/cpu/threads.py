"""Running a kernel's shares side by side.

PyTorch's OpenMP threads spin for milliseconds after each operation, and would take the cores from threads of
our own. So the shares go to those very threads, where that is possible.
"""

import ctypes
import multiprocessing
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache
from typing import Any

import numpy as np
import torch

from relode.compiler.internals import EXTENSION_FILE

TASK = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
IMPORTING_PROCESS = os.getpid()
SECONDS_BETWEEN_LOOKS = (
    0.1  # Where the system gives a signal to another thread, it does not wake a waiting one.
)


@cache
def _openmp(process: int) -> Any:
    """The entry to a parallel region. In a forked process it would wait for threads that are gone."""
    if process != IMPORTING_PROCESS or multiprocessing.parent_process():
        return None
    return getattr(ctypes.CDLL(EXTENSION_FILE), "GOMP_parallel", None)


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(max_workers=256, thread_name_prefix="relode")


def side_by_side(share: Callable[[int], Any], count: int) -> list[Any]:
    """[share(0), share(1), …], of a function that releases the interpreter's lock."""
    parallel = _openmp(os.getpid())
    if parallel is None:
        others = _pool(os.getpid()).map(share, range(1, count))
        return [share(0), *others]
    waiting, results, errors = iter(range(count)), {}, []

    def work(_: int) -> None:
        try:
            for index in waiting:
                results[index] = share(index)
        except BaseException as error:  # ctypes would print it and go on
            errors.append(error)

    # The whole team, as PyTorch asks for: a smaller one would end the other threads.
    parallel(TASK(work), None, torch.get_num_threads(), 0)
    if errors:
        raise errors[0]
    return [results[index] for index in range(count)]


def interruptibly(kernel: Callable[[], Any], stop: np.ndarray) -> None:
    """Python hears a signal only between its own instructions, so the main thread waits while another runs the kernel."""
    if threading.current_thread() is not threading.main_thread():
        kernel()
        return
    running = _pool(os.getpid()).submit(kernel)
    try:
        while not wait([running], SECONDS_BETWEEN_LOOKS).done:
            pass
    except BaseException:
        stop[0] = True
        raise
    running.result()
