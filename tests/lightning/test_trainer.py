"""The Trainer's arguments, and what callbacks and loggers see."""

import inspect
import signal

import pandas as pd
import pytest
import pytorch_lightning as pl
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import relode
from relode.training.options import FIXED, TrainerOptions

POINTS = ["data.points=64", "solver.steps=2"]
BATCHES = [*POINTS, "data.batch_size=16"]
SPY = "+callbacks.spy._target_=mine.Spy"


def callback(kind, **arguments):
    keys = {"_target_": f"pytorch_lightning.callbacks.{kind}"} | arguments
    return [f"+callbacks.{kind}.{key}={value}" for key, value in keys.items()]


def test_every_argument_of_the_trainer_is_taken_or_has_a_reason(refusal, run):
    assert {*inspect.signature(pl.Trainer).parameters} == {*TrainerOptions.model_fields, *FIXED}
    for name, (_, reason) in FIXED.items():
        assert reason in refusal(f"{'++' * (name > 'm')}trainer.{name}=3")
    run(*POINTS, "trainer.max_steps=1", "++trainer.num_nodes=1", "+trainer.inference_mode=false")


@pytest.mark.parametrize("optimizer", ["adam", "lbfgs", "gauss_newton"])
def test_the_global_step_counts_the_optimisers_steps_through_all_stages(run, seen, optimizer):
    metrics = run(*POINTS, SPY, f"optimizer={optimizer}", "model.levels=2", "trainer.max_steps=6").metrics
    assert [(entry["step"], entry["epoch"]) for entry in seen("batch")] == [(n + 1, n) for n in range(6)]
    assert all({"train/loss", "val/loss", "val/accuracy"} <= entry.keys() for entry in seen("val"))
    assert seen("val")[-1]["val/accuracy"] == metrics["val/accuracy"]
    for key in ("train/loss", "test/accuracy", "refined/test/accuracy"):
        assert seen("test")[0][key] == metrics[key]


def test_callbacks_change_nothing_and_see_the_scores_of_a_series(run, seen, series, weights):
    arguments = [*series, "model.latent=0", "trainer.max_steps=8"]
    watched, alone = run(*arguments, SPY), run(*arguments)
    assert torch.equal(weights(watched.folder), weights(alone.folder))
    assert len(seen("batch")) == 8
    assert [seen("test")[0][key] for key in ("val/rmse", "test/rmse")] == [
        alone.metrics["val/rmse"],
        alone.metrics["test/rmse"],
    ]


def test_early_stopping_ends_a_run_that_is_scored_and_saved(run):
    stop = callback("EarlyStopping", monitor="val/loss", min_delta=100, patience=2)
    result = run(*BATCHES, *stop, "trainer.max_steps=400")
    assert (result.metrics["status"], result.metrics["steps"]) == ("finished", 12)
    assert "EarlyStopping on val/loss ended training after 12 steps" in result.out
    assert relode.load(result.folder)(torch.zeros(1, 2)).shape == (1, 2)
    assert run(*BATCHES, *stop, "trainer.min_epochs=5").metrics["steps"] == 20


def test_early_stopping_watches_each_fold_afresh_and_leaves_the_final_fit_alone(run, table):
    stop = callback("EarlyStopping", monitor="val/loss", min_delta=100, patience=1)
    result = run(*table, *stop, "model.decay=1e-3", "optimizer=adam", "trainer.max_epochs=9")
    assert result.metrics["steps"] == 4 * 2 + 9
    assert "watched only the folds" in result.out


def test_any_other_stop_ends_all_stages_and_the_run_resumes_from_there(run, weights):
    arguments = [*POINTS, "optimizer=lbfgs", "model.levels=2", "trainer.max_steps=10"]
    stopped = run(*arguments, SPY, "+callbacks.spy.stop_at=3")
    assert (stopped.metrics["status"], stopped.metrics["steps"]) == ("finished", 3)
    assert "cut short by a callback, after 3 steps" in stopped.out
    resumed = run(f"resume={stopped.folder}", "trust=true")
    assert torch.equal(weights(resumed.folder), weights(run(*arguments).folder))


def test_a_model_checkpoint_holds_the_best_model_and_opens_without_trust(run, seen):
    keep = callback("ModelCheckpoint", monitor="val/loss")
    result = run(
        *POINTS,
        SPY,
        *keep,
        "optimizer=sgd",
        "optimizer.lr=3",
        "optimizer.schedule=constant",
        "trainer.max_steps=8",
    )
    best = min(seen("val"), key=lambda entry: entry["val/loss"])
    (path,) = (result.folder / "checkpoints").iterdir()
    assert best["step"] < 8 and path.name == f"epoch={best['epoch']}-step={best['step']}.ckpt"
    inputs, labels = seen("val batch")[0]["batch"]
    assert torch.nn.functional.cross_entropy(relode.load(path)(inputs), labels).item() == pytest.approx(
        best["val/loss"]
    )
    relode.load(result.folder)


def test_the_learning_rate_is_logged_as_it_falls(run):
    monitor = callback("LearningRateMonitor", logging_interval="step")
    folder = run(*POINTS, *monitor, "optimizer.lr=0.1", "trainer.max_steps=3").folder
    events = EventAccumulator(str(folder / "tensorboard")).Reload()
    assert [event.value for event in events.Scalars("lr-Adam")] == pytest.approx([0.1, 0.075, 0.025])
    run(*POINTS, *monitor, "optimizer=gauss_newton", "trainer.max_steps=1")


def test_the_csv_logger_keeps_the_curve_of_each_attempt(run):
    result = run(*POINTS, "logger=csv", "trainer.max_steps=2")
    run(f"resume={result.folder}", "trainer.max_steps=4")
    first, second = (pd.read_csv(result.folder / f"csv/version_{n}/metrics.csv") for n in (0, 1))
    assert [*first.dropna(subset="train/loss").step, *second.dropna(subset="train/loss").step] == [
        1,
        2,
        2,
        3,
        4,
        4,
    ]
    assert second["test/accuracy"].dropna().item() == result.metrics["test/accuracy"]
    assert not (result.folder / "tensorboard").exists()


def test_a_logger_of_ones_own_gets_the_folder_the_settings_and_the_curve(run, mine):
    result = run(
        "--config-dir=own", "logger=notebook", *POINTS, "trainer.max_steps=4", "trainer.log_every_n_steps=2"
    )
    folder, settings, *logged = mine.SEEN
    assert (folder, settings["solver.steps"]) == (str(result.folder), 2)
    assert [step for step, metrics in logged if "train/loss" in metrics] == [2, 4, 4]
    relode.load(result.folder)


def test_accumulated_batches_give_the_step_of_one_large_batch(run, weights):
    common = [*POINTS, "optimizer=sgd", "trainer.max_epochs=3"]
    whole, parts = run(*common), run(*common, "data.batch_size=16", "trainer.accumulate_grad_batches=4")
    assert parts.metrics["steps"] == 3
    torch.testing.assert_close(weights(parts.folder), weights(whole.folder), rtol=0, atol=1e-13)


def test_limits_on_batches_hold_in_training_and_in_the_scores(run, seen):
    limits = [
        "trainer.limit_train_batches=0.5",
        "trainer.limit_val_batches=3",
        "trainer.limit_test_batches=1",
    ]
    metrics = run(*BATCHES, SPY, *limits, "trainer.max_epochs=2").metrics
    assert [len(seen(hook)) for hook in ("batch", "val batch", "test batch")] == [4, 6, 1]
    (tested,) = seen("test batch")
    assert metrics["test/accuracy"] == (tested["outputs"].argmax(1) == tested["batch"][1]).double().mean()
    assert metrics["val/accuracy"] == seen("val")[-1]["val/accuracy"]
    none = run(
        *BATCHES, "trainer.limit_val_batches=0", "trainer.limit_test_batches=0", "trainer.max_steps=1"
    ).metrics
    assert not [key for key in none if key.startswith(("val/", "test/"))]


def test_overfitting_repeats_the_same_batches(run, seen):
    run(*BATCHES, SPY, "trainer.overfit_batches=2", "trainer.max_epochs=2")
    first, second, third, fourth = (entry["batch"][0] for entry in seen("batch"))
    assert torch.equal(first, third) and torch.equal(second, fourth) and not torch.equal(first, second)


@pytest.mark.parametrize(("more", "steps"), [(BATCHES, [3, 7]), (POINTS, [3, 6])])
def test_validation_comes_at_its_interval(run, seen, more, steps):
    run(*more, SPY, "trainer.val_check_interval=3", "trainer.max_steps=8", "trainer.limit_val_batches=1")
    assert [entry["step"] for entry in seen("val")] == steps


@pytest.mark.parametrize(
    "choices", ["data.batch_size=16", "table", "series", "data=cubic", "model=width3", "experiment=widths"]
)
def test_a_fast_dev_run_takes_one_step_of_any_task(run, choices, request):
    result = run(
        *(choices.split() if "=" in choices else request.getfixturevalue(choices)),
        "++trainer.fast_dev_run=true",
    )
    assert (result.metrics["status"], result.metrics["steps"]) == ("finished", 1)
    assert "only tries the run out" in result.out


def test_callbacks_and_accumulation_resume_to_the_same_bits(check_resuming):
    stop = callback("EarlyStopping", monitor="val/loss", min_delta=100, patience=5)
    more = [
        "data.points=96",
        "trainer.accumulate_grad_batches=2",
        "trainer.val_check_interval=4",
        "trainer.limit_val_batches=1",
    ]
    check_resuming([*BATCHES, *stop, *more], {4: signal.SIGINT, 8: signal.SIGTERM, 9: signal.SIGINT})


def test_without_checkpoints_and_a_logger_only_the_results_are_written(run):
    folder = run(
        *POINTS, "trainer.enable_checkpointing=false", "trainer.logger=false", "trainer.max_steps=2"
    ).folder
    assert {path.name for path in folder.glob("[!.]*")} == {
        "config.yaml",
        "overrides.yaml",
        "resolved.yaml",
        "metrics.json",
        "model.ckpt",
    }


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["optimizer=lbfgs", "trainer.accumulate_grad_batches=2"], "It is for optimizer=adam or sgd"),
        (["trainer.precision=bf16-mixed"], "in one dtype"),
        (["trainer.limit_val_batches=1.5"], "a share from 0.0 to 1.0"),
        (["trainer.limit_train_batches=0.1"], "leaves none of the 1"),
        (["trainer.min_steps=3", "trainer.max_steps=2"], "is above trainer.max_steps"),
        (callback("EarlyStopping", monitor="val/lost"), "`val/lost` which is not available"),
        (callback("EarlyStopping", monitr="val/loss"), "Cannot build the callback"),
        (["+callbacks.stop.monitor=val/loss"], "names no class"),
        (["+callbacks.stop._target_=torch.nn.ReLU"], "must be a Callback"),
        (["+callbacks.own._target_=mine.Unsaveable"], "cannot be loaded safely"),
    ],
)
def test_what_cannot_work_is_refused_with_its_cause(refusal, arguments, cause):
    assert cause in refusal(*POINTS, *arguments)


def test_validation_settings_are_refused_where_nothing_validates(refusal, series):
    assert "no validation batches" in refusal(*series, "trainer.val_check_interval=2", "trainer.max_steps=1")
    assert "which is not trained" in refusal("model=square", "trainer.limit_train_batches=1")
