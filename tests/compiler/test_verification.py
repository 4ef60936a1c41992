import subprocess
import sys

import numpy as np
import pytest

from benchmarks.models.writer import BenchmarkModel
from benchmarks.planted_faults import FAULTS, measure
from tests.compiling import Notebook, build, source_of
from tests.graphs import SMALL_CNN_KERNELS, Graph, run_onnxruntime, small_cnn
from tunery.documents import Verification
from tunery.errors import InputError, TuneryError
from tunery_compiler.kernels.cpu.dense import DenseTemplate
from tunery_compiler.verification.comparison import compare
from tunery_compiler.verification.reference import reference_case
from tunery_worker.job_log import JobLogWriter
from tunery_worker.messages import Progress


def floats(*values, dtype=np.float32):
    return np.array(values, dtype)


@pytest.mark.parametrize(
    ("actual", "expected", "matches"),
    [
        (floats(100, 0.09), floats(100, 0), True),
        (floats(100, 0.11), floats(100, 0), False),
        (floats(2e-9), floats(1e-9), False),
        (floats(100, 0.9, dtype=np.float16), floats(100, 0, dtype=np.float16), True),
        (floats(100, 1.1, dtype=np.float16), floats(100, 0, dtype=np.float16), False),
        (floats(0), floats(0), True),
        (floats(1e-20), floats(0), False),
        (floats(), floats(), True),
        (floats(1, np.nan, -np.inf), floats(1, np.nan, -np.inf), True),
        (floats(1, np.nan), floats(1, 1), False),
        (floats(1, 1), floats(1, np.nan), False),
        (floats(np.inf), floats(-np.inf), False),
        (floats(5, np.inf), floats(1, np.inf), False),
        (floats(1, dtype=np.float64), floats(1), False),
        (floats(1, 1), floats(1), False),
        (np.array([10**15 + 1]), np.array([10**15]), False),
        (np.array(True), np.array(True), True),
        (np.array(1.0), np.array(1.0001), True),
    ],
)
def test_the_rule_for_matching(actual, expected, matches):
    assert (compare({"y": actual}, {"y": expected}).mismatch is None) == matches


def test_a_missing_output_is_a_mismatch():
    assert "'z'" in compare({"y": floats(1)}, {"y": floats(1), "z": floats(1)}).mismatch


def test_a_wrong_kernel_fails_verification(tmp_path, monkeypatch):
    pack = DenseTemplate.pack
    monkeypatch.setattr(DenseTemplate, "pack", lambda *arguments: pack(*arguments) * 1.01)
    notebook = Notebook()
    with pytest.raises(TuneryError, match="output 'logits' is off by") as caught:
        build(*small_cnn(tmp_path / "m.onnx"), tmp_path / "out", notebook)
    assert (caught.value.code, notebook.verdict.status) == ("verification_failed", "failed")
    assert notebook.verdict.onnxruntime_disagrees is True


@pytest.mark.parametrize("factor", [1, 1.1])
def test_sample_outputs_replace_onnx_runtime(factor, tmp_path):
    path, inputs = small_cnn(tmp_path / "m.onnx")
    samples = {"sample_inputs": tmp_path / "x.npz", "sample_outputs": tmp_path / "y.npz"}
    np.savez(samples["sample_inputs"], **inputs)
    np.savez(samples["sample_outputs"], logits=run_onnxruntime(path, inputs)["logits"] * factor)
    notebook = Notebook()
    if factor == 1:
        build(path, inputs, tmp_path / "out", notebook, **samples)
    else:
        with pytest.raises(TuneryError, match="disagrees with sample outputs"):
            build(path, inputs, tmp_path / "out", notebook, **samples)
    assert (notebook.verdict.reference, notebook.verdict.inputs) == ("sample outputs", "samples")
    assert notebook.verdict.onnxruntime_disagrees is (None if factor == 1 else False)


def case_for(graph, output, tmp_path, **samples):
    source = source_of(graph.save(tmp_path / "m.onnx", output), graph.values, **samples)
    return reference_case(source)


def test_generated_indices_span_their_table_and_stay_inside(tmp_path):
    graph = Graph()
    ids = graph.Cast(graph.Reshape(graph.input("ids", [4, 64], "int32"), [-1]), to=7)
    y = graph.Add(
        graph.Gather(graph.weights(900, 4), ids), graph.Gather(graph.weights(300, 4), ids)
    )
    ids = case_for(graph, y, tmp_path).inputs["ids"]
    assert 0 <= ids.min() < 30 and 270 < ids.max() < 300


def test_generated_masks_hold_both_values_and_leave_no_row_empty(tmp_path):
    graph = Graph()
    y = graph.Cast(graph.input("attention_mask", [200, 2], "int64"), to=1)
    mask = case_for(graph, y, tmp_path).inputs["attention_mask"]
    assert set(mask.ravel()) == {0, 1} and mask.any(axis=1).all()


def test_generated_floats_move_into_the_models_domain(tmp_path):
    graph = Graph()
    case = case_for(graph, graph.Log(graph.input("x", [50]), output="y"), tmp_path)
    assert np.isfinite(case.expected["y"]).all()


def test_a_model_that_only_gives_nan_needs_samples(tmp_path):
    graph = Graph()
    with pytest.raises(InputError, match="--sample-inputs"):
        case_for(graph, graph.Sqrt(graph.Sub(graph.input("x", [5]), 100.0)), tmp_path)


def test_samples_that_the_reference_rejects_are_the_users_fault(tmp_path):
    graph = Graph()
    y = graph.Gather(graph.weights(8, 2), graph.input("ids", [1], "int64", values=8))
    np.savez(tmp_path / "x.npz", **graph.values)
    with pytest.raises(InputError, match="cannot run the model on the sample inputs"):
        case_for(graph, y, tmp_path, sample_inputs=tmp_path / "x.npz")


def test_a_model_without_a_reference_needs_sample_outputs(tmp_path):
    graph = Graph()
    y = graph.Conv(graph.input("x", [1, 1, 4], "float64"), np.ones((1, 1, 2)))
    with pytest.raises(InputError, match="expected outputs") as caught:
        case_for(graph, y, tmp_path)
    assert str(tmp_path) not in caught.value.message


def test_telemetry_is_off_before_onnx_runtime_is_imported():
    script = """
import os, sys
del os.environ["ORT_DISABLE_TELEMETRY"]
class Spy:
    def find_spec(self, name, *_):
        if name == "onnxruntime":
            print(os.environ.get("ORT_DISABLE_TELEMETRY"), flush=True)
            os._exit(0)
sys.meta_path.insert(0, Spy())
import tunery_compiler.pipeline
tunery_compiler.verification.reference.import_onnxruntime()
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "1\n"


def test_an_empty_output_is_named_though_the_others_pass(tmp_path):
    g, notebook = Graph(), Notebook()
    x = g.input("x", [10])
    outputs = g.Neg(x), g.Compress(x, g.Greater(x, 99.0), output="hits")
    build(g.save(tmp_path / "m.onnx", *outputs), g.values, tmp_path / "out", notebook)
    assert (notebook.verdict.status, notebook.verdict.gaps) == ("passed", "output 'hits' is empty")


def test_outputs_that_are_all_nan_verify_nothing(tmp_path):
    g, notebook = Graph(), Notebook()
    path = g.save(tmp_path / "m.onnx", g.Sqrt(g.input("x", [3], values=[-1, -2, -3])))
    np.savez(tmp_path / "x.npz", **g.values)
    build(path, g.values, tmp_path / "out", notebook, sample_inputs=tmp_path / "x.npz")
    assert notebook.verdict.compared_nothing and "only NaN" in notebook.verdict.gaps


def test_the_log_tells_of_a_mismatch_that_has_no_size():
    lines, failed = [], Verification(status="failed", reference="sample outputs")
    JobLogWriter(lines.append).progress(Progress(verification=failed))
    assert lines == ["The artifact failed against sample outputs."]


def test_faults_that_are_planted_in_kernels_are_caught(tmp_path):
    power = measure(BenchmarkModel(*small_cnn(tmp_path / "m.onnx")), tmp_path / "out")
    assert len(power.trials) == len(FAULTS) * SMALL_CNN_KERNELS and power.allowance_used < 0.1
    real = [trial for trial in power.trials if trial.changed_a_value]
    assert {trial.fault for trial in real} == set(FAULTS)
    assert [trial.caught for trial in power.trials] == [t.changed_a_value for t in power.trials]
