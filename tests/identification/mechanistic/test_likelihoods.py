"""Noise lines and censored cells, against SciPy's distributions."""

import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from fits import fit, noise
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, stats

import relode
from relode.identification.mechanistic.cells import Cells
from relode.identification.mechanistic.likelihood import NoiseLines

LIKELIHOODS = runpy.run_path(str(Path(__file__).parents[3] / "scripts" / "equation_problems.py"))[
    "LIKELIHOODS"
]
TIMES = np.linspace(0, 8, 33)
CURVE = "x' = -k * x; x(0) = a; k ~ 1 in [0, inf]; a ~ 20 in [0, inf]\n"
DISTRIBUTIONS = {
    "normal": lambda mean, deviation: stats.norm(mean, deviation),
    "lognormal": lambda mean, deviation: stats.lognorm(deviation, scale=mean),
    "poisson": lambda mean, _: stats.poisson(mean),
    "negative_binomial": lambda mean, size: stats.nbinom(size, size / (size + mean)),
}


def log_likelihood(distribution, values, sides):
    is_discrete = hasattr(distribution.dist, "pmf")
    exact = distribution.logpmf(values) if is_discrete else distribution.logpdf(values)
    below = distribution.logcdf(values - 1 if is_discrete else values)
    return np.where(sides < 0, below, np.where(sides > 0, distribution.logsf(values), exact))


@pytest.mark.parametrize("family", DISTRIBUTIONS)
@given(st.integers(1, 30), st.sampled_from([-1, 0, 1]), st.floats(2, 30), st.floats(1.5, 8))
def test_a_cells_loss_and_slopes_are_those_of_its_distribution(family, value, side, mean, argument):
    def loss(point):
        return -2 * log_likelihood(DISTRIBUTIONS[family](*point), value, side)

    cells = Cells(*(np.array([part]) for part in (0, 0, 0, float(value), side, 1.0)))
    point = np.array([mean, argument])
    terms = NoiseLines([family]).terms(cells, point[None])
    slopes = [(loss(point + step) - loss(point - step)) / 2e-5 for step in 1e-5 * np.eye(2)]
    assert terms.losses[0] == pytest.approx(loss(point), rel=1e-7, abs=1e-9)
    assert 2 * terms.scores[0] == pytest.approx(slopes, rel=1e-4, abs=1e-6)
    assert np.linalg.eigvalsh(terms.informations[0]).min() > -1e-12


@pytest.mark.parametrize(
    ("line", "family", "argument", "truth"),
    [
        ("x ~ normal(0.3 + s * x); s ~ 1", "normal", lambda mean, s: 0.3 + s * mean, 0.1),
        ("x ~ lognormal(s); s ~ 1", "lognormal", lambda mean, s: s, 0.2),
        ("x ~ negative_binomial(s); s ~ 1", "negative_binomial", lambda mean, s: s, 6),
    ],
)
def test_estimates_intervals_and_aic_follow_the_likelihood(line, family, argument, truth):
    def distribution(k, a, s):
        mean = a * np.exp(-k * TIMES)
        return DISTRIBUTIONS[family](mean, argument(mean, s))

    drawn = distribution(0.4, 100, truth).rvs(random_state=1).astype(float)
    values, sides = drawn.clip(7, 90), (drawn > 90).astype(int) - (drawn < 7)
    cells = [
        f"{'<' * int(side < 0)}{'>' * int(side > 0)}{value}"
        for value, side in zip(values, sides, strict=True)
    ]

    def nll(logarithms):
        return -log_likelihood(distribution(*np.exp(logarithms)), values, sides).sum()

    result = fit(CURVE + line, {"t": TIMES, "x": cells})
    best, table = optimize.minimize(nll, np.log([0.4, 100, truth])), result.parameters
    assert sides.min() < 0 and result.metrics["train/nll"] == pytest.approx(best.fun, abs=1e-6)
    assert table.estimate.tolist() == pytest.approx(np.exp(best.x), rel=1e-3)
    assert result.metrics["aic"] == pytest.approx(2 * best.fun + 6, abs=1e-5)
    limit = 33 * np.log1p(stats.t.ppf(0.975, 31) ** 2 / 31)
    for end in (table.low.k, table.high.k):
        held = optimize.minimize(lambda rest, end=end: nll([np.log(end), *rest]), best.x[1:])
        assert 2 * (held.fun - best.fun) == pytest.approx(limit, rel=0.01)
    found = result.predict(pd.DataFrame({"t": [2.0]})).iloc[0]
    spread = DISTRIBUTIONS[family](found.x, argument(found.x, table.estimate.s)).std()
    assert (found.x_std**2 - found.x_curve_std**2) ** 0.5 == pytest.approx(
        spread * (33 / 31) ** 0.5, rel=0.02
    )


def test_a_constant_deviation_gives_the_intervals_and_the_band_of_least_squares():
    columns = {"t": TIMES, "x": 10 * np.exp(-0.4 * TIMES) + noise(0.3, 33)}
    plain, lined = fit(CURVE, columns), fit(CURVE + "x ~ normal(s); s ~ 1", columns)
    kept = ["estimate", "low", "high"]
    pd.testing.assert_frame_equal(lined.parameters[kept][:2], plain.parameters[kept], rtol=1e-4)
    assert lined.metrics["aic"] == pytest.approx(plain.metrics["aic"])
    later = pd.DataFrame({"t": [1.0, 9.0]})
    pd.testing.assert_frame_equal(lined.predict(later), plain.predict(later), rtol=0.04)


def test_limits_without_a_noise_line_are_fitted_by_normal_noise():
    values = 10 * np.exp(-0.4 * TIMES) + noise(0.3, 33)
    cells = [f"{value}" if value > 1.5 else "< 1.5" for value in values]
    implied, written = (fit(CURVE + line, {"t": TIMES, "x": cells}) for line in ("", "x ~ normal(s); s ~ 1"))
    assert implied.parameters.estimate.tolist() == pytest.approx(
        written.parameters.estimate.tolist(), rel=1e-5
    )
    assert "x ~ normal(x_sd)" in " ".join(implied.notes) and implied.model.text == CURVE
    assert "below this limit" in [text.get_text() for text in implied.plot().legends[0].texts]
    with pytest.raises(relode.InputError, match=r"Only typed equations take a limit.* <1.5 in row"):
        relode.fit(pd.DataFrame({"t": TIMES, "x": cells}), time="t")


def test_given_deviations_weigh_the_cells_and_are_not_needed_to_predict():
    deviations = np.linspace(0.05, 1, 33)
    values = 10 * np.exp(-0.4 * TIMES) + deviations * noise(1, 33)
    result = fit(CURVE + "x ~ normal(sd)", {"t": TIMES, "x": values, "sd": deviations})
    best, covariance = optimize.curve_fit(
        lambda t, k, a: a * np.exp(-k * t), TIMES, values, [1, 5], deviations, absolute_sigma=True
    )
    assert result.parameters.estimate.tolist() == pytest.approx(best, rel=1e-5)
    assert result.parameters.standard_error.tolist() == pytest.approx(covariance.diagonal() ** 0.5, rel=1e-4)
    assert result.model.simulate([20.0]).std[0, 0] == pytest.approx(np.median(deviations), rel=1e-3)
    assert result.predict(pd.DataFrame({"t": [20.0], "sd": 3.0})).x_std[0] == pytest.approx(3, rel=1e-3)
    too_small = fit(CURVE + "x ~ normal(sd / 3)", {"t": TIMES, "x": values, "sd": deviations})
    assert "as large as the noise lines allow" in too_small.metrics["residuals/warning"]


def test_counts_of_zero_before_the_curve_leaves_zero_are_fitted():
    counts = np.random.default_rng(0).poisson(3 * np.maximum(TIMES - 1, 0))
    result = fit("x' = r if t > 1 else 0; x(0) = 0; r ~ 1; x ~ poisson()", {"t": TIMES, "x": counts})
    assert result.metrics["parameters/r"] == pytest.approx(counts.sum() / np.maximum(TIMES - 1, 0).sum())


def test_equations_without_unknowns_are_simulated_and_scored():
    values = 10 * np.exp(-0.4 * TIMES) + noise(0.3, 33)
    errors, text = values - 10 * np.exp(-0.4 * TIMES), "x' = -0.4 * x; x(0) = 10\n"
    result = fit(text, {"t": TIMES, "x": values})
    assert result.metrics["train/rmse"] == pytest.approx(np.mean(errors**2) ** 0.5)
    assert result.parameters.empty and "no unknown" in result.verdict and result.plot().axes
    found = result.predict(pd.DataFrame({"t": [1.0]})).iloc[0]
    assert (found.x, found.x_std) == pytest.approx((10 * np.exp(-0.4), result.metrics["train/rmse"]))
    lined = fit(text + "x ~ normal(0.3)", {"t": TIMES, "x": values})
    assert lined.metrics["train/nll"] == pytest.approx(-stats.norm.logpdf(errors, 0, 0.3).sum())


@pytest.mark.parametrize(
    ("lines", "columns", "keywords", "message"),
    [
        ("x ~ normal(1, 2)", {}, {}, r"write x ~ normal\(deviation\).*no prior"),
        ("x ~ poisson(3)", {}, {}, r"write x ~ poisson\(\)"),
        ("k ~ normal(1)", {}, {}, "'k' is no state or derived quantity"),
        ("x ~ normal(1); x ~ poisson()", {}, {}, "gives the noise of x already"),
        ("y = 2 * x; x ~ normal(1)", {"y": 1.0}, {}, "'y' has no noise line"),
        ("y = 2 * x; x ~ normal(1); y ~ normal(1)", {}, {}, "'y' is not measured"),
        ("x ~ normal(1)", {}, {"residuals": "log"}, "residuals does not apply"),
        ("x ~ poisson()", {}, {}, "whole numbers from 0, but 'x' is 0.9"),
        ("x ~ lognormal(1)", {"x": TIMES}, {}, "positive measurements, but 'x' is 0 in row 0"),
        ("x ~ normal(sd)", {"sd": [1.0] * 32 + [None]}, {}, "needs 'sd' beside every measurement.* row 32"),
        ("x ~ normal(sd)", {"sd": TIMES}, {}, "row 0 .* the argument 0. The noise of line 2 rules that out"),
    ],
)
def test_noise_that_cannot_hold_is_refused(lines, columns, keywords, message):
    with pytest.raises(relode.RelodeError, match=message):
        fit(CURVE + lines, {"t": TIMES, "x": np.exp(-0.4 * TIMES)} | columns, **keywords)


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.slow] if name == "T cells" else []) for name in LIKELIHOODS],
)
def test_published_likelihoods_are_reached_from_the_files_as_they_are(measured, name):
    problem = LIKELIHOODS[name]
    guess = np.array([*problem.best.values()]) * 10.0 ** ((-1) ** np.arange(len(problem.best)))
    result = relode.fit(measured / problem.file, equations=problem.equations(guess), **problem.keywords)
    assert result.metrics["train/nll"] == pytest.approx(problem.nll, abs=0.01)
    assert "wild" not in " ".join(result.notes)


@pytest.mark.parametrize("seed", [0, 1, 2, 7])
def test_the_parts_of_a_deviation_cannot_cancel(seed):
    t = np.arange(12.0)
    columns = {"t": t, "y": 100 * np.exp(-0.3 * t) * (1 + noise(0.1, 12, seed))}
    free, bounded = (
        fit(
            f"y' = -k * y; k ~ 0.1; sd = a + b * y; y ~ normal(sd); a ~ 0.1 {bounds}; b ~ 0.1 {bounds}",
            columns,
        )
        for bounds in ("", "in [0, inf]")
    )
    assert free.metrics["aic"] == pytest.approx(bounded.metrics["aic"])
    assert free.metrics["interval/k/high"] - free.metrics["interval/k/low"] > 0.01
