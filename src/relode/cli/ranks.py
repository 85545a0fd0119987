"""Starts the other ranks of data-parallel training.

The command's own process is the first rank of its machine, and heeds the signals. Rank 0 alone writes files. The
command starts the others itself, because Lightning's launchers would run the whole command, and so a whole sweep, again.
"""

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import distributed

from relode.cli.config.settings import Settings
from relode.cli.placing import is_started_by_torchrun, own_rank
from relode.cli.tasks import device_of
from relode.errors import InputError, RelodeError
from relode.training.options import Rank
from relode.training.ranks import join

# There the ranks could neither share signals nor name the loopback interface.
IS_WINDOWS = sys.platform == "win32"
SECONDS_TO_END = 2.0  # for a rank that has broken its connections to be gone


def share_machine(settings: Settings) -> None:
    """Leave this rank its share of the threads. All must have as many, or their sums would differ."""
    if IS_WINDOWS:
        raise InputError("Several ranks need Linux or macOS. Use one device, or run relode under WSL.")
    size, is_gpu = settings.trainer.per_node, device_of(settings) == "cuda"
    most = torch.cuda.device_count() if is_gpu else max(os.cpu_count() or 1, 2)
    if size > most:
        raise InputError(
            f"trainer.devices={size} is past this machine's {most} {'GPU' if is_gpu else 'core'}(s)."
        )
    torch.set_num_threads(max(torch.get_num_threads() // size, 1))


class Job(NamedTuple):
    """What another rank of this machine is to do: `work(settings, rank, ready, *arguments)`.

    It calls `ready` with the hash of its data, and then joins the others.
    """

    work: Callable[..., None]
    settings: Settings
    first: Rank
    arguments: tuple[Any, ...]
    dtype: torch.dtype
    threads: int


@contextmanager
def joined_ranks(
    settings: Settings, data_hash: str, work: Callable[..., None], *arguments: Any
) -> Iterator[Rank]:
    """This process's rank, while the others of its machine do their `work`."""
    rank = own_rank(settings)
    with ExitStack() as stack:
        workers: dict[int, subprocess.Popen[str]] = {}
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="relode-")))
        stack.callback(lambda: distributed.is_initialized() and distributed.destroy_process_group())
        if not is_started_by_torchrun(settings):
            if rank.nodes == 1:
                rank = replace(rank, rendezvous=(scratch / "rendezvous").as_uri())
            job = Job(work, settings, rank, arguments, torch.get_default_dtype(), torch.get_num_threads())
            (scratch / "job").write_bytes(pickle.dumps(job))
            others = range(rank.index + 1, rank.index + rank.per_node)
            workers = {index: stack.enter_context(_worker(index, scratch)) for index in others}
        for index, process in workers.items():
            assert process.stdout is not None
            if not (answer := process.stdout.readline()):
                raise _lost(index, process, scratch)
            if answer.strip() != data_hash:
                raise InputError("The data changed while the ranks were reading them. Start a new run.")
        try:
            join(rank, device_of(settings))
            yield rank
        except RelodeError:
            raise
        except RuntimeError as error:  # as the backend reports a broken connection
            for index, process in workers.items():
                with suppress(subprocess.TimeoutExpired):
                    process.wait(SECONDS_TO_END / rank.per_node)
                    raise _lost(index, process, scratch) from None
            if isinstance(error, distributed.DistError) or "gloo" in str(error):
                cause = " ".join(str(error).split()).rpartition("] ")[2].partition(". ")[0]
                raise RelodeError(
                    f"Another rank cannot be reached ({cause}). Its own output says why."
                ) from None
            raise


@contextmanager
def _worker(rank: int, scratch: Path) -> Iterator["subprocess.Popen[str]"]:
    """In a session of its own, where Ctrl-C does not reach it. It ends when its standard input does."""
    command = [sys.executable, "-P", "-m", "relode.cli.worker", str(rank), str(scratch)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "RANK": str(rank)}
    with (scratch / f"{rank}.log").open("w") as log:
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
        with subprocess.Popen(
            command, env=environment, text=True, start_new_session=True, **pipes
        ) as process:
            try:
                yield process
            finally:
                process.kill()


def _lost(rank: int, process: "subprocess.Popen[str]", scratch: Path) -> RelodeError:
    status = process.wait()
    lines = (scratch / f"{rank}.log").read_text(errors="replace").strip().splitlines()
    cause = lines[-1] if lines and status > 0 else f"exit status {status}"
    return RelodeError(f"Rank {rank} has stopped ({cause}). Go on with resume=RUN_DIR.")
