"""What one loss and gradient costs."""

import gc
import math
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import accumulate
from typing import NamedTuple

import torch

from relode.ode.integrator import uncounted
from relode.ode.solvers import Stats
from relode.optim.objective import assign
from relode.training.gradients.flat_loss import FlatLoss

MOST_REPEATS, ENOUGH_SECONDS = 20, 0.2


class Cost(NamedTuple):
    seconds: float
    forward_evaluations: int
    backward_evaluations: int
    peak_bytes: int
    backend: str


def cost_of(flat: FlatLoss, mode: str) -> Cost:
    """With the solver that training uses, and after a first call that compiles and fills the caches."""

    def call() -> Stats:
        with uncounted(flat.integrator, stats=(stats := Stats()), gradient=mode):
            flat.backward(flat.objective.loss())
        return stats

    assign(flat.weights, flat.start)
    call()
    peak, best, began = peak_bytes(call, flat.device), math.inf, time.perf_counter()
    for _ in range(MOST_REPEATS):
        before = time.perf_counter()
        stats = call()
        if flat.device.type == "cuda":
            torch.cuda.synchronize(flat.device)
        best = min(best, time.perf_counter() - before)
        if time.perf_counter() - began > ENOUGH_SECONDS:
            break
    return Cost(
        best,
        stats.forward_evaluations,
        stats.backward_evaluations,
        peak,
        stats.backend or flat.objective.backend,
    )


def peak_bytes(call: Callable[[], object], device: torch.device) -> int:
    """The most that a call holds of PyTorch's allocator, which also serves the kernels, beyond what it found."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        call()
        return torch.cuda.max_memory_allocated(device) - before
    gc.collect()  # or garbage from before would be freed meanwhile, and hide as much
    with _silence(), torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        call()
    assert profile.kineto_results is not None
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(accumulate((event.nbytes() for event in events), initial=0))


@contextmanager
def _silence() -> Iterator[None]:
    """The profiler chatters on the process's standard error, from C++."""
    kept, sink = os.dup(2), os.open(os.devnull, os.O_WRONLY)
    os.dup2(sink, 2)
    try:
        yield
    finally:
        os.dup2(kept, 2)
        os.close(kept)
        os.close(sink)
