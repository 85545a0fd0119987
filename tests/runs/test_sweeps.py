import json
import math
import os
import shlex
import signal
from pathlib import Path

import optuna
import pytest
import torch

from relode.cli.composing import Composer
from relode.cli.sweeps import running

pytestmark = pytest.mark.usefixtures("undrawn")

CUBIC = ["data=cubic", "data.points=5", "optimizer=adam"]
SEARCH = ["-m", "hydra/sweeper=optuna", "metric=val/rmse", *CUBIC, "trainer.max_steps=4"]


def jobs(folder):
    paths = sorted(Path(folder).glob("*/metrics.json"), key=lambda path: int(path.parent.name))
    return [json.loads(path.read_text()) for path in paths]


def statuses(folder):
    return [job["status"] for job in jobs(folder)]


def remedy(text):
    return shlex.split(text.partition("Go on with: relode")[2])


@pytest.mark.slow
def test_twelve_jobs_with_two_failures_are_all_accounted_for(command):
    result = command("-m", "model=square", "model.depth=1,2,0,3,4,5", "seed=0,1")
    assert result.code == 1
    assert "12 runs: 10 finished, 2 failed." in result.err
    assert statuses(result.folder) == ["finished"] * 4 + ["failed"] * 2 + ["finished"] * 6
    assert "model.depth=0" in jobs(result.folder)[4]["error"]
    assert jobs(result.folder)[11]["test/max_error"] == pytest.approx(4.0**-6)


def test_every_kind_of_failure_stays_in_its_job(command, own_field):
    flag, _ = own_field("raise SystemExit('no more')")
    grid = ["field=nonesuch,own,mlp", "optimizer.lr=1e300,0.01"]
    result = command("-m", flag, *CUBIC, *grid, "trainer.max_steps=2")
    causes = [job.get("error", job["status"]) for job in jobs(result.folder)]
    expected = ["not an option"] * 2 + ["no more"] * 2 + ["diverged", "finished"]
    assert [part in cause for part, cause in zip(expected, causes, strict=True)] == [True] * 6, causes
    assert "in forward" in (result.folder / "2/traceback.txt").read_text()


def test_a_job_is_the_run_that_it_would_be_alone(run, weights):
    sweep = run("-m", *CUBIC, "trainer.precision=32,64", "trainer.max_steps=3")
    assert torch.equal(weights(sweep.folder / "1"), weights(run(*CUBIC, "trainer.max_steps=3").folder))


def test_an_interrupted_sweep_goes_on_where_it_was(command, run, refusal, signals, weights):
    arguments = ["-m", *CUBIC, "trainer.max_steps=2,5,3"]
    signals[3] = signal.SIGTERM
    stopped = command(*arguments)
    assert (stopped.code, statuses(stopped.folder)) == (143, ["finished", "interrupted"])
    assert "3 runs: 1 finished, 1 interrupted, 1 without a record." in stopped.out
    assert "holds a sweep" in refusal(f"resume={stopped.folder}")
    assert "another sweep" in refusal(*arguments, "seed=1", f"hydra.sweep.dir={stopped.folder}")
    assert "max_steps=2: finished earlier" in run(*remedy(stopped.err)).out
    assert torch.equal(weights(stopped.folder / "1"), weights(run(*CUBIC, "trainer.max_steps=5").folder))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("-m model=square model.dpth=1,2", "Did you mean 'model.depth'"),
        ("-m seed=range(1000000000)", "at most 10,000 jobs"),
        ("-m optimizer.lr=interval(0,1)", "hydra/sweeper=optuna"),
        ("-m hydra.launcher.n_jobs=2", "not a setting of this launcher"),
        ("-m hydra/launcher=joblib hydra.launcher.n_jobs=many", "could not be converted"),
        ("-m hydra/launcher=submitit_slurm", "no Slurm"),
        ("-m hydra/sweeper=optuna seed=0,1", "needs a metric"),
        ("-m hydra/sweeper=optuna metric=val/rmse optimizer.lr=interval(3,1)", "Cannot search over"),
        ("-m hydra/sweeper=optuna metric=val/rsme model=square", "no metric 'val/rsme'"),
        ("hydra/launcher=joblib", "Put -m first"),
        ("metric=val/rmse", "for a sweep"),
    ],
)
def test_a_mistaken_sweep_is_explained(arguments, cause, refusal, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert cause in refusal(*arguments.split())


@pytest.mark.parametrize(("count", "workers", "threads"), [(100, 8, 1), (2, 2, 4), (3, 3, 2)])
def test_workers_share_the_cores(count, workers, threads, monkeypatch):
    monkeypatch.setenv("RELODE_RUN", "run")
    for module in ("joblib", "joblib._parallel_backends"):
        monkeypatch.setattr(f"{module}.cpu_count", lambda: 8)
    config = (composer := Composer(None)).master(["hydra/launcher=joblib"])
    assert running._job(config, composer, [], count).threads == threads
    assert config.hydra.launcher.n_jobs == workers


@pytest.mark.posix
@pytest.mark.slow
def test_joblib_runs_jobs_side_by_side_and_all_save_at_ctrl_c(started, own_field, tmp_path):
    flag, field = own_field("Path(f'worker {os.getpid()} {torch.get_num_threads()}').touch()")
    launcher = ["hydra/launcher=joblib", "hydra.launcher.n_jobs=2", "hydra.sweep.dir=sweep"]
    arguments = ["-m", flag, field, *launcher, *CUBIC, "seed=-1,0,1", "trainer.max_steps=1000000"]
    process = started(*arguments, awaited=["sweep/1/last.ckpt", "sweep/2/last.ckpt"])
    saved = [(path, path.stat().st_mtime_ns) for path in tmp_path.glob("sweep/*/last.ckpt")]
    os.killpg(process.pid, signal.SIGINT)
    _, err = process.communicate(timeout=60)
    assert process.returncode == 130
    assert len(err.splitlines()) == 1, err
    assert "hydra/launcher=joblib" in remedy(err)
    assert statuses(tmp_path / "sweep") == ["failed", "interrupted", "interrupted"]
    assert all(path.stat().st_mtime_ns > before for path, before in saved)
    assert [path.name.split()[2] for path in tmp_path.glob("worker *")] == ["1", "1"]


@pytest.mark.posix
@pytest.mark.slow
def test_a_job_of_submitit_resumes_after_preemption(command, run, own_field, weights, tmp_path):
    # Slurm sends SIGTERM and then submitit's signal. The second process has fewer steps to take.
    flag, field = own_field(
        "if 'SUBMITIT_EXECUTOR' in os.environ:",
        "    with open(f'calls {os.getpid()}', 'a') as file: file.write('.')",
        "    if self.calls in (50, 150) and len(list(Path().glob('calls *'))) == 1:",
        "        os.kill(os.getpid(), signal.SIGTERM if self.calls == 50 else signal.SIGUSR2)",
    )
    arguments = [flag, field, *CUBIC, "trainer.max_steps=12"]
    sweep = command("-m", *arguments, "seed=-1,0", "hydra/launcher=submitit_local")
    assert statuses(sweep.folder) == ["failed", "finished"]
    assert len(list(tmp_path.glob("calls *"))) == 2
    whole = run(*arguments)
    assert torch.equal(weights(sweep.folder / "1"), weights(whole.folder))
    assert len(list((sweep.folder / "1/tensorboard/seed=0").iterdir())) == 2
    assert jobs(sweep.folder)[1]["evaluations/forward"] == whole.metrics["evaluations/forward"]


@pytest.mark.slow
def test_a_search_survives_failures_and_interruption(command, run, refusal, signals):
    space = ["optimizer.lr=tag(log,interval(1e-3,0.1))", "solver.steps=0,1"]
    signals[1] = signal.SIGINT
    stopped = command(*SEARCH, *space, "hydra.sweeper.n_trials=6", "hydra.sweeper.n_jobs=3")
    assert stopped.code == 130
    resumed = run(*remedy(stopped.err))
    study = optuna.load_study("search", f"sqlite:///{stopped.folder}/study.db")
    values = [job.get("val/rmse", float("inf")) for job in jobs(stopped.folder)]
    assert [trial.value for trial in study.trials] == values
    assert len(values) == len({trial.params["optimizer.lr"] for trial in study.trials}) == 6
    assert set(statuses(stopped.folder)) == {"finished", "failed"}
    assert f"Run {study.best_trial.number} is the best" in resumed.out
    repeated = run(*shlex.split(resumed.out.partition("Repeat it with: relode")[2].splitlines()[0]))
    assert repeated.metrics["val/rmse"] == study.best_value
    assert "begun to minimize val/rmse" in refusal(*remedy(stopped.err), "metric=train/loss")


def test_a_range_says_whether_it_includes_its_end(run):
    def depths(result):
        return {round(-math.log(job["test/max_error"], 4)) - 1 for job in jobs(result.folder)}

    grid = run("-m", "model=square", "model.depth=range(1,2)", "seed=range(0,1,2)")
    assert depths(grid) == {1} and "range(1,2) leaves out 2" in grid.out and "range(0,1,2)" not in grid.out
    sweeper = ["hydra/sweeper=optuna", "metric=test/max_error", "hydra.sweeper.n_trials=3"]
    search = run("-m", *sweeper, "model=square", "model.depth=range(1,2)")
    assert 2 in depths(search) and "range(1,2) includes 2" in search.out


def test_a_search_maximises_an_accuracy(run):
    space = ["data.points=60", "solver.steps=4", "trainer.max_steps=range(0,40,20)"]
    sweeper = ["hydra/sweeper=optuna", "hydra/sweeper/sampler=grid", "metric=val/accuracy"]
    result = run("-m", *sweeper, *space)
    assert len(jobs(result.folder)) == 2
    assert "range(0,40,20) leaves out 40" in result.out
    assert "max_steps: 20" in (result.folder / "optimization_results.yaml").read_text()
