"""ONNX Runtime's fused layers of floats, its blocked layout, and operators that ONNX dropped."""

import numpy as np
import pytest

from tests.compiling import open_source
from tests.fused import MICROSOFT, check, optimised, saved
from tests.graphs import Graph
from tunery.errors import InputError
from tunery_compiler.frontend.loading import load_graph

NCHWC = {"domain": "com.microsoft.nchwc"}


def test_fused_layers_are_kernels_with_epilogues(tmp_path):
    graph = Graph(opset=13)
    x, image = graph.input("x", [4, 8]), graph.input("image", [1, 8, 1, 1])
    gain, bias = graph.weights(8), graph.weights(8)

    def product(x):
        return graph.MatMul(x, graph.weights(8, 8))

    y = graph.BiasGelu(product(x), bias, **MICROSOFT)
    y = graph.FastGelu(product(y), bias, **MICROSOFT)
    y = graph.QuickGelu(graph.Gelu(graph.LayerNormalization(y, gain), **MICROSOFT), **MICROSOFT)
    y = graph.FusedMatMul(y, graph.weights(8, 8), transB=1, alpha=3.0, **MICROSOFT)
    y, *_, total = graph.SkipSimplifiedLayerNormalization(x, y, gain, bias, outputs=4, **MICROSOFT)
    y = graph.SimplifiedLayerNormalization(y, gain, epsilon=0.1)
    leaky = {"activation": "LeakyRelu", "activation_alpha": 0.3}
    y = graph.FusedGemm(y, graph.weights(8, 8), bias, transB=1, beta=2.0, **leaky, **MICROSOFT)
    clip = {"activation": "Clip", "activation_params": [-0.5, 1.0]}
    z = graph.FusedConv(image, graph.weights(8, 8, 1, 1), bias, image, **clip, **MICROSOFT)

    calls = check(saved(graph, [y, total, z], tmp_path), graph.values)

    assert sorted(calls, key=str) == ["dense"] * 5 + ["normalise"] * 3


def test_rarer_settings_and_results(tmp_path):
    graph = Graph()
    x, gain = graph.input("x", [2, 3, 4]), graph.weights(4)
    selu = {"activation": "Selu", "activation_alpha": 0.3, "activation_gamma": 2.0}
    codes = graph.random.integers(0, 256, 18, np.uint8), np.float32([1, 2, 3])
    table = {"K": 4, "N": 9, "block_size": 16, **MICROSOFT}
    outputs = [
        graph.FusedMatMul(x, graph.weights(4, 3, 2), transBatchA=1, transBatchB=1, **MICROSOFT),
        graph.FusedMatMul(x, graph.weights(3, 2, 1), transBatchA=1, transA=1, **MICROSOFT),
        graph.FusedGemm(graph.Flatten(x), graph.weights(2, 2), transA=1, **selu, **MICROSOFT),
        *graph.SkipLayerNormalization(x, graph.weights(3, 4), gain, outputs=4, **MICROSOFT),
        *graph.SimplifiedLayerNormalization(x, gain, outputs=2),
        *(graph.MatMulBnb4(x, *codes, quant_type=kind, **table) for kind in (0, 1)),
    ]

    check(saved(graph, outputs, tmp_path), graph.values)


def test_operators_that_onnx_has_dropped(tmp_path):
    graph = Graph(opset=8)
    x = graph.input("x", [2, 2, 4, 5], declared=[2, 2, "height", 5])
    y = graph.Scale(graph.ImageScaler(x, scale=0.5, bias=[1.0, -1.0]), scale=3.0)
    y = graph.ScaledTanh(graph.Affine(y, alpha=0.2, beta=0.1), alpha=2.0, beta=0.7)
    outputs = [
        graph.ThresholdedRelu(graph.ParametricSoftplus(y, alpha=2.0, beta=-1.5), alpha=0.9),
        graph.MeanVarianceNormalization(x),
        graph.MeanVarianceNormalization(x, across_channels=1, normalize_variance=0),
        graph.Crop(x, border=[1, 0, 2, 1]),
        graph.Crop(x, border=[2, 1, 0, 0], scale=[1, 2]),
        graph.DynamicSlice(x, [1], [-1], [3]),
    ]

    check(saved(graph, outputs, tmp_path), graph.values, {"x": graph.weights(2, 2, 7, 5)})


def test_a_file_that_this_cpu_saved_with_all_optimisations(tmp_path):
    graph = Graph()
    x = graph.Conv(graph.input("x", [1, 3, 6, 6]), graph.weights(20, 3, 3, 3), graph.weights(20))
    x = graph.Add(graph.Conv(graph.Relu(x), graph.weights(20, 1, 1, 1), group=20), x)
    x = graph.Conv(x, graph.weights(16, 20, 1, 1))
    x = graph.Concat(graph.Add(x, graph.GlobalAveragePool(x)), graph.Sigmoid(x), axis=1)
    x = graph.Resize(x, "", np.float32([1, 1, 2, 2]), mode="linear")
    x = graph.Transpose(graph.Conv(x, graph.weights(4, 32, 1, 1)), perm=[0, 2, 3, 1])
    plain = graph.save(tmp_path / "plain.onnx", x)

    check(optimised(plain, "ORT_ENABLE_ALL"), graph.values, reference=plain)


def blocked_convolution(folder, filters, block, between="Relu"):
    """As a CPU with this size of block saves it. No shape tells that size."""
    graph, (columns, depth, *window) = Graph(), filters.shape
    x = graph.ReorderInput(graph.input("x", [1, depth, 3, 3]), **NCHWC)
    blocks = filters.reshape(columns // block, block, depth // block, block, *window)
    x = graph.Conv(x, blocks.transpose(0, 2, 4, 5, 3, 1).reshape(filters.shape), **NCHWC)
    x = graph.ReorderOutput(getattr(graph, between)(x), channels=columns, **NCHWC)
    return open_source(saved(graph, [x], folder), graph.values)


def filters_of(source):
    (convolution,) = (node for node in load_graph(source).graph if node.op_type == "Conv")
    return convolution.inputs[1].const_value.numpy()


def trained_filters():
    graph = Graph()
    return graph.weights(256, 32, 3, 3) * np.exp(graph.weights(256, 1, 1, 1))


@pytest.mark.parametrize("block", [8, 16])
def test_filters_of_unequal_magnitudes_show_the_size_of_their_blocks(block, tmp_path):
    filters = trained_filters()

    np.testing.assert_array_equal(
        filters_of(blocked_convolution(tmp_path, filters, block)), filters
    )


@pytest.mark.parametrize("block", [8, 16])
def test_filters_of_zeros_that_fill_the_last_block_show_its_size(block, tmp_path):
    filters = Graph().weights(16, 16, 1, 1)
    filters[13:] = 0

    np.testing.assert_array_equal(
        filters_of(blocked_convolution(tmp_path, filters, block)), filters
    )


def test_a_blocked_layout_is_never_guessed(tmp_path):
    alike = blocked_convolution(tmp_path, Graph().weights(256, 32, 3, 3), 8)
    with pytest.raises(InputError, match=r"does not show which layout.*ORT_ENABLE_EXTENDED"):
        load_graph(alike)

    with pytest.raises(InputError, match="has a Softmax node that depends on it"):
        load_graph(blocked_convolution(tmp_path, trained_filters(), 8, between="Softmax"))
