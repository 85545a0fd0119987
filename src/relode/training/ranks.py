"""Data-parallel training on one machine. Every rank takes the same steps, on the sum of all ranks' gradients.

The command's own process is rank 0: it alone writes files, heeds signals and decides when to stop. It starts
the others itself, because Lightning's launchers would run the whole command, and so a whole sweep, again.
"""

import math
import os
import pickle
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning.plugins.environments import LightningEnvironment
from pytorch_lightning.strategies import DDPStrategy
from torch import Tensor, distributed, nn

from relode.config.settings import Settings
from relode.errors import InputError, RelodeError, SolveError
from relode.optim.fit import Fit
from relode.optim.objective import Objective, flatten, unflatten
from relode.training.task import Task, device_of


class Started(LightningEnvironment):
    """Ranks that are running already."""

    def __init__(self, rank: int) -> None:
        super().__init__()
        self.rank = rank

    @property
    def creates_processes_externally(self) -> bool:
        return True

    def local_rank(self) -> int:
        return self.rank

    def node_rank(self) -> int:
        return 0


class Ranks(DDPStrategy):
    """Lightning's DDP, with one reduction of the loss and the gradient in place of its hooks on one module.

    Each stage trains another module, a line search needs the loss of all samples, and a solve that fails on one
    rank must fail on all.
    """

    def __init__(self, rank: int, size: int, meeting: Path) -> None:
        super().__init__(cluster_environment=Started(rank))
        self.rank, self.size, self.meeting = rank, size, meeting

    def setup_distributed(self) -> None:
        """The ranks meet in a file and talk on loopback, so no port is open to the network."""
        self.set_world_ranks()
        loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
        os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
        backend = distributed.get_default_backend_for_device(self.root_device)
        distributed.init_process_group(backend, self.meeting.as_uri(), rank=self.rank, world_size=self.size)

    def configure_ddp(self) -> None:
        pass

    def backpropagate(self, objective: Objective, weights: list[nn.Parameter]) -> Tensor:
        """The whole batch's loss, whose gradient is left in the weights."""
        assert isinstance(objective, Fit)
        loss, failure = weights[0].new_zeros(()), None
        # A field that draws random numbers gets its own on each rank, and leaves the ranks' generators alike.
        seed = int(torch.randint(2**62, ())) + self.rank
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(seed)
            try:
                loss = objective.share(self.rank, self.size)
                if loss.requires_grad:
                    loss.backward()
            except SolveError as error:
                loss, failure = loss.detach() + math.nan, str(error)
        parts = [torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in weights]
        total = self.reduce(flatten([loss, *parts]), reduce_op="sum")
        if total[0].isnan():
            failures: list[str | None] = [None] * self.size
            distributed.all_gather_object(failures, failure)
            for message in filter(None, failures):
                raise SolveError(message)
        for weight, gradient in zip(weights, unflatten(total[1:], weights), strict=True):
            weight.grad = gradient
        return total[0]


def share_machine(settings: Settings) -> None:
    """Leave this rank its share of the threads. All must have as many, or their sums would differ."""
    size, is_gpu = settings.trainer.devices or 1, device_of(settings).type == "cuda"
    most = torch.cuda.device_count() if is_gpu else max(os.cpu_count() or 1, 2)
    if size > most:
        raise InputError(
            f"trainer.devices={size} is past this machine's {most} {'GPU' if is_gpu else 'core'}(s)."
        )
    torch.set_num_threads(max(torch.get_num_threads() // size, 1))


@contextmanager
def followed(task: Task, saved: dict[str, Any] | None) -> Iterator[Ranks]:
    """Rank 0, while the others run the same task from the same `saved` course."""
    size = task.settings.trainer.devices or 1
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="relode-")))
        stack.callback(lambda: distributed.is_initialized() and distributed.destroy_process_group())
        brief = (task.settings, saved, task.dtype, torch.get_num_threads())
        (scratch / "brief").write_bytes(pickle.dumps(brief))
        followers = {rank: stack.enter_context(_follower(rank, scratch)) for rank in range(1, size)}
        for rank, process in followers.items():
            assert process.stdout is not None
            if not (data_hash := process.stdout.readline().strip()):
                raise _lost(rank, process, scratch)
            if data_hash != task.data_hash:
                raise InputError("The data changed while the ranks were reading them. Start a new run.")
        try:
            yield Ranks(0, size, scratch / "meeting")
        except RelodeError:
            raise
        except RuntimeError:  # as the backend reports a broken connection
            for rank, process in followers.items():
                with suppress(subprocess.TimeoutExpired):
                    process.wait(2 / size)
                    raise _lost(rank, process, scratch) from None
            raise


@contextmanager
def _follower(rank: int, scratch: Path) -> Iterator["subprocess.Popen[str]"]:
    """In a session of its own, where Ctrl-C does not reach it. It ends when its standard input does."""
    command = [sys.executable, "-P", "-m", "relode.training.follower", str(rank), str(scratch)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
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
