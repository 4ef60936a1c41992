from dataclasses import replace

import pytest

from tunery_compiler.measuring import execution
from tunery_compiler.tuning import driver


@pytest.fixture(autouse=True)
def _brief_timings(monkeypatch):
    monkeypatch.setattr(execution, "_RUNS", replace(execution._RUNS, duration_s=0))
    monkeypatch.setattr(driver, "_COMPARING_S", 0.1)
