"""Readings and records that typed equations do not explain are named."""

import numpy as np
import pandas as pd
import pytest

import relode

pytestmark = pytest.mark.filterwarnings("error::relode.AccuracyWarning")

TEXT = "x' = u - k * x; k ~ 1"


def record(seed, start=1.0):
    t = np.linspace(0, 10, 80)
    x = 4 + (start - 4) * np.exp(-t / 2)
    return pd.DataFrame({"t": t, "u": 2.0, "x": x + 0.02 * np.random.default_rng(seed).normal(size=80)})


def test_a_warmup_that_the_equations_cannot_follow_warns():
    result, other = relode.fit(record(0), time="t", equations=TEXT), record(1, start=6)
    assert "warning" not in result.predict(other, warmup=40)
    with pytest.warns(relode.AccuracyWarning, match="misses the warm-up"):
        assert set(result.predict(other.assign(u=2.6), warmup=40).warning) == {"warm-up not followed"}
    with pytest.warns(relode.AccuracyWarning, match="misses the warm-up"):
        result.model.simulate(other.t, other.x[:40], 1.3 * other.u)
