"""Plans and policies against Riccati's equation, closed forms and SciPy."""

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from scipy.integrate import solve_ivp
from scipy.optimize import rosen, rosen_der

import relode
from relode.optim.bfgs import SideBySideBFGS

# An inverted pendulum in millimetres and kilonewtons, whose free motion grows by e⁸.
UNSTABLE = """x' = v; v' = 4 * x + 1000 * u; control u
x(0) = 1000 +- 300; v(0) = 0 +- 300; horizon = 4
running_cost = (x / 1000)^2 + u^2; final_cost = (v / 1000)^2"""
BOUNDED = "x' = u; control u in [-1, 2]; x(0) = 2 +- 0.2; horizon = 1; running_cost = x^2"


def riccati_costs(starts):
    plant, reach = np.array([[0, 1], [4, 0]]), np.diag([0, 1])

    def slope(_, flat):
        cost = flat.reshape(2, 2)
        return (plant.T @ cost + cost @ plant - cost @ reach @ cost + np.diag([1, 0])).ravel()

    cost = solve_ivp(slope, [0, 4], [0, 0, 0, 1], rtol=1e-10, atol=1e-12).y[:, -1].reshape(2, 2)
    return np.einsum("ni,ij,nj->n", starts / 1000, cost, starts / 1000)


def simulated_cost(controller, start):
    def slope(t, y):
        (u,) = controller(t, y[None, :2])[0].tolist()
        return [y[1], 4 * y[0] + 1000 * u, (y[0] / 1000) ** 2 + u**2]

    end = solve_ivp(slope, [0, 4], [*start, 0], rtol=1e-8, atol=1e-8).y[:, -1]
    return end[2] + (end[1] / 1000) ** 2


def test_bfgs_finds_each_rows_minimum_and_retreats_from_a_failure():
    values = torch.nn.Parameter(torch.tensor([[-1.2, 1.0], [2.0, -1.0], [40.0, 0.0]]).double())
    (optimizer := SideBySideBFGS(values)).restart(torch.eye(2).double())
    for _ in range(120):
        points = values.detach().numpy()
        values.grad = torch.from_numpy(np.array([rosen_der(row) for row in points]))
        optimizer.step(losses=values.new_tensor([rosen(row) if row[0] < 5 else np.nan for row in points]))
    torch.testing.assert_close(optimizer.accepted, torch.ones(3, 2).double(), atol=1e-5, rtol=0)


def test_a_plan_for_an_unstable_plant_has_riccatis_cost(run, typed):
    result = run(*typed(UNSTABLE), "model=plan", "field.nodes=33", "trainer.max_steps=180")
    metrics, start = result.metrics, np.array([1000.0, 0])
    assert metrics["nominal/cost"] == pytest.approx(riccati_costs(start[None])[0], rel=1e-3)
    assert metrics["idle/nominal/cost"] == pytest.approx(
        (4 + np.sinh(16) / 4) / 2 + (2 * np.sinh(8)) ** 2, rel=1e-6
    )
    assert pd.read_csv(result.folder / "tables/nominal.csv").cost.iloc[-1] == pytest.approx(
        metrics["nominal/cost"]
    )


def test_a_policy_has_riccatis_cost_and_is_predicted_and_exported(run, typed, refusal):
    result = run(*typed(UNSTABLE), "trainer.max_steps=100", "data.batch_size=32")
    policy, starts = relode.load(result.folder), np.array([[1000.0, 0], [1300, 300], [700, -300]])
    assert (policy.states, policy.controls, result.metrics["backend"]) == (["x", "v"], ["u"], "fused")
    costs = [simulated_cost(policy, start) for start in starts]
    np.testing.assert_allclose(costs, riccati_costs(starts), rtol=0.01)
    assert result.metrics["nominal/cost"] == pytest.approx(costs[0], rel=1e-5)
    assert result.metrics["plan/nominal/cost"] < result.metrics["idle/nominal/cost"]

    pd.DataFrame(starts[:, ::-1], columns=["V", "x"]).to_csv("starts.csv", index=False, sep=";")
    run("action=predict", f"run={result.folder}", "input=starts.csv", "output=paths.csv")
    paths = pd.read_csv("paths.csv")
    assert list(paths) == ["start", "t", "x", "v", "u", "cost"]
    np.testing.assert_allclose(paths.groupby("start").cost.last(), costs, rtol=1e-5)
    pd.DataFrame({"x": [1, 2], "v": [0, None]}).to_csv("starts.csv", index=False)
    assert "Start 2 has no value for v" in refusal(
        "action=predict", f"run={result.folder}", "input=starts.csv", "output=paths.csv"
    )


def test_an_exported_policy_keeps_its_bounds(run, typed):
    result = run(*typed(BOUNDED), "trainer.max_steps=3")
    run("action=export", f"run={result.folder}", "output=policy.onnx")
    states = np.array([[-1e9], [0.5], [2], [1e9]])
    (found,) = onnxruntime.InferenceSession("policy.onnx").run(None, {"t": np.array(0.25), "states": states})
    np.testing.assert_allclose(found, relode.load(result.folder)(0.25, states).detach(), atol=1e-10)
    assert ((found >= -1) & (found <= 2)).all()


@pytest.mark.parametrize("control", ["constant", "piecewise_constant", "polynomial"])
def test_a_plan_lies_on_its_bound_where_that_is_best(run, typed, control):
    nodes = ["field.nodes=4"] * (control != "constant")
    result = run(*typed(BOUNDED), "model=plan", f"field.control={control}", *nodes, "trainer.max_steps=63")
    assert result.metrics["nominal/cost"] == pytest.approx(7 / 3, rel=1e-3)
    assert -1 <= relode.load(result.folder)(0.5, torch.zeros(3, 1)).min() < -0.99


def test_a_plan_is_found_where_doing_nothing_blows_up(run, typed):
    text = "x' = x^2 + u; control u; x(0) = 1; horizon = 5; running_cost = x^2 + u^2"
    metrics = run(*typed(text), "model=plan", "field.nodes=17", "trainer.max_steps=180").metrics
    # Over an endless horizon, Hamilton–Jacobi–Bellman gives V′ = 2x² + 2x·√(x² + 1).
    assert metrics["nominal/cost"] == pytest.approx(2 / 3 * 2**1.5, rel=0.005)
    assert "idle/nominal/cost" not in metrics and "no finite cost" in metrics["idle/verdict"]


def test_a_plan_steers_around_a_cost_that_has_no_gradient(run, typed):
    text = """x' = u; y' = w; control u, w; x(0) = -1; y(0) = 0; horizon = 1
    running_cost = u^2 + w^2 + (1000 if x^2 + y^2 < 0.25 else 0); final_cost = 1000 * ((x - 1)^2 + y^2)"""
    metrics = run(*typed(text), "model=plan", "field.nodes=9", "trainer.max_steps=270").metrics
    assert metrics["nominal/cost"] == pytest.approx(
        (3**0.5 + np.pi / 6) ** 2, rel=0.02
    )  # tangent, arc, tangent


@pytest.mark.parametrize(
    "choice", ["model=plan field.nodes=5", "solver=rk4 solver.steps=8 gradient=checkpoint"]
)
@pytest.mark.slow
def test_a_run_goes_on_and_its_gradient_passes_the_test(run, typed, refusal, choice, monkeypatch):
    monkeypatch.setattr("relode.training.control.policy.FULL_STEPS", 10**6)
    arguments = typed(BOUNDED + " + u^2")
    trained = run(*arguments, *choice.split(), "trainer.max_steps=4")
    assert run(f"resume={trained.folder}", "trainer.max_steps=8").metrics["steps"] == 8
    assert run("action=gradcheck", f"run={trained.folder}").metrics["gradcheck/passed"]
    typed(BOUNDED)
    assert "have changed" in refusal(f"resume={trained.folder}", "trainer.max_steps=9")


def test_the_estimates_of_a_fit_are_controlled(run, typed, refusal, tmp_path):
    t = np.arange(60.0)
    heated = 20 + 15 * (1 - np.exp(-t / 10)) + np.random.default_rng(0).normal(0, 0.001, 60)
    pd.DataFrame({"time": t, "T": heated, "power": 3.0, "room": 20.0}).to_csv("heater.csv", index=False)
    (tmp_path / "heater.ode").write_text("T' = (room - T + gain * power) / tau\ngain ~ 2\ntau ~ 20")
    fit = run(
        "data=series", "data.path=heater.csv", "data.time=time", "field=equations", "field.path=heater.ode"
    )
    text = "control power in [0, 10]; T(0) = 20; horizon = 10; final_cost = -T"
    arguments = [f"data.fitted={fit.folder}", "model=plan", "field.nodes=2", "trainer.max_steps=63"]
    assert "fitted equations" in (message := refusal(*typed(text), *arguments)) and "'room'" in message
    result = run(*typed(f"{text}; room = 15"), *arguments)
    assert result.metrics["nominal/cost"] == pytest.approx(-(65 - 45 / np.e), rel=1e-3)
    assert "no typed equations" in refusal(*typed(text), f"data.fitted={result.folder}")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("data=control", "needs a file"),
        ("data=pendulum model=plan optimizer=adam", "BFGS"),
        ("data=pendulum model=plan field.hidden=[4]", "field.hidden does not apply"),
        ("data=pendulum trainer.precision=32", "float64"),
        ("data=corridor model=plan field.nodes=999", "from 1 to 1,024"),
    ],
)
def test_a_setting_without_a_meaning_is_refused(refusal, arguments, cause):
    assert cause in refusal(*arguments.split())


@pytest.mark.slow
def test_the_corridor_and_the_pendulum_are_solved(run, monkeypatch):
    monkeypatch.setattr("relode.training.control.policy.CANDIDATES", 32)
    monkeypatch.setattr("relode.training.control.policy.SCATTERED_STARTS", 47)
    assert run("data=corridor").metrics["nominal/cost"] < 62.19
    policy = relode.load(run("data=pendulum").folder)
    ends = policy.simulate(policy.new_starts(200, seed=5))[0][-1]
    assert (ends[:, 0].cos() < -0.95).double().mean() >= 0.95


def test_a_plan_stays_where_its_roots_are_defined(run, typed):
    text = """k' = -c; control c in [0, inf]; k(0) = 1; horizon = 1
    half = 0.5; running_cost = -sqrt(c); final_cost = -k^half"""
    metrics = run(*typed(text), "model=plan", "field.nodes=3", "trainer.max_steps=90").metrics
    assert metrics["nominal/cost"] == pytest.approx(-(2**0.5), rel=1e-4)


def test_a_short_pulse_is_not_stepped_over(run, typed):
    text = """x' = u + (100 if 7.01 < t < 7.03 else 0); control u; x(0) = 0
    horizon = 24; running_cost = u^2; final_cost = x^2"""
    metrics = run(*typed(text), "model=plan", "field.nodes=3", "trainer.max_steps=45").metrics
    assert (metrics["idle/nominal/cost"], metrics["nominal/cost"]) == pytest.approx((4, 4 / 25), rel=1e-4)


def test_a_plan_has_pieces_for_each_period(run, typed):
    text = "x'' = u - 100 * x; control u; x(0) = 1; x'(0) = 0; horizon = 10; final_cost = x^2"
    assert len(relode.load(run(*typed(text), "model=plan", "trainer.max_steps=1").folder).table) == 129


@pytest.mark.slow
def test_a_stiff_plant_gets_an_implicit_solver(run, typed):
    text = "x' = 1e6 * (y - x); y' = u; control u; x(0) = 1; y(0) = 1; horizon = 1; running_cost = x^2 + u^2"
    result = run(*typed(text), "model=plan", "field.nodes=3", "model.levels=1", "trainer.max_steps=27")
    assert result.metrics["nominal/cost"] == pytest.approx(np.tanh(1), rel=1e-3)
    assert relode.load(result.folder).integrator.solver.method == "radau5"
