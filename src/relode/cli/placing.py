"""Which runs can have several ranks, and which of those this process is. Nothing here loads PyTorch."""

import os

from relode.cli.config.pairs import TRAJECTORIES
from relode.cli.config.settings import Settings
from relode.errors import InputError
from relode.training.options import Rank

MEETING = ("MASTER_ADDR", "MASTER_PORT", "NODE_RANK")


def check_ranks(settings: Settings, is_swept: bool) -> None:
    trainer = settings.trainer
    if trainer.ranks == 1 and trainer.strategy in (None, "auto"):
        return
    subject = f"trainer.devices={trainer.per_node}"
    if trainer.per_node == 1:
        subject = (
            f"trainer.num_nodes={trainer.nodes}"
            if trainer.nodes > 1
            else f"trainer.strategy={trainer.strategy}"
        )
    obstacles = {
        f"action={settings.action}": settings.action != "train",
        f"study={settings.study}": settings.study is not None,
        f"model={settings.model.kind}": settings.model.kind not in ("resnet", "flow", "custom"),
        f"data={settings.data.kind}": settings.data.kind in TRAJECTORIES,
    }
    for obstacle in (name for name, applies in obstacles.items() if applies):
        raise InputError(
            f"{subject} does not apply to {obstacle}. Ranks share the samples of one network's training on "
            "points, a table or pictures. Use one device, or a sweep with hydra/launcher=joblib."
        )
    if trainer.ranks == 1:
        raise InputError(f"{subject} needs several ranks. Add trainer.devices=2 or more.")
    if settings.optimizer.kind == "gauss_newton":
        raise InputError(f"{subject} does not apply to optimizer=gauss_newton. Use adam, sgd or lbfgs.")
    if is_swept and (trainer.nodes > 1 or is_started_by_torchrun(settings)):
        raise InputError(
            "A sweep's job runs on one machine and starts its own ranks. Start each such run by itself."
        )


def is_started_by_torchrun(settings: Settings) -> bool:
    return settings.trainer.ranks > 1 and "TORCHELASTIC_RUN_ID" in os.environ


def own_rank(settings: Settings) -> Rank:
    """The command is the first rank of its machine, unless torchrun has started one command for each rank."""
    per_node, nodes = settings.trainer.per_node, settings.trainer.nodes
    if is_started_by_torchrun(settings):
        started = int(os.environ["LOCAL_WORLD_SIZE"]), int(os.environ["WORLD_SIZE"])
        if started != (per_node, per_node * nodes):
            raise InputError(
                f"torchrun has started {started[1]} ranks, {started[0]} on this node. Make trainer.devices and "
                "trainer.num_nodes agree with that."
            )
        return Rank(
            local=int(os.environ["LOCAL_RANK"]),
            per_node=per_node,
            node=int(os.environ["GROUP_RANK"]),
            nodes=nodes,
        )
    if nodes == 1:
        return Rank(per_node=per_node)
    if missing := [name for name in MEETING if not os.environ.get(name)]:
        raise InputError(
            f"trainer.num_nodes={nodes} needs the variable {missing[0]}. Run the same command on each machine, with "
            "MASTER_ADDR and MASTER_PORT naming the first, and NODE_RANK counting them from 0."
        )
    node = os.environ["NODE_RANK"]
    if not node.isdecimal() or int(node) >= nodes:
        raise InputError(f"NODE_RANK must be from 0 to {nodes - 1}, not {node}.")
    return Rank(per_node=per_node, node=int(node), nodes=nodes)
