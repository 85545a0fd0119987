import pytest

from relode.training.control import controller, plan, policy


@pytest.fixture(autouse=True)
def few_starts(monkeypatch):
    for name, count in (("TEST_STARTS", 24), ("VALIDATION_STARTS", 8), ("DRAWN_STARTS", 2)):
        monkeypatch.setattr(controller, name, count)
    for module in (plan, policy):
        monkeypatch.setattr(module, "CANDIDATES", 8)
    monkeypatch.setattr(policy, "SCATTERED_STARTS", 15)


@pytest.fixture
def typed(tmp_path):
    """Writes a problem, and gives the overrides for it."""

    def write(text):
        (tmp_path / "problem.ode").write_text(text, encoding="utf-8")
        return ["data=control", "data.path=problem.ode"]

    return write
