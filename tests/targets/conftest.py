from dataclasses import replace

import pytest

from tunery_compiler import pipeline
from tunery_compiler.measuring import execution


@pytest.fixture(autouse=True)
def _brief_timings(monkeypatch):
    monkeypatch.setattr(execution, "_RUNS", replace(execution._RUNS, duration_s=0))
    monkeypatch.setattr(pipeline, "_COMPARING_S", 0.1)
