import pytest
from PIL import Image

import relode
from relode.cli.config.groups import FOLDER

EXPERIMENTS = sorted(path.stem for path in (FOLDER / "experiment").glob("*.yaml"))
SMALL = {
    "error_by_depth": ["model.depth=4"],
    "takagi_family": ["model.depth=4"],
    "activations": [],
    "parabolas": [],
    "trained_by_start": ["model.depth=2", "trainer.max_steps=12"],
    "adjoint_study": ["trainer.max_steps=3", "data.points=4"],
    "flow_study": ["trainer.max_steps=4", "data.points=300", "field.hidden=[8,8]"],
    "segmentation": ["trainer.max_steps=2", "data.points=8", "solver.steps=1"],
}


@pytest.mark.parametrize("name", EXPERIMENTS)
@pytest.mark.renders
def test_an_experiment_runs_and_draws(run, name):
    result = run(f"experiment={name}", *SMALL.get(name, ["trainer.max_steps=12", "data.points=64"]))
    figures = list((result.folder / "figures").iterdir())
    assert result.metrics["status"] == "finished"
    assert figures and all(len(Image.open(path).convert("L").getcolors()) > 8 for path in figures)


def test_an_arm_of_a_study_is_the_run_that_it_stands_for(run):
    small = ["data.points=100", "solver.steps=8", "field.horizon=2", "model.decay=1e-4"]
    study, alone = run("experiment=widths", *small, "trainer.max_steps=8"), run(*small, "trainer.max_steps=4")
    assert study.metrics["width_3/train/loss"] == pytest.approx(alone.metrics["train/loss"], rel=1e-9)
    assert study.metrics["width_2/train/loss"] != pytest.approx(alone.metrics["train/loss"], rel=1e-3)


def test_a_chosen_solver_serves_every_arm(run, undrawn):
    small = ["data.points=20", "solver=midpoint", "solver.steps=2", "trainer.max_steps=0"]
    assert relode.load(run("experiment=stable_fields", *small).folder).integrator.solver.method == "midpoint"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("experiment=widths field.width=5", "field.width does not apply"),
        ("experiment=stable_fields field=mlp", "field does not apply"),
        ("experiment=controls data=cubic", "classifies data=circle"),
        ("experiment=sensitivity_pattern solver.steps=5000", "fewer fixed steps"),
        ("study=width", "Did you mean 'widths'"),
    ],
)
def test_a_study_refuses_what_it_would_ignore(refusal, arguments, cause):
    assert cause in refusal(*arguments.split())
