"""Remake what `tests/released/COMMIT/` holds: small runs of a released commit, its outputs, and its interface.

    python scripts/make_released_runs.py COMMIT

The commit is unpacked and run in another process, so none of the present source takes part. Run this once for
each release. A test that fails on the stored files has found a break: making them again would only hide it.
"""

import contextlib
import inspect
import io
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
POINTS = "data.points=60 solver.steps=4"
TABLE = "data=table data.path=table.csv data.target=kind model.decay=1e-3 field.width=4"
SERIES = "data=series data.path=series.csv data.time=t data.inputs=[u] data.outputs=[y] field.hidden=[3]"
TYPED = "data=series data.path=series.csv data.time=t field=equations field.path=lag.ode"
OWN = (
    "--config-dir=own data=table data.path=table.csv data.target=kind data.batch_size=8 trainer.max_steps=12"
)
# Each run's overrides, and the file that it predicts.
RUNS = {
    "classifier": (f"{TABLE} trainer.max_steps=40", "table.csv"),
    "relu": ("model=square model.depth=4", "points.csv"),
    "series": (f"{SERIES} model.latent=0 model.ensemble=2 trainer.max_steps=36", "series.csv"),
    "own_field": (f"+field._target_=gated.Gated {POINTS} optimizer=adam trainer.max_steps=8", "points.csv"),
    "equations": (TYPED, "series.csv"),
    "own_model": (f"{OWN} model=net", "table.csv"),
}
# These also get SIGTERM in the given step. Their outputs are those of the same run left to finish.
INTERRUPTED = {
    "within_an_epoch": (f"{POINTS} optimizer=adam data.batch_size=16 trainer.max_steps=14", "points.csv", 5),
    "within_a_level": (f"{POINTS} optimizer=lbfgs model.levels=2 trainer.max_steps=12", "points.csv", 7),
    "within_a_member": (*RUNS["series"], 20),
    "within_equations": (f"{TYPED} trainer.max_steps=6", "series.csv", 2),
    "within_an_own_model": (*RUNS["own_model"], 5),
    "within_a_lightning_module": (f"{OWN} model=lit", "table.csv", 5),
    "within_an_adjoint": ("data=cubic data.points=5 gradient=adjoint trainer.max_steps=8", "starts.csv", 3),
}
# Series whose stages are chosen as they train. Each is kept apart, finished and with SIGTERM in this step.
SEARCHED = {
    "searched": (f"{SERIES} model.ensemble=2", 10),
    "adaptive": (f"{SERIES} model.latent=0 solver=dopri5 trainer.max_steps=12", 5),
}
# A sweep that gets SIGTERM in its second job.
SWEEP, SWEEP_STEP = f"-m {POINTS} gradient=direct,adjoint trainer.max_steps=4 hydra.sweep.dir=sweep", 5
# Commands of which only the metrics' keys are kept.
OTHERS = [
    "data=cubic trainer.max_steps=2",
    "data=shapes data.points=8 solver.steps=1 trainer.max_steps=1",
    "data=function data.points=20 solver.steps=2 trainer.max_steps=1",
    "model=polynomial",
    "model=self_similar",
    "model=width3 model.depth=2 trainer.max_steps=3",
    "action=gradcheck data=cubic data.points=4 field.hidden=[2]",
    "experiment=widths data.points=20 trainer.max_steps=2",
]
GATED = """import torch


class Gated(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.both = torch.nn.Linear(2, 4)

    def forward(self, t, y):
        value, gate = self.both(y).chunk(2, -1)
        return value.tanh() * gate.sigmoid()
"""
MODELS = """import pytorch_lightning as pl
import torch


class Net(torch.nn.Sequential):
    def __init__(self, width):
        super().__init__(torch.nn.Linear(4, width), torch.nn.Tanh(), torch.nn.Linear(width, 2))


class Lit(pl.LightningModule):
    def __init__(self, width):
        super().__init__()
        self.net = Net(width)

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, index):
        return torch.nn.functional.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)
"""


def write_inputs() -> None:
    import numpy as np
    import pandas as pd

    rng = np.random.default_rng(0)
    points = pd.DataFrame(rng.uniform(0, 1, (40, 2)).round(3), columns=["x", "y"])
    points[:8].to_csv("points.csv", index=False)
    table = points.assign(alloy=rng.choice(["steel", "brass"], 40))
    table.assign(kind=np.where(table.x > table.y, "worn", "sound")).to_csv("table.csv", index=False)
    u, y = rng.uniform(-1, 1, 10).repeat(8), [0.5]
    for level in u[:-1]:
        y.append(y[-1] + 0.2 * (level - y[-1] - y[-1] ** 3))
    series = pd.DataFrame({"t": 0.2 * np.arange(80), "u": u, "y": y + rng.normal(0, 0.01, 80)})
    series.round(4).to_csv("series.csv", index=False)
    Path("starts.csv").write_text("t,u1,u2\n0,1.5,0.2\n0.5,,\n1,,\n")
    Path("lag.ode").write_text("y' = k * (u - y - c * y^3)\nk ~ 0.5\nc ~ 0.5\n")
    Path("gated.py").write_text(GATED)
    Path("nets.py").write_text(MODELS)
    Path("own/model").mkdir(parents=True)
    for name in ("Net", "Lit"):
        Path(f"own/model/{name.lower()}.yaml").write_text(f"_target_: nets.{name}\nwidth: 3\n")


def relode_command(line: str, status: int = 0) -> None:
    from relode.cli import main

    with contextlib.redirect_stdout(io.StringIO()):
        assert main(line.split()) == status, line


def interrupted(line: str, step: int) -> None:
    """The signal comes from a hook that PyTorch calls before any optimiser's step within a training step."""
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    def count(*_: object) -> None:
        nonlocal step
        if any(frame.function == "optimizer_step" for frame in inspect.stack(0)):
            step -= 1
            if step == -1:
                signal.raise_signal(signal.SIGTERM)

    with register_optimizer_step_pre_hook(count):
        relode_command(line, 128 + signal.SIGTERM)


def interface() -> dict:
    """What the docs show: names, arguments and keys, but not their defaults."""
    import relode

    names = {f"relode:{name}": getattr(relode, name) for name in relode.__all__}
    rows = re.findall(r"^\| (`.*`) \| (.*) \|$", Path("docs/relu.md").read_text().split("| Holds |")[1], re.M)
    for modules, text in [*rows, ("`polynomial`", "`approximate`")]:
        for module in re.findall(r"`([a-z_]+)`", modules):
            with contextlib.suppress(ImportError):
                found = __import__(f"relode.relu.{module}", fromlist=["_"])
                for name in re.findall(r"`(\w+)", text):
                    if getattr(getattr(found, name, None), "__module__", None) == found.__name__:
                        names[f"{found.__name__}:{name}"] = getattr(found, name)
    for name in ("matvec", "rmatvec", "dense", "system", "of_layers"):
        names[f"relode:Sensitivity.{name}"] = getattr(relode.Sensitivity, name)
    for name in ("then", "map", "relu", "sequential"):
        names[f"relode.relu.algebra:Net.{name}"] = getattr(names["relode.relu.algebra:Net"], name)
    signatures = {}
    for name, member in names.items():
        signatures[name] = []
        with contextlib.suppress(ValueError):  # An exception has no signature.
            for x in inspect.signature(member).parameters.values():
                signatures[name].append([x.name, x.kind.name, x.default is not x.empty])
    return {"signatures": signatures, "config": documented_keys()}


def documented_keys() -> dict[str, list[str]]:
    """The keys of each option that the reference names."""
    import yaml

    reference, found = Path("docs/configuration.md").read_text(), {}
    for path in [Path("conf/config.yaml"), *sorted(Path("conf").glob("*/*.yaml"))]:
        content, group = yaml.safe_load(path.read_text()), path.parent.name
        if group != "conf" and "@package _global_" not in path.read_text():
            content = {group: content}
        keys = []
        for key, value in content.items():
            keys += [f"{key}.{name}" for name in value] if isinstance(value, dict) else [key]
        option = path.relative_to("conf").with_suffix("").as_posix()
        found[option] = [key for key in keys if f"`{key}`" in reference]
    return found


def make(target: Path) -> None:
    """Runs in the released commit's own folder, with its source first on the path."""
    found, work = interface(), Path(tempfile.gettempdir()) / "relode-release"
    shutil.rmtree(work, ignore_errors=True)
    (work / "expected").mkdir(parents=True)
    os.chdir(work)
    write_inputs()
    found["metrics"] = {}
    for name, (line, file, *step) in (RUNS | INTERRUPTED).items():
        folder = f"scratch/{name}" if step else f"runs/{name}"
        relode_command(f"{line} hydra.run.dir={folder}")
        relode_command(f"action=predict run={folder} input={file} output=expected/{name}.csv trust=true")
        if step:
            shutil.copy(f"{folder}/metrics.json", f"expected/{name}.json")
            interrupted(f"{line} hydra.run.dir=runs/{name}", *step)
        else:
            found["metrics"][line] = [*json.loads(Path(folder, "metrics.json").read_text())]
    for name, (line, step) in SEARCHED.items():
        relode_command(f"{line} hydra.run.dir={name}/finished")
        relode_command(f"action=predict run={name}/finished input=series.csv output=expected/{name}.csv")
        interrupted(f"{line} hydra.run.dir={name}/interrupted", step)
    interrupted(SWEEP, SWEEP_STEP)
    for number, line in enumerate(OTHERS):
        relode_command(f"{line} hydra.run.dir=scratch/{number}")
        found["metrics"][line] = [*json.loads(Path(f"scratch/{number}/metrics.json").read_text())]
    relode_command("action=report run=runs output=expected/report")
    Path("expected/report/report.html").unlink()
    Path("interface.json").write_text(json.dumps(found, indent=1) + "\n")
    shutil.rmtree(target, ignore_errors=True)
    left_out = ("figures", "tensorboard", ".lock", "scratch", "outputs", "__pycache__", "multirun.yaml")
    shutil.copytree(work, target, ignore=shutil.ignore_patterns(*left_out))
    shutil.rmtree(work)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--within"]:
        make(Path(sys.argv[2]))
    else:
        (commit,) = sys.argv[1:]
        archive = subprocess.run(["git", "archive", commit], cwd=ROOT, check=True, capture_output=True).stdout
        with tempfile.TemporaryDirectory() as source, tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(source, filter="data")
            subprocess.run(
                [sys.executable, Path(__file__).resolve(), "--within", ROOT / "tests" / "released" / commit],
                cwd=source,
                env=os.environ | {"PYTHONPATH": f"{source}/src", "OMP_NUM_THREADS": "1"},
                check=True,
            )
