"""The clock of a run's training. It stands still for compiling, so that a first run's time is like any other's."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager


class _Uncounted(threading.local):
    seconds = 0.0


_uncounted = _Uncounted()


def working_seconds() -> float:
    """As `time.perf_counter`, less the time that this thread has spent `off_the_clock`."""
    return time.perf_counter() - _uncounted.seconds


@contextmanager
def off_the_clock() -> Iterator[None]:
    """For loading and compiling kernels, and for measurements that are no part of training. It may be nested."""
    began = working_seconds()
    try:
        yield
    finally:
        _uncounted.seconds += working_seconds() - began
