import json
import shutil
import signal

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from relode.data.generated import cubic_spiral

pytestmark = pytest.mark.usefixtures("undrawn")

POINTS = ["data.points=60", "solver.steps=4"]
RUNS = {
    "adam": [*POINTS, "optimizer=adam"],
    "sgd in minibatches": [*POINTS, "optimizer=sgd", "data.batch_size=16"],
    "lbfgs": [*POINTS, "optimizer=lbfgs"],
    "gauss_newton in levels": [*POINTS, "optimizer=gauss_newton", "model.levels=2"],
    "relu": ["model=width3", "model.depth=3"],
}


def results(result):
    """The metrics, but for those of the machine."""
    return {
        key: value
        for key, value in result.metrics.items()
        if "seconds" not in key and key != "peak_memory_mb"
    }


@pytest.mark.parametrize("name", RUNS)
def test_the_printed_command_ends_on_the_same_bits(name, check_resuming):
    # The first level ends with step 5.
    check_resuming([*RUNS[name], "trainer.max_steps=12"], {5: signal.SIGINT, 8: signal.SIGTERM})


def test_cross_validation_resumes(check_resuming, table):
    check_resuming([*table, "trainer.max_steps=60"], {14: signal.SIGTERM})


def test_shooting_stages_and_ensemble_members_resume(check_resuming, series):
    arguments = [*series, "model.ensemble=2", "model.latent=0", "trainer.max_steps=40"]
    check_resuming(arguments, {6: signal.SIGINT, 21: signal.SIGTERM, 37: signal.SIGINT})


def test_a_field_that_draws_random_numbers_resumes(check_resuming, own_field):
    arguments = [*own_field("y = y + torch.randn_like(y) / 10"), *POINTS, "optimizer=adam"]
    check_resuming([*arguments, "trainer.max_steps=6"], {2: signal.SIGINT})


@pytest.mark.posix
@pytest.mark.slow
def test_a_killed_process_resumes_to_the_same_bits(started, run, weights, tmp_path):
    arguments = [*POINTS, "optimizer=lbfgs", "backend=torch", "trainer.max_steps=150"]
    process = started(*arguments, "hydra.run.dir=killed", awaited=["killed/last.ckpt"])
    process.kill()
    assert process.communicate() == ("", "")
    assert json.loads((tmp_path / "killed/metrics.json").read_text())["status"] == "interrupted"
    (tmp_path / "killed/.last.ckpt.1.partial").write_text("half")
    assert torch.equal(weights(run("resume=killed").folder), weights(run(*arguments).folder))
    assert not list((tmp_path / "killed").glob("*.partial"))


def test_a_run_that_was_killed_before_its_first_step_begins_again(run, weights, tmp_path):
    whole = run(*RUNS["adam"], "trainer.max_steps=3")
    (early := tmp_path / "early").mkdir()
    shutil.copy(whole.folder / "config.yaml", early)
    assert torch.equal(weights(run("resume=early").folder), weights(whole.folder))


def test_tensorboard_loses_the_points_past_the_checkpoint(run):
    """Its fast loader takes no notice of a restart, so they must be gone from the files."""
    last = run(*RUNS["lbfgs"], "trainer.max_steps=2").folder / "last.ckpt"
    early, resume = last.read_bytes(), f"resume={last.parent}"
    run(resume, "trainer.max_steps=6")
    last.write_bytes(early)
    with max((last.parent / "tensorboard").iterdir()).open("ab") as file:
        file.write(b"\x40\0\0\0\0\0\0\0half a record")
    run(resume, "trainer.max_steps=4")
    events = EventAccumulator(str(last.parent / "tensorboard"), purge_orphaned_data=False).Reload()
    assert {point.step for point in events.Scalars("train/loss")} == {1, 2, 3, 4}
    assert [point.step for point in events.Scalars("test/accuracy")] == [2, 4]


def test_a_finished_run_trains_longer_in_another_folder(run, weights, tmp_path):
    short = run(*RUNS["lbfgs"], "trainer.max_steps=3")
    before = weights(short.folder)
    run(f"resume={short.folder}", "trainer.max_steps=6", "hydra.run.dir=longer")
    assert torch.equal(
        weights(tmp_path / "longer"), weights(run(*RUNS["lbfgs"], "trainer.max_steps=6").folder)
    )
    assert torch.equal(weights(short.folder), before)


def test_a_refused_resumption_leaves_the_run_as_it_was(run, refusal, table, tmp_path):
    folder = run(*table, "model.decay=0", "trainer.max_steps=5").folder
    files = {path: path.read_bytes() for path in folder.glob("*.*")}
    assert "solver.steps does not apply to a resumed run" in refusal(f"resume={folder}", "solver.steps=3")
    with (tmp_path / "table.csv").open("a") as file:
        file.write("0,0,0\n")
    assert "data have changed" in refusal(f"resume={folder}", "trainer.max_steps=9")
    assert files == {path: path.read_bytes() for path in folder.glob("*.*")}


def test_an_edited_config_does_not_fit_its_checkpoint(run, refusal):
    config = run(*RUNS["adam"], "field.width=3", "trainer.max_steps=2").folder / "config.yaml"
    config.write_text(config.read_text().replace("width: 3", "width: 5"))
    assert "does not fit its config.yaml" in refusal(f"resume={config.parent}")


def test_a_resumed_run_says_that_it_has_fewer_threads(run):
    last = run(*RUNS["adam"], "trainer.max_steps=2").folder / "last.ckpt"
    torch.save(torch.load(last, weights_only=True) | {"threads": 8}, last)
    assert "began on 8 threads" in run(f"resume={last.parent}").out


def test_the_seed_decides_the_result_and_the_data(run):
    first, again, other = (run(*RUNS["adam"], "trainer.max_steps=2", f"seed={seed}") for seed in (1, 1, 2))
    assert results(first) == results(again)
    assert first.metrics["data/hash"] != other.metrics["data/hash"]
    assert first.metrics["versions/torch"].partition("+")[0] == torch.__version__.partition("+")[0]


def test_a_resumed_run_takes_a_moved_file_and_a_new_kind_of_limit(run, refusal, table, tmp_path, undrawn):
    folder = run(*table, "optimizer=adam", "trainer.max_steps=2").folder
    (tmp_path / "table.csv").rename(tmp_path / "moved.csv")
    assert run(f"resume={folder}", "data.path=moved.csv", "trainer.max_epochs=5").metrics["steps"] == 5
    assert "max_steps" not in (folder / "overrides.yaml").read_text()
    assert "taken 5 steps already" in refusal(f"resume={folder}", "trainer.max_steps=3")


def test_the_folder_of_a_refused_run_takes_the_mended_command(run, refusal, undrawn):
    choices = ["data=cubic", "trainer.max_steps=0", "hydra.run.dir=again"]
    refusal(*choices, "data.end=1000")
    run(*choices)
    assert "is not empty" in refusal(*choices)


def test_generated_data_may_round_otherwise_on_another_processor(run, monkeypatch):
    first = run("data=cubic", "data.points=5", "optimizer=adam", "trainer.max_steps=2")
    before = first.metrics["data/hash"]
    monkeypatch.setattr("relode.training.tasks.cubic.cubic_spiral", lambda t: cubic_spiral(t) * (1 + 1e-15))
    metrics = run(f"resume={first.folder}", "trainer.max_steps=3").metrics
    assert metrics["steps"] == 3 and metrics["data/hash"] != before
