import numpy as np
import pytest

from relode.data import densities
from relode.figures import densities as drawing


@pytest.fixture(autouse=True)
def few_points(monkeypatch):
    for name, count in (("TRAINING_POINTS", 3000), ("VALIDATION_POINTS", 200), ("TEST_POINTS", 500)):
        monkeypatch.setattr(densities, name, count)
    for name, count in (("SAMPLED_POINTS", 200), ("GRID", 12)):
        monkeypatch.setattr(drawing, name, count)


@pytest.fixture
def saved(tmp_path):
    """Writes columns as a table, and gives the overrides for their density."""

    def save(**columns):
        rows = (",".join(map(str, row)) for row in zip(*columns.values(), strict=True))
        (tmp_path / "points.csv").write_text("\n".join([",".join(columns), *rows]))
        return ["model=flow", "data=table", "data.path=points.csv", "field.hidden=[16,16]"]

    return save


@pytest.fixture
def rng():
    return np.random.default_rng(0)
