"""Profiles, and the errors that allow for the noise, against closed forms and SciPy."""

import numpy as np
import pandas as pd
import pytest
import torch
from fits import DECAY, ORAL, fit, noise, oral
from scipy import stats
from scipy.integrate import odeint
from scipy.optimize import brentq, least_squares
from scipy.signal import lfilter

import relode


def test_an_unknown_that_runs_off_has_an_end_on_its_other_side():
    t = np.arange(20.0)
    y = np.exp(0.15 * t) * (1 + 0.0001 * t**2) + noise(0.2, 20)
    text = "y' = r * y * (1 - y / K); y(0) = y0; y0 ~ 1 in [0, inf]; r ~ 0.1 in [0, inf]; K ~ 50 in [0, inf]"

    def squares(top):
        return least_squares(
            lambda p: 1 / (1 / top + (1 / p[0] - 1 / top) * np.exp(-p[1] * t)) - y, [1, 0.15]
        ).cost

    end = brentq(lambda top: squares(top) / squares(np.inf) - 1 - stats.f.ppf(0.95, 1, 17) / 17, 50, 1e5)
    table = fit(text, {"t": t, "y": y}).parameters
    assert table.loc["K", ["low", "high"]].tolist() == pytest.approx([end, np.inf], rel=0.005)


def test_a_derived_quantity_has_one_interval_in_any_set_of_unknowns():
    t = np.repeat([0, 1, 2, 3, 5, 7, 14, 21, 30.0], 2)
    columns = {"t": t, "y": 90 * np.exp(-0.08 * t - 0.0003 * t**2) + noise(2, 18, 3)}
    ridge = fit(
        "y' = -a * y / (t + b); a ~ 1 in [0, inf]; b ~ 10 in [0, inf]; T = b * (10^(1 / a) - 1)", columns
    )
    direct = fit("y' = -(10^c - 1) / c * y / (T + (10^c - 1) * t); T ~ 10; c ~ 0.1 in [1e-6, inf]", columns)
    assert np.isnan(ridge.parameters.standard_error.a)
    keys = ["interval/T/low", "interval/T/high"]
    assert [ridge.metrics[key] for key in keys] == pytest.approx(
        [direct.metrics[key] for key in keys], rel=5e-3
    )
    assert ridge.metrics["derived_error/T"] == pytest.approx(direct.metrics["standard_error/T"], rel=0.5)


def test_a_function_of_one_unknown_has_that_ones_interval_and_a_product_survives_its_factors():
    t = np.arange(15.0)
    columns = {"t": t, "x": 5 * np.exp(-0.3 * t) + noise(0.4, 15)}
    plain = fit(DECAY + "; half = log(2) / k", columns).metrics
    ends = [plain[f"interval/k/{side}"] for side in ("low", "high")]
    assert [np.log(2) / plain[f"interval/half/{side}"] for side in ("high", "low")] == pytest.approx(
        ends, rel=2e-3
    )
    product = fit("x' = -k * x; k = a * b; a ~ 1 in [0, inf]; b ~ 1 in [0, inf]", columns).metrics
    assert [product[f"interval/k/{side}"] for side in ("low", "high")] == pytest.approx(ends, rel=0.02)


@pytest.mark.slow
def test_an_interval_does_not_end_where_a_trial_blows_up():
    laws = "P' = r * P^2 - k * L * P; E' = g * E * P - c * E^2 - d * E; L' = d * E - m * L\n"
    laws += "P(0) = 1; E(0) = 10; L(0) = 0\n"

    def unknowns(values):
        return "".join(f"{name} ~ {float(value)} in [1e-10, 1000]\n" for name, value in values.items())

    def slopes(y, _):
        return [
            y[0] * (0.11 * y[0] - 1e-4 * y[2]),
            y[1] * (0.5 * y[0] - 1e-4 * y[1] - 0.4),
            0.4 * y[1] - 0.1 * y[2],
        ]

    t = np.array([0, 3, 5, 6, 7, 8, 12, 16, 22.0])
    noisy = odeint(slopes, [1, 10, 0], t, rtol=1e-10)[1:, 1:] * np.exp(noise(0.4, (8, 2), 7))
    columns = {"t": t[1:], "E": noisy[:, 0], "L": noisy[:, 1]}
    table = fit(
        laws + unknowns({"r": 0.11, "k": 1e-4, "g": 0.5, "c": 1e-4, "d": 0.4, "m": 0.1}), columns
    ).parameters
    assert (table.high > 1.01 * table.estimate).all() and (table.low < 0.99 * table.estimate).all()


def test_records_that_share_no_unknown_are_fits_of_their_own():
    t, text = np.arange(30.0), "od' = mu * od; mu ~ 0.1 per record"
    drift = lfilter([0.03], [1, -0.9], noise(1, 30, 3))
    loud = pd.DataFrame({"well": "loud", "t": t, "od": 0.01 * np.exp(0.14 * t) + drift})
    quiet = pd.DataFrame({"well": "quiet", "t": t, "od": 0.01 * np.exp(0.02 * t) + noise(0.0003, 30, 1)})
    both, alone = (
        fit(text, pd.concat([loud, quiet], ignore_index=True), group="well"),
        fit(text, quiet, group="well"),
    )
    kept = ["estimate", "standard_error", "low", "high"]
    assert both.parameters.loc["mu/quiet", kept].tolist() == pytest.approx(
        alone.parameters[kept].iloc[0], rel=1e-3
    )
    assert both.predict(quiet[["well", "t"]]).od_std.tolist() == pytest.approx(
        alone.predict(quiet[["well", "t"]]).od_std.tolist(), rel=1e-3
    )


def test_subjects_that_differ_give_the_interval_of_their_own_estimates():
    """Each has the same times, so the shared slope is the mean of theirs, and Student's interval is exact."""
    t, slopes = np.arange(1.0, 9), 2 + noise(0.5, 12)
    values = slopes[:, None] * t + noise(0.1, (12, 8), 1)
    columns = {"id": np.arange(12).repeat(8), "t": np.tile(t, 12), "x": values.ravel()}
    result, each = fit("x' = a; x(0) = 0; a ~ 1", columns, group="id"), values @ t / (t @ t)
    a = result.parameters.loc["a"]
    assert a.robust_error == pytest.approx(stats.sem(each), rel=1e-6)
    assert (a.low, a.high) == pytest.approx(
        stats.t.interval(0.95, 11, each.mean(), stats.sem(each)), rel=1e-4
    )
    assert "The records differ" in result.metrics["residuals/warning"]


def test_how_subjects_differ_inflates_neither_their_own_errors_nor_their_band():
    rng, t, parts = np.random.default_rng(0), np.array([0.5, 1, 2, 3, 6, 9, 12, 24, 36, 48, 72, 96, 120]), []
    for subject in range(18):
        truth = np.array([1.2, 0.018, 8, 0.8]) * np.exp(rng.normal(0, [0.7, 0.25, 0.2, 0.4]))
        rows = pd.DataFrame({"id": subject, "t": t, "c": oral(t, *truth) + rng.normal(0, 0.3, 13)})
        parts.append(rows[0 if subject < 10 else 7 :])
    frame = pd.concat(parts, ignore_index=True)
    text = (
        ORAL
        + "k = CL / V; ka ~ 1 in [0.1, inf]; CL ~ 0.1 in [0, inf] per record; V ~ 8 in [0, inf] per record"
    )
    result = fit(text, frame, group="id")
    volumes = result.parameters.filter(like="V/", axis=0)
    assert ((volumes.high - volumes.low) / volumes.standard_error).median() == pytest.approx(4, rel=0.1)
    assert result.predict(frame[["id", "t"]]).c_std.median() == pytest.approx(
        1.2 * result.metrics["train/rmse"], rel=0.2
    )


def test_under_a_drift_the_aic_does_not_reward_a_needless_term():
    t, plain = np.arange(200.0), "y' = (K - y) / tau{}; y(0) = 0; K ~ 8; tau ~ 30"
    for seed in range(4):
        columns = {"t": t, "y": 10 * (1 - np.exp(-t / 40)) + lfilter([1], [1, -0.95], noise(0.03, 200, seed))}
        right, needless = (
            fit(plain.format(x), columns).metrics["aic"] for x in ("", " + c * y^2; c ~ 0.0001")
        )
        assert needless > right - 5
        # That of the true innovations, and five estimates that each cost 2 and gain about 1.
        assert right == pytest.approx(
            5 - 2 * stats.norm.logpdf(noise(0.03, 200, seed), 0, 0.03).sum(), abs=10
        )


def test_a_new_subject_with_an_old_number_gets_its_own_unknowns():
    t = np.arange(12.0)

    def subject(name, k):
        return pd.DataFrame({"id": name, "t": t, "x": 10 * np.exp(-k * t) + noise(0.05, 12, name)})

    frame = pd.concat([subject(name, 0.05 + 0.05 * name) for name in range(1, 6)], ignore_index=True)
    result = fit(DECAY + " per record", frame, group="id")
    found = result.predict(subject(1, 0.2), warmup=5)
    assert found.x.iloc[-1] == pytest.approx(10 * np.exp(-2.2), rel=0.05)
    assert "does not fit the training record" in " ".join(found.attrs["notes"])
    assert "does not fit" not in " ".join(result.predict(frame, warmup=5).attrs["notes"])


class Decay(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.k = torch.nn.Parameter(torch.tensor(0.5))

    def forward(self, t, y):
        return y @ torch.tensor([[-1.0]]) * self.k


def test_a_module_gets_the_errors_intervals_and_checks_of_its_equations():
    t = np.arange(200) * 0.05
    values = 10 * np.exp(-0.3 * t) + lfilter([0.04], [1, -0.9], noise(1, 200, 1))
    frame = pd.DataFrame({"t": t, "x": values * np.where(t == 4, 10, 1)})
    module, typed = relode.fit(frame, time="t", field=Decay(), test_fraction=0), fit(DECAY, frame)
    pd.testing.assert_frame_equal(module.parameters, typed.parameters[:1], rtol=1e-3)
    assert "robust_error" in module.parameters and "in row 80" in " ".join(module.notes)
    assert module.metrics["aic"] == pytest.approx(typed.metrics["aic"], abs=0.01)
    assert (module.metrics["model/form"], module.metrics["backend"]) == ("module", "fused")
    assert module.plot("profiles").axes[0].get_xlabel() == "k"


def test_threads_change_no_bit_of_a_fit_of_many_subjects(monkeypatch):
    t = np.arange(8.0)
    values = 5 * np.exp(-np.outer(0.3 + noise(0.05, 30), t)) + noise(0.05, (30, 8))
    columns = {"id": np.arange(30).repeat(8), "t": np.tile(t, 30), "x": values.ravel()}
    alone = fit(DECAY + " per record", columns, group="id").parameters
    monkeypatch.setattr("relode.identification.mechanistic.simulator.SHARED_WORK", 0)
    torch.set_num_threads(2)
    try:
        pd.testing.assert_frame_equal(
            fit(DECAY + " per record", columns, group="id").parameters, alone, check_exact=True
        )
    finally:
        torch.set_num_threads(1)


def test_derived_quantities_with_kinks_steps_and_poles():
    t = np.arange(20.0)
    columns = {"t": t, "x": np.exp(-0.2 * t) + noise(0.03, 20)}
    k = fit(DECAY, columns).parameters.loc["k"]
    inside = (k["estimate"] + k["low"]) / 2
    lines = f"fast = 1 if k > {inside} else 0; off = abs(k - {inside}); top = max(k, {inside}); pole = 1 / (k - {inside})"
    metrics = fit(f"{DECAY}; {lines}", columns).metrics
    wanted = {"fast": [0, 1], "off": [0, k["high"] - inside], "top": [inside, k["high"]]}
    for name, ends in wanted.items():
        assert [metrics[f"interval/{name}/{end}"] for end in ("low", "high")] == pytest.approx(ends, abs=3e-4)
    assert "derived/pole" in metrics and not [key for key in metrics if key.startswith("interval/pole")]
