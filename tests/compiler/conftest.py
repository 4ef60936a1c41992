import pytest

from tunery_compiler.verification import check


@pytest.fixture(autouse=True)
def _brief_latency(monkeypatch):
    monkeypatch.setattr(check, "_TIMING_S", 0)
