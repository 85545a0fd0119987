"""Calling the kernels with tensors, on as many threads as PyTorch uses."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from relode.errors import InputError
from relode.ode.checkpoint import section_length
from relode.ode.fused import kernels
from relode.ode.fused.layout import lay_out
from relode.ode.fused.memory import empty
from relode.ode.fused.threads import side_by_side
from relode.ode.stepping import Scheme

# Multiplications that a thread must have to do before waking it pays.
LEAST_WORK = 4_000_000
# The lanes onto which a gradient is folded while it is summed.
SUM_LANES = 8


def _array(tensor: Tensor, *shape: int) -> np.ndarray:
    return np.ascontiguousarray(tensor.numpy(force=True)).reshape(shape)


class Launch:
    """One scheme at given weights (as `DenseField.expand` gives them) and a given initial state."""

    def __init__(self, scheme: Scheme, y0: Tensor, weights: Sequence[Tensor]) -> None:
        self.layout = layout = lay_out(scheme, y0)
        self.shape, self.width, self.outputs = y0.shape, layout.field.state, len(layout.plan.outputs)
        self.y0, self.weights = _array(y0, -1, self.width).copy(), self._flat(weights)
        self.threads = max(min(torch.get_num_threads(), layout.blocks, layout.work // LEAST_WORK), 1)
        self.nothing = np.empty((0, 0), self.y0.dtype)
        self.tape, self.section = self.nothing, 0

    def forward(self, keep: str | None = None) -> tuple[Tensor, bool]:
        """The states, and whether they are finite. To `keep` "records" or "checkpoints" allows products."""
        layout, steps = self.layout, len(self.layout.plan.intervals)
        if keep == "records":
            self.tape = self._empty(layout.blocks, steps * layout.record * layout.lanes)
        elif keep == "checkpoints":
            self.section = section_length(steps)
            self.tape = self._empty(layout.blocks, -(-steps // self.section) * self.width * layout.lanes)
        states = self._empty(self.outputs, *self.y0.shape)
        _, finite = self._run(
            kernels.forward, self.width + layout.record, self.y0, states, self.tape, self.section
        )
        return self._states(states), all(finite)

    def backward(self, cotangents: Tensor, separately: bool = False) -> tuple[Tensor, np.ndarray]:
        """Jᵀ·cotangents for y0, and for the flat weights: summed, or a row for each trajectory."""
        layout, count = self.layout, len(self.weights)
        like = layout.plan.like if separately else layout.plan.like[:SUM_LANES]
        start, each = np.empty_like(self.y0), self._empty(len(self.y0), count) if separately else self.nothing
        vectors = -(-count * len(like) // layout.lanes) + 2 * self.width + self.section * layout.record
        jumps = _array(cotangents, self.outputs, -1, self.width)
        memory, _ = self._run(kernels.backward, vectors, jumps, self.tape, self.section, start, each, like)
        if not separately:
            sums = memory[:, : count * len(like)].reshape(self.threads, count, len(like))
            each = sums[0, :, 0] if sums.size == count else np.einsum("twl->w", sums)
        return torch.from_numpy(start.reshape(self.shape)), each if layout.places is None else each[
            ..., layout.places
        ]

    def tangent(self, start_change: Tensor, changes: Sequence[Tensor]) -> Tensor:
        result, start = self._empty(self.outputs, *self.y0.shape), _array(start_change, -1, self.width)
        self._run(kernels.tangent, self.width, self.tape, start, self._flat(changes), result)
        return self._states(result)

    def jacobian(self, rows: int) -> tuple[Tensor, Tensor, Tensor]:
        """The states; the first `rows` rows of ∂y/∂(weights, y0) at every output; and all at the last."""
        layout, count, columns = self.layout, len(self.y0), len(self.weights) + self.width
        states = self._empty(self.outputs, count, self.width)
        result = self._empty(count, self.outputs, rows * columns)
        final = self._empty(count, self.width * columns)
        vectors = 2 * self.width * (columns + 1) + int(np.diff(layout.plan.outputs).max()) * layout.record
        self._run(kernels.jacobian, vectors, self.y0, states, result, final)
        result, final = result.reshape(count, self.outputs, rows, columns), final.reshape(count, -1, columns)
        if layout.places is not None:
            wanted = np.concatenate([layout.places, np.arange(len(self.weights), columns)])
            result, final = result.take(wanted, axis=-1), final.take(wanted, axis=-1)
        return self._states(states), torch.from_numpy(result), torch.from_numpy(final)

    def _flat(self, weights: Sequence[Tensor]) -> np.ndarray:
        flat = np.concatenate([weight.numpy(force=True) for weight in weights], axis=None)
        places = self.layout.places
        if len(flat) != self.layout.weights or flat.dtype != self.layout.plan.tableau.dtype:
            # The kernels check no bounds.
            raise InputError(
                "The field's weights no longer have the shapes or the precision it was built with."
            )
        if places is None:
            return flat
        padded = np.zeros(places[-1] + 1, flat.dtype)
        padded[places] = flat
        return padded

    def _states(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array.reshape(self.outputs, *self.shape))

    def _empty(self, *shape: int) -> np.ndarray:
        return empty(shape, self.y0.dtype)

    def _run(self, kernel: Callable[..., Any], vectors: int, *arguments: Any) -> tuple[np.ndarray, list[Any]]:
        """Each thread takes a fixed share of the blocks, so the same thread count gives the same bits."""
        layout, threads = self.layout, self.threads
        shared, size = (
            (layout.field, layout.plan, self.weights, *arguments),
            (layout.scratch + vectors) * layout.lanes,
        )
        if threads == 1:
            memory = self._empty(1, size)
            return memory, [kernel(0, layout.blocks, memory[0], *shared)]
        # Neighbouring threads stay a page apart, or one's prefetching would take the other's cache lines.
        memory = self._empty(threads, size + 1024)
        edges = [thread * layout.blocks // threads for thread in range(threads + 1)]
        return memory, side_by_side(lambda i: kernel(edges[i], edges[i + 1], memory[i], *shared), threads)
