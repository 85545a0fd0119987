import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.integrate import odeint
from scipy.optimize import brentq, curve_fit, least_squares
from scipy.signal import lfilter

import relode
from relode.identification.mechanistic import profiles

PROBLEMS = runpy.run_path(str(Path(__file__).parents[3] / "scripts" / "equation_problems.py"))["PROBLEMS"]
TIMES = np.linspace(0, 6, 25)
DECAY = "x' = -k * x\nx(0) = a\nk ~ 1 in [0, inf]\na ~ 1"


def noise(size, deviation, seed=0):
    return np.random.default_rng(seed).normal(0, deviation, size)


def fit(text, times=TIMES, keywords=None, **columns):
    return relode.fit(pd.DataFrame({"t": times} | columns), time="t", equations=text, **keywords or {})


def decay(t, k, a):
    return a * np.exp(-k * t)


def subjects(count):
    rates = 0.5 * np.exp(noise(count, 0.3, 1))
    parts = [
        pd.DataFrame({"id": f"s{i}", "t": TIMES[i % 3 :: 3], "x": decay(TIMES[i % 3 :: 3], k, 3)})
        for i, k in enumerate(rates)
    ]
    frame = pd.concat(parts, ignore_index=True)
    return frame.assign(x=frame.x + noise(len(frame), 0.05)), rates


def fit_subjects(frame, **keywords):
    return relode.fit(
        frame, time="t", group="id", equations=DECAY.replace("inf]", "inf] per record"), **keywords
    )


@pytest.mark.parametrize(
    ("name", "squares", "errors"),
    [
        ("α-pinene", 19.8722, [5.07e-7, 4.91e-7, 3.10e-6, 2.32e-5, 8.38e-6]),
        ("gas oil", 5.2366e-3, [0.326, 0.308, 0.349]),
        ("theophylline, pooled", 274.449, [0.1752, 0.00884, 0.02355]),
        ("theophylline, per record", 47.066, [0.3072, 0.5763]),
        ("pelts", 594.745, [0.0351, 0.00164]),
    ],
)
def test_published_problems_get_scipys_fit_from_guesses_ten_times_off(measured, name, squares, errors):
    problem = PROBLEMS[name]
    guess = problem.truth * 10.0 ** ((-1) ** np.arange(len(problem.truth)))
    result = relode.fit(
        problem.frame(measured), equations=problem.equations(guess), residuals="raw", **problem.keywords
    )
    assert result.metrics["train/sum_of_squares"] == pytest.approx(squares, rel=2e-5)
    assert "wild" not in " ".join(result.notes)
    assert result.parameters.standard_error[: len(errors)].tolist() == pytest.approx(errors, rel=0.01)


def test_errors_intervals_aic_and_band_are_those_of_the_closed_form():
    data = decay(TIMES, 0.5, 3) + noise(25, 0.4)
    result = fit(DECAY, x=data)
    best, covariance = curve_fit(decay, TIMES, data, [1, 1], ftol=1e-14)
    squares, table = ((decay(TIMES, *best) - data) ** 2).sum(), result.parameters
    assert table.estimate.tolist() == pytest.approx(best, rel=1e-6)
    assert table.standard_error.tolist() == pytest.approx(covariance.diagonal() ** 0.5, rel=1e-5)
    assert result.correlations.k.a == pytest.approx(covariance[0, 1] / table.standard_error.prod(), rel=1e-5)

    def excess(k):
        rest = least_squares(lambda a: decay(TIMES, k, a) - data, [3])
        return 2 * rest.cost - squares * (1 + stats.f.ppf(0.95, 1, 23) / 23)

    ends = [brentq(excess, best[0], side) for side in (0.01, 5)]
    assert [table.low.k, table.high.k] == pytest.approx(ends, rel=1e-3)
    likelihood = stats.norm.logpdf(data, decay(TIMES, *best), (squares / 25) ** 0.5).sum()
    assert result.metrics["aic"] == pytest.approx(2 * 3 - 2 * likelihood)
    assert "robust_error" not in table
    slopes = np.array([-2 * decay(2, *best), decay(2, best[0], 1)])
    deviation = (slopes @ covariance @ slopes + squares / 23) ** 0.5
    assert result.predict(pd.DataFrame({"t": [2]})).x_std[0] == pytest.approx(deviation, rel=1e-5)


def test_profiles_that_would_take_too_long_give_way_to_the_linear_interval(monkeypatch):
    monkeypatch.setattr(profiles, "MOST_WORK", -np.inf)
    result = fit(DECAY, x=decay(TIMES, 0.5, 3) + noise(25, 0.4))
    k = result.parameters.loc["k"]
    assert (k.low, k.high) == pytest.approx(stats.t.interval(0.95, 23, k.estimate, k.standard_error))
    assert "would take too long" in result.notes[-1]


def test_robertsons_rates_are_found_from_guesses_ten_times_off():
    def slope(y, _):
        first, second = 0.04 * y[0] - 1e4 * y[1] * y[2], 3e7 * y[1] ** 2
        return [-first, first - second, second]

    times = np.geomspace(1e-5, 1e5, 40)
    data = odeint(slope, [1, 0, 0], np.r_[0, times], rtol=1e-10, atol=1e-20, mxstep=9999)[1:] * (
        1 + noise((40, 3), 0.01)
    )
    text = "A' = -a*A + c*B*C\nB' = a*A - b*B^2 - c*B*C\nC' = b*B^2\nA(0) = 1; B(0) = 0; C(0) = 0\n"
    result = fit(text + "a ~ 0.4\nb ~ 3e6\nc ~ 1e5", times, **dict(zip("ABC", data.T, strict=True)))
    assert result.parameters.estimate.tolist() == pytest.approx([0.04, 3e7, 1e4], rel=0.05)
    assert result.metrics["solver"] == "radau5"
    assert result.plot().axes[0].get_xscale() == "log"


def test_a_frequency_is_found_over_thirty_periods():
    times = np.linspace(0, 63, 500)
    result = fit("x'' = -w^2 * x\nw ~ 0.3 in [0, 15]", times, x=np.cos(3 * times) + noise(500, 0.1))
    assert result.parameters.estimate.to_dict() == pytest.approx(
        {"w": 3, "x(start)": 1, "x'(start)": 0}, abs=0.1
    )


def test_what_the_data_cannot_say_is_named():
    result = fit(
        "x' = -a * b * x - c\na ~ 1 in [0, inf]\nb ~ 2 in [0, inf]\nc ~ 1 in [0, 5]",
        x=decay(TIMES, 0.5, 3) + 0.1 + noise(25, 0.02),
    )
    warning, table = result.metrics["estimates/warning"], result.parameters
    assert "cannot tell apart a, b" in warning and "At a bound: c" in warning
    assert (table.estimate.c, table.low.c, table.high.a) == (0, 0, np.inf)
    assert not {"standard_error/a", "interval/a/high"} & set(result.metrics)


def test_optima_that_fit_alike_are_named_and_the_nearer_is_given():
    data = 2 / 1.8 * (decay(TIMES, 0.2, 5) - decay(TIMES, 2, 5)) + noise(25, 0.05)
    text = "g' = -ka*g\nb' = ka*g - ke*b\nx = b/V\ng(0) = 5; b(0) = 0\nka ~ {}\nke ~ {}\nV ~ 0.3"
    for guess, expected in (((1, 0.3), [2, 0.2]), ((0.3, 1), [0.2, 2])):
        result = fit(text.format(*guess), x=data)
        assert result.parameters.estimate[:2].tolist() == pytest.approx(expected, rel=0.1)
        assert "A different optimum fits alike" in result.metrics["estimates/warning"]


def test_drifting_residuals_get_the_error_of_their_true_covariance():
    times = np.linspace(0, 1, 3000)
    result = fit("x' = a\na ~ 1", times, x=2 * times + lfilter([0.6], [1, -0.8], noise(3000, 0.1)))
    table = result.parameters
    # For a smooth regressor, the factor is √((1 + ρ)/(1 − ρ)).
    assert (table.robust_error / table.standard_error).tolist() == pytest.approx([3, 3], rel=0.15)
    assert (table.high.a - table.low.a) / 2 == pytest.approx(1.96 * table.robust_error.a, rel=0.01)
    assert "autocorrelated" in result.metrics["residuals/warning"]


def test_an_output_with_more_noise_widens_its_unknown():
    times = np.linspace(0, 1, 200)
    columns = {"x": times + noise(200, 0.01), "y": times + noise(200, 0.1, 1)}
    table = fit(
        "x' = a\ny' = b\nx(0) = 0; y(0) = 0\na ~ 2; b ~ 2", times, {"residuals": "raw"}, **columns
    ).parameters
    assert table.robust_error.b == pytest.approx(0.1 / np.linalg.norm(times), rel=0.15)


def test_records_have_unknowns_of_their_own(monkeypatch):
    frame, rates = subjects(30)
    table = fit_subjects(frame).parameters
    index = frame.id.str[1:].astype(int).to_numpy()
    best, covariance = curve_fit(
        lambda t, a, *k: decay(t, np.array(k)[index], a), frame.t, frame.x, [3, *rates]
    )
    assert table.index[:2].tolist() == ["a", "k/s0"]
    assert table.estimate.tolist() == pytest.approx(best, rel=1e-5)
    assert table.standard_error.tolist() == pytest.approx(covariance.diagonal() ** 0.5, rel=1e-4)
    monkeypatch.setattr(profiles, "MOST_REFITTED", 30)
    pd.testing.assert_frame_equal(fit_subjects(frame).parameters, table, rtol=1e-3)


def test_new_records_are_predicted_with_and_without_measurements():
    frame, rates = subjects(12)
    result = fit_subjects(frame)
    new = pd.DataFrame({"id": ["s3", "unseen", *["seen"] * 3], "t": [2, 2, 0.5, 1, 2]})
    found = result.predict(new.assign(x=[np.nan, np.nan, decay(0.5, 0.9, 3), decay(1, 0.9, 3), np.nan]))
    expected = [decay(2, k, 3) for k in (rates[3], np.exp(np.log(rates).mean()), 0.9)]
    assert found.x[[0, 1, 4]].tolist() == pytest.approx(expected, abs=0.08)
    assert found.x_std[1] > 2 * max(found.x_std[0], found.x_std[4])
    assert result.model.simulate([2], record="s3").outputs[0, 0] == pytest.approx(found.x[0])
    assert result.model.field("s3").k.item() == pytest.approx(result.parameters.estimate["k/s3"])
    assert fit_subjects(frame, test_fraction=0.25).metrics["test/rmse"] < 0.5


def test_a_start_is_estimated_anew_from_a_warm_up():
    result = fit("x' = -k * x\ny' = k * x\ny(0) = 0\nk ~ 1", x=decay(TIMES, 0.5, 3) + noise(25, 0.001))
    found = result.predict(pd.DataFrame({"t": [0, 1, 4], "x": [50, decay(1, 0.5, 50), np.nan]}))
    assert [found.x[2], found.y[2]] == pytest.approx([decay(4, 0.5, 50), 50 - decay(4, 0.5, 50)], rel=2e-3)
    assert 0 < found.y_std[2] < 0.1


def test_a_network_learns_the_missing_term():
    times, pushes = np.arange(120) / 5, np.random.default_rng(0).uniform(0, 1.8, 12).repeat(10)
    states = [0.0]
    for push in pushes[:-1]:
        states.append(odeint(lambda x, _, push=push: push - 2 * x / (0.5 + x), states[-1], [0, 0.2])[1, 0])
    result = fit("x' = u - loss\nloss = net(x)\nx(0) = 0", times, u=pushes, x=states + noise(120, 0.005))
    found = result.predict(pd.DataFrame({"t": times, "u": pushes}))
    assert (found.loss - 2 * found.x / (0.5 + found.x)).abs().mean() < 0.01
    assert result.plot("net1").axes[0].get_xlabel() == "x"


@pytest.mark.parametrize(
    ("text", "columns", "message"),
    [
        ("x' = -k * flw\nk ~ 1", {"flow": 1}, "Line 1 .*no such column. Did you mean 'flow'"),
        ("x' = -k * V\nV = 2\nk ~ 1", {"V": 1}, "Line 2 .*both a column and a constant"),
        ("x' = -k * x\nk ~ 1", {"k": 1}, "both a column and an unknown"),
        ("X' = -k * X\nk ~ 1", {}, "Nothing to fit.*differ in case"),
        ("x' = -k * x\nx(-1900) = 1\nk ~ 1", {}, r"far before the data.*x\(start\)"),
        ("x' = -k * x\nx(1) = 1\nk ~ 1", {}, "after the first row"),
        ("x' = r\nr = log(k - 2)\nk ~ 1 in [0, 1]", {}, "begins with r, in line 2"),
        ("x' = k * x^2\nx(0) = 1\nk ~ 1 in [1, 2]", {}, "at the time 1, the solution blows up"),
        ("x' = -k * sign(x)\nx(0) = 1\nk ~ 1 in [1, 2]", {}, "switches back and forth"),
        ("x'' = -k * x\nx(0) = 1; x'(0) = 0\nk ~ 1e16 in [1e16, inf]", {}, "budget"),
    ],
)
def test_equations_that_do_not_suit_the_data_are_refused(text, columns, message):
    with pytest.raises(relode.RelodeError, match=message):
        fit(text, x=decay(TIMES, 0.5, 3), **columns)


def test_a_state_may_run_empty_under_a_root():
    result = fit(
        "x' = -flow\nflow = k * x^n\nk ~ 2\nn ~ 0.7", x=np.maximum(2 - 0.5 * TIMES, 0) ** 2 + noise(25, 0.005)
    )
    assert result.parameters.estimate.tolist() == pytest.approx([1, 0.5, 4], rel=0.02)
    assert result.predict(pd.DataFrame({"t": [0, 6]})).flow[1] == 0


def test_a_fit_that_stops_at_the_edge_of_the_solvable_says_so():
    result = fit("x' = -k * sign(x - 1)\nk ~ 0.3", x=np.maximum(5 - 1.6 * TIMES, 1) + noise(25, 0.02))
    assert "not to be trusted" in result.verdict and "tanh" in result.verdict


def test_logarithms_are_fitted_through_twenty_six_decades():
    result = fit("x' = -k * x\nk ~ 2", 10 * TIMES, {"residuals": "log"}, x=np.exp(-10 * TIMES))
    assert result.parameters.estimate.tolist() == pytest.approx([1, 1], rel=1e-6)


def test_later_times_go_on_from_the_training_start_or_are_warned_of():
    data, later = decay(TIMES, 0.5, 3) + noise(25, 0.001), pd.DataFrame({"t": [8]})
    result = fit("x' = -k * x\nhalf = log(2) / k\nk ~ 1", x=data)
    assert result.predict(later).x[0] == pytest.approx(decay(8, 0.5, 3), rel=0.01)
    k, metrics = result.parameters.loc["k"], result.metrics
    assert metrics["derived/half"] == pytest.approx(np.log(2) / k.estimate)
    assert metrics["derived_error/half"] == pytest.approx(np.log(2) / k.estimate**2 * k.standard_error)
    with pytest.warns(UserWarning, match="starts afresh at its first row, at 8"):
        assert fit("x' = -k * x\nx(start) = 3\nk ~ 1", x=data).predict(later).x[0] == 3


def test_undetermined_unknowns_do_not_make_white_noise_look_correlated():
    assert (
        "robust_error"
        not in fit("x' = -a * b * x\na ~ 1\nb ~ 1", x=decay(TIMES, 0.5, 3) + noise(25, 0.03)).parameters
    )


def test_a_guess_on_a_plateau_is_left():
    result = fit("x' = -k * x\nk ~ 1 in [0, inf]", 1e5 * TIMES, x=decay(TIMES, 0.5, 3) + noise(25, 0.01))
    assert result.parameters.estimate.k == pytest.approx(5e-6, rel=0.02)


def test_a_pulse_that_the_solver_steps_over_is_fitted_with_shorter_steps():
    times = np.arange(0, 1001.0, 50)
    text = "x' = a * exp(-pi * ((t - 871.3) / 0.5)^2) - x / 100\nx(0) = 0\na ~ 0.5"
    result = fit(text, times, x=np.exp((871.3 - times) / 100) * (times > 871))
    assert result.metrics["parameters/a"] == pytest.approx(2, rel=1e-3)
    assert "steps up to" in " ".join(result.notes) and "refined/warning" not in result.metrics
    assert result.predict(pd.DataFrame({"t": [0, 900]})).x[1] == pytest.approx(np.exp(-0.287), rel=1e-3)


def test_a_column_of_numpy_numbers_as_objects_is_read():
    cells = pd.Series(list(decay(TIMES, 0.5, 3)), dtype=object)
    assert fit(DECAY, x=cells).parameters.estimate.k == pytest.approx(0.5)


def test_doubtful_settings_are_remarked():
    data = decay(TIMES, 0.5, 3) + noise(25, 0.01)
    with pytest.raises(relode.InputError, match="repeats one dose"):
        fit(f"{DECAY}\nx += dose", x=data, dose=0.01)
    assert (
        "finer solver"
        in fit(DECAY, keywords={"solver": relode.FixedStep("euler")}, x=data).metrics["refined/warning"]
    )
    with pytest.raises(relode.InputError, match="latent does not apply"):
        fit(DECAY, keywords={"latent": 1}, x=data)
