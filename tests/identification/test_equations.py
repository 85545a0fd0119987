"""A user's own equations, against SciPy's least squares."""

import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.integrate import odeint
from scipy.optimize import least_squares

import relode

SOURCE = """
import torch

class Field(torch.nn.Module):
    def __init__(self, **values):
        super().__init__()
        for name, value in values.items():
            setattr(self, name, torch.nn.Parameter(torch.tensor(float(value))))

class Predation(Field):
    def forward(self, t, y):
        hare, lynx = y.unbind(-1)
        return torch.stack([hare * (self.a - self.b * lynx), lynx * (self.d * hare - self.c)], -1)

class Spring(Field):
    def forward(self, t, y):
        return torch.stack([y[:, 1], -self.k * y[:, 0] - self.c * y[:, 1]], -1)

class Oral(Field):
    def forward(self, t, y):
        return torch.stack([self.ka * y[:, 1] - self.ke * y[:, 0], -self.ka * y[:, 1]], -1)

class Lag(Field):
    def forward(self, t, y, u):
        return self.a * self.b * u - self.c * y
"""


@pytest.fixture
def field(command):
    def choose(name, **values):
        Path("own_equations.py").write_text(SOURCE)
        Path("own/field").mkdir(parents=True)
        lines = [f"_target_: own_equations.{name}", *(f"{key}: {value}" for key, value in values.items())]
        Path("own/field/mine.yaml").write_text("\n".join(lines))
        return ["--config-dir=own", "field=mine"]

    return choose


def pelts(p, t):
    def slope(x, _):
        return [x[0] * (p[0] - p[1] * x[1]), x[1] * (p[3] * x[0] - p[2])]

    return odeint(slope, p[4:], t, rtol=1e-11, atol=1e-11)


@pytest.mark.parametrize(
    "residuals", ["scaled", *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("raw", "log"))]
)
def test_parameters_and_their_errors_are_those_of_least_squares(run, saved, field, residuals):
    t, truth = np.arange(14.0), [0.5, 0.01, 0.9, 0.027, 30, 10]
    data = pelts(truth, t) * np.exp(0.1 * np.random.default_rng(0).normal(size=(14, 2)))
    weigh = {"scaled": lambda x: x / data.std(0), "raw": lambda x: x, "log": np.log}[residuals]
    peer = least_squares(
        lambda p: (weigh(pelts(p, t)) - weigh(data)).ravel(), truth, "3-point", x_scale="jac"
    )
    errors = (2 * peer.cost / (28 - 6) * np.linalg.inv(peer.jac.T @ peer.jac).diagonal()) ** 0.5
    columns = saved({"t": 1900 + t, "hare": data[:, 0], "lynx": data[:, 1]})
    own = field("Predation", a=1, b=0.05, c=1, d=0.05)
    metrics = run(*own, *columns, "data.test_fraction=0", f"data.residuals={residuals}").metrics
    assert metrics["backend"] == "fused"
    assert [metrics[f"parameters/{name}"] for name in "abcd"] == pytest.approx(peer.x[:4], rel=2e-3)
    assert [metrics[f"standard_error/{name}"] for name in "abcd"] == pytest.approx(errors[:4], rel=0.02)
    assert metrics["train/rmse"] == pytest.approx(np.mean((pelts(peer.x, t) - data) ** 2) ** 0.5, rel=0.01)


def test_a_hidden_state_is_in_the_datas_units(run, saved, field):
    t = 1e-3 * np.arange(40)
    x = 1e3 * np.exp(-20 * t) * np.cos(300 * t)
    result = run(*field("Spring", k=2e4, c=1), *saved({"t": t, "x": x}), "model.latent=1")
    assert result.metrics["parameters/k"] == pytest.approx(300**2 + 20**2, rel=1e-3)
    assert result.metrics["parameters/c"] == pytest.approx(40, rel=1e-3)
    with pytest.raises(relode.InputError, match="trust"):
        relode.load(result.folder)
    assert relode.load(result.folder, trust=True).simulate(t, x[:5]).outputs[:, 0] == pytest.approx(x, abs=1)


@pytest.mark.slow
def test_parameters_that_the_data_leave_free_get_no_error(run, saved, field, lag):
    metrics = run(*field("Lag", a=2, b=3, c=4), *saved(lag[:40]), "data.inputs=[u]").metrics
    assert metrics["parameters/a"] * metrics["parameters/b"] == pytest.approx(1, abs=1e-3)
    assert [key for key in metrics if key.startswith("standard_error")] == ["standard_error/c"]
    assert "cannot tell apart a, b" in metrics["estimates/warning"]


@pytest.mark.slow
def test_a_neural_term_supplies_what_the_equations_lack(run, saved, field, lag):
    rows = lag.assign(y=lag.y + 2)[:60]
    arguments = [*field("Lag", a=1, b=1, c=1), *saved(rows), "data.inputs=[u]", "trainer.max_steps=24"]
    alone, mended = (run(*arguments, *more).metrics["test/rmse"] for more in ([], ["model.neural_term=true"]))
    assert mended < alone / 10


def test_equations_that_do_not_suit_the_columns_are_explained(refusal, saved, field, lag):
    assert "model.latent" in refusal(*field("Spring", k=1, c=1), *saved(lag[["t", "y"]]))


def test_the_steps_are_shortened_until_they_move_no_estimate(field):
    field("Oral", ka=1, ke=0.1)
    t = np.arange(30.0) + 0.5
    y = (np.exp(-0.15 * t) - np.exp(-1.2 * t)) * np.exp(np.random.default_rng(0).normal(0, 0.01, 30))
    module = runpy.run_path("own_equations.py")["Oral"]
    keywords = {"time": "t", "latent": 1, "residuals": "log", "test_fraction": 0, "progress": False}
    result = relode.fit(pd.DataFrame({"t": t, "y": y}), field=module(ka=1, ke=0.1), **keywords)
    exact = least_squares(
        lambda p: np.log((p[2] * np.exp(-p[1] * t) - p[3] * np.exp(-p[0] * t)) / y), [1.2, 0.15, 1, 1]
    )
    assert result.parameters["estimate"].tolist() == pytest.approx(exact.x[:2], rel=2e-3)
    assert result.metrics["refined/agrees"]
    coarse = relode.FixedStep("rk4", steps=1)
    result = relode.fit(pd.DataFrame({"t": t, "y": y}), field=module(ka=1, ke=0.1), solver=coarse, **keywords)
    assert "depend on the solver's errors" in result.metrics["estimates/warning"]
