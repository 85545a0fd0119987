"""A LightningModule under DDP, on one machine and on two that are this one's loopback."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import relode

pytestmark = pytest.mark.posix

LINE = ["--config-dir=own", "model=line", "trainer.max_epochs=6"]


def weight(folder):
    return relode.load(folder, trust=True).weight.item()


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return str(listener.getsockname()[1])


def environment(**more):
    return os.environ | {"PYTHONPATH": str(Path(__file__).parent), "OMP_NUM_THREADS": "1"} | more


def on_two_nodes(*arguments, **more):
    """The exit statuses."""
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), **more}
    command = [sys.executable, "-m", "relode", *arguments]
    nodes = [subprocess.Popen(command, env=environment(NODE_RANK=node, **meeting)) for node in "01"]
    try:
        return [node.wait(300) for node in nodes]
    finally:
        for node in nodes:
            node.kill()


def test_two_ranks_match_one_and_the_test_sees_each_sample_once(run):
    alone, together = run(*LINE), run(*LINE, "trainer.devices=2")
    assert weight(together.folder) == pytest.approx(weight(alone.folder), rel=1e-13)
    assert together.metrics["test/mean"] == 2


@pytest.mark.slow
def test_two_nodes_stop_together_and_resume_to_what_one_process_finds(run):
    assert on_two_nodes(*LINE, "trainer.num_nodes=2", "hydra.run.dir=nodes", STOP_AT="2") == [143, 143]
    assert on_two_nodes("resume=nodes", "trust=true") == [0, 0]
    assert json.loads(Path("nodes/metrics.json").read_text())["steps"] == 6
    assert weight("nodes") == pytest.approx(weight(run(*LINE).folder), rel=1e-13)


@pytest.mark.slow
def test_torchrun_may_start_the_ranks(run):
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
    ]
    command = [*launcher, f"--master-port={free_port()}", "-m", "relode", *LINE, "trainer.devices=2"]
    subprocess.run([*command, "hydra.run.dir=ranks"], env=environment(), check=True, timeout=300)
    assert weight("ranks") == pytest.approx(weight(run(*LINE).folder), rel=1e-13)


def test_batch_norm_is_refused_where_it_cannot_be_synchronised(refusal):
    assert "BatchNorm1d would see only one rank's share" in refusal(
        *LINE, "+model.norm=true", "trainer.devices=2"
    )
