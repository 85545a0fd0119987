from pathlib import Path

import pytest
import torch


@pytest.fixture(autouse=True)
def own_field(monkeypatch):
    """Makes `flawed.Field` importable, as it is for a user who runs from its folder."""
    monkeypatch.syspath_prepend(Path(__file__).parent)
    monkeypatch.delenv("FLAW", raising=False)
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)
