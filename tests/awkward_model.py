"""One model with NaN, infinities and flat data in each kind of kernel, for other hardware."""

import numpy as np
from scipy import special

from tests.graphs import Graph, run_onnxruntime
from tests.long_sums import assert_close, awkward
from tests.non_finite import assert_same, planted


def awkward_model(path):
    """Returns the file, its inputs, and a function that checks its outputs."""
    graph = Graph()
    pixels = planted(graph.random.standard_normal((1, 16, 16, 16)), graph.random, 8)
    image = graph.input("image", pixels.shape, values=pixels)
    conv = graph.Conv(image, graph.weights(16, 16, 3, 3), pads=[1] * 4)
    spread = {
        "relu": graph.Relu(conv),
        "transposed": graph.ConvTranspose(image, graph.weights(16, 2, 3, 3), strides=[2, 2]),
        "pooled": graph.MaxPool(image, kernel_shape=[2, 2], strides=[2, 2]),
    }
    q, k, v = (graph.input(name, [12, 8]) for name in "qkv")
    graph.values["k"][9:, 0] = np.nan, np.inf, 1e37
    scores = graph.Where(np.arange(12) < 9, graph.MatMul(q, graph.Transpose(k)), -np.inf)
    spread["attended"] = graph.MatMul(graph.Softmax(scores), v)
    rows = graph.input("rows", [4, 768], values=awkward([768]))
    flat = graph.input("flat", [1, 4, 100, 100], values=awkward([100, 100]))
    summed = {
        "normalised": graph.LayerNormalization(rows, np.ones(768, np.float32)),
        "mean": graph.GlobalAveragePool(flat),
        "sum": graph.ReduceSum(flat, [2, 3]),
    }
    inputs = graph.values
    reference = run_onnxruntime(graph.save(path, conv, spread["transposed"]), inputs)
    q, k, v, rows, flat = (inputs[name].astype(float) for name in (q, k, v, rows, flat))
    centred = rows - rows.mean(1, keepdims=True)
    expected = {
        "relu": np.maximum(reference[conv], 0),
        "transposed": reference[spread["transposed"]],
        "pooled": pixels.reshape(1, 16, 8, 2, 8, 2).max((3, 5)),
        "attended": special.softmax(q @ k[:9].T, axis=1) @ v[:9],
        "normalised": centred / np.sqrt(centred.var(1, keepdims=True) + 1e-5),
        "mean": flat.mean((2, 3), keepdims=True),
        "sum": flat.sum((2, 3), keepdims=True),
    }

    def check(outputs):
        for name, output in spread.items():
            assert_same(outputs[output], expected[name])
        for name, output in summed.items():
            assert_close(outputs[output], expected[name])

    return graph.save(path, *spread.values(), *summed.values()), inputs, check
