"""Turning operations on whole tensors into operations on one sample.

Each entry of a live tensor has an id, which says in which slot of the graph it is and to which sample it belongs.
Ids are integers in a tensor of the same shape, so PyTorch's own slicing, joining and writing through views move them
as it moves the values. An operation that computes must then do the same to every sample.

An id is slot·(samples + 1) + label, where the label counts the samples from 1, and 0 means all. A negative id is an
entry of a tensor that is not live.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from relode.compiler.graph.graph import Graph, TooLarge, Value
from relode.compiler.tracing.flow import Unrecordable
from relode.compiler.tracing.layouts import Layout
from relode.compiler.tracing.trace import NumberRef, Ref

UNWRITTEN = -1  # the id of what an earlier call left in a buffer
# The operations of a graph, past which PyTorch's matrix products are far faster.
MOST_OPERATIONS = 2**22
# The entries of one tensor, each of which takes several integers while the graph is made.
MOST_ENTRIES = 2**23


class Mixed(Exception):
    """The samples of this layout interact, or are treated differently."""


def check_entries(count: int) -> None:
    if count > MOST_ENTRIES:
        raise TooLarge


class Samples:
    """Builds the graph. `weights` and `data` list its shared sources, as a `Recipe` does; `own` lists
    the columns (samples,) of entries that differ between samples, which become further states."""

    def __init__(self, layout: Layout) -> None:
        self.graph, self.layout, (self.count, width) = (
            Graph(room=MOST_OPERATIONS),
            layout,
            layout.places.shape,
        )
        self.state = self.labelled(self.graph.state(width).slots)
        self.weights: list[int] = []
        self.data: list[Ref | NumberRef | float] = []
        self.own: dict[bytes, tuple[np.ndarray, int]] = {}
        self.captured: list[tuple[int, bool]] = []
        self.edges = [1]  # where each captured tensor's entries start; entry 0 is UNWRITTEN
        self._declared: dict[int, int] = {}
        self.conditions: list[np.ndarray] = []  # slots that are 1 while the graph gives what PyTorch would

    def labelled(self, slots: np.ndarray) -> np.ndarray:
        """(samples, len(slots)): the ids of these slots in each sample."""
        return slots * (self.count + 1) + np.arange(1, self.count + 1)[:, None]

    def shared(self, value: Value) -> np.ndarray:
        return np.asarray(value.slots * (self.count + 1))

    def number(self, number: NumberRef | float) -> np.ndarray:
        """Data rather than a constant, so that it can change from solve to solve."""
        if not isinstance(number, NumberRef) and number in (0, 1):
            return self.shared(self.graph.constant(float(number)))
        self.graph.reserve(1)
        self.data.append(number)
        return self.shared(self.graph.data(1)[0])

    def capture(self, index: int, size: int, is_trainable: bool) -> np.ndarray:
        check_entries(size)
        self.captured.append((index, is_trainable))
        self.edges.append(self.edges[-1] + size)
        return -1 - np.arange(*self.edges[-2:])

    def rows(self, compute: Callable[..., Value], *operands: np.ndarray) -> np.ndarray:
        """The ids of compute(*operands), which takes each operand's last axis whole. The other axes broadcast."""
        shape = np.broadcast_shapes(*(ids.shape[:-1] for ids in operands))
        check_entries(math.prod(shape))
        order = self._order(operands, shape)
        if order.shape[1] * max(ids.shape[-1] for ids in operands) > self.graph.room:
            raise TooLarge
        values = []
        for ids in operands:
            count = math.prod(ids.shape[:-1])
            chosen = np.broadcast_to(np.arange(count).reshape(ids.shape[:-1]), shape).reshape(-1)[order]
            values.append(self._value(ids.reshape(count, ids.shape[-1]), chosen))
        slots = compute(*values).slots
        labels = np.arange(1, self.count + 1) if len(order) == self.count else np.zeros(1, np.int64)
        result = np.empty((order.size, *slots.shape[1:]), np.int64)
        result[order] = slots * (self.count + 1) + labels.reshape(-1, *[1] * slots.ndim)
        return result.reshape(shape + slots.shape[1:])

    def aligned(self, *operands: np.ndarray) -> list[tuple[np.ndarray, Value]]:
        """For each operand, where its entries are (samples or 1, entries), and their slots."""
        orders = [self._order([ids[..., None]], ids.shape) for ids in operands]
        return [
            (order, self._value(ids.reshape(-1, 1), order)[:, 0])
            for ids, order in zip(operands, orders, strict=True)
        ]

    def finish(self, slope: np.ndarray) -> Graph:
        ids, places = slope.reshape(-1, 1), self.layout.places
        labels = self._labels(ids)[places, 0]
        if ((labels != 0) & (labels != np.arange(1, self.count + 1)[:, None])).any():
            raise Mixed
        slots = self._value(ids, places).slots[:, 0]
        if self.conditions:
            held = Value(self.graph, np.concatenate(self.conditions))
            slots = held.sum().apply("equal", held.shape[0]).where(Value(self.graph, slots), math.nan).slots
        return self.graph.finish(Value(self.graph, np.pad(slots, (0, len(self.own)))))

    def _labels(self, ids: np.ndarray) -> np.ndarray:
        return np.where(ids < 0, 0, ids % (self.count + 1))

    def _order(self, operands: Sequence[np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
        """The flat places of each sample's results: (samples, results), or one row if all samples share them."""
        size, batch = math.prod(shape), self.layout.batch
        label = np.zeros(shape, np.int64)
        for labels in map(self._labels, operands) if self.count > 1 else ():
            top = labels.max(axis=-1, initial=0)
            if ((labels != top[..., None]) & (labels != 0)).any() or (
                (label != top) & (label * top != 0)
            ).any():
                raise Mixed
            label = np.maximum(label, top)
        if not label.any():
            return np.arange(size).reshape(self.count if batch and shape[: len(batch)] == batch else 1, -1)
        label = np.where(label, label, label.max(axis=-1, keepdims=True) if shape else 0).reshape(-1)
        order = np.argsort(label, kind="stable")
        if (
            size % self.count
            or (np.arange(1, self.count + 1) != label[order].reshape(self.count, -1).T).any()
        ):
            raise Mixed
        return order.reshape(self.count, -1)

    def _value(self, rows: np.ndarray, chosen: np.ndarray) -> Value:
        """The slots of rows[chosen[sample]], which must be the same for all samples, or entries that can be made so."""
        codes = np.where(rows < 0, rows, rows // (self.count + 1))
        _, first, again = np.unique(chosen[0], return_index=True, return_inverse=True)
        if not np.array_equal(chosen[:, first][:, again], chosen):
            first = again = np.arange(chosen.shape[1])
        distinct = chosen[:, first]
        distinct = distinct[:1] if (distinct == distinct[0]).all() else distinct
        check_entries(distinct.size * rows.shape[1])
        every = codes[distinct]
        if (every == UNWRITTEN).any():
            raise Unrecordable("the field reads what an earlier call left in its buffer")
        slots, differs = every[0].copy(), (every != every[0]).any(axis=0)
        columns = every[:, differs].T
        if (columns >= 0).any():
            raise Mixed
        for column in columns:
            if column.tobytes() not in self.own:
                self.own[column.tobytes()] = -1 - column, int(self.graph.state(1).slots[0])
        slots[differs] = [self.own[column.tobytes()][1] for column in columns]
        entries = -1 - slots[slots < 0]
        owners = np.searchsorted(self.edges, entries, "right") - 1
        shifts = np.zeros(len(self.edges), np.int64)
        for owner in np.unique(owners).tolist():
            shifts[owner] = self._declare(owner) - self.edges[owner]
        slots[slots < 0] = entries + shifts[owners]
        return Value(self.graph, slots[again])

    def _declare(self, owner: int) -> int:
        if owner not in self._declared:
            (index, is_trainable), size = self.captured[owner], self.edges[owner + 1] - self.edges[owner]
            if size > MOST_OPERATIONS:
                raise TooLarge
            self._declared[owner] = int(
                (self.graph.parameter if is_trainable else self.graph.data)(size).slots[0]
            )
            if is_trainable:
                self.weights.append(index)
            else:
                self.data.append(Ref(index))
        return self._declared[owner]
