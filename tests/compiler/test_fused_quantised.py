"""The operators that ONNX Runtime's quantiser writes, and what its optimiser makes of them."""

import numpy as np
import onnx
import pytest

from tests.compiling import open_source
from tests.fused import MICROSOFT, check, saved
from tests.graphs import Graph
from tunery.errors import InputError
from tunery_compiler.frontend.loading import load_graph

UINT4 = onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.UINT4)
INT4 = onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.INT4)


def steps(graph, *shape, dtype=np.int8):
    """Small enough that ONNX Runtime saturates on no CPU."""
    return (graph.random.integers(-60, 60, shape) + 128 * (dtype == np.uint8)).astype(dtype)


def test_dynamic_products_and_embeddings_stay_in_bytes(tmp_path):
    graph = Graph()
    ids = graph.input("ids", [1, 4], "int32", values=[3, 0, 7, 1])
    stored = [steps(graph, *shape, dtype=np.uint8) for shape in ([8, 16], [4, 16], [16], [16])]
    stored, scales, zeros = (
        [*values[:2], "", *values[2:]] for values in (stored, [0.01] * 4, np.uint8([128, 9, 0, 99]))
    )
    x, _ = graph.QEmbedLayerNormalization(
        ids, "", *stored, "", *scales, *zeros, outputs=2, **MICROSOFT
    )
    data, scale, zero = graph.DynamicQuantizeLinear(x, outputs=3)
    weights, by_column, bias = steps(graph, 16, 48), graph.weights(48) / 99, graph.weights(48)
    unsigned = steps(graph, 16, 48, dtype=np.uint8)
    outputs = [
        graph.QAttention(
            *(data, weights, bias, scale, by_column, np.int32([3]), zero), num_heads=2, **MICROSOFT
        ),
        graph.MatMulIntegerToFloat(data, weights, scale, by_column, zero, "", bias, **MICROSOFT),
        graph.DynamicQuantizeMatMul(x, unsigned, 0.01, np.uint8(120), bias, **MICROSOFT),
    ]
    path = saved(graph, outputs, tmp_path)

    calls = check(path, graph.values)

    assert [calls.count(name) for name in ("dense", "attention", "normalise")] == [3, 1, 1]


def quantised_lstm(graph, x, ways, *inputs, dtype=np.int8, scales=(), **attributes):
    units, shape = 5, (ways, *scales)
    weights = [steps(graph, ways, depth, 4 * units, dtype=dtype) for depth in (3, units)]
    zeros = np.full(shape, 100 * (dtype == np.uint8), dtype)
    first, second = graph.random.uniform(0.01, 0.02, (2, *shape)).astype(np.float32)
    optional = [graph.weights(ways, 8 * units), *inputs, *[""] * (4 - len(inputs))]
    return graph.DynamicQuantizeLSTM(
        *(x, *weights, *optional, first, zeros, second, zeros),
        **{"hidden_size": units, "outputs": 3, **attributes, **MICROSOFT},
    )


def test_a_quantised_lstm_rounds_each_step_as_onnxruntime_does(tmp_path):
    graph = Graph()
    x = graph.input("x", [6, 3, 3])
    lengths = graph.input("lengths", [3], "int32", values=[2, 5, 4])
    graph.values["x"][5] *= 9  # No sequence reads it, so it must not widen the range.
    # The first sequence ends early with the largest states.
    states = [graph.weights(2, 3, 5) + np.float32([[4], [0], [0]]) for _ in range(2)]
    both = {"direction": "bidirectional", "dtype": np.uint8, "scales": [20]}
    outputs = quantised_lstm(graph, x, 2, lengths, *states, graph.weights(2, 15), **both)
    outputs += quantised_lstm(graph, graph.Slice(x, [0], [1], [1]), 1)
    other = graph.values | {"lengths": np.int32([6, 0, 1])}

    calls = check(saved(graph, outputs, tmp_path), graph.values, other)

    assert calls.count("dense") == calls.count("recurrence") == 2


def test_a_quantised_lstm_that_the_routine_lacks_is_refused(tmp_path):
    graph = Graph()
    outputs = quantised_lstm(graph, graph.input("x", [2, 1, 3]), 1, input_forget=1)

    with pytest.raises(InputError, match="DynamicQuantizeLSTM with input_forget"):
        load_graph(open_source(saved(graph, outputs, tmp_path), graph.values))


def test_quantisers_of_16_and_4_bits(tmp_path):
    graph = Graph(opset=21)
    x = graph.input("x", [4, 8])

    def rounded(x, *settings, **attributes):
        y = graph.QuantizeLinear(x, *settings, **attributes)
        return graph.DequantizeLinear(y, *settings, **attributes)

    by_row = np.float32([0.1, 0.2, 0.3, 0.4])
    weights = graph.DequantizeLinear(
        graph.random.integers(-8, 8, (8, 8)).astype(INT4), 0.1, np.zeros((), INT4), **MICROSOFT
    )
    outputs = [
        rounded(x, 2**-15, np.uint16(30_000), **MICROSOFT),
        rounded(x, by_row, np.int16([1, 2, 3, 4]), axis=0, **MICROSOFT),
        rounded(x, by_row, np.array([-3, 0, 1, 7], INT4), axis=0),
        graph.MatMul(rounded(x, 0.125, np.array(5, UINT4), **MICROSOFT), weights),
    ]

    check(saved(graph, outputs, tmp_path), graph.values, tolerance=1e-6)


def test_quantised_images_with_their_channels_last_are_never_transposed(tmp_path):
    graph = Graph()
    pixels = graph.random.integers(0, 256, (1, 5, 5, 8))
    x, last = graph.input("x", pixels.shape, "uint8", values=pixels), {"channels_last": 1}
    own, other = (0.031, np.uint8(120)), (0.047, np.uint8(100))
    weights = steps(graph, 8, 8, 2, 2), 0.003, np.int8(0)
    x = graph.QLinearConv(x, *own, *weights, *other, **last, **MICROSOFT)
    x = graph.NhwcMaxPool(x, kernel_shape=[2, 2], **MICROSOFT)
    choice = graph.random.random(8) < 0.5
    y = graph.QLinearWhere(
        choice, x, *other, steps(graph, 8, dtype=np.uint8), *own, *own, **MICROSOFT
    )
    z = graph.QLinearGlobalAveragePool(x, *other, *own, **last, **MICROSOFT)

    calls = check(saved(graph, [y, z], tmp_path, uint8=[y, z]), graph.values, tolerance=0)

    assert {"conv", "max_pool"} <= set(calls)
    assert "transpose" not in calls
