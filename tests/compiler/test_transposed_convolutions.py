"""ConvTranspose against ONNX Runtime, over seeded combinations of its attributes."""

import random

import numpy as np
import pytest

import tunery
from tests.compiling import build, check_graph, operators
from tests.graphs import Graph, run_onnxruntime
from tests.non_finite import assert_same, planted


def layer(graph, draw, name, auto_pad, has_shape):
    rank, groups = draw.choice([1, 2, 2, 3]), draw.choice([1, 1, 2])
    sizes, window, strides, dilations = (
        [draw.choice(choices) for _ in range(rank)]
        for choices in ([3, 4, 5], [1, 2, 3, 4], [1, 2, 2, 3], [1, 1, 2])
    )
    extra = [draw.randrange(stride) for stride in strides]
    attributes = {"strides": strides, "dilations": dilations, "output_padding": extra}
    reach = (np.array(sizes) - 1) * strides + (np.array(window) - 1) * dilations + 1
    if has_shape:
        attributes["output_shape"] = [draw.randint(2, n) for n in (reach + extra).tolist()]
    elif auto_pad == "NOTSET":
        attributes["pads"] = [draw.randint(0, 1) for _ in range(2 * rank)]
    x = graph.input(name, [2, 2 * groups, *sizes])
    weights = graph.weights(2 * groups, 3, *window), graph.weights(3 * groups)
    return graph.ConvTranspose(x, *weights, group=groups, auto_pad=auto_pad, **attributes)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("has_shape", [False, True], ids=["inferred", "output_shape"])
@pytest.mark.parametrize("auto_pad", ["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"])
def test_any_attributes_give_onnxruntimes_shape_and_values(auto_pad, has_shape, seed, tmp_path):
    graph, draw = Graph(), random.Random(f"{auto_pad}{has_shape}{seed}")
    layers = [layer(graph, draw, f"x{n}", auto_pad, has_shape) for n in range(5)]
    calls = check_graph(graph, layers, tmp_path)
    convolved = [
        c["nodes"] for c in calls if c["kernel"].startswith(("tunery_conv", "tunery_dense"))
    ]
    assert {name for names in convolved for name in names} == set(layers)


def test_a_kernel_behind_same_padding_gets_the_right_shape(tmp_path):
    graph = Graph()
    x, weights = graph.input("x", [1, 3, 6, 6]), graph.weights(3, 4, 3, 3)
    x = graph.ConvTranspose(
        x, weights, strides=[2, 2], auto_pad="SAME_UPPER", output_padding=[1, 1]
    )
    y = graph.Conv(x, graph.weights(4, 4, 1, 1))

    assert "dense" in operators(check_graph(graph, [y], tmp_path))
    assert tunery.load(tmp_path / "out").run(graph.values)[y].shape == (1, 4, 12, 12)


@pytest.mark.parametrize(
    ("window", "strides", "pads", "extra", "groups", "dilation"),
    [
        ([3, 3], [2, 2], [1, 1, 1, 1], [1, 1], 1, 1),
        ([4, 4], [2, 2], [1, 1, 1, 1], [0, 0], 1, 1),
        ([5, 5], [2, 2], [0, 2, 1, 0], [1, 0], 1, 1),  # Its Conv is 3x3.
        ([1, 2], [3, 2], [0, 0, 0, 0], [2, 1], 1, 1),
        ([3, 4], [1, 3], [1, 0, 0, 3], [0, 2], 1, 1),
        ([7], [3], [2, 0], [1], 1, 1),
        ([3], [2], [0, 0], [0], 4, 1),
        ([3], [2], [1, 0], [1], 2, 3),
    ],
)
def test_nan_and_infinity_reach_only_the_outputs_that_read_them(
    window, strides, pads, extra, groups, dilation, tmp_path
):
    graph, rank = Graph(), len(window)
    x = graph.Conv(graph.input("x", [2, 8, *[9] * rank]), graph.weights(8, 1, *[1] * rank), group=8)
    parameters = graph.weights(8, 4 // groups, *window), graph.weights(4)
    form = {"group": groups, "dilations": [dilation] * rank, "output_padding": extra}
    y = graph.ConvTranspose(x, *parameters, strides=strides, pads=pads, **form)
    path = graph.save(tmp_path / "m.onnx", y)
    model = tunery.load(build(path, graph.values, tmp_path / "out"))

    for count in (1, 1, 1, 6, 0):
        inputs = {"x": planted(graph.values["x"], graph.random, count)}
        assert_same(model.run(inputs)[y], run_onnxruntime(path, inputs)[y])
