"""A run touches only its own files, and imports nothing that lies in a stranger's."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

import relode

pytestmark = pytest.mark.usefixtures("undrawn")

SMALL = ["data.points=32", "solver.steps=2", "optimizer=adam"]
KEEP = "+callbacks.keep._target_=pytorch_lightning.callbacks.ModelCheckpoint"


def test_no_action_puts_the_working_folder_on_the_path(run, table, tmp_path):
    folder = run(*table, "model.decay=0", "trainer.max_steps=1", KEEP).folder
    run(f"resume={folder}", "trainer.max_steps=2")
    run("action=predict", f"run={folder}", "input=table.csv", "output=out.csv")
    run("action=report", f"run={folder}")
    assert str(tmp_path) not in sys.path


def test_python_dash_m_imports_nothing_from_the_working_folder(tmp_path):
    (tmp_path / "hydra.py").write_text("open('imported', 'w').close()")
    subprocess.run([sys.executable, "-m", "relode", "--help"], cwd=tmp_path, check=True, capture_output=True)
    assert not (tmp_path / "imported").exists()


def test_a_users_module_still_imports_its_neighbours_late(run, own_field, tmp_path):
    (tmp_path / "late_neighbour.py").write_text("GAIN = 2")
    run(*own_field("import late_neighbour"), *SMALL, "trainer.max_steps=1")
    assert sys.modules.pop("late_neighbour").GAIN == 2


@pytest.mark.parametrize(
    "victim",
    [
        "local://{}/beside",
        "{}/run0/checkpoints/../../beside/kept.ckpt",
        "{}/run0/checkpoints/../model.ckpt",
    ],
)
def test_resuming_removes_nothing_that_last_ckpt_names(run, tmp_path, monkeypatch, victim):
    folder = run(*SMALL, KEEP, "trainer.max_steps=2").folder
    (tmp_path / "beside").mkdir()
    (tmp_path / "beside/kept.ckpt").touch()
    stored = torch.load(folder / "last.ckpt", weights_only=True)
    for state in stored["others"].values():
        state["best_model_path"] = victim.format(tmp_path)
    torch.save(stored, folder / "last.ckpt")
    removed, unlink = [], Path.unlink
    monkeypatch.setattr(
        Path, "unlink", lambda path, **how: removed.append(path.resolve()) or unlink(path, **how)
    )
    run(f"resume={folder}", "trainer.max_steps=4")
    assert (tmp_path / "beside/kept.ckpt").exists() and (folder / "model.ckpt").resolve() not in removed


def test_a_model_checkpoint_still_replaces_its_own_files_wherever_they_are(run, tmp_path):
    folder = run(*SMALL, KEEP, "trainer.max_steps=2").folder
    run(f"resume={folder}", "trainer.max_steps=4")
    run(*SMALL, KEEP, "+callbacks.keep.dirpath=elsewhere", "trainer.max_steps=3")
    assert [len(list(place.iterdir())) for place in (folder / "checkpoints", tmp_path / "elsewhere")] == [
        1,
        1,
    ]


def test_a_model_checkpoint_cannot_take_the_name_of_last_ckpt(refusal):
    arguments = [KEEP, "+callbacks.keep.dirpath=run", "+callbacks.keep.save_last=true", "hydra.run.dir=run"]
    assert "write over the run's own" in refusal(*SMALL, *arguments, "trainer.max_steps=2")


@pytest.mark.posix
@pytest.mark.parametrize("name", ["checkpoints", "figures", "csv/version_1"])
def test_a_link_out_of_a_run_is_not_written_through(run, refusal, tmp_path, name):
    folder = run(*SMALL, "trainer.max_steps=1").folder
    (tmp_path / "beside").mkdir()
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).symlink_to(tmp_path / "beside")
    assert "leads out of" in refusal(f"resume={folder}", "trainer.max_steps=2")


@pytest.mark.parametrize(
    "name", ["split.csv", "Resolved.yaml", "overrides.yaml", "figures/x.csv", "../run1/split.csv"]
)
def test_no_output_takes_the_place_of_a_runs_file(run, refusal, table, name):
    folder, _ = (run(*table, "model.decay=0", "trainer.max_steps=0").folder for _ in range(2))
    predict = ["action=predict", f"run={folder}", "input=table.csv"]
    assert "a run's own file" in refusal(*predict, f"output={folder / name}")
    for _ in range(2):
        run(*predict, f"output={folder}/predicted.csv")


def test_an_old_pytorch_opens_no_checkpoint_without_trust(run, refusal, monkeypatch):
    folder = run(*SMALL, "trainer.max_steps=1").folder
    monkeypatch.setattr(torch, "__version__", "2.5.1+cpu")
    with pytest.raises(relode.InputError, match="may run code"):
        relode.load(folder)
    assert "trust=true" in refusal(f"resume={folder}", "trainer.max_steps=2")
    assert "trust=true" in refusal(*SMALL, f"model.start={folder}")
    run(f"resume={folder}", "trainer.max_steps=2", "trust=true")
    run("action=report", f"run={folder}")


def test_the_folder_of_a_run_that_took_no_step_is_used_again(run, refusal):
    assert "max_step" in refusal("data=cubic", "solver=dopri5", "solver.max_step=1e-9", "hydra.run.dir=run")
    run("data=cubic", "trainer.max_steps=1", "hydra.run.dir=run")
    arguments = [
        "data=cubic",
        "optimizer.lr=1e300",
        "trainer.enable_checkpointing=false",
        "hydra.run.dir=lost",
    ]
    assert "diverged" in refusal(*arguments)
    assert "not empty" in refusal(*arguments)


def test_a_refused_resumption_names_what_changed(run, refusal, series, tmp_path):
    equations, data = tmp_path / "cycle.ode", tmp_path / "series.csv"
    equations.write_text("x' = -k * y\ny' = k * x\nk ~ 1")
    folder = run(*series, "field=equations", "field.path=cycle.ode", "trainer.max_steps=1").folder
    for path, subject in ((equations, "The equations"), (data, "The data")):
        before = path.read_text()
        path.write_text(before.replace("k ~ 1", "k ~ 2").replace("2.000000000000000111e-01", "0.21"))
        assert f"{subject} have changed" in refusal(f"resume={folder}", "trainer.max_steps=2")
        path.write_text(before)
