"""The command on generated systems and, where they are at hand, on published measurements."""

import numpy as np
import pandas as pd
import pytest
from scipy.integrate import odeint

import relode

ONE = "model.ensemble=1"
LAG = ["data.inputs=[u]", "model.latent=0", ONE]


def share(result):
    return result.metrics["test/rmse"] / result.metrics["test/constant_rmse"]


def test_a_cosine_gets_a_hidden_state(run, saved):
    t = np.linspace(0, 8 * np.pi, 101)
    result = run(*saved({"t": t, "y": np.cos(t)}), ONE)
    assert result.metrics["model/latent"] == 1
    assert share(result) < 1e-3
    assert result.metrics["test/constant_rmse"] == pytest.approx(
        np.mean((np.cos(t[81:]) - np.cos(t[:81]).mean()) ** 2) ** 0.5
    )


@pytest.mark.parametrize(("more", "bound"), [([], 0.05), (["optimizer=adam", "model.decay=1e-6"], 0.4)])
@pytest.mark.slow
def test_the_cubic_spiral_does_not_collapse(run, saved, more, bound):
    t, matrix = np.linspace(0, 5, 100), np.array([[-0.1, 2], [-2, -0.1]])
    x, y = odeint(lambda u, _: u**3 @ matrix, [2, 0], t).T
    result = run(*saved({"t": t, "x": x, "y": y}), "model.latent=0", ONE, *more)
    assert share(result) < bound
    assert "better than a constant and a linear ODE" in result.metrics["verdict"]


def test_missing_cells_repeats_and_uneven_times_leave_the_fit_exact(run, saved, lag):
    lag.loc[[0, 1, 17, 50, 51, 52, 110], "y"] = np.nan
    result = run(*saved(pd.concat([lag, lag[30:33]]).sort_values("t")), *LAG)
    assert result.metrics["test/rmse"] < 1e-3
    assert "no better than a linear ODE" in result.metrics["verdict"]


def test_other_units_and_dates_give_the_same_fit(run, saved, lag):
    lag["t"], lag["y"] = lag.t.round(3), lag.y + 0.3 * lag.y**2
    other = lag.assign(u=5e-4 * lag.u - 1, y=1e6 * lag.y + 3e7)
    other["t"] = pd.Timestamp("2024-01-01") + pd.to_timedelta((1000 * lag.t).round(), "h")
    plain, converted = (run(*saved(own), *LAG, "trainer.max_steps=24").metrics for own in (lag, other))
    for key in ("test/rmse", "val/rmse", "test/linear_rmse"):
        assert converted[key] == pytest.approx(1e6 * plain[key], rel=1e-3)


def test_the_held_out_rows_inform_nothing(run, saved, lag):
    other, weights = lag.assign(y=lag.y + 5 * (lag.index >= 96)), []
    for own in (lag, other):
        model = relode.load(run(*saved(own), *LAG, "trainer.max_steps=12").folder)
        weights.append({name: value.tolist() for name, value in model.state_dict().items()} | model.spec())
    assert weights[0] == weights[1]


@pytest.mark.slow
def test_whole_records_are_simulated_from_their_first_row_and_dose(run, saved):
    rng, records = np.random.default_rng(0), []
    for subject, dose in enumerate(rng.uniform(2, 6, 10)):
        t = np.r_[0, np.sort(rng.uniform(0, 12, 9 + subject % 3))]
        y = dose * (np.exp(-0.2 * t) - np.exp(-t)) + 0.01 * rng.normal(size=len(t))
        records.append(pd.DataFrame({"t": t, "subject": subject, "dose": dose, "y": y}))
    result = run(
        *saved(pd.concat(records)), "data.group=subject", "data.inputs=[dose]", "model.latent=1", ONE
    )
    assert result.metrics["test/rmse"] < 0.03  # the noise is 0.01


def test_a_saturated_sensor_hides_nothing_from_the_fit(run, saved):
    t = 0.2 * np.arange(200)
    result = run(*saved({"t": t, "y": np.minimum(np.cos(t), 0.7)}), "model.latent=1", ONE)
    assert "runs into 0.7" in result.out
    assert share(result) < 1e-3


@pytest.mark.slow
def test_noise_is_no_better_than_a_constant(run, saved):
    noise = np.random.default_rng(0).normal(size=100)
    result = run(*saved({"t": np.arange(100), "y": noise}), "model.latent=0", ONE)
    assert "no better than a constant" in result.metrics["verdict"]


def test_without_held_out_rows_the_verdict_says_so(run, saved, lag):
    metrics = run(*saved(lag), *LAG, "data.test_fraction=0", "trainer.max_steps=6").metrics
    assert "No rows were held out" in metrics["verdict"]
    assert "val/rmse" in metrics and not [key for key in metrics if key.startswith("test/")]


def test_divergence_of_every_member_fails_the_run(command, saved, lag):
    result = command(*saved(lag), *LAG, "optimizer=sgd", "optimizer.lr=1e12", "trainer.max_steps=60")
    assert result.code and result.metrics["status"] == "failed"
    assert "optimizer.lr" in result.err


@pytest.mark.renders
def test_the_figures_show_the_band_the_split_and_names_as_text(run, saved, lag, figures):
    result = run(*saved(lag.rename(columns={"y": "$x^$"})), *LAG, "trainer.max_steps=6")
    assert {path.stem for path in (result.folder / "figures").iterdir()} == {
        "fit",
        "residuals",
        "phase_portrait",
    }
    assert {"95 % band", "split", "data"} < {text.get_text() for text in figures["fit"].legends[0].texts}


@pytest.mark.slow
def test_the_pelts_are_fitted_through_both_cycles(run, measured):
    path = measured / "hudson-bay-lynx-hare.csv"
    columns = ["data.time=Year", "data.outputs=[Hare,Lynx]", "model.ensemble=3"]
    metrics = run("data=series", f"data.path={path}", *columns).metrics
    assert metrics["train/rmse"] < 6  # a fit that misses the second cycle is over 12
    assert "too little data" in metrics["verdict"]


def test_a_census_without_dynamics_gets_no_praise(run, measured):
    result = run("data=series", f"data.path={measured / 'parus.csv'}", "data.time=0", "model.latent=0", ONE)
    assert "no better than a constant" in result.metrics["verdict"]
