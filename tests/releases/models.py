"""The models of an archive. Tests read them from the archive, so these may change."""

import numpy as np
import onnx

from tests.graphs import Graph
from tests.narrow_graphs import float_layers, narrowed
from tests.quantised_graphs import integer_operators


def layers(path, batch=2, side=30, length=24):
    """With a workload for every template, and every step of an epilogue."""
    graph = Graph(opset=20)
    image = graph.input("image", [1, 3, 30, 30], declared=[1, 3, side, side])
    tokens = graph.input("tokens", [2, 24, 32], declared=[batch, length, 32])

    def conv(x, channels, filters, size=3, group=1, **attributes):
        weights = graph.weights(filters, channels // group, size, size), graph.weights(filters)
        return graph.Conv(x, *weights, pads=[size // 2] * 4, group=group, **attributes)

    def dense(x, depth=32, columns=32):
        return graph.MatMul(x, graph.weights(depth, columns))

    def attention(x, mask, guards_nan=False):
        queries, keys, values = (
            graph.Transpose(graph.Reshape(dense(x), [0, 0, 2, 16]), perm=order)
            for order in ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])
        )
        weights = graph.Softmax(mask(graph.Mul(graph.MatMul(queries, keys), 0.25)))
        if guards_nan:
            weights = graph.Where(graph.IsNaN(weights), 0.0, weights)
        heads = graph.Transpose(graph.MatMul(weights, values), perm=[0, 2, 1, 3])
        return graph.Reshape(heads, [0, 0, 32])

    x = graph.Relu(conv(image, 3, 32, 5, strides=[2, 2]))
    x = graph.Clip(graph.Add(conv(x, 32, 32), x), 0.0, 6.0)
    x = graph.HardSwish(conv(x, 32, 32, group=32))
    x = graph.LeakyRelu(conv(x, 32, 32, group=4), alpha=0.1)
    x = graph.HardSigmoid(conv(x, 32, 16, dilations=[2, 2]))
    window = {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4}
    pools = graph.MaxPool(x, **window), graph.AveragePool(x, **window, count_include_pad=1)
    x = graph.Sigmoid(conv(graph.Concat(*pools, axis=1), 32, 24, 1))
    pooled = graph.Flatten(graph.GlobalAveragePool(x))
    classes = graph.Softmax(graph.Clip(dense(pooled, 24, 10), -1.0))

    kept = graph.input("kept", [2, 1, 1, 24], "bool", [batch, 1, 1, length], np.arange(48) % 5 > 0)
    bias = graph.input("bias", [24, 24], declared=[length, length])
    lowest = float(np.finfo(np.float32).min)
    y = graph.LayerNormalization(tokens, graph.weights(32), graph.weights(32))
    y = attention(y, lambda scores: scores)
    y = attention(y, lambda scores: graph.Add(scores, bias), guards_nan=True)
    y = attention(y, lambda scores: graph.Where(kept, scores, lowest))
    y = graph.Gelu(dense(graph.Gelu(dense(y, 32, 64)), 64, 32), approximate="tanh")
    mean_square = graph.ReduceMean(graph.Pow(y, 2.0), [-1])
    y = graph.Div(y, graph.Sqrt(graph.Add(mean_square, 1e-5)))
    y = graph.Pow(graph.Pow(graph.Tanh(graph.Sub(dense(y), tokens)), 2.0), 3.0)
    y = graph.Erf(graph.Div(dense(y), np.linspace(1, 2, 32, dtype=np.float32)))
    products = graph.MatMul(y, graph.Transpose(y, perm=[0, 2, 1]))
    return graph.save(path, x, classes, products)


def open_layers(path):
    return layers(path, "batch", "?", "length")


def quantised_layers(path):
    return integer_operators(path)[0]


def narrow_layers(path):
    return narrowed(*float_layers(path.with_stem("float")), path, "int8_rows", "bfloat16")[0]


def narrow_weights(path):
    return narrowed(
        *float_layers(path.with_stem("float")), path, "int8_weights", "bfloat16_weights"
    )[0]


def long_sums(path):
    """With sizes at which templates cut their work into blocks and their sums into parts."""
    graph = Graph()
    rows, image = graph.input("rows", [130, 4100]), graph.input("image", [1, 8, 150, 150])
    normal = graph.LayerNormalization(rows, np.ones(4100, np.float32))
    product = graph.MatMul(graph.Softmax(normal), np.ones((4100, 70), np.float32))
    maps = graph.Conv(image, np.ones((64, 8, 3, 3), np.float32), pads=[1] * 4)
    return graph.save(path, product, graph.GlobalAveragePool(maps))


def open_rows(path):
    """With its weights in a file of their own. Returns both files, and inputs of two shapes."""
    graph = Graph()
    x = graph.input("x", [2, 24], declared=["rows", 24])
    model = graph.model(graph.Relu(graph.MatMul(x, graph.weights(24, 40)), output="y"))
    data = path.with_suffix(".data")
    onnx.save(model, path, save_as_external_data=True, location=data.name)
    return (path, data), [graph.values, {"x": graph.weights(16, 24)}]
