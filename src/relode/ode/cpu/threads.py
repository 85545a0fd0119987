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
from typing import Any, NamedTuple

import numpy as np
import torch
from llvmlite import ir
from numba import types

from relode.compiler.internals import EXTENSION_FILE
from relode.ode.cpu.internals import call_part, cgutils
from relode.ode.cpu.simd import INDEX, intrinsic

TASK = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
IMPORTING_PROCESS = os.getpid()
# Where the system gives a signal to another thread, it does not wake a waiting one.
SECONDS_BETWEEN_LOOKS = 0.1


@cache
def _openmp(process: int) -> Any:
    """The entry to a parallel region. In a forked process it would wait for threads that are gone."""
    if process != IMPORTING_PROCESS or multiprocessing.parent_process():
        return None
    return getattr(ctypes.CDLL(EXTENSION_FILE), "GOMP_parallel", None)


class Team(NamedTuple):
    """For `in_shares`: the address of the entry to a parallel region, its threads, and the shares of the work."""

    entry: int
    threads: int
    shares: int


ALONE = Team(entry=0, threads=1, shares=1)


def team_for(shares: int) -> Team:
    parallel = _openmp(os.getpid()) if shares > 1 else None
    if parallel is None:
        return ALONE
    return Team(ctypes.cast(parallel, ctypes.c_void_p).value or 0, torch.get_num_threads(), shares)


@intrinsic
def in_shares(_: Any, team: Any, function: Any, arguments: Any) -> Any:
    """In a kernel: `function(share, *arguments)` for each of a `Team`'s shares, of a part that returns nothing."""

    def lower(context: Any, builder: Any, sig: Any, values: Any) -> Any:
        entry, threads, shares = cgutils.unpack_tuple(builder, values[0])
        order = cgutils.make_anonymous_struct(builder, [shares.type(0), shares, values[2]])
        task = _task(context, builder.module, order.type, function.typing_key, arguments)
        address = builder.bitcast(cgutils.alloca_once_value(builder, order), cgutils.voidptr_t)
        with builder.if_else(builder.icmp_signed(">", shares, shares.type(1))) as (together, alone):
            with together:
                kind = ir.FunctionType(ir.VoidType(), [task.type, address.type, INDEX, INDEX])
                start = builder.inttoptr(entry, kind.as_pointer())
                builder.call(start, [task, address, builder.trunc(threads, INDEX), INDEX(0)])
            with alone:
                call_part(
                    context,
                    builder,
                    function.typing_key,
                    [types.intp, *arguments],
                    [shares.type(0), *cgutils.unpack_tuple(builder, values[2])],
                )

    return types.none(team, function, arguments), lower


def _task(context: Any, module: Any, order_type: Any, function: Callable[..., Any], kinds: Any) -> Any:
    """What each thread runs. It is given the next share, their number and the arguments, and takes shares until none
    is left."""
    task = ir.Function(
        module, ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t]), module.get_unique_name("task")
    )
    task.linkage = "internal"
    builder = ir.IRBuilder(task.append_basic_block())
    take, work, done = (task.append_basic_block() for _ in range(3))
    order = builder.bitcast(task.args[0], order_type.as_pointer())
    following, shares, arguments = (cgutils.gep_inbounds(builder, order, 0, index) for index in range(3))
    builder.branch(take)
    builder.position_at_end(take)
    share = builder.atomic_rmw("add", following, order_type.elements[0](1), "monotonic")
    builder.cbranch(builder.icmp_signed("<", share, builder.load(shares)), work, done)
    builder.position_at_end(work)
    values = cgutils.unpack_tuple(builder, builder.load(arguments))
    call_part(context, builder, function, [types.intp, *kinds], [share, *values])
    builder.branch(take)
    builder.position_at_end(done)
    builder.ret_void()
    return task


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
