import gc

import pytest


@pytest.fixture
def no_forced_collection(monkeypatch):
    """Energon collects all garbage in each pass, which takes far longer than reading a few samples."""
    monkeypatch.setattr(gc, "collect", lambda: 0)
