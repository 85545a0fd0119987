"""One thread at a time records a field or counts for it, or one's counting would be taken for another's field's."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

MOST_WAITED_SECONDS = 2.0  # far longer than one evaluation of a field that suits the kernels
_turn = threading.RLock()


@contextmanager
def in_turn() -> Iterator[bool]:
    """Gives whether the turn came. It does not if a field that is being recorded waits for this thread."""
    turn = _turn
    has_turn = turn.acquire(timeout=MOST_WAITED_SECONDS)
    try:
        yield has_turn
    finally:
        if has_turn:
            turn.release()


def _renew() -> None:
    """A forked process lacks the thread whose turn it was."""
    global _turn
    _turn = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew)
