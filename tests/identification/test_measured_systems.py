"""What measured systems bring: outputs that are no states, high orders, step tests, dead times and smooth inputs."""

import json
import warnings

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.integrate import odeint
from scipy.signal import cheby1, cont2discrete, freqresp, lfilter, lsim

import relode
from relode.data.files.codes import without_codes
from relode.identification.blackbox import budget
from relode.identification.blackbox.residuals import Residuals
from relode.identification.blackbox.subspace import realisation
from relode.optim.least_squares.shooting import Track, Tracks

pytestmark = pytest.mark.filterwarnings("error::relode.AccuracyWarning")


def fit(u, y, **keywords):
    return relode.fit(pd.DataFrame({"u": u, "y": y}), dt=1, inputs="u", progress=False, **keywords)


def held(numerator, denominator, u):
    numerators, denominator, _ = cont2discrete((numerator, denominator), 1)
    return lfilter(numerators[0], denominator, u)


def noise(size, count, seed=0):
    return np.random.default_rng(seed).normal(0, size, count)


def levels(count, rows, low=-1, high=1, seed=0):
    return np.random.default_rng(seed).uniform(low, high, count).repeat(rows)


def tracks_of(u, y):
    free = np.array([[-np.inf], [np.inf]])
    track = Track.through(np.arange(len(u)) / 4, y[:, None], u[:, None], ["zoh"], free)
    return Tracks([track], torch.empty(0, dtype=torch.float64))


def response(system, frequency):
    states = np.linalg.solve(1j * frequency * np.eye(len(system.A)) - system.A, system.B)
    return (system.C @ states + system.D).item()


def exported(run, result, folder):
    run("action=export", f"run={result.save(folder / 'fit')}", "output=step.onnx")
    session = onnxruntime.InferenceSession("step.onnx")

    def step(state, level, dt):
        return session.run(
            None, {"state": state, "input": np.array([[level]], float), "dt": np.array([[dt]], float)}
        )

    return step, json.loads(session.get_modelmeta().custom_metadata_map["relode"])


@settings(max_examples=10)
@given(st.integers(2, 8), st.integers(0, 100))
def test_the_subspace_model_has_the_poles_of_the_system(order, seed):
    numerator, denominator = cheby1(order, 1, 0.9, analog=True)
    u = noise(1, 3000, seed)
    y = held(numerator, denominator, u)
    found = realisation(tracks_of(u, y / y.std()), latent=order - 1, has_feedthrough=False)
    poles = np.linalg.eigvals(found.matrix[:, :order]) / 4
    assert max(np.abs(poles - pole).min() for pole in np.roots(denominator)) < 0.02


@pytest.mark.slow
def test_a_linear_system_of_order_seven_is_found():
    system, u = cheby1(7, 2, 0.8, analog=True), noise(1, 1200)
    result = fit(
        u, held(*system, u) + noise(0.003, 1200, 1), delay=0, hold="zoh", latent=6, hidden=[], ensemble=1
    )
    for frequency, expected in zip(*freqresp(system, [0.1, 0.4, 0.75]), strict=True):
        assert response(result.model.linearize(0), frequency) == pytest.approx(expected, abs=0.01)


@pytest.fixture(scope="module")
def cell():
    """With a series resistance, behind a logger that is three rows late. Its current, and the fit."""
    u = levels(80, 5, 0, 10)
    acting = np.r_[np.full(3, u[0]), u[:-3]]
    return u, fit(u, 3.7 + held([0.2, 0.02], [20, 1], acting) + noise(0.001, 400), delay=3)


def test_an_output_that_follows_its_input_at_once(cell):
    u, result = cell
    model = result.model
    assert result.metrics["model/output_map"] == "linear" and result.metrics["test/rmse"] < 0.0013
    assert model.steady_state(5).outputs == pytest.approx(3.8, abs=1e-3)
    expected = (0.2j * 0.5 + 0.02) / (20j * 0.5 + 1) * np.exp(-1.5j)
    assert response(model.linearize(5), 0.5) == pytest.approx(expected, rel=0.02)
    typed = relode.fit(
        pd.DataFrame({"u": u, "y": model.simulate(np.arange(400), None, u).outputs[:, 0]}),
        dt=1,
        delay=3,
        equations=result.metrics["model/equations"],
    )
    assert typed.metrics["train/rmse"] < 2e-5


@pytest.mark.slow
def test_the_exported_step_has_the_feedthrough_and_the_delay_line(cell, run, tmp_path, undrawn):
    model = cell[1].model
    step, about = exported(run, cell[1], tmp_path)
    u, state, outputs = (
        np.r_[about["rest_inputs"], levels(10, 2, 0, 10, seed=1)],
        np.array([about["rest"]]),
        [],
    )
    for level in u:
        outputs.append(step(state, level, 0)[1].item())
        state = step(state, level, 1)[0]
    assert outputs == pytest.approx(model.simulate(np.arange(21), None, u).outputs[:, 0], rel=1e-8)


@pytest.mark.slow
def test_a_sensor_that_gives_a_magnitude(run, tmp_path, undrawn):
    u = levels(200, 5, -1.2, 2)
    result = fit(
        u, abs(held([0.04], np.polymul([1, 0.16], [1, 0.1, 0.25]), u)) + noise(0.02, 1000), ensemble=3
    )
    assert result.metrics["model/output_map"] == "network" and result.metrics["test/rmse"] < 0.025
    assert result.model.steady_state(-0.5).outputs == pytest.approx(0.5, abs=0.05)
    assert response(result.model.linearize(-0.5), 0) == pytest.approx(-1, abs=0.15)
    step, about = exported(run, result, tmp_path)
    state = np.array([about["rest"]])
    for _ in range(12):
        state, output = step(state, -0.5, 1)
    expected = result.model.simulate(np.arange(14), None, [*about["rest_inputs"], *[-0.5] * 13]).outputs[-1]
    assert output[0] == pytest.approx(expected, rel=1e-6)


def test_a_bent_sensor_is_fitted_in_the_output_map(monkeypatch):
    monkeypatch.setattr(budget, "SEARCH", 3.0)
    u = levels(40, 6)
    result = fit(u, np.sin(3.5 * held([1], [4, 1], u)) + noise(0.01, 240), latent=0, delay=0, ensemble=1)
    assert result.metrics["model/output_map"] == "network" and result.metrics["test/rmse"] < 0.02
    assert np.linalg.eigvals(result.model.linearize(0).A) == pytest.approx([-0.25], rel=0.03)


@pytest.mark.parametrize("delay", [0.4, 2.5])
def test_a_step_holds_its_own_delay_line(delay):
    """Steps of any length, within which the input changes only at whole times."""
    u = levels(12, 5) * (np.arange(60) >= 5)
    fine = np.arange(600) / 10
    y = lsim(([1], [4, 1]), u[(fine - delay + 1e-9).clip(0).astype(int)], fine, interp=False)[1]
    result = fit(u, y[::10], equations="y' = (u - y) / tau; tau ~ 3", delay=delay)
    assert response(result.model.linearize(0), 1) == pytest.approx(np.exp(-1j * delay) / (1 + 4j), rel=0.01)
    step = result.model.step()
    state, time = torch.zeros(1, len(step.description()["rest"]), dtype=torch.float64), 0
    for tenths in [10, 10, 10, 20, *[1, 2, 7, 20, 10, 5, 5] * 8]:
        state, output = step(state, state.new_tensor([[u[time // 10]]]), state.new_tensor([[tenths / 10]]))
        time += tenths
        assert output.item() == pytest.approx(y[time], abs=0.04)


@pytest.mark.parametrize(("before", "share"), [(60, 0), (10, 0.2)])
def test_a_step_test_gives_a_stable_rest(before, share):
    t = np.arange(310 + before)
    u = np.where((t >= before) & (t < before + 269), 70.0, 30.0)
    rise = held([0.3], np.polymul([130, 1], [21.7, 1]), np.r_[np.zeros(12), u[:-12] - 30])
    result = fit(u, 45.6 + rise + noise(0.07, len(t)), test_fraction=share)
    assert result.metrics["model/form"] == "linear"
    assert result.model.steady_state(70) == (pytest.approx([57.6], abs=1), True)


@pytest.mark.parametrize("hold", ["zoh", "cubic"])
def test_the_hold_of_a_smooth_input_is_chosen_by_the_fit(hold):
    fine = np.arange(2000) / 10
    curve = np.sin(0.5 * fine) + np.sin(0.23 * fine) + np.sin(0.9 * fine)
    acting = curve if hold == "cubic" else curve[::10].repeat(10)
    y = lsim(([1], [2, 1]), acting, fine, interp=hold == "cubic")[1]
    result = fit(curve[::10], y[::10] + noise(0.003, 200))
    assert (result.model.facts.holds, result.metrics["model/output_map"]) == ([hold], "none")
    assert np.linalg.eigvals(result.model.linearize(0).A) == pytest.approx([-0.5], rel=0.01)


@pytest.mark.parametrize("code", [-999, -99.9, 9999, -32768, 65535])
def test_a_code_far_from_the_readings_is_missing(code):
    values, notes = np.r_[np.linspace(15, 25, 20), [code] * 9], []
    assert np.isnan(without_codes(values, "u", "row {}".format, notes)).tolist() == [False] * 20 + [True] * 9
    assert f"Took {code:g} in 'u' for a code that means missing, in 9 row(s), first in row 20." in notes[0]


@pytest.mark.parametrize(
    "values", [[0, 999, 0, 999], [850, 999, 1013], [-80, -99, -60], [-999, -999], [1, 2, 99]]
)
def test_a_reading_that_looks_like_a_code_is_kept(values):
    assert without_codes(np.array(values, float), "u", str, []).tolist() == values


def test_a_code_in_an_input_does_not_reach_the_fit():
    u = levels(30, 10)
    y, u[104] = 2 * held([1], [4, 1], u) + noise(0.01, 300), -999
    result = fit(u, y, hidden=[], ensemble=1)
    assert result.metrics["test/rmse"] < 0.013 and any("-999 in 'u'" in note for note in result.notes)
    assert sum("-999" in note for note in result.notes) == 1
    with pytest.warns(relode.AccuracyWarning, match="means missing"):
        assert result.model.simulate(np.arange(300), y[:20], u).outputs[:, 0] == pytest.approx(y, abs=0.05)
    assert result.model.float().steady_state(0.5).outputs == pytest.approx(1, abs=0.01)


def test_errors_are_noise_only_if_they_are_white_and_unrelated_to_the_inputs():
    u, white = noise(1, 1000), noise(0.1, 1000, 1)
    tracks = tracks_of(u, white)
    others = [white + 0.03 * u, white + 0.03 * (u**2 - 1), white + 0.1 * np.sin(np.pi / 2 * np.arange(1000))]
    assert [Residuals(errors[:, None], tracks).are_noise(4) for errors in (white, *others)] == [
        True,
        False,
        False,
        False,
    ]


def test_another_orbit_within_the_trainings_ranges_is_marked():
    t = np.arange(150) * 0.2

    def orbit(start):
        return odeint(lambda x, _: [x[0] * (1 - 0.1 * x[1]), x[1] * (0.075 * x[0] - 1.5)], start, t)

    measured = orbit([10, 5]) + noise(0.3, (150, 2))
    model = relode.fit(pd.DataFrame(measured, columns=["prey", "predators"]), dt=0.2, progress=False).model
    assert not any(model.simulate(t[:80], measured[:20]).warnings)
    with pytest.warns(relode.AccuracyWarning, match="leaves what training saw"):
        marks = model.simulate(t, orbit([16, 8])[:20]).warnings
    assert all("state outside training" in mark for mark in marks[20:])


@pytest.mark.slow
def test_more_effort_is_no_worse_on_validation_and_a_spent_budget_is_named(monkeypatch):
    monkeypatch.setattr(budget, "SEARCH", 1.0)
    u = levels(40, 5, -2, 2)
    y = held([1], [3, 1], np.sign(u) * np.maximum(abs(u) - 0.7, 0)) + noise(0.003, 200)
    with warnings.catch_warnings(action="ignore"):
        usual, more = (fit(u, y, effort=effort, ensemble=1, delay=0) for effort in (None, 4))
    assert more.metrics["val/rmse"] < usual.metrics["val/rmse"]
    assert any("budget was spent" in note and "effort=3" in note for note in usual.notes)
    with pytest.raises(relode.InputError, match="effort does not apply to equations"):
        fit(u, y, effort=2, equations="y' = k * u - y; k ~ 1")


@pytest.mark.parametrize(("numerator", "size"), [([2], 0.02), ([2], 0), ([10, 2], 0.02), ([20, 2], 0.02)])
@pytest.mark.slow
def test_a_single_step_gives_a_model_that_also_steps_back(numerator, size):
    """The last system is a plain gain."""
    t = np.arange(100)
    result = fit(1.0 * (t >= 30), 5 + held(numerator, [10, 1], 1.0 * (t >= 30)) + noise(size, 100))
    assert result.metrics["model/form"] == "linear"
    assert result.model.simulate(t, [7.0], 1.0 * (t < 40)).outputs[-1] == pytest.approx(5, abs=0.1)


@pytest.mark.slow
def test_a_plain_gain_has_a_rest():
    u = levels(40, 6)
    result = fit(u, 2 * u + noise(0.01, 240))
    assert result.model.steady_state(0.5) == (pytest.approx([1], abs=0.01), True)
    assert "warning" not in result.predict(pd.DataFrame({"u": u, "y": 2 * u}), warmup=20)


@pytest.mark.slow
def test_a_dead_time_is_found_before_a_feedthrough():
    u = levels(40, 6)
    result = fit(u, held([5, 3], [5, 1], np.r_[np.full(5, u[0]), u[:-5]]) + noise(0.01, 240))
    assert (result.model.delays, result.model.latent, result.metrics["model/output_map"]) == (
        {"u": 5},
        0,
        "linear",
    )
