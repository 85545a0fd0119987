"""The processes of data-parallel training, which are running already when their Trainers are made."""

import os
import socket
from typing import Any

import torch
from pytorch_lightning.plugins.environments import LightningEnvironment
from pytorch_lightning.strategies import DDPStrategy
from pytorch_lightning.utilities import rank_zero_only
from torch import distributed, nn

from relode.training.options import Rank

LOOPBACK = ("127.0.0.1", "localhost", "::1")


def join(rank: Rank, device: str) -> None:
    """Wait for the others. Ranks of one machine talk on loopback, so that no port of theirs is on the network."""
    if rank.nodes == 1 or os.environ.get("MASTER_ADDR") in LOOPBACK:
        loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
        os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    rank_zero_only.rank = rank.index  # type: ignore[attr-defined]
    if device == "cuda":
        torch.cuda.set_device(rank.local)
    backend = distributed.get_default_backend_for_device(device)
    distributed.init_process_group(backend, rank.rendezvous, rank=rank.index, world_size=rank.size)


class StartedRanks(LightningEnvironment):
    def __init__(self, rank: Rank) -> None:
        super().__init__()
        self.rank = rank

    @property
    def creates_processes_externally(self) -> bool:
        return True

    def local_rank(self) -> int:
        return self.rank.local

    def node_rank(self) -> int:
        return self.rank.node


class StartedDDP(DDPStrategy):
    """Lightning's DDP among ranks that have joined."""

    def __init__(self, rank: Rank, **arguments: Any) -> None:
        super().__init__(cluster_environment=StartedRanks(rank), **arguments)

    def setup_distributed(self) -> None:
        self.set_world_ranks()


def batch_statistics(network: nn.Module) -> str | None:
    """The class of a layer that takes statistics over its batches, if there is one."""
    for layer in network.modules():
        if "BatchNorm" in type(layer).__name__ or getattr(layer, "track_running_stats", False):
            return type(layer).__name__
    return None
