import numpy as np
import pandas as pd
import pytest

from relode.training.tasks.series import SeriesTask


@pytest.fixture
def figures(monkeypatch):
    """The figures of the latest run."""
    drawn, draw = {}, SeriesTask.figures
    monkeypatch.setattr(SeriesTask, "figures", lambda self: drawn.update(draw(self)) or drawn)
    return drawn


@pytest.fixture
def saved(command):
    """Writes columns to data.csv, and gives the arguments that read it."""

    def save(columns):
        pd.DataFrame(columns).to_csv("data.csv", index=False)
        return ["data=series", "data.path=data.csv", "data.time=t"]

    return save


@pytest.fixture
def lag():
    """y′ = −y + u at uneven times, with a stepped u, from its closed form."""
    rng = np.random.default_rng(0)
    t, u, y = rng.uniform(0.1, 0.3, 120).cumsum(), rng.uniform(-1, 1, 15).repeat(8), [0.5]
    for gap, level in zip(np.diff(t), u, strict=False):
        y.append(level + (y[-1] - level) * np.exp(-gap))
    return pd.DataFrame({"t": t, "u": u, "y": y})
