"""Float32 models with layers of every kind, and the same in a given precision."""

import itertools
import tempfile
import time
from pathlib import Path

import numpy as np

from tests.compiling import open_source
from tests.graphs import Graph
from tunery.arrays import write_npz
from tunery_compiler.narrowing.budget import Budget
from tunery_compiler.narrowing.calibration import Calibration
from tunery_compiler.narrowing.float_model import FloatModel
from tunery_compiler.narrowing.inputs import InputFile, Split
from tunery_compiler.narrowing.layers import layers_of
from tunery_compiler.narrowing.pieces import PiecewiseModel
from tunery_compiler.narrowing.writing import NarrowWriter, save_whole


def float_layers(path, opset=17, batch=2):
    """Each layer reads an input and gives an output, so that no rounding hides another's."""
    graph = Graph(opset)
    image = graph.input("image", [2, 6, 5, 7], declared=[batch, 6, 5, 7])
    signal = graph.input("signal", [2, 5, 3], declared=[batch, 5, 3])
    rows = graph.input("rows", [2, 37], declared=[batch, 37])
    tokens = graph.input("tokens", [2, 3, 70], declared=[batch, 3, 70])
    w = graph.weights
    outputs = [
        graph.Relu(graph.batch_norm(graph.Conv(image, w(19, 6, 3, 3), pads=[1] * 4), 19)),
        graph.Conv(image, w(21, 6, 1, 1), w(21)),
        graph.Conv(image, w(8, 3, 2, 3), group=2, strides=[2, 1]),
        graph.Conv(signal, w(4, 5, 1)),
        graph.Gemm(rows, w(33, 37), w(33), transB=1, alpha=0.5, beta=2.0),
        graph.Tanh(graph.MatMul(tokens, graph.Transpose(w(18, 70)))),
    ]
    return graph.save(path, *outputs), graph.values


def narrowed(path, inputs, to, *precisions):
    """Calibrated on `inputs`. The layers take the precisions by turns, or else the last of them."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model, file = FloatModel(open_source(path, inputs), folder), folder / "x.npz"
        write_npz(file, inputs)
        layers, budget = layers_of(model), Budget(600, time.monotonic, lambda _: None)
        calibration = Calibration(Split([InputFile("x", file)], [], []), budget, path, folder)
        seen = calibration.statistics(PiecewiseModel(model, layers, []), layers)
        turns = itertools.cycle(precisions)
        plan = tuple(next(turns) if layer.is_dense else precisions[-1] for layer in layers)
        NarrowWriter(model, seen).save(plan, folder / "plan.onnx")
        save_whole(folder / "plan.onnx", folder)
        to.write_bytes((folder / "narrowed.onnx").read_bytes())
    return to, plan


def distance(actual, expected):
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))
