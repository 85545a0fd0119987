"""Loops over arrays of addresses, and the elementwise operations and copies that they make.

With several lanes, each number is a vector with one lane for each sample. A lone sample has neighbouring numbers in
the lanes instead. An address is a memory's index times SPAN, plus the place in that memory.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import numpy as np

from relode.compiler.llvm.ir import Function, Index, Vector
from relode.compiler.processor import LINE

RECORD, RESULT, SCRATCH, SEED, WEIGHTS, GRADIENT, CHANGE, CONSTANTS = range(8)
# The last is the gradient or the change.
ARGUMENTS = ("record", "result", "scratch", "seed", "weights", "other")
SHARED = (WEIGHTS, CHANGE, CONSTANTS)  # these hold one number for all lanes
SPAN = 2**40
VECTOR = 8  # the lanes that are taken together where there is a choice
MOST_NESTED, MOST_RUNS = 3, 8  # past these, addresses are read from a table


class Access(NamedTuple):
    """A pointer into `memory`, and how far it moves along each loop."""

    memory: int
    pointer: str
    strides: tuple[int, ...]

    def at(self, pointer: str) -> "Access":
        return self._replace(pointer=pointer)

    def turned(self) -> "Access":
        """With the first loop as the last."""
        return self._replace(strides=(*self.strides[1:], self.strides[0]))


def nesting(arrays: Sequence[np.ndarray]) -> tuple[int, ...]:
    """The lengths of nested loops in which all of these flat arrays may step evenly, but perhaps for the outermost."""
    rest, lengths = np.stack(arrays), list[int]()
    while (count := rest.shape[1]) > 1:
        steps = np.diff(rest, axis=1)
        breaks = (steps != steps[:, :1]).any(axis=0)
        length = int(breaks.argmax()) + 1 if breaks.any() else count
        is_last = count % length or len(lengths) + 1 == MOST_NESTED
        lengths.append(count if is_last else length)
        rest = rest[:, :: lengths[-1]]
    return tuple(lengths[::-1]) or (1,)


def strides_of(addresses: np.ndarray) -> tuple[int, ...] | None:
    """None unless the addresses step evenly along every axis, within one memory."""
    steps = [np.diff(addresses, axis=axis).reshape(-1) for axis in range(addresses.ndim)]
    if any((step != step[:1]).any() or (abs(step[:1]) > SPAN // 2).any() for step in steps):
        return None
    return tuple(int(step[0]) if len(step) else 0 for step in steps)


class Writer:
    """Writes the loops of one function, for blocks of `lanes` samples."""

    def __init__(self, dtype: np.dtype, lanes: int, constants: np.ndarray) -> None:
        self.function, self.lanes = Function(ARGUMENTS, dtype), lanes
        self.bases = [*(f"%{name}" for name in ARGUMENTS), "%other", self.function.table(constants)]
        self.upcoming = 0  # how far away, in numbers, the record of a later call is likely to be
        self.scratch = 0  # the numbers in use
        self.unit = VECTOR if lanes == 1 else 1  # the entries that one vector covers

    def allocate(self, size: int) -> np.ndarray:
        addresses = SCRATCH * SPAN + self.scratch + self.lanes * np.arange(size)
        self.scratch += size * self.lanes
        return addresses

    def elementwise(
        self,
        compute: Callable[..., Sequence[Vector]],
        sources: Sequence[np.ndarray],
        targets: Sequence[np.ndarray],
    ) -> None:
        """targets = compute(*sources), entry by entry. Each target steps evenly."""
        lengths = nesting([*sources, *targets])
        accesses = [self.access(addresses.reshape(lengths)) for addresses in (*sources, *targets)]
        with self.outer(accesses, lengths[:-1]) as inner:
            for here, count in self.blocks(inner, lengths[-1], self.unit):
                for access in here[: len(sources)]:
                    self.prefetch_record(access)
                results = compute(*(self.load(access, count) for access in here[: len(sources)]))
                for result, access in zip(results, here[len(sources) :], strict=True):
                    self.function.store(result, access.pointer, access.strides[0] if self.lanes == 1 else 1)

    def copy(self, sources: np.ndarray, targets: np.ndarray) -> None:
        runs, first = list[slice](), 0
        while first < len(sources) and len(runs) <= MOST_RUNS:
            steps = np.diff(sources[first:])
            ends = np.flatnonzero((steps != steps[:1]) | (abs(steps) > SPAN // 2))
            runs.append(slice(first, first + 1 + int(ends[0] if len(ends) else len(steps))))
            first = runs[-1].stop
        if len(runs) <= MOST_RUNS:
            for run in runs:
                self.elementwise(lambda value: [value], [sources[run]], [targets[run]])
            return
        for memory in np.unique(sources // SPAN).tolist():
            own = sources // SPAN == memory
            with self.function.loop(int(own.sum())) as index:
                value = self.load(self.listed(sources[own], index), 1)
                self.function.store(value, self.listed(targets[own], index).pointer)

    def prefetch_record(self, access: Access) -> None:
        if self.upcoming and access.memory == RECORD and self.lanes > 1:
            for line in range(0, self.lanes, LINE // self.function.dtype.itemsize):
                self.function.prefetch(access.pointer, self.upcoming + line)

    def access(self, addresses: np.ndarray) -> Access:
        """Addresses that do not step evenly are first copied side by side, but once only along a broadcast axis."""
        strides = strides_of(addresses)
        if strides is None:
            distinct = addresses
            for axis in range(addresses.ndim):
                first = distinct.take([0], axis)
                distinct = first if (distinct == first).all() else distinct
            copies = self.allocate(distinct.size)
            self.copy(distinct.reshape(-1), copies)
            return self.access(np.broadcast_to(copies.reshape(distinct.shape), addresses.shape))
        memory, place = divmod(int(addresses.flat[0]), SPAN)
        return Access(memory, self.function.moved(self.bases[memory], place), strides)

    def listed(self, addresses: np.ndarray, index: Index) -> Access:
        memory, function = int(addresses[0] // SPAN), self.function
        place = function.entry(function.table(addresses % SPAN), index)
        return Access(memory, function.moved(self.bases[memory], place), ())

    def load(self, access: Access, count: int) -> Vector:
        if self.lanes == 1:
            return self.function.load(access.pointer, count, access.strides[0] if count > 1 else 1)
        return self.function.load(access.pointer, self.lanes, int(access.memory not in SHARED))

    def ahead(self, access: Access, index: Index, times: int = 1) -> Access:
        """Further along the first loop."""
        return access.at(self.function.moved(access.pointer, index, times * access.strides[0]))

    def beside(self, access: Access, index: int) -> Access:
        """Further along the second loop."""
        return access.at(self.function.moved(access.pointer, index, access.strides[1]))

    def step(self, access: Access, index: Index) -> Access:
        """Inside the first loop."""
        return self.ahead(access, index)._replace(strides=access.strides[1:])

    @contextmanager
    def outer(self, accesses: list[Access], lengths: Sequence[int]) -> Iterator[list[Access]]:
        with ExitStack() as loops:
            for length in lengths:
                index = loops.enter_context(self.function.loop(length))
                accesses = [self.step(access, index) for access in accesses]
            yield accesses

    def blocks(self, accesses: list[Access], length: int, size: int) -> Iterator[tuple[list[Access], int]]:
        """The first loop in blocks of `size`, and then what is left: the accesses there, and the block's length."""
        whole, left = divmod(length, size)
        if whole:
            with self.function.loop(whole) as index:
                yield [self.ahead(access, index, size) for access in accesses], size
        if left:
            yield [self.ahead(access, whole, size) for access in accesses], left
