import importlib
from pathlib import Path

import pytest

MODULES = ("Ode", "Scheduled", "Adversaries", "Line", "Generated", "Regressor", "Summarising")
OWN = {
    "model/mine.yaml": "_target_: mine.Net\noutputs: 2\n",
    "data/mine.yaml": "_target_: mine.Data\n",
    "optimizer/adamw.yaml": "_target_: torch.optim.AdamW\nlr: 0.03\n"
    "scheduler:\n  _target_: torch.optim.lr_scheduler.StepLR\n  step_size: 2\n  gamma: 0.5\n",
    **{f"model/{name.lower()}.yaml": f"_target_: modules.{name}\n" for name in MODULES},
    **{
        f"model/{name.lower()}.yaml": f"_target_: staged.{name}\n"
        for name in ("Late", "Annealed", "Manual", "Single")
    },
    **{f"data/{name.lower()}.yaml": f"_target_: staged.{name}\n" for name in ("Parts", "Endless")},
    "data/decays.yaml": "_target_: modules.Decays\n",
    "logger/notebook.yaml": "_target_: mine.Notebook\n",
    "callbacks/spy.yaml": "_target_: mine.Spy\n",
}


@pytest.fixture(autouse=True)
def mine(command, monkeypatch, tmp_path, undrawn):
    """The user's module, with their configs in own/."""
    monkeypatch.syspath_prepend(Path(__file__).parent)
    for name, text in OWN.items():
        (tmp_path / "own" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "own" / name).write_text(text)
    return importlib.import_module("mine")


@pytest.fixture
def modules(mine):
    return importlib.import_module("modules")


@pytest.fixture
def seen(mine):
    """What the latest Spy noted at a hook."""
    return lambda hook: [entry for entry in mine.SEEN if entry["hook"] == hook]
