import errno
import math
import os
import sys

import pytest
import torch
from filelock import FileLock
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import relode
from relode.optim.stages import progress
from relode.training.callbacks import saving
from relode.training.loggers import TensorBoardLogger

pytestmark = pytest.mark.usefixtures("undrawn")

SMALL = ["data.points=60", "solver.steps=4", "optimizer=adam"]


@pytest.mark.parametrize("lr", ["1e9", "1e300"])
def test_divergence_fails_and_keeps_the_last_good_model(lr, command, run, weights):
    arguments = ["data=cubic", "optimizer=sgd", f"optimizer.lr={lr}"]
    result = command(*arguments, "trainer.max_steps=5")
    assert result.code == 1
    assert result.metrics["status"] == "failed"
    assert "diverged at step 1" in result.metrics["error"] in result.err
    assert torch.equal(weights(result.folder), weights(run(*arguments, "trainer.max_steps=0").folder))


def test_a_last_step_that_diverges_is_noticed(command):
    result = command("data=cubic", "optimizer=sgd", "optimizer.lr=1e9", "trainer.max_steps=1")
    assert result.metrics["status"] == "failed"


def test_training_that_ends_worse_says_so(run):
    assert "made the model worse" in run(*SMALL, "optimizer.lr=30", "trainer.max_steps=3").out


def test_a_full_disk_is_an_error_and_spoils_no_checkpoint(command, run, weights, monkeypatch):
    sync, saves = os.fsync, []

    def fill(descriptor):
        saves.extend([descriptor] * (os.fstat(descriptor).st_size > 4000))
        if len(saves) > 1:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        sync(descriptor)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fill)
        patch.setattr(saving, "SECONDS_BETWEEN_SAVES", 0)
        result = command(*SMALL, "trainer.max_steps=6")
    assert result.code == 1
    assert "last.ckpt: No space left on device" in result.err
    assert result.metrics["status"] != "finished"
    assert not list(result.folder.glob("*.partial"))
    resumed, whole = run(f"resume={result.folder}"), run(*SMALL, "trainer.max_steps=6")
    assert torch.equal(weights(resumed.folder), weights(whole.folder))


@pytest.mark.skipif(not sys.platform.startswith("linux"), reason="needs /dev/full")
def test_tensorboard_on_a_full_disk_is_an_error(tmp_path):
    log = TensorBoardLogger(tmp_path)
    log.events.path.parent.mkdir()
    log.events.path.symlink_to("/dev/full")
    with pytest.raises(relode.errors.InputError, match="No space left"):
        log.save()


@pytest.mark.posix
@pytest.mark.parametrize("where", [["hydra.run.dir=file/run"], ["-m", "hydra.sweep.dir=file/run"]])
def test_a_folder_that_cannot_be_made_is_an_error(where, refusal, tmp_path):
    (tmp_path / "file").touch()
    assert "file/run: Not a directory" in refusal(*where, "model=square")


@pytest.mark.skipif(
    sys.platform == "win32" or os.geteuid() == 0, reason="root, and Windows, ignore this mode"
)
def test_a_read_only_folder_is_an_error(refusal, tmp_path):
    (tmp_path / "closed").mkdir(mode=0o500)
    assert "Permission denied" in refusal("model=square", "hydra.run.dir=closed")


def test_no_run_overwrites_another(run, refusal, tmp_path):
    first = run("model=square", "model.depth=2")
    before = first.metrics
    assert "overwrites nothing" in refusal("model=square", f"hydra.run.dir={first.folder}")
    assert "overwrites nothing" in refusal("-m", "model=square", f"hydra.sweep.dir={first.folder}")
    with FileLock(first.folder / ".lock"):
        assert "Another run is writing" in refusal(f"resume={first.folder}")
    assert first.metrics == before


def test_runs_that_start_together_get_folders_of_their_own(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(relode.cli.entry.time, "strftime", lambda *_: "day/second")
    assert [relode.cli.main(["model=square", "model.depth=2"]) for _ in range(2)] == [0, 0]
    assert len(list(tmp_path.glob("outputs/day/*/metrics.json"))) == 2


@pytest.mark.posix
def test_predict_overwrites_neither_its_input_nor_the_run(run, refusal, table, tmp_path):
    folder = run(*table, "model.decay=0", "trainer.max_steps=1").folder
    (tmp_path / "link.csv").symlink_to("table.csv")
    for output in ("table.csv", "link.csv", folder / "metrics.json", folder / "model.ckpt"):
        before = (tmp_path / output).read_bytes()
        refusal("action=predict", f"run={folder}", "input=table.csv", f"output={output}")
        assert (tmp_path / output).read_bytes() == before


@pytest.mark.parametrize(
    "choices",
    [
        "solver.steps",
        "model=square model.depth",
        "model=width3 model.depth",
        "field.width",
        "data.points",
        "trainer.max_steps",
        "trainer.devices",
    ],
)
def test_absurd_sizes_are_refused_against_a_limit(choices, refusal):
    assert "the limit is" in refusal(*f"{choices}={10**9}".split())


def test_max_time_cuts_training_short_and_says_so(run):
    result = run(*SMALL, "trainer.max_time=00:00:00:00")
    assert result.metrics["steps"] == 1
    assert "cut short" in result.out


def test_progress_is_plain_lines_in_a_pipe_and_a_bar_in_a_terminal(run, monkeypatch):
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES", 0)
    piped = run(*SMALL, "trainer.max_steps=2").out
    assert "training (adam): step 2 of at most 2, loss" in piped
    assert "\r" not in piped
    assert "step 2" not in run(*SMALL, "trainer.max_steps=2", "trainer.enable_progress_bar=false").out
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert "\rtraining (adam)" in run(*SMALL, "trainer.max_steps=2000", "trainer.max_time=00:00:00:01").out


def test_tensorboard_gets_the_curve_and_the_results(run):
    result = run(*SMALL, "trainer.max_steps=4")
    events = EventAccumulator(str(result.folder / "tensorboard")).Reload()
    assert {event.step for event in events.Scalars("train/loss")} == {1, 2, 3, 4}
    assert math.isclose(
        events.Scalars("test/accuracy")[-1].value, result.metrics["test/accuracy"], rel_tol=1e-6
    )
    assert events.PluginTagToContent("hparams")
