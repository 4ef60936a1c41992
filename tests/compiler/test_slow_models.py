"""A small model stands for a slow one, under limits that are made as small."""

import pytest

from tests.compiling import HOST, Notebook, packed, source_of
from tests.graphs import Graph
from tunery_compiler import findings
from tunery_compiler.building.manifest import read_manifest
from tunery_compiler.importing import import_source
from tunery_compiler.measuring import execution
from tunery_compiler.measuring.forked import CallFailed
from tunery_compiler.measuring.model_bench import ModelBench
from tunery_compiler.measuring.timing import Rounds


@pytest.fixture
def source(tmp_path):
    g = Graph()
    return source_of(g.save(tmp_path / "m.onnx", g.Sin(g.input("x", [4]))), g.values)


def test_it_is_run_once_and_not_raced(source, tmp_path, monkeypatch):
    monkeypatch.setattr(execution, "_TOO_SLOW_TO_REPEAT_S", 0)
    monkeypatch.setattr(findings, "SLOWEST_RACED_S", 0)
    monkeypatch.delattr(execution.LoadedModel, "timer")
    manifest = read_manifest(packed(source, tmp_path / "out", Notebook()))
    assert manifest.verification.status == "passed" and manifest.latency_ms > 0
    assert "too long for a race" in manifest.speed.not_compared


def test_a_comparison_that_cannot_end_in_time_is_not_begun(source):
    model = import_source(source, HOST)
    bench = ModelBench(model.program, [case.inputs for case in model.cases])
    with pytest.raises(CallFailed, match="too slow"):
        bench.model_seconds([model.defaults] * 2, Rounds(7, 60, 0), limit_s=0)
