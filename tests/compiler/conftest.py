from dataclasses import replace

import pytest

from tunery_compiler.measuring import execution


@pytest.fixture(autouse=True)
def _brief_latency(monkeypatch):
    monkeypatch.setattr(execution, "_RUNS", replace(execution._RUNS, duration_s=0))
