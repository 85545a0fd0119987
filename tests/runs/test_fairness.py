"""A sweep changes what was swept, and nothing else."""

import json
import shlex
import time
from pathlib import Path

import pytest
import torch
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams.metadata import parse_session_start_info_plugin_data

from relode.cli.composing import Composer
from relode.cli.config.reading import read_settings
from relode.cli.tasks import make_task
from relode.compiler.llvm import program
from relode.memory import PeakMemory

pytestmark = pytest.mark.usefixtures("undrawn")

CUBIC = ["data=cubic", "data.points=5", "trainer.max_steps=2"]


def each(folder, name):
    paths = sorted(Path(folder).glob(f"*/{name}"), key=lambda path: int(path.parent.name))
    return [
        json.loads(path.read_text()) if name.endswith("json") else yaml.safe_load(path.read_text())
        for path in paths
    ]


def hyperparameters(folder):
    (content,) = EventAccumulator(str(folder)).Reload().PluginTagToContent("hparams").values()
    values = parse_session_start_info_plugin_data(content).hparams
    return {key: value.string_value or value.number_value for key, value in values.items()}


@pytest.mark.parametrize(
    "data", ["data=cubic", "data=circle", pytest.param("series", marks=pytest.mark.slow)]
)
def test_the_first_stage_is_the_same_for_every_solver_and_gradient(data, request, monkeypatch, command):
    monkeypatch.setenv("RELODE_RUN", "run")
    chosen, stages = [data] if "=" in data else request.getfixturevalue(data), set()
    for numerics in (["solver=rk4"], ["solver=dopri5"], ["solver=rk4", "gradient=adjoint", "backend=torch"]):
        task = make_task(read_settings(Composer(None).job_config([*chosen, *numerics, "optimizer=adam"])))
        stage = next(task.stages())
        stages.add((stage.steps, stage.lr, task.stage_count))
    assert len(stages) == 1


@pytest.mark.parametrize(
    ("arguments", "optimizer"),
    [
        ([*CUBIC, "gradient=direct,adjoint"], "adam"),
        ([*CUBIC, "solver=euler,rk4"], "gauss_newton"),
        (["data.points=40", "trainer.max_steps=1", "solver=rk4,dopri5"], "lbfgs"),
        (["solver.steps=2", "trainer.max_steps=1", "field.width=3,40"], "lbfgs"),
        (["data.points=40", "solver.steps=2", "trainer.max_steps=1", "data.batch_size=40,8"], "adam"),
    ],
)
def test_all_jobs_share_an_optimiser_and_the_printed_command_names_it(run, weights, arguments, optimizer):
    sweep = run("-m", *arguments)
    assert [job["optimizer"] for job in each(sweep.folder, "metrics.json")] == [optimizer] * 2
    repeated = run(*shlex.split(sweep.out.partition("Repeat it with: relode")[2].splitlines()[0]))
    best = sweep.out.partition(" is the best")[0].split()[-1]
    assert torch.equal(weights(repeated.folder), weights(sweep.folder / best))


def test_each_task_has_its_own_optimiser(run):
    sweep = run("-m", "data=cubic,circle", "data.points=20", "solver=rk4,dopri5", "trainer.max_steps=1")
    assert [job["optimizer"] for job in each(sweep.folder, "metrics.json")] == ["adam"] * 2 + ["lbfgs"] * 2


def test_a_search_has_one_optimiser_too(run):
    search = ["hydra/sweeper=optuna", "hydra/sweeper/sampler=grid", "metric=val/rmse", "solver.steps=2"]
    sweep = run("-m", *search, *CUBIC, "solver=rk4,dopri5")
    assert [job["optimizer"] for job in each(sweep.folder, "metrics.json")] == ["adam"] * 2


def test_a_key_goes_to_the_jobs_that_use_it_and_no_job_runs_twice(run):
    sweep = run("-m", *CUBIC, "solver=dopri5,rk4", "solver.steps=2,3", "solver.rtol=1e-3")
    solvers = [job["solver"] for job in each(sweep.folder, "resolved.yaml")]
    assert [(x["kind"], x.get("steps"), x.get("rtol")) for x in solvers] == [
        ("dopri5", None, 1e-3),
        ("rk4", 2, None),
        ("rk4", 3, None),
    ]
    assert "3 runs: 3 finished." in sweep.out


@pytest.mark.parametrize(
    "arguments",
    [
        "optimizer=adam,lbfgs trainer.gradient_clip_val=1 data=cubic data.points=5 trainer.max_steps=1",
        "gradient=direct,adjoint gradient.monitor=1 data=cubic data.points=5 trainer.max_steps=1",
        "model=square,resnet data=function solver=rk4 solver.steps=2 trainer.max_steps=1",
        "data=circle,cubic data.points=8 field.width=4 trainer.max_steps=1",
    ],
)
@pytest.mark.slow
def test_that_holds_for_keys_of_every_kind(run, arguments):
    assert "2 runs: 2 finished." in run("-m", *arguments.split()).out


@pytest.mark.parametrize("key", ["solver.rtol=1e-3", "field.width=4"])
def test_a_key_that_no_job_uses_is_refused(refusal, key):
    assert "does not apply" in refusal("-m", *CUBIC, "solver=euler,rk4", key)


def test_the_values_that_were_used_are_on_record_and_in_tensorboard(run, table):
    sweep = run("-m", *table, "trainer.max_epochs=2", "field.activation=tanh,relu")
    (used, _), (metrics, _) = each(sweep.folder, "resolved.yaml"), each(sweep.folder, "metrics.json")
    assert (used["backend"], used["optimizer"]["kind"], used["solver"]) == (
        "fused",
        "gauss_newton",
        {"kind": "euler", "steps": 4},
    )
    assert (used["model"]["decay"], used["data"]["inputs"]) == (metrics["decay"], ["x", "y"])
    shown = hyperparameters(sweep.folder / "0/tensorboard/field.activation=tanh")
    assert (shown["model.decay"], shown["field.width"], shown["backend"]) == (metrics["decay"], 8, "fused")


def test_a_resumed_job_logs_where_it_did_with_its_new_settings(run):
    job = run("-m", *CUBIC, "seed=0,1").folder / "1"
    run(f"resume={job}", "trainer.max_steps=4")
    assert [path.name for path in (job / "tensorboard").iterdir()] == ["seed=1"]
    assert hyperparameters(job / "tensorboard/seed=1")["trainer.max_steps"] == 4
    assert json.loads((job / "curves.json").read_text())["train/loss"]["steps"] == [1, 2, 3, 4]


def test_compiling_is_no_part_of_the_time(run, monkeypatch):
    """The clock is moved on by an hour for each routine that is compiled."""
    clock, compile_code, hours = time.perf_counter, program.MachineCode, []
    monkeypatch.setattr(time, "perf_counter", lambda: clock() + 3600 * len(hours))
    monkeypatch.setattr(program, "MachineCode", lambda code: hours.append(1) or compile_code(code))
    metrics = run(*CUBIC, "field.hidden=[37]").metrics
    assert hours and metrics["fit_seconds"] < 3600


@pytest.mark.skipif(not PeakMemory().is_known, reason="only Linux measures it")
@pytest.mark.slow
def test_a_jobs_peak_memory_is_its_own(run):
    sweep = run("-m", "optimizer=adam", "backend=torch", "trainer.max_steps=1", "solver.steps=2000,2")
    large, small = (job["peak_memory_mb"] for job in each(sweep.folder, "metrics.json"))
    kept = 2 * 2000 * 2000 * 3 * 8 / 1e6  # a state and an activation for each step and point
    assert large - small > kept / 2


def test_a_job_that_auto_turns_into_another_runs_once(run):
    result = run("-m", *CUBIC, "optimizer=auto,adam,lbfgs", "solver=rk4", "gradient=direct,adjoint")
    assert "4 runs: 4 finished" in result.out and "±" not in result.out


def test_a_mistyped_metric_fails_a_grid(command):
    result = command("-m", *CUBIC, "seed=0,1", "metric=val/rmes")
    assert result.code == 1 and "Did you mean 'val/rmse'?" in result.err


@pytest.mark.parametrize("steps", [5, 30])
def test_stages_that_are_left_out_leave_their_steps_to_the_last(run, table, steps):
    result = run(*table, f"trainer.max_steps={steps}")
    assert result.metrics["steps"] == steps and ("without a step" in result.out) == (steps == 5)


def test_typed_equations_record_the_solver_that_they_used(run, series):
    Path("turn.ode").write_text("x' = -w*y\ny' = w*x\nw = 1\n")
    folder = run(*series, "field=equations", "field.path=turn.ode", "trainer.max_steps=1").folder
    assert yaml.safe_load((folder / "resolved.yaml").read_text())["solver"]["kind"] == "dopri5"
