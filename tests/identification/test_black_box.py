"""The kinds of record on which a black-box fit is easily wrong, against their closed forms or SciPy."""

import json
import warnings

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.integrate import odeint
from scipy.signal import lfilter

import relode
from relode.identification.blackbox.delays import shifted
from relode.identification.blackbox.reduction import components
from relode.identification.blackbox.verdict import Trial, verdict
from relode.identification.records.outliers import wild
from relode.optim.least_squares.shooting.objective import LocalModel
from relode.optim.least_squares.stepwise import stepwise
from relode.optim.stages.stage_run import StageRun

pytestmark = pytest.mark.filterwarnings("error::relode.AccuracyWarning")


def steps(rng, rows=300):
    return rng.uniform(-1, 1, rows // 15 + 1).repeat(15)[:rows]


def lagged(seed, delay=0, noise=0.02):
    rng = np.random.default_rng(seed)
    u = steps(rng)
    truth = lfilter([0] * (delay + 1) + [0.1], [1, -0.9], u)
    return pd.DataFrame(
        {"t": np.arange(300.0), "u": u, "y": truth + noise * rng.normal(size=300), "truth": truth}
    )


def driven(slope, start, u, dt):
    states = [np.array(start, float)]
    for level in u[:-1]:
        states.append(odeint(lambda x, _, level=level: slope(*x, level), states[-1], [0, dt])[1])
    return pd.DataFrame({"t": dt * np.arange(len(u)), "u": u, "y": np.array(states)[:, 0]})


def fitted(frame, **keywords):
    return relode.fit(frame, time="t", outputs="y", inputs="u", progress=False, **keywords)


def error_on(result, frame, column="truth"):
    outputs = result.model.simulate(frame.t, frame.y[:20], frame.u).outputs[:, 0]
    return np.sqrt(np.mean((outputs - frame[column])[20:] ** 2))


def test_a_wild_reading_is_named_and_left_out_of_the_fit_and_of_a_warm_up():
    frame, other = lagged(0), lagged(1)
    frame.loc[123, "y"] = 850
    result = fitted(frame)
    assert "850 in row 123" in " ".join(result.notes) and error_on(result, other) < 0.01
    other.loc[15, "y"] = -750
    with pytest.warns(relode.AccuracyWarning, match="-750 in row 15"):
        assert error_on(result, other) < 0.01
    kept = fitted(frame, outliers=False, latent=0, hidden=[], ensemble=1)
    assert "wild" not in " ".join(kept.notes) and kept.metrics["train/rmse"] > 10


@given(st.integers(0, 1000), st.integers(1, 4), st.integers(8, 180))
def test_only_the_rows_of_a_glitch_are_wild(seed, length, first):
    rng, index = np.random.default_rng(seed), np.arange(200)
    values = np.sin(index / 9) + 3 * (index > 100) + 0.02 * rng.normal(size=200)
    values += np.where(index >= 40, 20 * 0.6 ** np.abs(index - 40), 0)  # a spike with a flank
    assert not wild(values, np.empty((200, 0))).any()
    values[first : first + length] = -9999
    found = np.flatnonzero(wild(values, np.empty((200, 0)))).tolist()
    assert set(range(first, first + length)) <= set(found) or abs(first - 40) < 12
    assert set(found) <= set(range(first, first + length))


def test_a_pulse_that_an_input_explains_is_kept():
    pulse = 1.0 * (np.arange(100) == 50)
    values = 9 * np.roll(pulse, 1) + 0.01 * np.random.default_rng(0).normal(size=100)
    assert wild(values, np.empty((100, 0))).sum() == 1 and not wild(values, pulse[:, None]).any()


def test_a_dead_time_is_found_reported_and_stored(tmp_path):
    result = fitted(lagged(0, delay=12))
    assert (result.metrics["delay/u"], result.metrics["model/latent"]) == (pytest.approx(12), 0)
    assert "delay" in " ".join(result.notes)
    result.model = relode.load(result.save(tmp_path / "run"))
    assert error_on(result, lagged(1, delay=12)) < 0.008
    assert fitted(lagged(0, delay=12), delay=7, latent=0, hidden=[], ensemble=1).model.delays == {"u": 7}
    with pytest.raises(relode.InputError, match="one for each"):
        fitted(lagged(0), delay=[1, 2])


def test_a_held_input_is_delayed_by_any_share_of_a_row():
    found = shifted(np.arange(5.0), np.array([[1.0], [1], [5], [5], [5]]), [1.25], "zoh")
    assert found[:, 0].tolist() == pytest.approx([1, 1, 1, 4, 5])


def test_an_integrator_is_linear_has_no_rest_and_a_band_that_grows():
    rng = np.random.default_rng(0)
    u = steps(rng, 200)
    result = fitted(
        pd.DataFrame({"t": range(200), "u": u, "y": 0.1 * (u.cumsum() - u) + 0.002 * rng.normal(size=200)})
    )
    assert result.verdict.startswith("A linear model explains") and "160 training rows" in result.verdict
    with pytest.raises(relode.InputError, match="no isolated rest"):
        result.model.steady_state(0.3)
    std = result.model.simulate(np.arange(3000), [1.0] * 20, np.zeros(3000)).std[:, 0]
    assert std[-1] > 2 * std[30]


@pytest.mark.slow
def test_a_servo_with_dry_friction_gives_its_equations():
    def record(seed):
        rng, x, v, rows = np.random.default_rng(seed), 0.0, 0.0, []
        for target in np.interp(np.arange(1500), np.arange(0, 1501, 150), rng.uniform(-0.1, 0.1, 11)):
            rows.append((force := 3000 * (target - x) - 600 * v, x))
            for _ in range(20):
                v += 2e-4 * (force - 150 * v - 25 * np.tanh(v / 4e-3)) / 60
                x += 2e-4 * v
        return pd.DataFrame(rows, columns=["u", "y"]).assign(t=0.004 * np.arange(1500))

    result, other = fitted(record(0)), record(1)
    assert result.metrics["model/form"] == "terms" and error_on(result, other, "y") < 0.05 * other.y.std()
    # The printed equations are typed equations, with the speed as the hidden state.
    field = relode.Equations(result.metrics["model/equations"])
    state = field._data.new_tensor([[0.0, 0.05]])
    slope = field(0.0, state, state[:, :1] + 40)[0].tolist()
    assert slope == pytest.approx([0.05, (40 - 7.5 - 25) / 60], rel=0.03)


def test_stepwise_selection_finds_the_best_of_all_subsets():
    rng = np.random.default_rng(0)
    design = rng.normal(size=(60, 7)) * 10.0 ** rng.uniform(-3, 3, 7)
    values = design[:, [1, 4]] @ (1 / design[:, [1, 4]].std(0)) + 0.1 * rng.normal(size=60)
    problem = design.T @ design, design.T @ values, values @ values
    for first in (np.zeros(7, bool), np.ones(7, bool)):
        chosen, weights, _ = stepwise(*problem, first, np.ones(7, bool), np.full(7, 0.2))
        assert np.flatnonzero(chosen).tolist() == [1, 4]
        assert weights[chosen] == pytest.approx(np.linalg.lstsq(design[:, chosen], values)[0])


@pytest.mark.parametrize("signs", [(-1, 1), (1, -1e30)])
def test_normal_equations_that_round_off_has_ruined_choose_no_terms(monkeypatch, signs):
    reduced = LocalModel.reduced

    def ruined(self):
        gram, slope, squares = reduced(self)
        return signs[0] * gram, slope, signs[1] * squares

    monkeypatch.setattr(LocalModel, "reduced", ruined)
    with warnings.catch_warnings(action="error"):
        result = relode.fit(lagged(0), time="t", inputs="u", outputs="y")
    assert result.metrics["test/rmse"] < 0.025


def test_a_model_for_which_no_first_state_is_found_is_not_to_be_trusted(monkeypatch):
    monkeypatch.setattr("relode.identification.blackbox.ensemble_fit.EnsembleFit.starts", lambda *_: None)
    result = relode.fit(lagged(0), time="t", inputs="u", outputs="y", max_time=1e-6)
    assert "not to be trusted" in result.verdict and "train/rmse" not in result.metrics


def test_a_learnt_field_stays_bounded_far_from_the_data_and_says_where_it_is():
    u = steps(np.random.default_rng(0))
    model = fitted(driven(lambda x, u: [0.35 * u - x + x**3], [0], u, 0.3)).model
    with pytest.warns(relode.AccuracyWarning) as caught:
        simulation = model.simulate(0.3 * np.arange(400), [0.0], np.r_[np.zeros(50), np.full(350, 8.0)])
    assert np.abs(simulation.outputs).max() < 20 and "first in row 50" in str(caught[0].message)
    assert not any(simulation.warnings[:50]) and "state outside training" in simulation.warnings[-1]
    assert simulation.std[-1] > 10 * simulation.std[40]


def test_another_time_unit_warns_and_a_runaway_is_an_error():
    t = np.arange(60.0)
    model = relode.fit(pd.DataFrame({"t": t, "y": np.exp(0.05 * t)}), time="t").model
    with pytest.warns(relode.AccuracyWarning, match="same unit"):
        model.simulate(t / 60, [1.0])
    with pytest.raises(relode.SolveError, match="diverges"):
        model.simulate(np.arange(600), [1.0])


@pytest.mark.parametrize(
    ("unseen", "training", "span", "is_linear", "words"),
    [
        (0.1, 0.1, 9, False, "better than a constant and a linear ODE"),
        (0.1, 3.0, 9, False, "not to be trusted"),
        (1.0, 0.95, 9, True, "Nothing was learnt"),
        (0.5, 0.1, 9, False, "nonlinear and better than a constant, but not clearly"),
        (0.6, 0.6, 9, True, "much is left unexplained"),
        (0.002, 0.002, 1, True, "A linear model explains"),
        (0.1, 0.1, 1, False, "too little data"),
    ],
)
def test_the_verdict_takes_the_long_simulation_into_account(unseen, training, span, is_linear, words):
    trials = (
        Trial(kind, {"model": error, "constant": 1, "linear": error if is_linear else 0.5}, rows, rows, rows)
        for kind, error, rows in (("held-out", unseen, 50), ("training", training, 200))
    )
    text = verdict(*trials, span, is_linear, False, 0, True)
    assert words in text and "200 training rows" in text


@pytest.mark.slow
def test_a_dead_time_is_kept_where_a_nonlinearity_hides_most_of_its_gain():
    def heater(x, _, power):
        flow, excess = x[0] - x[1], x[1] - 21
        return [0.02 * power - flow / 30, flow / 60 - excess / 100 - 1e-4 * excess**2]

    rng, states = np.random.default_rng(2), [np.full(2, 21.0)]
    u = rng.uniform(0, 100, 21).repeat(30)[:600]
    for power in np.r_[np.full(4, u[0]), u[:-5]]:
        states.append(odeint(heater, states[-1], [0, 5], (power,))[1])
    frame = pd.DataFrame({"u": u, "y": np.array(states)[:, 1] + 0.15 * rng.normal(size=600)})
    assert relode.fit(frame, dt=5, inputs="u").model.delays == {"u": pytest.approx(20)}


def test_a_linear_model_is_not_called_the_best_if_no_other_was_tried():
    frame = driven(lambda x, u: [u - x - x**3], [0], steps(np.random.default_rng(0), 150), 0.3)
    result = relode.fit(frame, time="t", inputs="u", outputs="y", max_time=1e-6)
    assert "other forms were not tried" in result.verdict and "explains" not in result.verdict


def test_a_verdict_on_noise_claims_no_comparison_with_forms_that_were_not_tried():
    errors = {"model": 0.3, "constant": 1, "linear": 0.3}
    trials = (Trial(kind, errors, 50, 50, 50) for kind in ("held-out", "training"))
    text = verdict(*trials, span=9, is_linear=True, leaves_noise=True, reach=0, is_searched=False)
    assert (
        text.startswith("A linear model explains") and "up to noise, so other forms can do no better" in text
    )


def test_inputs_that_moved_together_are_named_and_warn_when_they_part():
    frame = lagged(0).assign(idle=steps(np.random.default_rng(1)), twin=lambda own: 5 - 40 * own.u)
    result = relode.fit(frame, time="t", inputs=["u", "idle", "twin"], outputs="y")
    assert any("'u', 'twin' move together" in note for note in result.notes)
    assert "y' = " in repr(result)
    assert "warning" not in result.predict(frame, warmup=20)
    with pytest.warns(relode.AccuracyWarning, match="'u', 'twin' moved together"):
        parted = result.predict(frame.assign(u=np.where(frame.t < 100, frame.u, -frame.u)), warmup=20)
    assert (parted.warning[:100] == "").all() and (parted.warning[100:] != "").mean() > 0.7
    with pytest.warns(relode.AccuracyWarning, match="moved together"):
        result.model.steady_state([0.5, 0, 25])


@pytest.mark.parametrize("last", [1, 150, 10_000])
def test_a_time_limit_leaves_the_best_model_so_far(run, saved, monkeypatch, undrawn, last):
    """The clock is replaced by the count of steps. A network's members come last."""
    frame = driven(
        lambda x, u: [u - np.tanh(3 * x) - 0.2 * x], [0], steps(np.random.default_rng(0), 150), 0.3
    )
    step = StageRun.step

    def counted(self, optimizer, closure, number):
        is_late.append(number + 1 >= last or self.stage.name.startswith("member 2"))
        step(self, optimizer, closure, number)

    is_late = [False]
    monkeypatch.setattr(StageRun, "step", counted)
    monkeypatch.setattr(
        "relode.training.callbacks.stages.FitTimer.time_elapsed", lambda *_: 1e6 * is_late[-1]
    )
    result = run(*saved(frame), "data.inputs=[u]", "model.latent=0", "trainer.max_time=00:01:00:00")
    metrics = json.loads((result.folder / "metrics.json").read_text())
    assert metrics["status"] == "finished" and "cut short" in result.out and metrics["steps"] <= last
    assert metrics["test/rmse"] < (1.3 if last == 1 else 0.5) * metrics["test/linear_rmse"]
    assert relode.load(result.folder).simulate(frame.t, frame.y[:9], frame.u).outputs.shape == (150, 1)


def test_many_outputs_are_fitted_by_their_components_and_many_inputs_by_those_that_matter():
    rng, frame = np.random.default_rng(0), lagged(0, noise=0)
    gains = rng.uniform(1, 5, 30)
    outputs = pd.DataFrame(np.outer(frame.truth, gains) + 0.02 * rng.normal(size=(300, 30))).add_prefix("y")
    outputs = outputs.mask(rng.random(outputs.shape) < 0.1)
    inputs = pd.DataFrame(np.column_stack([steps(rng) for _ in range(20)])).add_prefix("u").assign(u7=frame.u)
    result = relode.fit(outputs.join(inputs), dt=1, inputs=list(inputs), progress=False)
    assert "principal component" in " ".join(result.notes) and "u7" in " ".join(result.notes)
    assert result.metrics["test/rmse"] < 0.025 and 0.9 < result.metrics["test/coverage"] < 0.995
    system = result.model.linearize(np.zeros(20))
    assert (-system.C @ np.linalg.solve(system.A, system.B))[:, 7] == pytest.approx(gains, rel=0.03)


def test_noisy_columns_of_a_wide_table_make_no_components():
    rng, t = np.random.default_rng(0), np.arange(500) / 10
    gains = rng.normal(size=(2, 200)) * rng.lognormal(0, 1.5, 200)
    table = np.c_[np.sin(t), np.cos(t)] @ gains + 0.1 * rng.normal(size=(500, 200))
    assert len(components((table - table.mean(0)) / table.std(0))[1]) == 2


def test_redundant_sensors_share_one_state_and_a_record_where_they_differ_warns():
    rng, frame = np.random.default_rng(0), lagged(0, noise=0)
    gains = np.array([1, -2, 3, 0.5])
    outputs = pd.DataFrame(np.outer(frame.truth, gains) + 0.01 * rng.normal(size=(300, 4))).add_prefix("y")
    result = relode.fit(outputs.assign(u=frame.u), dt=1, inputs="u", progress=False)
    assert "repeat each other" in " ".join(result.notes)
    assert pytest.approx(np.log([[0.9]]), rel=0.01) == result.model.linearize(0).A
    assert result.model.steady_state(1).outputs == pytest.approx(gains, rel=0.01)
    assert not any(result.model.simulate(frame.t, outputs[:20], frame.u).warnings)
    with pytest.warns(relode.AccuracyWarning, match="misses the warm-up"):
        result.model.simulate(frame.t, outputs[:20] + np.array([0.2, 0, 0, 0]), frame.u)
