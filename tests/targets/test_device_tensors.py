"""Tensors of every size and type reach a device whole, and come back so."""

import tunery_compiler
from tests.compiling import Notebook, build
from tests.devices import around_one_copy
from tests.graphs import Graph, small_cnn
from tunery_compiler import RecordFile, apply_history_best, import_model


def test_inputs_weights_and_outputs_of_any_size_pass_verification(lab, tmp_path):
    device, notebook = lab.device(), Notebook()
    build(*around_one_copy(tmp_path / "m.onnx"), tmp_path / "out", notebook, target=lab.target())
    assert (notebook.verdict.status, notebook.verdict.device) == ("passed", str(device.address))


def test_trials_of_a_layer_with_megabytes_of_weights_are_right(lab, tmp_path):
    lab.device()
    graph, notebook = Graph(), Notebook()
    y = graph.MatMul(graph.input("x", [400, 700]), graph.weights(700, 900))
    path = graph.save(tmp_path / "m.onnx", y)
    build(path, graph.values, tmp_path / "out", notebook, trials=2, target=lab.target())
    assert notebook.summary.trials == 2 and {r.status for r in notebook.records} == {"ok"}


def test_the_library_verifies_every_set_of_shapes_on_a_device(lab, tmp_path, monkeypatch):
    device = lab.device()
    monkeypatch.setenv("TUNERY_TARGETS", str(lab.targets_file()))
    path, _ = small_cnn(tmp_path / "m.onnx", batch="batch")
    shapes = [{"image": [batch, 3, 12, 12]} for batch in (1, 3)]
    model = import_model(path, shapes=shapes, target="lab")
    choices = apply_history_best(model, RecordFile(tmp_path / "records.jsonl"))
    verdict = tunery_compiler.build(model, choices, tmp_path / "out")
    assert (verdict.status, verdict.device) == ("passed", str(device.address))
