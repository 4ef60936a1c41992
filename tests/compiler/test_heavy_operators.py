"""Heavy operators that have no template of their own reach the templates of others."""

import random

import numpy as np
import pytest

from tests.compiling import unverified
from tests.graphs import Graph, run_onnxruntime
from tests.non_finite import assert_same
from tests.open_models import Built
from tunery.errors import InputError

OPENNESS = pytest.mark.parametrize("is_open", [False, True], ids=["fixed", "open"])


class Layers:
    """A graph whose inputs may have open sizes. Those grow by the same amount at a time."""

    def __init__(self, is_open):
        self.graph, self.is_open, self.open_axes = Graph(opset=19), is_open, {}

    def input(self, shape, open_axes):
        name = f"x{len(self.open_axes)}"
        self.open_axes[name] = axes = open_axes if self.is_open else ()
        declared = [f"size{n}" if axis in axes else n for axis, n in enumerate(shape)]
        return self.graph.input(name, shape, declared=declared)

    def check(self, outputs, folder, generic=()):
        """No default kernel may have one of the `generic` names."""
        built = Built(self.graph, outputs, folder)
        for more in (0, 1, 6)[: 1 + 2 * self.is_open]:
            shapes = {
                name: [n + more * (axis in axes) for axis, n in enumerate(values.shape)]
                for (name, axes), values in zip(
                    self.open_axes.items(), self.graph.values.values(), strict=True
                )
            }
            built.check(**shapes)
        assert not {call["kernel"].rpartition("_")[0] for call in built.calls} & set(generic)
        return built


def sliding(draw, rank, dilates=True):
    window = [draw.choice([1, 1, 2, 3, 3]) for _ in range(rank)]
    attributes = {"kernel_shape": window, "strides": [draw.choice([1, 1, 2]) for _ in window]}
    if draw.random() < 0.3:
        return attributes | {"auto_pad": draw.choice(["SAME_UPPER", "SAME_LOWER"])}
    dilations = [draw.choice([1, 1, 1 + dilates]) for _ in window]
    return attributes | {"dilations": dilations, "pads": [draw.randrange(n) for n in window * 2]}


@pytest.mark.parametrize(("is_open", "seed"), [(False, 0), (False, 1), (True, 0)])
def test_convolutions_of_volumes(is_open, seed, tmp_path):
    layers, draw, outputs = Layers(is_open), random.Random(f"{is_open}{seed}"), []
    for groups, depth, filters in [(1, 3, 5), (4, 1, 4), (2, 2, 6), (1, 4, 8)][: 4 - 2 * is_open]:
        g, attributes = layers.graph, sliding(draw, 3)
        x = layers.input([2, groups * depth, 5, 6, 7], (0, 2, 3, 4))
        weights = g.weights(filters, depth, *attributes["kernel_shape"])
        outputs.append(g.Conv(x, weights, g.weights(filters), group=groups, **attributes))
    layers.check(outputs, tmp_path, generic=["conv"])


def test_volumes_stay_channels_last_and_keep_their_epilogues(tmp_path):
    layers = Layers(is_open=False)
    g, x = layers.graph, layers.input([1, 8, 4, 5, 6], ())
    for window in ([1, 3, 3], [3, 1, 1], [1, 1, 1]):
        x = g.Relu(g.batch_norm(g.Conv(x, g.weights(8, 8, *window), g.weights(8)), 8))
    built = layers.check([g.GlobalAveragePool(x)], tmp_path)
    assert built.kernels == ["transpose", "conv", "conv", "dense", "average_pool"]
    assert len(built.calls) == len(built.kernels)


@OPENNESS
def test_pooling_of_volumes(is_open, tmp_path):
    layers, draw = Layers(is_open), random.Random(is_open)
    g, x = layers.graph, layers.input([2, 5, 5, 6, 7], (0, 2, 3, 4))
    outputs = [
        g.MaxPool(x, **sliding(draw, 3)),
        g.MaxPool(x, kernel_shape=[2, 3, 2], strides=[2, 2, 2], ceil_mode=1),
        *(g.AveragePool(x, count_include_pad=n, **sliding(draw, 3)) for n in (0, 1)),
        g.GlobalMaxPool(x),
    ]
    layers.check(outputs, tmp_path, generic=["maxpool", "averagepool", "globalmaxpool"])


@OPENNESS
def test_convolutions_whose_weights_are_inputs(is_open, tmp_path):
    layers, draw, outputs = Layers(is_open), random.Random(is_open), []
    for rank, groups in [(1, 2), (2, 1), (3, 3)]:
        attributes = sliding(draw, rank)
        x = layers.input([2, 3 * groups, *range(5, 5 + rank)], (0, 2, 3, 4))
        shapes = [4 * groups, 3, *attributes["kernel_shape"]], [4 * groups]
        parameters = (layers.input(shape, ()) for shape in shapes)
        outputs.append(layers.graph.Conv(x, *parameters, group=groups, **attributes))
    assert layers.check(outputs, tmp_path, generic=["conv"]).kernels.count("matmul") == 3


def test_a_transposed_convolution_whose_weights_are_inputs(tmp_path):
    g = Graph()
    y = g.ConvTranspose(g.input("x", [2, 3, 4, 5]), g.input("w", [3, 2, 4, 2]), strides=[2, 2])
    built = Built(g, [y], tmp_path)
    assert "matmul" in built.kernels
    for weight in (0.5, np.inf):
        g.values["w"][1, 1, 0, 1] = weight
        assert_same(built.model.run(g.values)[y], run_onnxruntime(built.path, g.values)[y])


def test_a_single_filter_runs_along_the_channels(tmp_path):
    layers = Layers(is_open=False)
    g, x = layers.graph, layers.input([2, 16, 30], ())
    y = g.Tanh(g.Conv(x, g.weights(1, 16, 7), g.weights(1), pads=[3, 1], dilations=[2]))
    assert layers.check([y], tmp_path).kernels == ["transpose", "conv", "dense"]


def test_transposed_convolutions_at_open_sizes(tmp_path):
    layers = Layers(is_open=True)
    forms = [
        ([4, 1, 2, 2], {"strides": [2, 2]}),
        ([4, 3, 3, 3], {"strides": [2, 2], "auto_pad": "SAME_LOWER"}),
        ([4, 1, 4], {"strides": [2], "pads": [1, 1], "group": 4}),
        ([4, 2, 3], {"strides": [3], "dilations": [2], "output_padding": [2], "group": 2}),
        ([4, 2, 2, 1, 2], {"strides": [2, 1, 2]}),
    ]
    outputs = [
        layers.graph.ConvTranspose(
            layers.input([1, 4, *range(2, len(shape))], (0, 2, 3, 4)),
            layers.graph.weights(*shape),
            **attributes,
        )
        for shape, attributes in forms
    ]
    kernels = layers.check(outputs, tmp_path).kernels
    assert kernels.count("conv") + kernels.count("dense") == len(forms)


EQUATIONS = [
    "bid,bjd->bij",
    "bid,bjd->jbi",
    "bij,jde->beid",
    "...ij,...jd",
    "bdd,de->eb",
    "bi,id,de,je->bj",
    "bie,jd->dij",
    "bij,bij->b",
    "b1d,bid->ib",
    "d,d",
]


@OPENNESS
def test_einsum_of_any_equation(is_open, tmp_path):
    layers, outputs = Layers(is_open), []
    sizes = {"b": 2, "i": 5, "j": 9, "d": 4, "e": 3, ".": 6, "1": 1}
    for equation in EQUATIONS:
        terms = equation.partition("->")[0].replace("...", ".").split(",")
        operands = [
            layers.input([sizes[c] for c in term], [n for n, c in enumerate(term) if c in "bi."])
            for term in terms
        ]
        outputs.append(layers.graph.Einsum(*operands, equation=equation.replace("1", "i")))
    # The last four have no product of matrices, and the one before them has three.
    assert layers.check(outputs, tmp_path).kernels.count("matmul") == len(EQUATIONS) - 2


@OPENNESS
def test_attention_that_is_written_with_einsum_is_found(is_open, tmp_path):
    layers = Layers(is_open)
    g, x = layers.graph, layers.input([2, 9, 12], (0, 1))
    q, k, v = (g.Einsum(g.weights(12, 3, 8), x, equation="dhk,bsd->bshk") for _ in range(3))
    weights = g.Softmax(g.Mul(g.Einsum(q, k, equation="bihk,bjhk->bhij"), 0.3))
    mixed = g.Einsum(weights, v, equation="bhij,bjhk->bihk")
    y = g.Einsum(mixed, g.weights(3, 8, 12), equation="bihk,hkd->bid")
    built = layers.check([y], tmp_path, generic=["transpose"])
    assert built.kernels == ["dense", "dense", "dense", "attention", "dense"]


def test_an_einsum_whose_sizes_differ_is_refused(tmp_path):
    g = Graph()
    y = g.Einsum(g.input("a", [3, 4]), g.input("b", [5, 2]), equation="ij,jk->ik")
    with pytest.raises(InputError, match="Einsum node 'Einsum0' cannot take"):
        unverified(g.save(tmp_path / "m.onnx", y), g.values, tmp_path / "out")


@pytest.mark.parametrize(
    ("shape", "axis", "length", "attributes"),
    [
        ([2, 60, 3, 2], 1, 60, {"inverse": 1}),
        ([3, 100, 1], 1, 75, {"onesided": 1}),
        ([2, 2, 300, 1], 2, 400, {"onesided": 1}),
        ([2, 514, 2], 1, 514, {}),  # Twice a prime.
        ([1, 2**14, 2], 1, 2**14, {"inverse": 1}),
    ],
)
def test_fourier_transforms_are_accurate_and_small(shape, axis, length, attributes, tmp_path):
    g = Graph()
    y = g.DFT(g.input("x", shape), length, axis=axis, **attributes)
    built = Built(g, [y], tmp_path)
    numbers = g.values["x"].astype(float) @ np.array([1, 1j])[: shape[-1]]
    if attributes.get("onesided"):
        expected = np.fft.rfft(numbers.real, length, axis)
    else:
        expected = (np.fft.ifft if attributes else np.fft.fft)(numbers, length, axis)

    actual = built.model.run(g.values)[y] @ np.array([1, 1j])

    np.testing.assert_allclose(actual, expected, atol=2e-6 * abs(expected).max())
    assert "dense" in built.kernels
    assert sum(file.stat().st_size for file in (tmp_path / "out").iterdir()) < 2**21


@OPENNESS
def test_short_time_fourier_transforms(is_open, tmp_path):
    layers = Layers(is_open)
    g, x = layers.graph, layers.input([2, 703, 1], (0, 1))
    outputs = [g.STFT(x, 64, g.weights(512)), g.STFT(x, 5, "", 32, onesided=0)]
    assert layers.check(outputs, tmp_path, generic=["stft"]).kernels.count("dense") == 3


def test_images_of_open_sizes_are_resized_channels_last(tmp_path):
    layers = Layers(is_open=True)
    g, like = layers.graph, layers.input([1, 1, 9, 13], (2, 3))
    x = g.Conv(layers.input([2, 3, 4, 5], (0, 2, 3)), g.weights(8, 3, 1, 1))
    sizes = g.Concat(g.Shape(x, end=2), g.Shape(like, start=2), axis=0)
    forms = [
        g.Resize(x, "", np.float32([1, 1, 2, 3])),
        g.Resize(x, "", np.float32([1.5, 0.5]), mode="linear", axes=[3, 2]),
        g.Resize(
            x, "", "", sizes, coordinate_transformation_mode="asymmetric", nearest_mode="floor"
        ),
        g.Resize(x, "", "", sizes, mode="linear", coordinate_transformation_mode="align_corners"),
        g.Resize(x, "", "", sizes, mode="cubic"),
    ]
    outputs = [g.Transpose(y, perm=[0, 2, 3, 1]) for y in forms]
    built = layers.check(outputs, tmp_path)
    assert sum("transpose" in call["kernel"] for call in built.calls) == 1  # That of the input.


@pytest.mark.parametrize(("cell", "gates"), [("GRU", 3), ("LSTM", 4)])
def test_recurrent_layers_take_any_steps_and_batch(cell, gates, tmp_path):
    g = Graph()
    x = g.input("x", [5, 2, 7], declared=["steps", "batch", 7])
    state = g.input("state", [2, 2, 20], declared=[2, "batch", 20])
    weights = (g.weights(2, gates * 20, n) for n in (7, 20))
    outputs = getattr(g, cell)(
        x, *weights, "", "", state, hidden_size=20, direction="bidirectional", outputs=2
    )
    built = Built(g, outputs, tmp_path, threads=2)
    assert built.kernels == ["dense", "recurrence"]
    for steps, batch in [(1, 1), (9, 1), (4, 2), (3, 11), (2, 15)]:
        built.check(x=[steps, batch, 7], state=[2, batch, 20])
