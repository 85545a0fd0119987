import sys

import pytest


@pytest.fixture(autouse=True)
def forgotten():
    """The stored runs' own modules are imported anew by each test, from its own folder."""
    yield
    for name in ("gated", "nets"):
        sys.modules.pop(name, None)
