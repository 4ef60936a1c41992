"""What the passes make of a graph, and that the result equals ONNX Runtime's."""

import random

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from tests.compiling import HOST, check_graph, covered, operators, source_of, templates
from tests.graphs import Graph
from tunery_compiler.frontend.loading import load_graph
from tunery_compiler.graph.nodes import kernel_of
from tunery_compiler.graph.passes import optimise


def test_batch_norm_bias_residual_and_activation_join_the_convolution(tmp_path):
    graph = Graph()
    x = graph.Conv(graph.input("x", [1, 3, 9, 9]), graph.weights(16, 3, 3, 3))
    y = graph.Conv(x, graph.weights(16, 16, 3, 3), graph.weights(16), pads=[1] * 4)
    y = graph.Relu(graph.Add(graph.batch_norm(y, 16), x))
    y = graph.Transpose(y, perm=[0, 2, 3, 1])

    calls = check_graph(graph, [y], tmp_path)

    assert covered(calls) == [["Conv"], ["Conv", "BatchNormalization", "Add", "Relu"]]


def gelu_spelled_out(g, x):
    return g.Mul(g.Mul(x, g.Add(g.Erf(g.Div(x, 2**0.5)), 1.0)), 0.5)


ACTIVATIONS = {
    "clip": lambda g, x: g.Clip(x, -0.5, 0.25),
    "clip_from_above": lambda g, x: g.Clip(x, "", 0.25),
    "clip_to_infinity": lambda g, x: g.Clip(x, 0.0, np.inf),
    "gelu": lambda g, x: g.Gelu(x),
    "gelu_by_tanh": lambda g, x: g.Gelu(x, approximate="tanh"),
    "gelu_spelled_out": gelu_spelled_out,
    "gelu_by_cube": lambda g, x: g.Mul(x, g.Tanh(g.Add(x, g.Mul(g.Pow(x, 3.0), 0.044)))),
    "hard_sigmoid": lambda g, x: g.HardSigmoid(x, alpha=0.7, beta=0.1),
    "hard_swish": lambda g, x: g.HardSwish(x),
    "leaky_relu": lambda g, x: g.LeakyRelu(x, alpha=0.3),
    "prelu": lambda g, x: g.PRelu(x, g.weights(21)),
    "prelu_with_one_slope": lambda g, x: g.PRelu(x, g.weights(1)),
    "reshaped_between": lambda g, x: g.Mul(g.Relu(g.Reshape(x, [10, 21])), g.weights(10, 21)),
    "silu": lambda g, x: g.Mul(x, g.Sigmoid(x)),
    "square": lambda g, x: g.Mul(x, x),
    "subtracted_from": lambda g, x: g.Sub(g.weights(21), x),
    "tanh": lambda g, x: g.Tanh(x),
}


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_join_the_kernel(activation, tmp_path):
    graph = Graph(opset=20)
    x = graph.MatMul(graph.input("x", [2, 5, 30]), graph.weights(30, 21))
    assert templates(check_graph(graph, [ACTIVATIONS[activation](graph, x)], tmp_path)) == [True]


def test_the_order_of_branches_and_terms_does_not_change_the_kernels(tmp_path):
    def workloads(order_of_branches, order_of_terms):
        graph = Graph()
        x = graph.input("x", [1, 8, 6, 6])

        def branch(sizes):
            y = x
            for size in sizes:
                y = graph.Conv(y, graph.weights(8, 8, size, size), pads=[size // 2] * 4)
            return y

        total = graph.Add(*order_of_terms([branch(s) for s in order_of_branches([[3, 3], [1]])]))
        y = graph.Mul(*order_of_terms([total, graph.Sigmoid(total)]))
        model = load_graph(source_of(graph.save(tmp_path / "m.onnx", y), graph.values))
        optimise(model.graph, HOST)
        return frozenset(kernel.workload for node in model.graph if (kernel := kernel_of(node)))

    assert len({workloads(a, b) for a in (iter, reversed) for b in (iter, reversed)}) == 1


def test_clip_with_attributes_joins_the_kernel(tmp_path):
    graph = Graph(opset=9)
    x = graph.MatMul(graph.input("x", [5, 30]), graph.weights(30, 21))
    assert templates(check_graph(graph, [graph.Clip(x, max=0.5)], tmp_path)) == [True]


@pytest.mark.parametrize("divisor", ["Identity", "Relu"])
def test_a_kernel_whose_result_is_a_divisor_can_be_tuned(divisor, tmp_path):
    graph = Graph()
    x = graph.Exp(graph.input("x", [512, 64]))
    sums = graph.MatMul(x, np.abs(graph.weights(64, 64)))
    y = graph.Div(x, getattr(graph, divisor)(sums))
    assert covered(check_graph(graph, [y], tmp_path, trials=2))[-1] == ["Div"]


@pytest.mark.parametrize("needed_by", ["the caller", "another node", "a branch"])
def test_a_value_that_is_needed_elsewhere_survives_fusion(needed_by, tmp_path):
    graph = Graph()
    product = graph.MatMul(graph.input("x", [4, 8]), graph.weights(8, 8))
    scaled = graph.Mul(product, graph.weights(8))
    other = graph.Softmax(product) if needed_by == "another node" else product
    if needed_by == "a branch":

        def branch(op_type):
            result = helper.make_tensor_value_info(op_type, TensorProto.FLOAT, [4, 8])
            node = helper.make_node(op_type, [product], [op_type])
            return helper.make_graph([node], op_type, [], [result])

        flag = graph.input("flag", [], "bool", values=False)
        other = graph.If(flag, then_branch=branch("Neg"), else_branch=branch("Abs"))
    assert check_graph(graph, [graph.Relu(scaled), other], tmp_path)


def test_images_stay_channels_last_through_concat_and_squeeze_excitation(tmp_path):
    graph = Graph()
    x = graph.Conv(graph.input("x", [1, 3, 8, 8]), graph.weights(8, 3, 3, 3))
    x = graph.Concat(x, graph.Elu(x), axis=1)
    gate = graph.Sigmoid(graph.Conv(graph.ReduceMean(x, axes=[2, 3]), graph.weights(16, 16, 1, 1)))
    x = graph.Conv(graph.Mul(graph.batch_norm(x, 16), gate), graph.weights(4, 16, 6, 6))

    calls = check_graph(graph, [x], tmp_path)

    assert not [call for call in calls if "transpose" in call["kernel"]]


@pytest.mark.parametrize(
    ("shape", "weights", "attributes"),
    [
        ([1, 4, 9, 8], [6, 4, 2, 4], {"auto_pad": "SAME_UPPER", "strides": [2, 3]}),
        ([1, 4, 9, 8], [6, 4, 2, 4], {"auto_pad": "SAME_LOWER", "strides": [2, 3]}),
        ([1, 4, 9, 8], [6, 4, 3, 3], {"auto_pad": "VALID", "dilations": [2, 1]}),
        ([2, 6, 7, 7], [12, 1, 3, 3], {"group": 6, "pads": [0, 1, 2, 3]}),
        ([2, 6, 7, 7], [6, 1, 3, 3], {"group": 6, "pads": [4, 4, 4, 4]}),
        ([1, 8, 5, 5], [3, 8, 1, 1], {"pads": [0, 0, 1, 1]}),
        ([1, 8, 5, 5], [1, 8, 1, 1], {"strides": [2, 2]}),
        ([2, 1, 40], [5, 1, 7], {"pads": [3, 1], "strides": [2]}),
        ([1, 32, 90], [32, 1, 41], {"pads": [20, 7], "strides": [2], "group": 32}),
        ([2, 9, 40], [9, 1, 31], {"pads": [15, 15], "group": 9}),
    ],
)
def test_convolution_forms_get_a_template(shape, weights, attributes, tmp_path):
    graph = Graph()
    x, bias = graph.input("x", shape), graph.input("bias", weights[:1])
    y = graph.Conv(x, graph.weights(*weights), bias, **attributes)
    assert any(templates(check_graph(graph, [y], tmp_path, threads=2)))


@pytest.mark.parametrize("seed", range(12))
def test_transposed_convolutions_get_a_template(seed, tmp_path):
    graph, draw = Graph(), random.Random(seed)
    axes = range(1 + seed % 2)
    window, strides = [draw.randint(1, 5) for _ in axes], [draw.randint(1, 3) for _ in axes]
    y = graph.ConvTranspose(
        graph.input("x", [2, 5, *(draw.randint(4, 7) for _ in axes)]),
        *[graph.weights(5, 3, *window), graph.weights(3)][: draw.randint(1, 2)],
        strides=strides,
        pads=[draw.randint(0, size // 2) for size in window * 2],
        output_padding=[draw.randrange(stride) for stride in strides],
    )
    assert {"conv", "dense"} & set(operators(check_graph(graph, [y], tmp_path)))


@pytest.mark.parametrize(
    ("arguments", "mode", "folds"),
    [
        ([[0, 0, 0, 1, 0, 0, 2, 1]], "constant", True),
        ([[0, 0, 0, 1, 0, 0, 2, 1], 1.0], "constant", False),
        ([[0, 0, 0, 1, 0, 0, 2, 1]], "edge", False),
        ([[1, 0, 0, 1, 0, 0, 2, 1]], "constant", False),
    ],
)
def test_only_zeros_around_the_image_join_a_convolution(arguments, mode, folds, tmp_path):
    graph = Graph()
    x = graph.Pad(graph.input("x", [1, 3, 8, 8]), *arguments, mode=mode)
    y = graph.Conv(x, graph.weights(8, 3, 3, 3), pads=[1, 0, 0, 0], strides=[2, 2])
    assert (["Pad", "Conv"] in covered(check_graph(graph, [y], tmp_path))) == folds


def shuffle_channels(g, x):
    return g.Reshape(
        g.Transpose(g.Reshape(x, [2, 2, 8, 6, 6]), perm=[0, 2, 1, 3, 4]), [2, 16, 6, 6]
    )


BETWEEN_KERNELS = {
    "channel_norm": lambda g, x: g.Div(x, g.Sqrt(g.Add(g.ReduceMean(g.Mul(x, x), axes=[1]), 0.1))),
    "channel_softmax": lambda g, x: g.Softmax(x, axis=1),
    "reflection": lambda g, x: g.Pad(x, [0, 0, 1, 2, 0, 0, 3, 0], mode="reflect"),
    "shuffle": shuffle_channels,
    "slices": lambda g, x: g.Concat(g.Slice(x, [4], [16], [1]), g.Slice(x, [0], [4], [-3]), axis=1),
    "split": lambda g, x: g.Concat(*g.Split(x, [5, 11], axis=1, outputs=2)[::-1], axis=1),
    "upsampling": lambda g, x: g.Resize(x, "", np.array([1, 1, 2, 3], np.float32)),
    "upsampling_by_pytorch": lambda g, x: g.Resize(
        x,
        "",
        "",
        [2, 16, 12, 12],
        coordinate_transformation_mode="asymmetric",
        nearest_mode="floor",
    ),
}


@pytest.mark.parametrize("between", BETWEEN_KERNELS)
def test_images_stay_channels_last_between_kernels(between, tmp_path):
    graph = Graph()
    x = graph.Conv(graph.input("x", [2, 3, 8, 8]), graph.weights(16, 3, 3, 3))
    x = graph.Conv(BETWEEN_KERNELS[between](graph, x), graph.weights(8, 16, 1, 1))
    calls = check_graph(graph, [graph.Transpose(x, perm=[0, 2, 3, 1])], tmp_path)
    assert operators(calls)[-1] == "dense" and "transpose" not in operators(calls)


def test_a_transpose_does_not_spread_down_a_residual_stream(tmp_path):
    graph = Graph()
    x = graph.Transpose(graph.input("x", [1, 16, 24]), perm=[0, 2, 1])
    for _ in range(3):
        x = graph.Add(x, graph.MatMul(x, graph.weights(16, 16)))
    assert operators(check_graph(graph, [x], tmp_path)) == ["transpose", *["dense"] * 3]


@pytest.mark.parametrize("opset", [19, 22])
@pytest.mark.parametrize("op_type", ["MaxPool", "AveragePool"])
@pytest.mark.parametrize(
    "attributes",
    [
        {"kernel_shape": [3, 3], "strides": [2, 2], "ceil_mode": 1},
        {"kernel_shape": [2, 3], "strides": [3, 2], "ceil_mode": 1, "pads": [1, 1, 1, 1]},
        {"kernel_shape": [2, 2], "strides": [3, 3], "ceil_mode": 1, "pads": [1, 1, 1, 1]},
        {"kernel_shape": [4, 2], "strides": [2, 2], "auto_pad": "SAME_LOWER"},
        {"kernel_shape": [2, 2], "dilations": [3, 2], "pads": [1, 0, 0, 1]},
    ],
)
def test_pooling_forms_get_a_template(op_type, attributes, opset, tmp_path):
    graph = Graph(opset)
    x = graph.input("x", [2, 5, 8, 10])
    outputs = [getattr(graph, op_type)(x, **attributes)]
    if op_type == "AveragePool":
        outputs.append(graph.AveragePool(x, count_include_pad=1, **attributes))
    assert sum(templates(check_graph(graph, outputs, tmp_path))) == len(outputs)


@pytest.mark.parametrize("is_constant", [False, True])
@pytest.mark.parametrize(
    ("left", "right"),
    [
        ([7], [7]),
        ([7], [7, 3]),
        ([5, 7], [7]),
        ([7], [2, 7, 3]),
        ([2, 5, 7], [1, 1, 7, 3]),
        ([5, 7], [2, 7, 3]),
        ([2, 1, 5, 7], [3, 7, 4]),
    ],
)
def test_matmul_broadcasts_like_numpy(left, right, is_constant, tmp_path):
    graph = Graph()
    other = graph.weights(*right) if is_constant else graph.input("right", right)
    y = graph.MatMul(graph.input("left", left), other)
    shape = (np.ones(left) @ np.ones(right)).shape
    y = graph.Add(y, graph.weights(*shape[-1:]))
    assert any(templates(check_graph(graph, [y], tmp_path)))


@pytest.mark.parametrize("bias", [[], [3], [5, 1], [5, 3]])
def test_gemm_with_every_option(bias, tmp_path):
    graph = Graph()
    options = {"alpha": 0.5, "beta": -2.0, "transA": 1, "transB": 1}
    y = graph.Gemm(graph.input("x", [7, 5]), graph.weights(3, 7), graph.weights(*bias), **options)
    assert any(templates(check_graph(graph, [y], tmp_path)))


def test_gemm_of_more_than_two_axes_is_left_alone(tmp_path):
    graph = Graph(opset=onnx.defs.onnx_opset_version())
    y = graph.Gemm(graph.input("x", [2, 5, 3]), graph.weights(7, 5), transA=1, transB=1)
    model = load_graph(source_of(graph.save(tmp_path / "m.onnx", y), graph.values))
    optimise(model.graph, HOST)
    assert [node.op_type for node in model.graph] == ["Gemm"]


@pytest.mark.parametrize("opset", [11, 17])
def test_shape_arithmetic_folds_away_once_the_inputs_are_pinned(opset, tmp_path):
    graph = Graph(opset)
    x = graph.input("x", [2, 3, 4], declared=["batch", "length", 4])
    rows = graph.Mul(graph.Gather(graph.Shape(x), 0), graph.Gather(graph.Shape(x), 1))
    rows = graph.Unsqueeze(rows, axes=[0]) if opset < 13 else graph.Unsqueeze(rows, [0])
    y = graph.MatMul(graph.Reshape(x, graph.Concat(rows, [-1], axis=0)), graph.weights(4, 4))
    assert covered(check_graph(graph, [y], tmp_path)) == [["MatMul"]]


def test_outputs_may_be_inputs_constants_and_each_other(tmp_path):
    graph = Graph()
    x = graph.input("x", [3])
    y = graph.Relu(x)
    outputs = [graph.Identity(y), y, x, graph.Shape(x), graph.Dropout(y)]
    assert covered(check_graph(graph, outputs, tmp_path)) == [["Relu"]]


def test_a_model_with_no_kernel_at_all_links(tmp_path):
    graph = Graph()
    assert check_graph(graph, [graph.Identity(graph.input("x", [2, 3, 4]))], tmp_path) == []


@pytest.mark.parametrize(("dtype", "term"), [("int64", 2**40 + 1), ("float64", 1e200)])
def test_64_bit_constants_keep_their_width(dtype, term, tmp_path):
    graph = Graph()
    y = graph.Add(graph.input("x", [3], dtype), np.full(3, term, dtype))
    assert check_graph(graph, [y], tmp_path)


@pytest.mark.parametrize(
    "coordinates", ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"]
)
@pytest.mark.parametrize(
    "target",
    [[np.array([1, 1, 2.1, 0.6], np.float32)], ["", [2, 8, 1, 20]]],
    ids=["scales", "sizes"],
)
def test_linear_resizing_stays_channels_last(coordinates, target, tmp_path):
    graph = Graph()
    x = graph.Conv(graph.input("x", [2, 3, 9, 11]), graph.weights(8, 3, 3, 3))
    x = graph.Resize(x, "", *target, mode="linear", coordinate_transformation_mode=coordinates)
    calls = check_graph(graph, [graph.Transpose(x, perm=[0, 2, 3, 1])], tmp_path)
    assert not [call for call in calls if "transpose" in call["kernel"]]
