import pytest

from tunery_compiler.verification import performance


@pytest.fixture(autouse=True)
def _brief_latency(monkeypatch):
    monkeypatch.setattr(performance, "_TIMING_S", 0)
