import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.integrate import solve_ivp
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import relode
from relode.data import generated
from relode.data.options import SampleOptions
from relode.training.tasks.points import points_set

SMALL = ["data.points=60", "solver.steps=4", "field.nodes=2"]
OWN_FIELD = """
import torch

class Swirl(torch.nn.Module):
    def __init__(self, width, gain):
        super().__init__()
        self.mix, self.gain = torch.nn.Linear(width, width), gain
        self.unused = torch.nn.Parameter(torch.ones(2))
        self.frozen = torch.nn.Parameter(torch.ones(width), requires_grad=False)

    def forward(self, t, y):
        return self.gain * self.frozen * torch.sin(self.mix(y) + t)
"""


def test_the_main_job_classifies_the_circle_and_shows_it(tmp_path):
    ran = subprocess.run([sys.executable, "-m", "relode"], cwd=tmp_path, capture_output=True, text=True)
    assert ran.returncode == 0
    assert not [line for line in ran.stderr.splitlines() if "compiling its kernels" not in line]
    assert "test/accuracy" in ran.stdout and "Warning" not in ran.stdout
    (folder,) = tmp_path.glob("outputs/*/*")
    figures = {path.stem for path in (folder / "figures").iterdir()}
    assert figures >= {"features", "transformed", "paths", "decision_regions", "controls", "stability"}
    board = EventAccumulator(str(folder / "tensorboard")).Reload()
    assert set(board.Tags()["images"]) == figures
    assert {"train/loss", "test/accuracy", "step/backward_evaluations"} <= set(board.Tags()["scalars"])
    points = torch.rand(4000, 2, dtype=torch.float64) * 2 - 1
    radii = points.norm(dim=1) * 2
    points, radii = points[radii < 2] * torch.tensor([2, 0.8]), radii[radii < 2]
    assert (relode.load(folder)(points).argmax(1) == (radii > 1)).double().mean() > 0.98


@pytest.mark.parametrize("field", ["layer", pytest.param("mlp", marks=pytest.mark.slow)])
def test_every_gradient_mode_takes_the_same_steps(run, undrawn, field):
    def weights(*more):
        result = run(f"field={field}", "data.points=20", "optimizer=sgd", "trainer.max_steps=2", *more)
        return torch.nn.utils.parameters_to_vector(relode.load(result.folder).parameters())

    fine = ["solver=rk4", "solver.steps=64", "field.nodes=2"]
    direct = weights(*fine)
    assert (direct - weights(*fine, "optimizer.lr=1e-9")).abs().max() > 1e-3
    torch.testing.assert_close(
        weights(*fine, "gradient=checkpoint", "backend=torch"), direct, rtol=0, atol=1e-12
    )
    torch.testing.assert_close(weights(*fine, "gradient=adjoint"), direct, rtol=0, atol=1e-6)
    adaptive = ["solver=dopri5", "field.nodes=2", "gradient=adjoint", "gradient.solver=dopri8"]
    torch.testing.assert_close(weights(*adaptive), direct, rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    "choices",
    [
        "optimizer=lbfgs field.activation=softplus",
        "optimizer=adam field.activation=relu data.batch_size=16",
        "field=antisymmetric field.control=polynomial model.smoothness=1e-4",
        "field=hamiltonian field.control=piecewise_linear model.levels=2",
        "field=mlp field.activation=sin solver=heun2 backend=torch",
        "model.blocks=[3,5,2] solver=midpoint",
        "data=peaks data.task=regression",
        "data=function data.function=sin",
        "data=swiss_roll trainer.precision=32 backend=torch",
    ],
)
@pytest.mark.slow
def test_training_lowers_the_loss(run, undrawn, choices):
    before, after = (run(*SMALL, *choices.split(), f"trainer.max_steps={steps}") for steps in (0, 30))
    assert after.metrics["train/loss"] < 0.8 * before.metrics["train/loss"]


def test_a_classical_network_has_no_ode_to_refine(run):
    metrics = run("model.skip=false", "solver.steps=2", "field.width=6", "data.points=300").metrics
    assert metrics["test/accuracy"] > 0.95 and "refined/test/accuracy" not in metrics


def test_long_steps_are_found_to_overfit_the_discretisation(run, undrawn):
    result = run("solver.steps=3", "field.horizon=12", "data.points=300")
    assert result.metrics["test/accuracy"] > result.metrics["refined/test/accuracy"] + 0.05
    assert "overfitted" in result.out


@pytest.mark.parametrize("more", ["optimizer=gauss_newton", "gradient=adjoint"])
def test_a_field_of_ones_own_trains_and_loads_only_on_trust(run, undrawn, tmp_path, more):
    (tmp_path / "swirl.py").write_text(OWN_FIELD)
    (tmp_path / "mine" / "field").mkdir(parents=True)
    (tmp_path / "mine" / "field" / "swirl.yaml").write_text("_target_: swirl.Swirl\nwidth: 4\ngain: 0.5")
    choices = [
        "--config-dir",
        "mine",
        "field=swirl",
        "field.gain=2",
        "data.points=60",
        "solver.steps=8",
        more,
    ]
    before, after = (run(*choices, f"trainer.max_steps={steps}") for steps in (0, 20))
    assert after.metrics["train/loss"] < 0.9 * before.metrics["train/loss"]
    assert after.metrics["backend"] == "fused"
    with pytest.raises(relode.InputError, match="trust"):
        relode.load(after.folder)
    field = next(relode.load(after.folder, trust=True).network.flows()).field
    assert field.gain == 2 and (field.frozen == 1).all()


def test_a_saved_run_starts_a_deeper_one_with_the_same_controls(run, refusal, undrawn):
    shallow = run(*SMALL, "trainer.max_steps=5").folder
    deeper = run("data.points=60", f"model.start={shallow}", "field.nodes=4", "trainer.max_steps=0").folder
    points = torch.randn(20, 2)
    torch.testing.assert_close(relode.load(deeper)(points), relode.load(shallow)(points))
    assert next(relode.load(deeper).network.flows()).field.weight.shape == (4, 3, 3)
    assert "Only depth may change" in refusal(f"model.start={shallow}", "field.width=5")


def test_a_saved_run_brings_its_field_and_solver(run, undrawn):
    field = [
        "field=mlp",
        "field.hidden=[5]",
        "field.power=3",
        "field.control=piecewise_linear",
        "field.nodes=4",
    ]
    first = run("data.points=60", *field, "solver=rk4", "solver.steps=4", "trainer.max_steps=2")
    again = run("data.points=60", f"model.start={first.folder}", "trainer.max_steps=0")
    assert again.metrics["train/loss"] == pytest.approx(first.metrics["train/loss"], rel=1e-12)


def test_a_control_varies_over_time_or_the_run_says_that_it_does_not(run, undrawn):
    choices = ["data=cubic", "field.control=polynomial", "model.smoothness=1e-3", "trainer.max_steps=0"]
    varying = run(*choices)
    assert relode.load(varying.folder).field.control.nodes == 4 and "no effect" not in varying.out
    assert relode.load(varying.folder)(torch.ones(1, 2)).dtype == torch.float64
    assert "model.smoothness has no effect" in run(*choices, "field.nodes=1").out


def test_the_levels_show_in_tensorboard(run, undrawn):
    folder = run("data.points=60", "solver.steps=8", "model.levels=3", "trainer.max_steps=6").folder
    steps = EventAccumulator(str(folder / "tensorboard")).Reload().Scalars("level/steps")
    assert [event.value for event in steps] == [2, 2, 4, 4, 8, 8]


def test_the_cubic_spiral_is_fitted_and_predicted(run, tmp_path):
    result = run("data=cubic")
    assert result.metrics["train/mse"] <= 1e-6
    times, matrix = np.linspace(0, 1.5, 7), np.array([[-0.1, 2], [-2, -0.1]])
    truth = solve_ivp(lambda t, u: matrix.T @ u**3, (0, 1.5), [2, 0], t_eval=times, rtol=1e-10, atol=1e-10).y
    (tmp_path / "in.csv").write_text("t,u1,u2\n0,2,0\n" + "".join(f"{t},,\n" for t in times[1:]))
    run("action=predict", f"run={result.folder}", "input=in.csv", "output=out.csv")
    np.testing.assert_allclose(pd.read_csv("out.csv")[["u1", "u2"]], truth.T, atol=5e-3)


def test_the_bands_of_peaks_are_equally_wide_and_equally_drawn():
    # MATLAB's documentation gives the extremes as −6.55 and 8.11.
    points, labels = generated.peaks_bands(1000, np.random.default_rng(0))
    places = (generated.peaks_height(points) + 6.551) / (8.106 + 6.551) * 5
    assert np.bincount(labels).tolist() == [200] * 5
    assert (np.abs(places - labels - 0.5) < 0.502).all()


@pytest.mark.parametrize("choice", ["solver=euler", "solver=dopri5 gradient=adjoint"])
def test_the_kinetic_term_is_half_the_integral_of_the_squared_speed(run, undrawn, choice):
    arguments = ["data.points=40", "field.nodes=1", "model.decay=0", "trainer.max_steps=0", *choice.split()]
    plain, result = run(*arguments), run(*arguments, "model.kinetic=0.5")
    model, points = (
        relode.load(result.folder),
        points_set(SampleOptions(kind="circle", points=40), 0).train.inputs,
    )
    lift, block, _ = model.network.layers

    def slopes(t, state):
        return (speed := block.field(t, state[0])), speed.square().sum(1) / 2

    start = lift(model.scaled(torch.from_numpy(points))), torch.zeros(40).double()
    energy = relode.solve(slopes, start, block.times, solver=model.integrator.solver)[1][-1].mean().item()
    assert result.metrics["train/energy"] == pytest.approx(energy, rel=1e-3)
    assert result.metrics["train/loss"] == pytest.approx(plain.metrics["train/loss"] + 0.5 * energy, rel=1e-3)
    tested = run(*arguments, "model.kinetic=0.5", "action=gradcheck").metrics
    assert tested["gradcheck/passed"] and tested["gradcheck/loss"] == pytest.approx(
        result.metrics["train/loss"], rel=1e-3
    )
