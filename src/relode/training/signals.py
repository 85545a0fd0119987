"""Ctrl-C and SIGTERM. In training they wait for the end of the step, where the state can be saved."""

import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class Interrupted(BaseException):
    """Not an Exception, so that nothing swallows it on the way."""

    def __init__(self, number: int, remedy: str = "") -> None:
        super().__init__(number, remedy)
        self.number, self.remedy = number, remedy


class Signals:
    def __init__(self, numbers: tuple[int, ...] = (signal.SIGINT, signal.SIGTERM)) -> None:
        self.numbers = numbers
        self.received: int | None = None
        self.waiting, self._since = False, math.inf

    @property
    def waited(self) -> float:
        """The seconds since the first signal, and negative before it."""
        return time.perf_counter() - self._since

    @contextmanager
    def caught(self) -> Iterator["Signals"]:
        numbers = self.numbers if threading.current_thread() is threading.main_thread() else ()
        before = {number: signal.signal(number, self.receive) for number in numbers}
        try:
            yield self
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    @contextmanager
    def deferred(self) -> Iterator[None]:
        self.waiting = True
        try:
            yield
        finally:
            self.waiting = False

    def check(self) -> None:
        if self.received is not None:
            raise Interrupted(self.received)

    def receive(self, number: int, frame: Any) -> None:
        insists = self.received == number == signal.SIGINT
        self.received, self._since = number, min(self._since, time.perf_counter())
        if insists or not self.waiting:
            self.check()
