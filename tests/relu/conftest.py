import pytest

from relode.training.tasks.function import FunctionTask


@pytest.fixture
def undrawn(monkeypatch):
    """Leaves out the figures that every run has, which take longer than the run."""
    monkeypatch.setattr(FunctionTask, "drawn", lambda *arguments: {})
