"""A user's model, data module, optimiser and scheduler."""

import logging
import signal

import pandas as pd
import pytest
import torch

import relode

OWN = ["--config-dir=own", "model=mine", "data=mine"]


def test_own_classes_learn_and_the_model_loads_as_it_is(run, seen, mine):
    result = run(*OWN, "callbacks=spy", "optimizer.lr=0.05", "trainer.max_epochs=15")
    assert result.metrics["steps"] == 90
    assert result.metrics["test/accuracy"] > 0.85 > result.metrics["constant/test/accuracy"]
    with pytest.raises(relode.InputError, match=r"would run the code 'mine\.Net'"):
        relode.load(result.folder)
    model = relode.load(result.folder, trust=True)
    assert type(model) is mine.Net and not model.training
    inputs, labels = (
        torch.cat(x) for x in zip(*(entry["batch"] for entry in seen("test batch")), strict=True)
    )
    assert (model(inputs.double()).argmax(1) == labels).double().mean() == result.metrics["test/accuracy"]
    trained = {tuple(row) for entry in seen("batch") for row in entry["batch"][0].tolist()}
    assert len(trained) == 96 and not trained & {*map(tuple, inputs.tolist())}


def test_one_value_for_each_sample_is_not_broadcast(run, seen):
    metrics = run(
        *OWN,
        "callbacks=spy",
        "model.outputs=1",
        "+data.values=true",
        "optimizer.lr=0.05",
        "trainer.max_epochs=20",
    ).metrics
    errors = torch.cat([entry["outputs"][:, 0] - entry["batch"][1] for entry in seen("test batch")])
    assert metrics["test/mse"] == pytest.approx(errors.square().mean().item())
    assert metrics["test/rmse"] < metrics["constant/test/rmse"] / 2


def test_the_optimiser_and_its_scheduler_step_as_they_do_in_pytorch(run, seen):
    run(
        "--config-dir=own",
        "optimizer=adamw",
        "callbacks=spy",
        "data.points=32",
        "solver.steps=2",
        "trainer.max_epochs=5",
    )
    assert [entry["lr"] for entry in seen("batch")] == pytest.approx([0.03, 0.015, 0.015, 0.0075, 0.0075])


@pytest.mark.parametrize(
    "more",
    [
        ["optimizer=adamw"],
        [
            "+optimizer.scheduler={_target_:torch.optim.lr_scheduler.ReduceLROnPlateau,patience:0,threshold:0.5}"
        ],
    ],
)
def test_a_run_resumes_at_the_start_of_an_epoch_to_the_same_bits(check_resuming, more):
    arguments = [*OWN, *more, "+model.dropout=0.2", "trainer.max_epochs=5"]
    check_resuming(arguments, {2: signal.SIGINT, 11: signal.SIGTERM, 20: signal.SIGINT})


def test_a_sweep_over_own_keys_is_reported(run):
    sweep = run("-m", *OWN, "optimizer=adamw", "optimizer.lr=0,0.03", "trainer.max_epochs=4")
    assert "Run 1 is the best, with the highest val/accuracy" in sweep.out
    run("action=report", f"run={sweep.folder}", "output=summary.csv")
    assert [*pd.read_csv("summary.csv")["optimizer.lr"]] == [0, 0.03]


def test_an_own_model_takes_a_table_in_its_own_units(run, table):
    activation = "+model.activation._target_=torch.nn.Tanh"
    result = run(
        "--config-dir=own", "model=mine", "model.outputs=1", activation, *table, "trainer.max_steps=20"
    )
    run("action=predict", f"run={result.folder}", "input=table.csv", "output=out.csv", "trust=true")
    rows = pd.read_csv(result.folder / "split.csv").part == "test"
    errors = (pd.read_csv("out.csv").z - pd.read_csv("table.csv").z)[rows]
    assert (errors**2).mean() == pytest.approx(result.metrics["test/mse"])
    assert isinstance(relode.load(result.folder, trust=True).network.layers[3], torch.nn.Tanh)


def test_a_resnet_on_own_data_needs_no_trust(run):
    result = run(
        "--config-dir=own", "data=mine", "+data.stream=true", "trainer.max_epochs=2", "trainer.precision=32"
    )
    assert result.metrics["steps"] == 12
    assert relode.load(result.folder)(torch.zeros(3, 2)).dtype == torch.float32


def test_a_data_module_may_have_training_batches_alone(run):
    metrics = run(*OWN, "+data.parts=train", "trainer.max_steps=2").metrics
    assert "train/accuracy" in metrics and not [key for key in metrics if key.startswith(("val/", "test/"))]


def test_a_plain_module_that_asks_gets_the_integrator(run):
    flowing = ["--config-dir=own", "+model._target_=mine.Flowing", "data.points=32", "trainer.max_steps=3"]
    result = run(*flowing, "solver=rk4", "solver.steps=2", "gradient=adjoint")
    metrics = result.metrics
    # One more solve looks at the final weights.
    assert (metrics["evaluations/forward"], metrics["evaluations/backward"], metrics["backend"]) == (
        32,
        24,
        "fused",
    )
    assert metrics["refined/test/accuracy"] == pytest.approx(metrics["test/accuracy"], abs=0.01)
    assert relode.load(result.folder, trust=True).network.integrator.solver == relode.FixedStep("rk4", 2)
    run("action=export", f"run={result.folder}", "output=net.pt2", "trust=true")


def test_what_a_callback_logs_is_a_metric_that_ranks(run):
    arguments = ["data.points=32", "solver.steps=2", "+callbacks.own._target_=mine.Counting"]
    sweep = run("-m", *arguments, "trainer.max_steps=1,3,2", "metric=val/mine", "metric_mode=max")
    assert "Run 1 is the best, with the highest val/mine: 13" in sweep.out
    assert run(*arguments, "trainer.max_steps=1").metrics["test/told"] == 2.5


@pytest.mark.parametrize("model", ["model=mine", "+model._target_=mine.Centred"])
def test_a_model_that_mixes_samples_is_refused_on_several_ranks(refusal, model):
    assert "BatchNorm" in refusal("--config-dir=own", model, "trainer.devices=2")


def test_lightning_prints_no_banner(run, caplog):
    logging.getLogger("pytorch_lightning.utilities.rank_zero").setLevel(logging.INFO)
    result = run(*OWN, "trainer.max_steps=1")
    assert "barebones" not in result.out + result.err + caplog.text


def test_the_gradient_test_takes_own_classes(run):
    assert run(*OWN, "action=gradcheck", "+model.activation._target_=torch.nn.Tanh").metrics[
        "gradcheck/passed"
    ]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("model=mine model.outputs=3", "to (2, 3), but the data need (2, 2)"),
        ("model=mine data=mine model.outputs=1", "a logit for each class"),
        ("model=mine +model.wdith=3", "unexpected keyword argument 'wdith'"),
        ("model=mine model._target_=mine.Nett", "Cannot find the model mine.Nett"),
        ("model=mine solver=rk4", "solver=rk4 does not apply to a model of your own"),
        ("model=mine data=cubic", "does not apply to a model of your own"),
        ("data=mine data._target_=mine.Unlabelled", "must be two tensors"),
        ("data=mine data._target_=mine.Net", "must be a LightningDataModule"),
        ("data=mine field=conv", "The data are rows"),
        ("optimizer=adamw optimizer.lr=-1", "Invalid learning rate"),
    ],
)
def test_a_mistake_in_own_classes_is_explained(refusal, arguments, cause):
    assert cause in refusal("--config-dir=own", *arguments.split())
