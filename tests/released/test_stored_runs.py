"""Run folders that a released commit wrote open whole. `scripts/make_released_runs.py` made them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import yaml

import relode

pytestmark = pytest.mark.usefixtures("undrawn")

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/interface.json"))
FORMAT_1, FORMAT_2 = (Path(__file__).parent / commit for commit in ("7b0c79d", "13b5aaa"))
INPUTS = {"table": "table.csv", "series": "series.csv", "cubic": "starts.csv"}


def stored(is_finished):
    return [
        pytest.param(folder.parents[1], folder.name, id=f"{folder.parents[1].name}-{folder.name}")
        for folder in sorted(Path(__file__).parent.glob("*/runs/*"))
        if (folder / "model.ckpt").exists() == is_finished
    ]


def of(*releases):
    return pytest.mark.parametrize("release", releases, ids=lambda path: path.name)


@pytest.fixture(autouse=True)
def copied(release, tmp_path, command):
    shutil.copytree(release, tmp_path, dirs_exist_ok=True)


def moved(folder):
    """The overrides that tell a run where its files are now."""
    config = yaml.safe_load(Path(folder, "config.yaml").read_text())
    paths = {
        "data.path": config["data"].get("path", [None])[0],
        "field.path": config.get("field", {}).get("path"),
    }
    return [f"{key}={Path(path).name}" for key, path in paths.items() if path]


def check_predictions(run, name, tolerance):
    kind = yaml.safe_load(Path(f"runs/{name}/config.yaml").read_text())["data"]["kind"]
    source = INPUTS.get(kind, "points.csv")
    run("action=predict", f"run=runs/{name}", f"input={source}", "output=now.csv", "trust=true")
    expected = pd.read_csv(f"expected/{name}.csv")
    found = pd.read_csv("now.csv")[expected.columns]
    pd.testing.assert_frame_equal(found, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(("release", "name"), stored(is_finished=True))
def test_a_finished_run_predicts_the_same_numbers(run, name):
    check_predictions(run, name, 1e-8)


@pytest.mark.parametrize(("release", "name"), stored(is_finished=False))
def test_an_interrupted_run_ends_where_the_release_would_have(run, name):
    """A series begins again, and so only ends about as well."""
    result = run(f"resume=runs/{name}", *moved(f"runs/{name}"), "trust=true")
    metrics, expected = result.metrics, json.loads(Path(f"expected/{name}.json").read_text())
    if name == "within_a_member":
        assert metrics["status"] == "finished" and "began again" in " ".join(result.out.split())
        assert metrics["train/loss"] < 1.5 * expected["train/loss"]
        return
    for key in ("status", "steps", "optimizer"):
        assert metrics[key] == expected[key]
    assert metrics["train/loss"] == pytest.approx(expected["train/loss"], rel=1e-5)
    check_predictions(run, name, 1e-5)


@of(FORMAT_2)
def test_an_interrupted_sweep_goes_on_as_it_began(run):
    overrides = yaml.safe_load(Path("sweep/sweep.yaml").read_text())["overrides"]
    out = run("-m", *overrides, "hydra.sweep.dir=sweep").out
    assert "finished earlier" in out and "2 runs: 2 finished" in out


OUTDATED = pytest.mark.parametrize(
    ("release", "name"), [(FORMAT_1, "searched"), (FORMAT_2, "searched"), (FORMAT_2, "adaptive")]
)


@OUTDATED
def test_a_finished_series_whose_stages_have_changed_stays_as_it_is(run, name):
    before = Path(f"{name}/finished/model.ckpt").read_bytes()
    result = run(f"resume={name}/finished", "data.path=series.csv")
    assert result.metrics["status"] == "finished" and "stays as it is" in " ".join(result.out.split())
    assert Path(f"{name}/finished/model.ckpt").read_bytes() == before
    run("action=predict", f"run={name}/finished", "input=series.csv", "output=now.csv")
    expected = pd.read_csv(f"expected/{name}.csv")
    pd.testing.assert_frame_equal(pd.read_csv("now.csv")[expected.columns], expected, rtol=1e-8, atol=1e-8)


@OUTDATED
def test_an_interrupted_series_whose_stages_have_changed_begins_again_and_says_so(run, name):
    released = json.loads(Path(f"{name}/finished/metrics.json").read_text())
    result = run(f"resume={name}/interrupted", "data.path=series.csv")
    assert result.metrics["status"] == "finished" and "began again" in " ".join(result.out.split())
    assert result.metrics["data/hash"] == released["data/hash"]
    assert result.metrics["test/rmse"] < 1.5 * released["test/rmse"]


@of(FORMAT_2)
def test_finished_equations_stay_as_they_are(run):
    before = Path("runs/equations/model.ckpt").read_bytes()
    assert "stays as it is" in " ".join(run("resume=runs/equations", *moved("runs/equations")).out.split())
    assert Path("runs/equations/model.ckpt").read_bytes() == before


@of(*RELEASES)
def test_a_finished_run_trains_on(run):
    metrics = run("resume=runs/own_field", "trainer.max_steps=11", "trust=true").metrics
    assert (metrics["status"], metrics["steps"]) == ("finished", 11)


@of(*RELEASES)
@pytest.mark.parametrize(("name", "columns"), [("relu", ["x"]), ("own_field", ["x", "y"])])
def test_a_run_loads_and_exports(run, name, columns):
    inputs, expected = (
        torch.tensor(pd.read_csv("points.csv")[columns].values),
        pd.read_csv(f"expected/{name}.csv"),
    )
    run("action=export", f"run=runs/{name}", "output=net.pt2", "trust=true")
    for model in (relode.load(f"runs/{name}", trust=True), torch.export.load("net.pt2").module()):
        outputs = model(inputs).detach()
        found = outputs if name == "relu" else outputs.softmax(1)
        np.testing.assert_allclose(found, expected.iloc[:, 1:], rtol=1e-9)


@of(*RELEASES)
def test_the_runs_are_reported_as_before(run):
    run("action=report", "run=runs", "output=report")
    for name in ("summary.csv", "runs.csv"):
        expected = pd.read_csv(f"expected/report/{name}")
        pd.testing.assert_frame_equal(pd.read_csv(f"report/{name}")[expected.columns], expected)
