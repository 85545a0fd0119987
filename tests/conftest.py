import gc
import itertools
import json
import os
import shlex
import signal
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import settings
from matplotlib.figure import Figure
from PIL import Image

from relode.cli import main
from relode.cli.actions import train
from relode.models import checkpoints
from relode.optim.stages.stage_run import StageRun

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)


def pytest_collection_finish():
    """The libraries are imported by now. Each full collection would go through their millions of objects again."""
    gc.freeze()


def pytest_runtest_setup(item):
    if sys.platform == "win32" and item.get_closest_marker("posix"):
        pytest.skip("needs the signals, links or shell of Linux or macOS")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def trusted_pytorch(monkeypatch):
    """With the oldest PyTorch, too, the tests open their own checkpoints without asking for trust."""
    if not checkpoints.reads_safely():
        monkeypatch.setattr(checkpoints, "SAFE_PYTORCH", "2.6")


@pytest.fixture(autouse=True)
def unrendered(request, monkeypatch):
    """Rendering takes most of a small run's time, so figures are saved as one pixel unless the test `renders`."""
    if not request.node.get_closest_marker("renders"):
        monkeypatch.setattr(
            Figure, "savefig", lambda self, file, **_: Image.new("L", (1, 1)).save(file, "png")
        )


@pytest.fixture
def undrawn(monkeypatch):
    """Runs do not even work out their figures."""
    make_task = train.make_task

    def made(*arguments):
        task = make_task(*arguments)
        task.figures = dict
        return task

    monkeypatch.setattr(train, "make_task", made)


@pytest.fixture(scope="session")
def measured():
    """The folder of published measurements, which are not part of the project."""
    folder = Path(os.environ.get("RELODE_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("the published measurements are absent: set RELODE_DATA to their folder")
    return folder


@dataclass
class Result:
    code: int
    folder: Path
    out: str
    err: str

    @property
    def metrics(self):
        return json.loads((self.folder / "metrics.json").read_text())


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Calls `relode` in this process, in an empty working folder and with a new run folder each time."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    numbers = itertools.count()

    def call(*arguments):
        arguments = [str(argument) for argument in arguments]
        folder = tmp_path / f"run{next(numbers)}"
        if resumed := [word.removeprefix("resume=") for word in arguments if word.startswith("resume=")]:
            folder = Path(resumed[0])
        elif not any(word.startswith(("hydra.run.dir", "hydra.sweep.dir")) for word in arguments):
            arguments.append(f"hydra.{'sweep' if '-m' in arguments else 'run'}.dir={folder}")
        capsys.readouterr()
        code = main(arguments)
        return Result(code, folder, *capsys.readouterr())

    return call


@pytest.fixture
def run(command):
    """A command that must succeed."""

    def call(*arguments):
        result = command(*arguments)
        assert result.code == 0, result.err
        return result

    return call


@pytest.fixture
def refusal(command):
    """The message of a command that must fail in one or two lines."""

    def call(*arguments):
        result = command(*arguments)
        lines = [line for line in result.err.splitlines() if "compiling its kernels" not in line]
        assert result.code != 0
        assert 1 <= len(lines) <= 2, result.err
        return "\n".join(lines)

    return call


@pytest.fixture
def signals(monkeypatch):
    """A dict to fill: the signal that this process is to get, once, in the middle of each numbered step."""
    planned, take = {}, StageRun.step

    def signalled(run, optimizer, closure, step):
        if step in planned:
            signal.raise_signal(planned.pop(step))
        return take(run, optimizer, closure, step)

    monkeypatch.setattr(StageRun, "step", signalled)
    return planned


@pytest.fixture
def weights():
    def read(folder):
        state = torch.load(folder / "model.ckpt", weights_only=True)["state"]
        return torch.cat([tensor.flatten().double() for tensor in state.values()])

    return read


@pytest.fixture
def table(tmp_path):
    """The overrides for a small regression."""
    x, y = np.random.default_rng(0).uniform(-1, 1, (2, 61))
    np.savetxt(tmp_path / "table.csv", np.c_[x, y, x * y], delimiter=",", header="x,y,z", comments="")
    return ["data=table", "data.path=table.csv", "data.target=z"]


@pytest.fixture
def series(tmp_path):
    """The overrides for a noisy limit cycle."""
    t = np.arange(120) / 5
    angle, noise = t + 0.4 * np.sin(t), np.random.default_rng(0).normal(0, 0.01, (120, 2))
    values = np.c_[t, np.c_[np.cos(angle), np.sin(angle)] + noise]
    np.savetxt(tmp_path / "series.csv", values, delimiter=",", header="t,x,y", comments="")
    return ["data=series", "data.path=series.csv", "data.time=t", "data.outputs=[x,y]"]


@pytest.fixture
def check_resuming(command, run, signals, weights):
    def check(arguments, stops):
        whole = run(*arguments)
        assert whole.metrics["steps"] > max(stops) + 1
        signals.update(stops)
        result = command(*arguments)
        for number in stops.values():
            assert result.code == 128 + number
            assert result.metrics["status"] == "interrupted"
            result = command(*shlex.split(result.err.partition("Go on with: relode")[2]))
        assert result.code == 0, result.err
        assert torch.equal(weights(result.folder), weights(whole.folder))
        timeless = [
            key for key in whole.metrics | result.metrics if "seconds" not in key and "memory" not in key
        ]
        assert [result.metrics.get(key) for key in timeless] == [whole.metrics.get(key) for key in timeless]

    return check
