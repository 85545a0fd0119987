"""Loops over arrays of addresses: elementwise operations, dot products, and sums into the gradient.

With several lanes, each number is a vector with one lane for each sample. A lone sample has neighbouring numbers in
the lanes instead. An address is a memory's index times SPAN, plus the place in that memory.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import NamedTuple

import numpy as np
import torch

from relode.compiler.llvm.ir import Function, Index, Vector

RECORD, RESULT, SCRATCH, SEED, WEIGHTS, GRADIENT, CHANGE, CONSTANTS = range(8)
ARGUMENTS = (
    "record",
    "result",
    "scratch",
    "seed",
    "weights",
    "other",
)  # the last is the gradient or the change
SHARED = (WEIGHTS, CHANGE, CONSTANTS)  # these hold one number for all lanes
SPAN = 2**40
VECTOR = 8  # the lanes that are taken together where there is a choice
# The bytes of sums that stay in registers while a product runs: half of all that there are.
SUM_BYTES = 1024 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 256
LINE = 64  # the bytes in a line of the cache
MOST_SUMS = 8  # enough to hide a multiplication's latency
MOST_NESTED, MOST_RUNS = 3, 8  # past these, addresses are read from a table


class Access(NamedTuple):
    """A pointer into `memory`, and how far it moves along each loop."""

    memory: int
    pointer: str
    strides: tuple[int, ...]


def nesting(arrays: Sequence[np.ndarray]) -> tuple[int, ...]:
    """The lengths of nested loops in which all of these flat arrays may step evenly, or else of one loop."""
    rest, lengths = np.stack(arrays), []
    while (count := rest.shape[1]) > 1:
        steps = np.diff(rest, axis=1)
        breaks = (steps != steps[:, :1]).any(axis=0)
        lengths.append(int(breaks.argmax()) + 1 if breaks.any() else count)
        if count % lengths[-1] or len(lengths) > MOST_NESTED:
            return (len(arrays[0]),)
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
        self.sums = min(max(SUM_BYTES // (max(lanes, VECTOR) * dtype.itemsize), 1), MOST_SUMS)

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
        """targets = compute(*sources), entry by entry. Each target is contiguous."""
        lengths = nesting([*sources, *targets])
        accesses = [self._access(addresses.reshape(lengths)) for addresses in (*sources, *targets)]
        with self._outer(accesses, lengths[:-1]) as inner:
            for here, count in self._blocks(inner, lengths[-1], self.unit):
                for access in here[: len(sources)]:
                    self._prefetch(access)
                results = compute(*(self._load(access, count) for access in here[: len(sources)]))
                for result, access in zip(results, here[len(sources) :], strict=True):
                    self.function.store(result, access.pointer)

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
                value = self._load(self._listed(sources[own], index), 1)
                self.function.store(value, self._listed(targets[own], index).pointer)

    def dot(self, left: np.ndarray, right: np.ndarray, start: np.ndarray, target: np.ndarray) -> None:
        """target = Σₖ left·right + start. Several rows go side by side, to share loads and hide latency."""
        rows, terms = nesting([left[:, 0], right[:, 0], start, target]), nesting([left[0], right[0]])
        accesses = [self._access(factor.reshape(*rows, *terms)) for factor in (left, right)]
        accesses += [self._access(addresses.reshape(rows)) for addresses in (start, target)]
        along_terms = (
            self.lanes == 1 and terms[-1] >= VECTOR and all(a.strides[-1] in (0, 1) for a in accesses[:2])
        )
        unit = 1 if along_terms else self.unit
        with self._outer(accesses, rows[:-1]) as inner:
            for here, count in self._blocks(inner, rows[-1], unit * self.sums):
                parts = [(first, min(unit, count - first)) for first in range(0, count, unit)]
                (self._long_rows if along_terms else self._rows)(here, parts, terms)

    def accumulate(self, targets: np.ndarray, left: np.ndarray, right: np.ndarray, lanes: int) -> None:
        """targets += left·right, where the targets have `lanes` lanes, onto which those of the factors are folded."""
        lengths = (1, *nesting([targets, left, right]))
        if strides_of(targets.reshape(lengths)) is None:
            factors = [self._access(factor) for factor in (left, right)]
            with self.function.loop(len(targets)) as index:
                values = [self._load(self._step(factor, index), 1) for factor in factors]
                self._add(self._listed(targets, index).pointer, values, lanes)
            return
        accesses = [self._access(addresses.reshape(lengths)) for addresses in (targets, left, right)]
        unit = self.unit if accesses[0].strides[-1] == 1 else 1
        with self._outer(accesses, lengths[:-2]) as inner:
            for block, height in self._blocks(inner, lengths[-2], self.sums if self.lanes > 1 else 1):
                # Factors that stay the same along a row are loaded before it.
                kept = {
                    (which, row): self._load(self._step(block[which], row), 1)
                    for which in (1, 2)
                    for row in range(height)
                    if unit == 1 and block[which].strides[1] == 0
                }
                turned = [access._replace(strides=access.strides[::-1]) for access in block]
                for here, count in self._blocks(turned, lengths[-1], unit):
                    load = cache(self._load)
                    self._prefetch(here[2])
                    for row in range(height):
                        at = [self._beside(access, row) for access in here]
                        values = [kept.get((which, row)) or load(at[which], count) for which in (1, 2)]
                        self._add(at[0].pointer, values, lanes * count)

    def _prefetch(self, access: Access) -> None:
        if self.upcoming and access.memory == RECORD and self.lanes > 1:
            for line in range(0, self.lanes, LINE // self.function.dtype.itemsize):
                self.function.prefetch(access.pointer, self.upcoming + line)

    def _add(self, pointer: str, factors: Sequence[Vector], lanes: int) -> None:
        left, right = factors
        total = self.function.load(pointer, lanes)
        for first in range(0, left.width, lanes):
            part = range(first, first + lanes)
            total = total + left.shuffled(part) * right.shuffled(part)
        self.function.store(total, pointer)

    def _rows(self, here: list[Access], parts: list[tuple[int, int]], terms: tuple[int, ...]) -> None:
        """Each of the `parts` is a first row and a number of rows, whose sums make one vector."""
        function, (left, right, start, target) = self.function, here
        sums = [function.variable(count * self.lanes) for _, count in parts]
        for total, (first, count) in zip(sums, parts, strict=True):
            function.store(self._load(self._ahead(start, first), count), total)
        turned = [a._replace(strides=(*a.strides[1:], a.strides[0])) for a in (left, right)]
        with self._outer(turned, terms) as factors:
            load = cache(self._load)
            for total, (first, count) in zip(sums, parts, strict=True):
                a, b = (load(self._ahead(factor, first), count) for factor in factors)
                function.store(function.load(total, a.width) + a * b, total)
        for total, (first, count) in zip(sums, parts, strict=True):
            function.store(function.load(total, count * self.lanes), self._ahead(target, first).pointer)

    def _long_rows(self, here: list[Access], parts: list[tuple[int, int]], terms: tuple[int, ...]) -> None:
        """For a lone sample: the terms of each row are in the lanes."""
        function, (left, right, start, target) = self.function, here
        sums = [function.variable(VECTOR) for _ in parts]
        for total in sums:
            function.store(function.constant(0, VECTOR), total)
        turned = [a._replace(strides=(*a.strides[1:], a.strides[0])) for a in (left, right)]
        with self._outer(turned, terms[:-1]) as inner:
            for factors, count in self._blocks(inner, terms[-1], VECTOR):
                load = cache(self._load)
                for row, total in enumerate(sums):
                    a, b = (load(self._beside(factor, row), count) for factor in factors)
                    product = (
                        a * b if count == VECTOR else (a * b).shuffled([min(i, count) for i in range(VECTOR)])
                    )
                    function.store(function.load(total, VECTOR) + product, total)
        for row, total in enumerate(sums):
            value = function.load(total, VECTOR).total() + self._load(self._ahead(start, row), 1)
            function.store(value, self._ahead(target, row).pointer)

    def _access(self, addresses: np.ndarray) -> Access:
        """Addresses that do not step evenly are first copied side by side, but once only along a broadcast axis."""
        strides = strides_of(addresses)
        if strides is None:
            distinct = addresses
            for axis in range(addresses.ndim):
                first = distinct.take([0], axis)
                distinct = first if (distinct == first).all() else distinct
            copies = self.allocate(distinct.size)
            self.copy(distinct.reshape(-1), copies)
            return self._access(np.broadcast_to(copies.reshape(distinct.shape), addresses.shape))
        memory, place = divmod(int(addresses.flat[0]), SPAN)
        return Access(memory, self.function.moved(self.bases[memory], place), strides)

    def _listed(self, addresses: np.ndarray, index: Index) -> Access:
        memory, function = int(addresses[0] // SPAN), self.function
        place = function.entry(function.table(addresses % SPAN), index)
        return Access(memory, function.moved(self.bases[memory], place), ())

    def _load(self, access: Access, count: int) -> Vector:
        if self.lanes == 1:
            return self.function.load(access.pointer, count, access.strides[0] if count > 1 else 1)
        return self.function.load(access.pointer, self.lanes, int(access.memory not in SHARED))

    def _ahead(self, access: Access, index: Index, times: int = 1) -> Access:
        """Further along the first loop."""
        return access._replace(pointer=self.function.moved(access.pointer, index, times * access.strides[0]))

    def _beside(self, access: Access, index: int) -> Access:
        """Further along the second loop."""
        return access._replace(pointer=self.function.moved(access.pointer, index, access.strides[1]))

    def _step(self, access: Access, index: Index) -> Access:
        """Inside the first loop."""
        return self._ahead(access, index)._replace(strides=access.strides[1:])

    @contextmanager
    def _outer(self, accesses: list[Access], lengths: Sequence[int]) -> Iterator[list[Access]]:
        with ExitStack() as loops:
            for length in lengths:
                index = loops.enter_context(self.function.loop(length))
                accesses = [self._step(access, index) for access in accesses]
            yield accesses

    def _blocks(self, accesses: list[Access], length: int, size: int) -> Iterator[tuple[list[Access], int]]:
        """The first loop in blocks of `size`, and then what is left: the accesses there, and the block's length."""
        whole, left = divmod(length, size)
        if whole:
            with self.function.loop(whole) as index:
                yield [self._ahead(access, index, size) for access in accesses], size
        if left:
            yield [self._ahead(access, whole, size) for access in accesses], left
