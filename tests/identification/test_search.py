"""What must hold of the whole search, which `trainer.max_steps` would turn off. Its budget is cut to keep them quick."""

import signal

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.integrate import odeint

import relode
from relode.identification.blackbox import budget

pytestmark = pytest.mark.filterwarnings("ignore::relode.AccuracyWarning")


@pytest.fixture(autouse=True)
def small_budget(monkeypatch):
    monkeypatch.setattr(budget, "SEARCH", 1.5)
    monkeypatch.setattr(budget, "MEMBERS", 0.1)


def cubic_lag(seed, rows=150):
    """y′ = u − y − y³ under steps, with noise."""
    rng = np.random.default_rng(seed)
    pushes, states = rng.uniform(-3, 3, rows // 6).repeat(6), [0.0]
    for push in pushes[:-1]:
        states.append(odeint(lambda y, _, push=push: push - y - y**3, states[-1], [0, 0.25])[1, 0])
    return pd.DataFrame({"t": np.arange(rows) / 4, "u": pushes, "y": states + rng.normal(0, 0.02, rows)})


def fit(frame):
    return relode.fit(frame, time="t", inputs=["u"], progress=False)


def test_the_held_out_rows_inform_no_choice():
    frame = cubic_lag(0)
    plain, spoilt = fit(frame).model, fit(frame.assign(y=frame.y + 5 * (frame.index >= 120))).model
    assert plain.form != "linear"
    assert plain.spec() == spoilt.spec()
    torch.testing.assert_close(plain.state_dict(), spoilt.state_dict(), rtol=0, atol=0)


def test_other_units_lead_to_the_same_choices():
    frame = cubic_lag(0)
    plain, converted = fit(frame), fit(frame.assign(t=3600 * frame.t, u=5e-4 * frame.u, y=1e6 * frame.y))
    for key in ("model/form", "model/latent", "model/window"):
        assert converted.metrics[key] == plain.metrics[key]
    for key in ("test/rmse", "val/rmse", "test/linear_rmse"):
        assert converted.metrics[key] == pytest.approx(1e6 * plain.metrics[key], rel=1e-3)


def test_the_band_covers_a_new_record_of_a_nonlinear_system_and_is_not_far_too_wide():
    other = cubic_lag(2, rows=600)
    found = fit(cubic_lag(1)).predict(other, warmup=10)
    assert ((found.y - other.y).abs() < 1.96 * found.y_std).mean() > 0.88
    assert found.y_std.median() < 2 * 0.02


def test_a_search_resumes_to_the_same_bits(saved, check_resuming, undrawn):
    check_resuming([*saved(cubic_lag(0)), "data.inputs=[u]"], {9: signal.SIGINT, 40: signal.SIGTERM})


class CubicLag(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = (torch.nn.Parameter(torch.tensor(0.5)) for _ in range(2))

    def forward(self, t, y, u):
        return u - self.a * y - self.b * y**3


def test_a_model_gets_the_same_estimates_as_text_and_as_a_module():
    frame, common = cubic_lag(0), {"time": "t", "inputs": ["u"], "test_fraction": 0}
    typed = relode.fit(frame, equations="y' = u - a * y - b * y^3; a ~ 0.5; b ~ 0.5", **common).metrics
    module = relode.fit(frame, field=CubicLag(), solver=relode.FixedStep("rk4", 4), **common).metrics
    for key in ("parameters/{}", "standard_error/{}"):
        for name in "ab":
            assert module[key.format(name)] == pytest.approx(typed[key.format(name)], rel=2e-3)
