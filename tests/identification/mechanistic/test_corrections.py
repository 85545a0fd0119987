"""What a default fit puts right by itself: holds, wild readings, and a better optimum."""

import numpy as np
import pandas as pd
import pytest
from fits import DECAY, fit, noise, oral
from scipy.optimize import least_squares
from scipy.signal import lfilter

import relode
from relode.identification.mechanistic import search

pytestmark = pytest.mark.filterwarnings("error::relode.AccuracyWarning")

LAG = "x' = (g * u - x) / tau; tau ~ 3; g ~ 2"
TIMES = np.arange(120) / 2


def held_lag(inputs):
    return lfilter([0, 1 - np.exp(-0.5)], [1, -np.exp(-0.5)], inputs)


def ramped_lag(inputs):
    decay, gain = np.exp(-0.5), 2 * (1 - np.exp(-0.5))
    return lfilter([1 - gain, gain - decay], [1, -decay], inputs)


RAMPS = np.interp(TIMES, np.arange(0, 61, 4), noise(1, 16) * (np.arange(16) > 0))
CURVE = np.sin(TIMES) + np.sin(0.37 * TIMES)


@pytest.mark.parametrize(
    ("inputs", "outputs", "hold"),
    [
        (np.sin(TIMES), (np.sin(TIMES) - np.cos(TIMES)) / 2, "cubic"),
        (RAMPS, ramped_lag(RAMPS), "linear"),
        (noise(1, 15).repeat(8), held_lag(noise(1, 15).repeat(8)), "zoh"),
        (noise(1, 120), held_lag(noise(1, 120)), "zoh"),
        (CURVE, held_lag(CURVE), "zoh"),
    ],
    ids=["smooth", "ramps", "steps", "white", "a curve that was held"],
)
def test_the_hold_follows_the_column_unless_the_fit_says_otherwise(inputs, outputs, hold):
    result = fit(LAG, {"t": TIMES, "u": inputs, "x": outputs + noise(0.01, 120, 1)})
    assert result.model.facts.holds == [hold]
    assert result.parameters.estimate[:2].tolist() == pytest.approx([1, 1], rel=0.02)
    assert ("interpolated" in " ".join(result.notes)) == (hold != "zoh")


@pytest.mark.parametrize(("delay", "hold"), [(1.3, "zoh"), (1.5, "zoh"), (0.7, "cubic")])
def test_a_dead_time_need_not_be_a_whole_number_of_rows(delay, hold):
    since = np.maximum(TIMES - delay - (5 if hold == "zoh" else 0), 0)
    columns = {"u": 1.0 * (TIMES >= 5), "x": -np.expm1(-since)}
    if hold == "cubic":
        columns = {"u": TIMES**2, "x": since**2 - 2 * since - 2 * np.expm1(-since)}
    result = fit(LAG + "; x(0) = 0", {"t": TIMES} | columns, delay=delay, hold=hold)
    assert result.parameters.estimate.tolist() == pytest.approx([1, 1], rel=1e-6)
    assert result.model.simulate(TIMES, inputs=columns["u"]).outputs[:, 0] == pytest.approx(
        columns["x"], abs=1e-4
    )


@pytest.mark.parametrize(
    ("count", "wild"),
    [(40, {8: 30}), (40, {0: 100}), (40, {39: -999}), (40, {5: -999, 6: -999, 20: 999}), (10, {4: 9.1})],
    ids=["decimal point", "first", "last", "codes", "short"],
)
def test_a_wild_reading_is_left_out_and_named(count, wild):
    times = np.linspace(0, 20, count)
    clean = pd.DataFrame({"t": times, "x": 10 * np.exp(-0.3 * times) + noise(0.05, count)})
    spoilt = clean.assign(x=pd.Series(wild).combine_first(clean.x))
    result, expected = fit(DECAY, spoilt), fit(DECAY, clean.assign(x=clean.x.drop([*wild])))
    pd.testing.assert_frame_equal(result.parameters, expected.parameters, rtol=1e-3)
    row, value = next(iter(wild.items()))
    assert any(f"{value} in" in note and f"in row {row}" in note for note in result.notes)
    assert len(wild) == 1 or f"in {len(wild)} row(s)" in " ".join(result.notes)
    assert "outliers=False keeps them" in " ".join(result.notes)
    assert fit(DECAY, spoilt, outliers=False).metrics["train/rmse"] > 1


@pytest.mark.parametrize("kind", ["relative noise", "a second phase", "heavy tails"])
def test_readings_that_are_only_noisy_or_unexplained_are_kept(kind):
    times = np.arange(30) / 2
    for seed in range(5):
        values = {
            "relative noise": 1000 * np.exp(-times + noise(0.15, 30, seed)),
            "a second phase": np.exp(-0.1 * times) + 6 * np.exp(-1.5 * times) + noise(0.01, 30, seed),
            "heavy tails": 10 * np.exp(-0.3 * times) + np.random.default_rng(seed).laplace(0, 0.2, 30),
        }[kind]
        assert "wild" not in " ".join(fit(DECAY, {"t": times, "x": values}).notes)


def test_a_wild_reading_is_left_out_of_a_warm_up_too():
    frame = pd.DataFrame({"t": TIMES[:40], "x": 10 * np.exp(-0.3 * TIMES[:40]) + noise(0.05, 40)})
    result = fit(DECAY, frame)
    with pytest.warns(relode.AccuracyWarning, match="-127 in row 8"):
        found = result.predict(frame.assign(x=frame.x.mask(frame.index == 8, -127)))
    assert found.x[0] == pytest.approx(10, abs=0.1) and "warning" not in found


def lagged_subjects():
    """Only some have the early samples that tell the lag."""
    rng, times, parts = np.random.default_rng(81), np.array([0.5, 1, 1.5, 2, 3, 6, 12, 24, 48, 96]), []
    for subject in range(48):
        t = times if rng.random() < 0.2 else times[7:]
        truth = np.array([1.2, 0.018, 8, 0.9]) * np.exp(rng.normal(0, [0.7, 0.2, 0.2, 0.5]))
        parts.append(pd.DataFrame({"id": subject, "t": t, "c": oral(t, *truth) + rng.normal(0, 0.3, len(t))}))
    return pd.concat(parts, ignore_index=True)


@pytest.mark.parametrize("searches", [pytest.param(True, marks=pytest.mark.slow), False])
def test_the_best_optimum_of_many_subjects_is_returned_even_if_only_a_profile_meets_it(monkeypatch, searches):
    frame = lagged_subjects()
    fits = [
        least_squares(lambda p: oral(frame.t, *p) - frame.c, [1, 0.02, 8, lag])
        for lag in (0.3, 0.8, 1.2, 1.7)
    ]
    best, *others = sorted(fits, key=lambda found: found.cost)
    ka, k, volume, lag = next(found.x for found in others if found.cost > 1.00001 * best.cost)
    if not searches:
        monkeypatch.setattr(search.Search, "best", lambda self: self.guess)
    text = f"""flow = ka * gut if t > lag else 0; gut' = -flow; A' = flow - k * A; gut(0) = 100; A(0) = 0; c = A / V
    ka ~ {ka} in [0.1, inf]; k ~ {k} in [0, inf]; V ~ {volume} in [0, inf]; lag ~ {lag} in [0, inf]"""
    result = fit(text, frame, group="id", residuals="raw")
    notes = list(result.notes)
    assert result.metrics["train/sum_of_squares"] == pytest.approx(2 * best.cost, rel=1e-5)
    assert len(result.parameters) == 4 and result.notes == notes and "not the optimum" not in " ".join(notes)


def test_a_delay_is_not_taken_for_a_product():
    with pytest.raises(relode.InputError, match=r"reads as a delay.* as delay\."):
        fit("x' = u(t - d) - x; d ~ 1", {"t": TIMES, "u": 1.0, "x": 1.0})


@pytest.mark.parametrize("line", ["poisson()", "negative_binomial(size); size ~ 3"])
def test_small_counts_among_many_zeros_are_not_wild(line):
    t = np.arange(60.0)
    for seed in range(8, 14):
        counts = np.random.default_rng(seed).poisson(8 * np.exp(-0.15 * t))
        notes = fit(f"y' = -k * y; k ~ 0.1; y ~ {line}", {"t": t, "y": counts}).notes
        assert not [note for note in notes if "wild" in note]
    counts[40] = 60
    notes = fit(f"y' = -k * y; k ~ 0.1; y ~ {line}", {"t": t, "y": counts}).notes
    assert any("1 wild reading(s) of 'y': 60 in row 40" in note for note in notes)


def test_dead_times_go_by_the_order_in_which_the_inputs_are_named():
    a, b = (noise(1, 12, seed).repeat(10) * (np.arange(120) >= 10) for seed in (1, 2))
    x = held_lag(2 * np.r_[np.zeros(2), a[:-2]] + np.r_[np.zeros(10), b[:-10]]) + noise(0.01, 120)
    text, columns = "x' = h * b + g * a - x; g ~ 1; h ~ 1", {"t": TIMES, "a": a, "b": b, "x": x}
    result = fit(text, columns, inputs=["a", "b"], delay=[1, 5])
    assert result.parameters["estimate"][["g", "h"]].tolist() == pytest.approx([2, 1], rel=0.01)
    assert result.model.inputs == ["a", "b"]
    assert np.ravel(result.model.steady_state([1, 0]).outputs) == pytest.approx(2, rel=0.01)
    assert any("are for b, a, in that order" in note for note in fit(text, columns, delay=[5, 1]).notes)


def test_steps_are_held_even_if_the_training_input_was_smooth():
    model = fit(LAG, {"t": TIMES, "u": RAMPS, "x": ramped_lag(RAMPS) + noise(0.002, 120)}).model
    assert model.facts.holds == ["linear"]
    outputs = model.simulate([0, 10, 20, 30, 40], inputs=[0, 0, 1, 1, 1]).outputs[:, 0]
    assert outputs == pytest.approx([0, 0, 0, 1, 1], abs=0.01)
