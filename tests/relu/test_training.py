"""model=width3 from the command."""

import csv
import signal

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import relode
from relode.cli.config.reading import read_settings
from relode.cli.tasks import make_task
from relode.models.checkpoints import read_model
from relode.optim.least_squares.gauss_newton import GaussNewton

X = torch.linspace(0, 1, 20_001, dtype=torch.float64)[:, None]


def misses(folder, function, x=X):
    return (relode.load(folder)(x) - function(x)).detach()


@pytest.mark.renders
def test_training_beats_the_hand_set_square_and_logs_what_is_alive(run):
    result = run("model=width3", "model.depth=4")
    assert misses(result.folder, torch.square).square().mean().sqrt() <= 0.45 * (16.0**-4 / 30) ** 0.5
    assert result.metrics["hand_set/max_error"] == pytest.approx(4.0**-5)
    events = EventAccumulator(str(result.folder / "tensorboard")).Reload()
    assert [events.Scalars(f"net/{name}")[0].value for name in ("pieces", "dead_units")] == [16, 0]
    assert {path.stem for path in (result.folder / "figures").iterdir()} == {"curve", "activations"}


def test_the_largest_error_is_halved_in_the_functions_own_units(run, undrawn):
    result = run("model=width3", "model.depth=4", "model.loss=max", "data.interval=[-1,2]", "model.init=tent")
    largest = misses(result.folder, torch.square, 3 * X - 1).abs().max().item()
    assert largest <= 0.55 * 9 * 4.0**-5
    assert largest <= result.metrics["test/max_error"] < 1.01 * largest


def test_a_start_that_training_cannot_beat_is_kept_and_named(run, undrawn):
    result = run("model=width3", "model.loss=max", "seed=4")
    assert misses(result.folder, torch.square).abs().max().item() <= 0.501 * 4.0**-6
    assert "No trained net" in result.out


def test_the_cube_is_learnt_with_no_dead_unit(run, undrawn):
    result = run("model=width3", "data.function=cube")
    mse = misses(result.folder, lambda x: x**3).square().mean().item()
    assert result.metrics["test/mse"] == pytest.approx(mse, rel=0.01, abs=0)
    assert mse <= 2e-7
    assert result.metrics["net/dead_units"] == 0


@pytest.mark.parametrize("optimizer", ["adam", "sgd", "lbfgs"])
def test_every_optimiser_improves_on_the_hand_set_net(run, undrawn, optimizer):
    choices = ("model.init=constructed", f"optimizer={optimizer}", "trainer.max_steps=60")
    metrics = run("model=width3", "model.depth=3", *choices).metrics
    assert metrics["test/rmse"] < 0.6 * metrics["hand_set/rmse"]


def test_a_collapsed_net_is_said_to_be_one(run, undrawn):
    result = run("model=width3", "model.init=random", "model.depth=16", "trainer.max_steps=5")
    assert relode.load(result.folder)(X).std() < 1e-12
    assert "collapsed" in result.out


def test_divergence_is_an_error_that_keeps_a_usable_net(command):
    result = command("model=width3", "model.init=constructed", "optimizer=sgd", "optimizer.lr=1e6")
    assert (result.code, result.metrics["status"]) == (1, "failed")
    assert misses(result.folder, torch.square).abs().max() < 1e-3


def test_a_run_interrupted_while_reweighting_resumes_to_the_same_net(command, run, undrawn, monkeypatch):
    choices = (
        "model=width3",
        "model.depth=2",
        "data.function=cube",
        "model.loss=max",
        "trainer.max_steps=45",
    )
    whole, step, calls = run(*choices), GaussNewton.step, iter(range(1000))

    def interrupted(*arguments, **options):
        if next(calls) == 22:
            signal.raise_signal(signal.SIGINT)
        return step(*arguments, **options)

    monkeypatch.setattr(GaussNewton, "step", interrupted)
    first = command(*choices)
    assert first.metrics["status"] == "interrupted"
    resumed = run(f"resume={first.folder}")
    assert next(calls) == 45
    assert torch.equal(relode.load(resumed.folder)(X), relode.load(whole.folder)(X))


def test_a_restored_task_has_the_loss_of_the_saved_net(run, undrawn):
    result = run(
        "model=width3", "model.depth=3", "data.function=exp", "data.interval=[1,3]", "trainer.max_steps=9"
    )
    model, config = read_model(result.folder, trust=False)
    task = make_task(read_settings(config))
    task.restore(model)
    in_own_units = task.objective().loss().item() * (np.exp(3) - np.exp(1)) ** 2
    assert in_own_units == pytest.approx(result.metrics["test/mse"], rel=0.02)


def test_the_study_trains_each_net_as_a_run_of_its_own_would(run):
    choices = ("model.depth=2", "data.points=64", "data.function=cube")
    folder = run("experiment=trained_by_start", *choices).folder
    rows = list(csv.DictReader((folder / "trained_by_start.csv").read_text().splitlines()))
    assert [row["start"] for row in rows] == [
        "hand-set",
        *["random"] * 3,
        *["constructed"] * 3,
        *["tent"] * 3,
    ]
    alone = run("model=width3", *choices, "model.init=tent", "seed=2").metrics
    assert float(rows[-1]["rmse"]) == pytest.approx(alone["test/rmse"], rel=1e-9)
    assert (folder / "figures" / "trained_by_start.png").exists()
