import pytest

from tunery_compiler.measuring import execution


@pytest.fixture(autouse=True)
def _brief_latency(monkeypatch):
    monkeypatch.setattr(execution, "_TIMING_S", 0)
