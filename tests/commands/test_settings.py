import subprocess
import sys

import pytest

from relode.folder import read_config

REFUSED = {
    "solver.stepz=3": "Did you mean 'solver.steps'",
    "+model.wdith=3": "'model.wdith' is not a setting",
    "steps=3": "Did you mean 'solver.steps'",
    "epochs=3": "Did you mean 'trainer.max_epochs'",
    "model.width=3": "Did you mean 'field.width'",
    "model.depth=3": "depth is solver.steps",
    "data=null": "'null' is not an option of data",
    "-m solver=rk4,2": "'2' is not an option of solver",
    "data=cubic solver=dopri5 solver.max_step=1e-9": "more than 100,000 steps",
    "data=cubic field.hidden=[4096,4096] field.nodes=8": "134,414,352 weights",
    "solver=[euler,rk4]": "-m solver=A,B",
    "model=square experiment=widths": "does not apply to model=square",
    "solver=rk5": "Did you mean 'rk4'",
    "solver.rtol=1e-3": "belongs to solver=",
    "solver.steps=0": "solver.steps=0 cannot be used",
    "solver.steps=2.5": "solver.steps=2.5 cannot be used",
    "solver.steps=1000000000": "the limit is 100,000",
    "field.horizon=nan": "field.horizon=nan cannot be used",
    "field.activation=swish": "'tanh', 'relu', 'softplus' or 'sin'",
    "seed=true": "it should be a number",
    "seed=0,1": "Put -m first",
    "trainer.fast_dev_rum=true": "Did you mean 'fast_dev_run'",
    "solver=leapfrog": "serves field=hamiltonian only",
    "field=hamiltonian field.width=3": "two equal halves",
    "field=conv": "is for data=shapes or images",
    "data=shapes field=mlp": "need field=conv",
    "model=square data=circle": "takes data=function only",
    "optimizer=gauss_newton solver=dopri5": "needs a fixed-step solver",
    "optimizer=gauss_newton gradient=adjoint": "needs a fixed-step solver and gradient=direct",
    "backend=fused field=conv data=shapes data.points=10": "no convolutions",
    "model.latent=2": "It is for data=series",
    "model.levels=4 solver.steps=4": "cannot be halved",
    "model.skip=false solver=rk4": "is no ODE",
    "data=table": "data.path=FILE",
    "data=table data.path=none.csv data.target=y": "none.csv",
    "data.target=größe": "inner quotes",
    "action=predict": "run=RUN_DIR",
    "action=predict run=nowhere input=a.csv output=b.csv": "no run at nowhere",
    "output=b.csv": "does not apply to action=train",
}


@pytest.mark.parametrize("arguments", REFUSED)
def test_a_mistake_gets_a_short_message_with_its_cause(refusal, arguments):
    assert REFUSED[arguments] in refusal(*arguments.split())


@pytest.mark.parametrize(
    ("arguments", "field", "solver", "optimizer"),
    [
        ("data=cubic", "mlp", "rk4", "gauss_newton"),
        ("data=cubic solver=euler optimizer=sgd", "mlp", "euler", "sgd"),
        ("data=cubic solver=dopri5", "mlp", "dopri5", "adam"),
        ("data=cubic gradient=checkpoint", "mlp", "rk4", "adam"),
        ("data=cubic optimizer.lr=1e-3", "mlp", "rk4", "adam"),
        ("field=hamiltonian data.points=20", "hamiltonian", "leapfrog", "gauss_newton"),
    ],
)
def test_one_choice_brings_the_others(run, arguments, field, solver, optimizer):
    result = run(*arguments.split(), "trainer.max_steps=1")
    config = read_config(result.folder)
    assert (config["field"]["kind"], config["solver"]["kind"]) == (field, solver)
    assert result.metrics["optimizer"] == optimizer


def test_lightnings_own_defaults_are_taken(run, undrawn):
    usual = ["trainer.max_epochs=-1", "trainer.devices=auto", "trainer.gradient_clip_val=0"]
    metrics = run("data=cubic", "trainer.max_steps=2", *usual).metrics
    assert (metrics["optimizer"], metrics["steps"]) == ("gauss_newton", 2)


def test_a_file_named_like_a_built_in_option_is_refused(refusal, tmp_path):
    (tmp_path / "mine" / "field").mkdir(parents=True)
    (tmp_path / "mine" / "field" / "mlp.yaml").write_text("kind: mlp")
    assert "Rename the file" in refusal("--config-dir", "mine", "field=mlp")


@pytest.mark.parametrize("arguments", [["--help"], ["solver.steps=0"]])
def test_help_and_mistakes_load_no_pytorch(tmp_path, arguments):
    script = (
        "import atexit, sys; from relode.cli import main; "
        f"atexit.register(lambda: print('torch' in sys.modules)); main({arguments})"
    )
    ran = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert ran.stdout.split()[-1] == "False"
