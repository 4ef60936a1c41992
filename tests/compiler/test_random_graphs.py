"""The whole compiler against ONNX Runtime, on seeded graphs that mix what the passes rewrite."""

import os
import random

import pytest

import tunery
from tests.compiling import check_graph, unverified
from tests.graphs import Graph, assert_matches_onnxruntime
from tests.random_graphs import Grower

SEEDS = range(int(os.environ.get("RANDOM_GRAPHS", 25)))


def grow(graph, draw, values):
    """Add a node on earlier values. Returns its name and shape."""
    x, shape = draw.choice(values[-3:])
    batch, channels, height, width = shape
    same = draw.choice([name for name, other in values if other == shape])
    match draw.choice(
        ["conv"] * 4 + ["pool", "norm", "unary", "binary", "scale", "concat", "other"]
    ):
        case "conv":
            size, stride = draw.choice([1, 3, 3]), draw.choice([1, 1, 2])
            groups = draw.choice([1, 1, channels])
            filters = channels if groups > 1 else draw.choice([1, 8, 11, channels, width])
            weights = [
                graph.weights(filters, channels // groups, size, size),
                graph.weights(filters),
            ]
            options = {"pads": [size // 2] * 4, "strides": [stride] * 2, "group": groups}
            result = graph.Conv(x, *weights[: draw.randint(1, 2)], **options)
            return result, (batch, filters, -(-height // stride), -(-width // stride))
        case "pool":
            pool = draw.choice([graph.MaxPool, graph.AveragePool])
            return pool(x, kernel_shape=[3, 3], pads=[1] * 4), shape
        case "norm":
            return graph.batch_norm(x, channels), shape
        case "unary":
            return draw.choice([graph.Relu, graph.Tanh, graph.Abs, graph.HardSwish])(x), shape
        case "binary":
            return draw.choice([graph.Add, graph.Mul, graph.Max])(*draw.sample([x, same], 2)), shape
        case "scale":
            sizes = draw.choice([(), (width,), (channels, 1, 1), (height, 1), (1, *shape[1:])])
            operands = draw.sample([x, graph.weights(*sizes)], 2)
            return draw.choice([graph.Add, graph.Sub, graph.Mul])(*operands), shape
        case "concat":
            axis = draw.randint(-3, 3)
            joined = [size * (2 if n == axis % 4 else 1) for n, size in enumerate(shape)]
            return graph.Concat(x, same, axis=axis), tuple(joined)
    match draw.choice(["transpose", "softmax", "matmul", "split", "layer_norm", "attention"]):
        case "split" if channels > 1:
            return graph.Split(x, [1, channels - 1], axis=1, outputs=2)[1], (
                batch,
                channels - 1,
                height,
                width,
            )
        case "layer_norm" if width > 1:
            return graph.LayerNormalization(x, graph.weights(width), epsilon=0.1), shape
        case "attention":
            scores = graph.MatMul(x, graph.Transpose(same, perm=[0, 1, 3, 2]))
            return graph.MatMul(graph.Softmax(graph.Mul(scores, 0.2)), x), shape
        case "transpose":
            order = [0, *draw.sample([1, 2, 3], 3)]
            return graph.Transpose(x, perm=order), tuple(shape[axis] for axis in order)
        case "softmax":
            return graph.Softmax(x, axis=draw.randint(1, 3)), shape
    return graph.MatMul(x, graph.weights(width, 8)), (*shape[:3], 8)


@pytest.mark.parametrize("seed", SEEDS)
def test_random_graph_of_any_operators(seed, tmp_path):
    grower = Grower(seed)
    outputs = grower.grow(10)
    path, values = grower.g.save(tmp_path / "m.onnx", *outputs), grower.g.values
    artifact = unverified(path, values, tmp_path / "out", threads=1 + seed % 2)
    assert_matches_onnxruntime(tunery.load(artifact).run(values), path, values)


@pytest.mark.parametrize("seed", SEEDS)
def test_random_graph_of_images(seed, tmp_path):
    graph, draw = Graph(seed=seed), random.Random(seed)
    shape = (
        draw.randint(1, 2),
        draw.choice([3, 8, 12]),
        draw.randint(1, 9),
        draw.choice([1, 7, 8]),
    )
    values = [(graph.input("x", shape), shape)]
    for _ in range(12):
        values.append(grow(graph, draw, values))
    outputs = dict.fromkeys([values[-1][0], values[-2][0], draw.choice(values)[0]])
    assert check_graph(graph, outputs, tmp_path, threads=draw.choice([1, 2]))
