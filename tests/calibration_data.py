"""Calibration data, a model that takes it, and what a search might make of both."""

import io

import numpy as np

from tests.graphs import Graph
from tests.uploads import npz, written
from tunery.documents import Accuracy

WIDTH = 256


def sets(count=8, shape=(2, 4), seed=0):
    """Each file's content, by its name."""
    random = np.random.default_rng(seed)
    return {f"{n:03}.npz": npz(x=random.standard_normal(shape, "float32")) for n in range(count)}


def as_parts(files):
    return [(io.BytesIO(content), name) for name, content in files.items()]


def relu_model():
    """It takes `sets()`, with any number of rows."""
    graph = Graph()
    y = graph.Relu(graph.input("x", [2, 4], declared=["n", 4]), output="y")
    return graph.model(y).SerializeToString()


def dense_model(folder, seed=0):
    """Writes `m.onnx`, with the layers `body` and `head`, and its data in `inputs/`."""
    graph = Graph(seed=seed)
    x = graph.MatMul(graph.input("x", [16, WIDTH]), graph.weights(WIDTH, WIDTH), name="body")
    y = graph.MatMul(graph.Relu(x), graph.weights(WIDTH, 8), name="head", output="y")
    files = written(folder / "inputs", sets(12, (16, WIDTH)))
    return graph.save(folder / "m.onnx", y), files


def accuracy(name="body", **changes):
    fields = {
        "error": 0.031,
        "measured_error": 0.028,
        "limit": 0.05,
        "held_out_inputs": 4,
        "speedup": 2.5,
        "outputs": [{"name": "y", "kind": "values", "error": 0.031, "measured_error": 0.028}],
        "layers": [
            {"name": name, "operator": "MatMul", "precision": "int8_rows"},
            {"name": "head", "operator": "Gemm", "precision": "float32", "pinned": True},
        ],
        "plans": [
            {"layers": {"float32": 2}, "ms": 5, "error": 0},
            {"layers": {"int8_rows": 1, "float32": 1}, "ms": 2, "error": 0.027, "chosen": True},
            {"layers": {"int8": 1, "float32": 1}, "ms": 1.7, "error": 0.4},
            {"layers": {"bfloat16_weights": 1, "float32": 1}, "ms": 4.1, "error": 2e-4},
        ],
    }
    return Accuracy.model_validate(fields | changes)
