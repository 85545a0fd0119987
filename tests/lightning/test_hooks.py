"""What a module does in `setup`, in its schedulers and by hand gives the right result."""

import importlib
import json
import math

import pytest
import torch
import yaml

import relode

OWN = "--config-dir=own"
PARTS = [OWN, "data=parts", "solver=rk4"]
LATE, MANUAL = [*PARTS, "model=late"], [*PARTS, "model=manual"]


@pytest.fixture
def staged(mine):
    module = importlib.import_module("staged")
    for kept in (module.LOADED, module.RATES, module.FAULTS):
        kept.clear()
    return module


def read(result, name):
    return yaml.safe_load((result.folder / name).read_text())


@pytest.mark.parametrize("model", [["model=late"], []], ids=["module", "stages"])
@pytest.mark.parametrize(
    "way", ["generated", "generated_alike", "split", "split_after_a_look", "split_in_each_stage"]
)
def test_no_way_to_set_up_data_tests_on_training_samples(run, staged, way, model):
    run(*PARTS, *model, f"+data.way={way}", "trainer.max_steps=1")
    train, test = staged.LOADED["train"], staged.LOADED["test"]
    assert not torch.isin(test, train).any()
    assert way != "generated" or not torch.isin(test / 2, train).any()


def test_a_leak_that_no_seed_avoids_is_refused(refusal):
    assert "training samples into its test set" in refusal(
        *LATE, "+data.way=split_and_generated", "trainer.max_steps=1"
    )


@pytest.mark.parametrize("hook", ["setup", "configure_model"])
def test_late_layers_are_scored_as_trained_and_load(run, staged, hook):
    result = run(*LATE, f"+model.hook={hook}", "optimizer.lr=0.1", "trainer.max_steps=6")
    loaded = relode.load(result.folder, trust=True)
    for key, part in (("loss", "val"), ("test/loss", "test")):
        assert result.metrics[key] == pytest.approx(loaded.loss(staged.LOADED[part]).item())


def test_every_score_is_held_against_the_finer_solver(run):
    metrics = run(OWN, "data=parts", "model=late", "solver=euler", "trainer.max_steps=1").metrics
    assert metrics["refined/test/count"] == metrics["test/count"] == 1 and "count" not in metrics
    assert metrics["refined/agrees"] is False and "test/loss goes from" in metrics["refined/warning"]


@pytest.mark.slow
def test_a_late_batch_norm_is_refused_on_two_ranks(refusal):
    assert "BatchNorm1d would see" in refusal(
        *LATE, "+model.norm=true", "trainer.devices=2", "trainer.max_steps=1"
    )


def test_a_schedule_over_epochs_follows_a_limit_on_the_steps(run, staged):
    run(*PARTS, "model=annealed", "trainer.max_steps=16")
    assert staged.RATES[::4] == pytest.approx([0.05 * (1 + math.cos(math.pi * n / 4)) for n in range(4)])


@pytest.mark.parametrize("cycle", [False, True])
def test_a_modules_schedule_is_stretched_to_a_new_end(run, staged, cycle):
    annealed = [*PARTS, "model=annealed", f"+model.cycle={cycle}"]
    run(*annealed, "trainer.max_epochs=5")
    folder = run(*annealed, "trainer.max_epochs=2").folder
    run(f"resume={folder}", "trust=true", "trainer.max_epochs=5")
    assert staged.RATES[28:] == pytest.approx(staged.RATES[8:20])


def test_an_endless_loader_gets_the_default_steps_and_their_schedule(run, refusal, staged, monkeypatch):
    monkeypatch.setattr("relode.training.plain.optimizers.LEAST_STEPS", 3)
    endless = [OWN, "data=endless", "solver=rk4"]
    result = run(*endless, "model=late", "optimizer.lr=0.1", "trainer.max_time=00:00:01:00")
    assert staged.RATES[:3] == pytest.approx([0.1, 0.075, 0.025]) and "Set trainer.max_steps" in result.out
    assert result.metrics["steps"] == read(result, "resolved.yaml")["trainer"]["max_steps"] == 3
    assert "T_max=-1" in refusal(*endless, "model=annealed", "trainer.max_steps=3")


def test_a_failed_extension_loses_nothing(run, command, staged, weights):
    first = run(*LATE, "trainer.max_epochs=1")
    folder, metrics, trained = first.folder, first.metrics, weights(first.folder)
    extension = [f"resume={folder}", "trust=true", "trainer.max_epochs=4"]
    staged.FAULTS.add(4)
    with pytest.raises(ZeroDivisionError):
        command(*extension)
    assert first.metrics == metrics and read(first, "config.yaml")["trainer"]["max_epochs"] == 1
    staged.FAULTS.symmetric_difference_update({4, 10})
    with pytest.raises(ZeroDivisionError):
        command(*extension)
    copy = folder / "before_resuming"
    assert str(copy) in first.metrics["error"] and torch.equal(weights(copy), trained)
    assert json.loads((copy / "metrics.json").read_text()) == metrics
    staged.FAULTS.clear()
    assert run(*extension).metrics["steps"] == 16 and not copy.exists()


def test_a_plain_backward_is_monitored_and_reported(run, weights):
    adjoint = [*MANUAL, "gradient=adjoint", "trainer.max_steps=6"]
    watched = run(*adjoint, "gradient.monitor=1")
    assert torch.equal(weights(watched.folder), weights(run(*adjoint).folder))
    curves = json.loads((watched.folder / "curves.json").read_text())
    assert curves["train/loss"]["steps"] == [1, 3, 5]
    last = curves["step/gradient_error"]["values"][-1]
    columns = "columns=[step/gradient_error,refined/agrees]"
    report = run("action=report", f"run={watched.folder}", columns, "output=table.tex")
    assert 0 < last < 1 and report.out.split("\n")[3].split()[-2:] == [f"{last:.4g}", "true"]


def test_the_modes_are_compared_on_the_loss_that_passes_through_a_solve(run):
    metrics = run(*MANUAL, "action=gradcheck").metrics
    assert metrics["gradcheck/passed"] and metrics["modes/adjoint/backward_evaluations"] > 0


def test_an_epoch_that_was_cut_short_is_not_ended_twice(run, weights):
    folder = run(*MANUAL, "trainer.max_steps=10").folder
    ended = weights(folder)
    run(f"resume={folder}", "trust=true")
    assert torch.equal(weights(folder), ended)
    run(f"resume={folder}", "trust=true", "trainer.max_steps=24")
    assert torch.equal(weights(folder), weights(run(*MANUAL, "trainer.max_steps=24").folder))


def test_a_precision_that_cannot_work_names_the_one_that_does(refusal):
    assert "write bf16-mixed" in refusal(*LATE, "trainer.precision=16-mixed")
    assert "trainer.precision=32" in refusal(*PARTS, "model=single", "trainer.max_steps=1")
