import subprocess
import sys

import numpy as np
import tvm

from tests.compiling import Notebook, build
from tests.graphs import Graph, small_cnn
from tunery.documents.manifest import Graph as GraphDocument
from tunery_common.records import Record


def test_the_same_model_and_records_give_the_same_bytes(tmp_path):
    path, inputs = small_cnn(tmp_path / "m.onnx")
    notebook = Notebook()
    first = build(path, inputs, tmp_path / "first", notebook, trials=6)
    second = build(path, inputs, tmp_path / "second", notebook)

    for name in ("model.so", "model.params", "graph.json"):
        assert (first / name).read_bytes() == (second / name).read_bytes()
    applied = [Record.model_validate_json(line) for line in (first / "records.jsonl").open()]
    assert applied and all(record in notebook.records for record in applied)


def test_weights_are_in_the_params_and_not_in_the_library(tmp_path):
    libraries = set()
    for seed in (1, 2):
        graph = Graph(seed=seed)
        x = graph.Gather(graph.weights(50, 8), graph.input("ids", [4], "int64"))
        x = graph.LayerNormalization(x, graph.weights(8), graph.weights(8))
        path = graph.save(tmp_path / "m.onnx", graph.Gemm(x, graph.weights(8, 1), graph.weights(1)))
        artifact = build(path, graph.values, tmp_path / str(seed))
        libraries.add((artifact / "model.so").read_bytes())

    assert len(libraries) == 1
    params = tvm.runtime.load_param_dict((artifact / "model.params").read_bytes())
    (variant,) = GraphDocument.model_validate_json((artifact / "graph.json").read_bytes()).variants
    assert sorted(params) == sorted(variant.parameters)
    table = np.frombuffer(graph.initializers[0].raw_data, np.float32).reshape(50, 8)
    assert any(np.array_equal(tensor.numpy(), table) for tensor in params.values())


def test_the_pinned_ffi_can_serialise_ir():
    """With apache-tvm-ffi 0.1.15 and 0.1.16 this segfaults."""
    script = (
        "import tvm; from tvm import te\n"
        "x = te.placeholder((4,)); f = te.create_prim_func([x, te.compute((4,), lambda i: x[i])])\n"
        "tvm.ir.assert_structural_equal(tvm.ir.load_json(tvm.ir.save_json(f)), f)"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
