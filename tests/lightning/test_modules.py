"""A LightningModule runs as it is."""

import json
import signal

import pandas as pd
import pytest
import pytorch_lightning as pl
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import relode
from relode.models.checkpoints import default_dtype
from relode.training.plain import saving

OWN = "--config-dir=own"
ODE = [OWN, "model=ode", "data=decays"]
RK4 = [*ODE, "solver=rk4"]
KEEP = "+callbacks.keep._target_=pytorch_lightning.callbacks.ModelCheckpoint"


@pytest.fixture
def signals(modules):
    return modules.SIGNALS


def test_it_ends_where_lightning_alone_does(run, modules):
    result = run(OWN, "model=line", "+model.batch_size=5", "trainer.max_epochs=4")
    with default_dtype(torch.float64):
        trainer = pl.Trainer(max_epochs=4, precision="64-true", barebones=True, accelerator="cpu")
        trainer.fit(alone := modules.Line(batch_size=5))
    loaded = relode.load(result.folder, trust=True)
    assert type(loaded) is modules.Line and loaded.weight == alone.weight != 0
    assert modules.Line.load_from_checkpoint(result.folder / "model.ckpt").weight.item() == pytest.approx(
        alone.weight.item()
    )
    assert (result.metrics["steps"], result.metrics["optimizer"], result.metrics["test/mean"]) == (
        12,
        "SGD",
        2,
    )
    with pytest.raises(relode.InputError, match="would run the code"):
        relode.load(result.folder)


def test_by_default_it_takes_two_thousand_steps(run, monkeypatch):
    monkeypatch.setattr("relode.training.plain.optimizers.LEAST_STEPS", 50)
    assert run(OWN, "model=line", "+model.batch_size=6").metrics["steps"] == 50
    assert run(OWN, "model=line", "+model.batch_size=2").metrics["steps"] == 60


def test_the_integrator_is_the_runs_and_only_training_is_counted(run):
    result = run(*RK4, "solver.steps=3", "gradient=adjoint", "trainer.max_epochs=2", KEEP)
    metrics = result.metrics
    assert [metrics[key] for key in ("evaluations/forward", "evaluations/backward", "backend")] == [
        192,
        192,
        "fused",
    ]
    assert metrics["refined/test/fit"] == pytest.approx(metrics["test/fit"], rel=1e-3)
    assert metrics["refined/test/fit"] != metrics["test/fit"] and metrics["refined/agrees"]
    assert (metrics["steps"], metrics["logged/steps"]) == (8, 7)
    for path in (result.folder, *result.folder.glob("checkpoints/*.ckpt")):
        assert relode.load(path, trust=True).integrator.solver == relode.FixedStep("rk4", 3)
    assert run(*RK4, "backend=torch", "trainer.max_steps=1").metrics["backend"] == "torch"


def test_a_model_that_leans_on_its_coarse_steps_is_found_out(run):
    metrics = run(*ODE, "solver=euler", "+data.rate=2", "optimizer.lr=0.1", "trainer.max_epochs=40").metrics
    assert metrics["refined/agrees"] is False and "test/fit goes from" in metrics["refined/warning"]


def test_the_final_weights_are_validated_even_within_an_epoch(run):
    assert "val/fit" in run(*RK4, "trainer.max_steps=2").metrics


def test_the_group_supplies_an_optimiser_with_its_schedule(run, seen):
    run(*RK4, "callbacks=spy", "optimizer=sgd", "optimizer.lr=0.1", "trainer.max_steps=3")
    assert [entry["lr"] for entry in seen("batch")] == pytest.approx([0.1, 0.075, 0.025])
    for optimizer in ("lbfgs", "adamw"):
        assert run(*RK4, f"optimizer={optimizer}", "trainer.max_steps=2").metrics["steps"] == 2


@pytest.mark.parametrize("patience", [0, 60], ids=["within epochs", "between epochs"])
@pytest.mark.parametrize(
    "model",
    [["model=scheduled", "data=decays"], ["model=ode", "data=decays", "solver=rk4"], ["model=adversaries"]],
)
def test_it_resumes_to_the_same_bits(check_resuming, monkeypatch, model, patience):
    monkeypatch.setattr(saving, "SECONDS_FOR_THE_EPOCH", patience)
    check_resuming(
        [OWN, *model, "trainer.max_epochs=5"], {0: signal.SIGINT, 6: signal.SIGTERM, 14: signal.SIGINT}
    )


def test_a_finished_run_trains_on_as_if_it_had_not_stopped(run, refusal, weights):
    scheduled = [OWN, "model=scheduled", "data=decays", "solver=rk4"]
    folder = run(*scheduled, "trainer.max_steps=6").folder
    assert "trust=true" in refusal(f"resume={folder}")
    first = run(f"resume={folder}", "trust=true")
    assert "had ended already" in first.out and first.metrics["steps"] == 6 and "train/error" in first.metrics
    assert "taken 6 steps" in refusal(f"resume={folder}", "trust=true", "trainer.max_steps=5")
    run(f"resume={folder}", "trust=true", "trainer.max_steps=11")
    assert torch.equal(weights(folder), weights(run(*scheduled, "trainer.max_steps=11").folder))
    assert json.loads((folder / "curves.json").read_text())["train/error"]["steps"] == list(range(11))
    logged = EventAccumulator(str(folder / "tensorboard")).Reload().Scalars("train/error")
    assert [event.step for event in logged] == list(range(11))


def test_early_stopping_is_final(run):
    stop = "+callbacks.stop={_target_:pytorch_lightning.callbacks.EarlyStopping,monitor:val/fit,patience:1,min_delta:9}"
    result = run(*RK4, stop)
    assert "ended by EarlyStopping on val/fit, after 8 steps" in result.out
    assert run(f"resume={result.folder}", "trust=true").metrics["steps"] == 8


def test_other_data_are_not_resumed_on(run, refusal, modules, monkeypatch):
    folder = run(*RK4, "trainer.max_steps=2").folder
    monkeypatch.setattr(modules.Decays.__init__, "__defaults__", (2.0,))
    assert "The data have changed" in refusal(f"resume={folder}", "trust=true", "trainer.max_steps=4")


def test_a_nan_fails_the_run_and_the_last_good_model_is_kept(command):
    result = command(*RK4, "+model.flaw=overflow", "trainer.max_epochs=5")
    assert (result.code, result.metrics["status"]) == (1, "failed") and "diverged at step 9" in result.err
    assert relode.load(result.folder, trust=True).layer.weight.isfinite().all()


def test_loaders_that_generate_data_give_the_test_other_data(run):
    assert run(OWN, "model=generated", "trainer.max_steps=1").metrics["test/seen"] == 0


def test_a_table_comes_in_its_own_units_with_rows_to_validate_on(run, table):
    result = run(OWN, "model=regressor", *table, "trainer.max_steps=3")
    rows = pd.read_csv("table.csv")[pd.read_csv(result.folder / "split.csv").part == "val"]
    predicted = relode.load(result.folder, trust=True)(torch.tensor(rows[["x", "y"]].values))[:, 0]
    assert len(rows) == 12
    assert result.metrics["val/loss"] == pytest.approx(((predicted.detach().numpy() - rows.z) ** 2).mean())


def test_a_search_goes_by_a_logged_key(run):
    search = ["-m", "hydra/sweeper=optuna", "hydra/sweeper/sampler=grid", "metric=val/fit", "metric_mode=max"]
    result = run(OWN, *search, *RK4[1:], "optimizer.lr=0.00001,0.03", "trainer.max_epochs=3")
    assert "lr: 0.03" in (result.folder / "optimization_results.yaml").read_text()
    assert "highest val/fit" in run("action=report", f"run={result.folder}", "output=s.csv").out


def test_the_monitor_leaves_training_as_it_is(run, weights):
    adjoint = [*ODE, "solver=euler", "gradient=adjoint", "trainer.max_steps=5"]
    plain, watched = run(*adjoint), run(*adjoint, "gradient.monitor=2")
    assert torch.equal(weights(plain.folder), weights(watched.folder))
    assert plain.metrics["evaluations/backward"] == watched.metrics["evaluations/backward"]
    errors = EventAccumulator(str(watched.folder / "tensorboard")).Reload().Scalars("step/gradient_error")
    assert [event.step for event in errors] == [1, 3, 5] and all(0.01 < event.value < 10 for event in errors)


@pytest.mark.parametrize(
    ("arguments", "verdict"),
    [
        (ODE, "Passed"),
        ([*ODE, "solver=dopri5", "solver.rtol=1e-2", "solver.atol=1e-2", "trainer.precision=32"], "Passed"),
        ([OWN, "model=adversaries"], "Passed"),
        ([*ODE, "solver=euler", "gradient=adjoint"], "these are too coarse. Either raise solver.steps"),
        ([*RK4, "+model.flaw=detach", "gradient=adjoint"], "of the loss, in encoder."),
    ],
)
def test_the_gradient_test_gives_the_right_diagnosis(run, arguments, verdict):
    assert verdict in run(*arguments, "action=gradcheck").metrics["gradcheck/verdict"]


def test_the_gradient_test_takes_a_saved_run(run):
    result = run(*RK4, "optimizer.lr=0.1", "trainer.max_epochs=5")
    before = run(*RK4, "action=gradcheck").metrics
    after = run("action=gradcheck", f"run={result.folder}", "trust=true", "gradient=checkpoint").metrics
    assert after["gradcheck/passed"] and after["gradcheck/loss"] < before["gradcheck/loss"] / 2


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("model=line optimizer=adam", "configure_optimizers of its own"),
        ("model=line optimizer.lr=0.1", "configure_optimizers of its own"),
        ("model=line gradient=adjoint", "takes no integrator"),
        ("model=ode optimizer=gauss_newton solver=rk4", "needs residuals"),
        ("model=line trainer.num_nodes=2", "needs the variable MASTER_ADDR"),
        ("model=mine trainer.num_nodes=2", "is for a LightningModule"),
        ("model=adversaries trainer.gradient_clip_val=1", "Lightning refuses"),
    ],
)
def test_a_setting_that_would_be_ignored_is_refused(refusal, arguments, cause):
    assert cause in refusal(OWN, *arguments.split())


def test_a_module_adds_to_its_run_and_is_predicted_and_exported(run, refusal, tmp_path):
    arguments = ["--config-dir", "own", "model=summarising", "trainer.max_steps=2"]
    result = run(*arguments)
    assert (result.metrics["val/weight"], result.metrics["twice"]) == (7, 14)
    assert (result.folder / "tables/listed.csv").read_text() == "x\n0\n1\n" and (
        result.folder / "figures/drawn.png"
    ).exists()
    (tmp_path / "new.csv").write_text("a,b\n1,2\n3,4\n")
    run("action=predict", f"run={result.folder}", "trust=true", "input=new.csv", "output=out.csv")
    assert (tmp_path / "out.csv").read_text() == "a,b,value\n1.0,2.0,13.0\n3.0,4.0,25.0\n"
    run("action=export", f"run={result.folder}", "trust=true", "output=out.pt2")
    assert torch.export.load("out.pt2").module()(torch.ones(5, 2).double()).tolist() == [6] * 5
    assert "already" in refusal(*arguments, "+model.extra.steps=1")
    assert "gives a list" in refusal(*arguments, "+model.extra.odd=[1]")
