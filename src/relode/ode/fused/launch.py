"""Calling the kernels with tensors, on as many threads as PyTorch uses."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from relode.ode.checkpoint import section_length
from relode.ode.fields.dense import DenseField
from relode.ode.fused import kernels
from relode.ode.fused.dense import describe
from relode.ode.fused.layout import make_plan
from relode.ode.stepping import Scheme

# Multiplications that a thread must have to do before waking it pays.
LEAST_WORK = 2_000_000
# The lanes onto which a gradient is folded while it is summed.
SUM_LANES = 8


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """Keyed by process, because threads do not survive a fork."""
    return ThreadPoolExecutor(max_workers=256, thread_name_prefix="relode")


def _array(tensor: Tensor, *shape: int) -> np.ndarray:
    return np.ascontiguousarray(tensor.numpy(force=True)).reshape(shape)


def flatten(weights: Sequence[Tensor]) -> np.ndarray:
    return np.concatenate([weight.numpy(force=True) for weight in weights], axis=None)


class Launch:
    """One scheme at given weights (as `DenseField.expand` gives them) and a given initial state."""

    def __init__(self, scheme: Scheme, y0: Tensor, weights: Sequence[Tensor]) -> None:
        field = scheme.field
        assert isinstance(field, DenseField)
        field.check(y0, None if scheme.drive is None else scheme.drive.coefficients)
        self.field = describe(field.chain, field.activation, field.control.nodes)
        self.shape, self.dtype, self.width = y0.shape, y0.dtype, self.field.state
        self.y0, self.weights = _array(y0, -1, self.width).copy(), flatten(weights)
        self.plan = make_plan(scheme, field.control, self.width, len(self.y0), y0.dtype)
        self.lanes, self.steps, self.outputs = len(self.plan.like), len(scheme.grid), len(scheme.grid.outputs)
        self.blocks, self.record = -(-len(self.y0) // self.lanes), kernels.record_size(self.field, self.plan)
        work = (
            len(self.y0)
            * scheme.evaluations
            * (len(self.weights) // field.control.nodes + 20 * self.field.slot)
        )
        self.threads = max(min(torch.get_num_threads(), self.blocks, work // LEAST_WORK), 1)
        self.nothing = np.empty((0, 0), self.y0.dtype)
        self.tape, self.section = self.nothing, 0

    def forward(self, keep: str | None = None) -> tuple[Tensor, bool]:
        """The states, and whether they are finite. `keep` is "records" or "checkpoints" for later products."""
        if keep == "records":
            self.tape = self._empty(self.blocks, self.steps * self.record * self.lanes)
        elif keep == "checkpoints":
            self.section = section_length(self.steps)
            self.tape = self._empty(self.blocks, -(-self.steps // self.section) * self.width * self.lanes)
        states = self._empty(self.outputs, *self.y0.shape)
        _, finite = self._run(
            kernels.forward, self.width + self.record, self.y0, states, self.tape, self.section
        )
        return self._states(states), all(finite)

    def backward(self, cotangents: Tensor, separately: bool = False) -> tuple[Tensor, np.ndarray]:
        """Jᵀ·cotangents for y0 and for the flat weights: summed, or (trajectories, weights) if `separately`."""
        count, like = len(self.weights), self.plan.like if separately else self.plan.like[:SUM_LANES]
        start, each = np.empty_like(self.y0), self._empty(len(self.y0), count) if separately else self.nothing
        memory, _ = self._run(
            kernels.backward,
            -(-count * len(like) // self.lanes) + 2 * self.width + self.section * self.record,
            *(_array(cotangents, self.outputs, -1, self.width), self.tape, self.section, start, each, like),
        )
        if not separately:
            partial_sums = memory[:, : count * len(like)].reshape(self.threads, count, len(like))
            each = np.einsum("twl->w", partial_sums)
        return torch.from_numpy(start.reshape(self.shape)), each

    def tangent(self, start_change: Tensor, changes: Sequence[Tensor]) -> Tensor:
        result = self._empty(self.outputs, *self.y0.shape)
        self._run(
            kernels.tangent,
            self.width,
            self.tape,
            _array(start_change, -1, self.width),
            flatten(changes),
            result,
        )
        return self._states(result)

    def jacobian(self, rows: int) -> tuple[Tensor, Tensor, Tensor]:
        """The states; the first `rows` rows of ∂y/∂(weights, y0) at every output; and all of them at the last."""
        count, columns = len(self.y0), len(self.weights) + self.width
        states = self._empty(self.outputs, count, self.width)
        result, final = (
            self._empty(count, self.outputs, rows * columns),
            self._empty(count, self.width * columns),
        )
        longest = int(np.diff(self.plan.outputs).max())
        self._run(
            kernels.jacobian,
            2 * self.width * (columns + 1) + longest * self.record,
            self.y0,
            states,
            result,
            final,
        )
        return (
            self._states(states),
            torch.from_numpy(result.reshape(count, self.outputs, rows, columns)),
            torch.from_numpy(final.reshape(count, self.width, columns)),
        )

    def _states(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array.reshape(self.outputs, *self.shape))

    def _empty(self, *shape: int) -> np.ndarray:
        """PyTorch aligns its memory to the cache lines, and its profiler sees it."""
        return torch.empty(shape, dtype=self.dtype, device="cpu").numpy()

    def _run(self, kernel: Callable[..., Any], vectors: int, *arguments: Any) -> tuple[np.ndarray, list[Any]]:
        """Each thread takes a fixed share of the blocks, so the same thread count gives the same bits."""
        memory = self._empty(self.threads, (kernels.work_size(self.field, self.plan) + vectors) * self.lanes)

        def share(thread: int) -> Any:
            begin, end = thread * self.blocks // self.threads, (thread + 1) * self.blocks // self.threads
            return kernel(begin, end, memory[thread], self.field, self.plan, self.weights, *arguments)

        others = [_pool(os.getpid()).submit(share, thread) for thread in range(1, self.threads)]
        return memory, [share(0), *(other.result() for other in others)]
