import pytest

from tunery_compiler import pipeline
from tunery_compiler.verification import performance


@pytest.fixture(autouse=True)
def _brief_timings(monkeypatch):
    monkeypatch.setattr(performance, "_TIMING_S", 0)
    monkeypatch.setattr(pipeline, "_COMPARING_S", 0.1)
