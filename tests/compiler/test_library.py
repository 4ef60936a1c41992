"""`tunery_compiler` with no service."""

import subprocess
import sys

import numpy as np
import onnx
import pytest

import tunery
from benchmarks.service import environment_for
from tests.documents import example
from tests.graphs import Graph, assert_matches_onnxruntime, run_onnxruntime, small_cnn
from tests.records import EFFORT, record, subject
from tunery_common.record_files import as_line
from tunery_compiler import RecordFile, apply_history_best, build, import_model, tune


def test_the_manuals_script_tunes_once_and_builds_with_no_service(tmp_path):
    path, inputs = small_cnn(tmp_path / "model.onnx")
    script = example("library.md#the-compiler-as-a-library")
    (tmp_path / "script.py").write_text(script)

    outputs = [
        subprocess.check_output(
            [sys.executable, "script.py"], cwd=tmp_path, env=environment_for(tmp_path / "home")
        )
        for _ in range(2)
    ]

    assert outputs == [b"12 trials\npassed\n", b"0 trials\npassed\n"]
    assert {r.operator for r in RecordFile(tmp_path / "records.jsonl").records} - {"plan"} == {
        "conv"
    }
    assert_matches_onnxruntime(tunery.load(tmp_path / "out").run(inputs), path, inputs)
    assert not (tmp_path / "home").exists()


def test_external_data_shapes_and_samples_and_a_failed_build_replaces_nothing(tmp_path):
    graph, path = Graph(), tmp_path / "m.onnx"
    y = graph.MatMul(graph.input("x", [2, 30], declared=["n", 30]), graph.weights(30, 20))
    onnx.save(graph.model(y), path, save_as_external_data=True, location="weights")
    np.savez(tmp_path / "x.npz", **graph.values)
    np.savez(tmp_path / "y.npz", **{y: run_onnxruntime(path, graph.values)[y] + 1})
    records, out = RecordFile(tmp_path / "none.jsonl"), tmp_path / "out"

    model = import_model(path, shapes={"x": (2, 30)})
    assert build(model, apply_history_best(model, records), out).status == "passed"
    before = {file.name: file.read_bytes() for file in out.iterdir()}
    model = import_model(path, sample_inputs=tmp_path / "x.npz", sample_outputs=tmp_path / "y.npz")
    with pytest.raises(tunery.TuneryError, match="disagrees with sample outputs"):
        build(model, apply_history_best(model, records), out)

    assert {file.name: file.read_bytes() for file in out.iterdir()} == before


def test_mistakes_are_named(tmp_path):
    path, _ = small_cnn(tmp_path / "m.onnx")
    one, two = (import_model(path, threads=threads) for threads in (1, 2))
    records = RecordFile(tmp_path / "records.jsonl")
    for mistake, words in [
        (lambda: import_model(tmp_path / "absent.onnx"), "Cannot read"),
        (lambda: import_model(path, threads=0), "threads"),
        (lambda: import_model(path, shapes={"x": [1]}), "no input 'x'"),
        (lambda: tune(one, records, tunery.TuningOptions(tuner="magic")), "'xgb'"),
        (lambda: tune(one, records, tasks=two.tasks), "this model"),
        (lambda: build(one, {}, tmp_path), "No kernel"),
        (lambda: build(one, apply_history_best(two, records), tmp_path), "thread count"),
        (lambda: RecordFile(path), "line 1"),
        (lambda: RecordFile(tmp_path / "absent/r.jsonl").add(record(1, 1.0)), "Cannot write"),
    ]:
        with pytest.raises(tunery.InputError, match=words):
            mistake()


def test_two_users_of_one_file_see_each_others_records(tmp_path):
    path, key = tmp_path / "records.jsonl", subject().key
    path.write_text(as_line(record(1, 3.0)).strip())  # As an editor may leave it.
    ours, theirs = RecordFile(path), RecordFile(path)

    ours.add(record(2, 2.0))
    theirs.add(record(1, None, "wrong").settled([EFFORT]))
    ours.add(record(3, 1.0))

    for file in (ours, theirs, RecordFile(path)):
        assert [r.seconds for r in file.records] == [None, 2.0, 1.0]
        assert file.history([key])[key].settled_at == [EFFORT]
