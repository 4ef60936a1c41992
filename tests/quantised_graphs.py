"""Seeded quantised graphs. Their scales are powers of two, so that only ties are ever rounded.

So every correct runtime gives the same bits. The values of `calibration` pick the activations'
scales and zero points, and nothing else.
"""

import math
import random
from typing import NamedTuple

import numpy as np

from tests.graphs import Graph
from tunery_compiler.verification.reference import run_model


class Quantised(NamedTuple):
    name: str
    scale: np.ndarray
    zero: np.ndarray
    shape: tuple


class QuantisedGraph(Graph):
    def __init__(self, seed=0, calibration=0, dtype=None):
        super().__init__(seed=seed)
        self.draw, self._calibration = random.Random(seed), random.Random(f"{seed} {calibration}")
        self._zeros = iter(self._calibration.sample([0, *range(90, 150)], 61))  # No two are alike.
        drawn = self.draw.choice(["uint8", "int8"])
        self.dtype = dtype or drawn

    def settings(self):
        zero = np.iinfo(self.dtype).min + next(self._zeros)
        return np.float32(2.0 ** self._calibration.choice([-4, -5])), np.array(zero, self.dtype)

    def quantise(self, x, shape, like=None):
        scale, zero = like[1:3] if like else self.settings()
        return Quantised(self.QuantizeLinear(x, scale, zero), scale, zero, shape)

    def floats(self, x):
        return self.DequantizeLinear(*x[:3])

    def integers(self, shape, depth, axis):
        """Weights, with their scales and zero points."""
        kind = self.draw.choice(["symmetric", "symmetric", "small", "unsigned", "shifted"])
        count = self.draw.choice([(), (shape[axis],)])
        scales = 2.0 ** (self.random.integers(-1, 1, count) - round(math.log2(50 * depth**0.5)))
        dtype = "uint8" if kind == "unsigned" else "int8"
        limits = (-64, 65) if kind == "small" else (np.iinfo(dtype).min, np.iinfo(dtype).max + 1)
        zeros = self.random.integers(-9, 10, count) * (kind in ("unsigned", "shifted"))
        zeros = np.asarray(zeros + 128 * (kind == "unsigned"), dtype)
        return self.random.integers(*limits, shape).astype(dtype), np.float32(scales), zeros

    def bias(self, x, scales, size):
        values = self.random.integers(-900, 900, size).astype(np.int32)
        whole = self.DequantizeLinear(values, x.scale * scales, axis=0)
        return self.draw.choice([[], [whole], [whole], [np.float32(values / 1024)]])

    def activated(self, y, shape):
        kind = self.draw.choice(["none", "relu", "clip", "leaky"])
        if kind != "none":
            bounds = (np.float32(-1), np.float32(2.53125))[: 2 * (kind == "clip")]
            node = {"relu": self.Relu, "clip": self.Clip, "leaky": self.LeakyRelu}[kind]
            y = node(y, *bounds, **({"alpha": 0.25} if kind == "leaky" else {}))
        return self.quantise(y, shape)

    def conv(self, x, filters=None, size=None, groups=None, stride=1, form=None):
        (batch, channels, *sides), draw = x.shape, self.draw
        size = size or draw.choice([1, 3, 3, 5])
        groups = groups or draw.choice([1, 1, channels, math.gcd(channels, 4)])
        filters = filters or (channels if groups > 1 else draw.choice([8, 20, 33]))
        groups = 1 if filters % groups else groups
        shape = (filters, channels // groups, size, size)
        weights, scales, zeros = self.integers(shape, math.prod(shape[1:]), axis=0)
        result = (batch, filters, *(-(-side // stride) for side in sides))
        window = {"pads": [size // 2] * 4, "group": groups, "strides": [stride] * 2}
        if (form or draw.choice(["qdq", "qdq", "linear"])) == "qdq":
            weights = self.DequantizeLinear(weights, scales, zeros, axis=0)
            y = self.Conv(self.floats(x), weights, *self.bias(x, scales, filters), **window)
            return self.activated(y, result)
        # ONNX Runtime takes one zero point, and unsigned weights only with unsigned data.
        zero = zeros.flat[0]
        if (self.dtype, weights.dtype) == ("int8", "uint8"):
            weights, zero = ((each ^ 128).view(np.int8) for each in (weights, zero))
        settings, bias = self.settings(), self.random.integers(-900, 900, filters).astype(np.int32)
        y = self.QLinearConv(*x[:3], weights, scales, zero, *settings, bias, **window)
        return Quantised(y, *settings, result)

    def strided(self, x):
        return self.conv(x, stride=2)

    def residual(self, x):
        y, join = self.conv(x, filters=x.shape[1]), self.draw.choice([self.Add, self.Sub])
        return self.activated(join(*self.draw.sample([self.floats(x), self.floats(y)], 2)), x.shape)

    def gated(self, x):
        y = self.conv(x, filters=x.shape[1])
        return self.quantise(self.Mul(self.floats(x), self.floats(y)), x.shape)

    def joined(self, x):
        y, (batch, channels, *sides) = self.conv(x), x.shape
        both = self.Concat(self.floats(x), self.floats(y), axis=1)
        return self.quantise(both, (batch, channels + y.shape[1], *sides))

    def max_pool(self, x):
        window = {"kernel_shape": [3, 3], "pads": [1] * 4}
        if self.draw.random() < 0.5:
            return x._replace(name=self.MaxPool(x.name, **window))
        return self.quantise(self.MaxPool(self.floats(x), **window), x.shape, like=x)

    def average_pool(self, x):
        window = {"kernel_shape": [2, 2], "pads": [1, 1, 0, 0]}
        y = self.AveragePool(self.floats(x), count_include_pad=self.draw.randint(0, 1), **window)
        return self.quantise(y, x.shape)

    def padded(self, x):
        (batch, channels, height, width), mode = x.shape, self.draw.choice(["constant", "edge"])
        y = self.Pad(self.floats(x), np.array([0, 0, 1, 0, 0, 0, 0, 2]), mode=mode)
        return self.quantise(y, (batch, channels, height + 1, width + 2), like=x)

    def halved(self, x):
        (batch, channels, *sides), kept = x.shape, -(-x.shape[1] // 2)
        parts = self.Split(self.floats(x), np.array([kept, channels - kept]), axis=1, outputs=2)
        return self.quantise(parts[0], (batch, kept, *sides), like=x)

    def flipped(self, x):
        y = self.Transpose(self.floats(x), perm=[0, 1, 3, 2])
        return self.quantise(y, (*x.shape[:2], *x.shape[:1:-1]))

    def enlarged(self, x):
        (batch, channels, height, width), size = x.shape, self.draw.choice([0, 2, 3])
        if size:
            weights = self.integers((channels, 8, size, size), channels, axis=1)
            window = {"strides": [2, 2], "pads": [0, 0, size - 2, size - 2]}
            y = self.ConvTranspose(
                self.floats(x), self.DequantizeLinear(*weights, axis=1), **window
            )
        else:
            y = self.Resize(self.floats(x), "", np.float32([1, 1, 2, 2]))
        return self.quantise(y, (batch, 8 if size else channels, 2 * height, 2 * width))

    def mixed(self, x):
        """The channels of each pixel times weights, and then each line's pixels with each other."""
        batch, channels, height, width = x.shape
        weights, scales, zeros = self.integers((channels, 12), channels, axis=1)
        rows = self.Transpose(self.floats(x), perm=[0, 2, 3, 1])
        y = self.MatMul(rows, self.DequantizeLinear(weights, scales, zeros, axis=1))
        y = self.activated(self.Add(y, *self.bias(x, scales, 12) or [0.5]), None)
        scores = self.MatMul(self.floats(y), self.Transpose(self.floats(y), perm=[0, 1, 3, 2]))
        scores = self.quantise(self.Mul(scores, 0.25), None)
        y = self.quantise(self.Mul(self.MatMul(self.floats(scores), self.floats(y)), 0.25), None)
        return y._replace(
            name=self.Transpose(y.name, perm=[0, 3, 1, 2]), shape=(batch, 12, height, width)
        )


_LAYERS = [
    *["conv", "residual"] * 2,
    *("strided", "gated", "joined", "max_pool", "average_pool", "padded", "halved", "flipped"),
    *("enlarged", "mixed"),
]


def random_quantised(seed, calibration=0, dtype=None, is_open=False):
    """The graph, and its outputs: one of floats, and one of bytes."""
    g = QuantisedGraph(seed, calibration, dtype)
    shape = (g.draw.randint(1, 2), g.draw.choice([3, 16]), g.draw.randint(5, 12), 9)
    declared = ["batch", shape[1], "height", "width"] if is_open else None
    if g.draw.random() < 0.75:
        x = g.quantise(g.input("x", shape, declared=declared), shape)
    else:
        values = g.random.integers(0, 256, shape).astype(g.dtype)
        x = Quantised(g.input("x", shape, g.dtype, declared, values), *g.settings(), shape)
    steps = [g.conv(x)]
    for name in g.draw.choices(_LAYERS, k=5):
        steps.append(getattr(g, name)(steps[-1]))
    return g, [g.floats(steps[-1]), g.draw.choice(steps).name]


def run_exactly(path, inputs):
    """ONNX Runtime, with each operator as the file has it, and no instruction that saturates."""
    return next(run_model(path, inputs))


def assert_equal(outputs, expected):
    assert list(outputs) == list(expected)
    for name, array in expected.items():
        np.testing.assert_array_equal(outputs[name], array, name, strict=True)


def integer_operators(path):
    """Each kind of integer kernel, on extreme values. Returns the file and inputs for it."""
    g = QuantisedGraph(dtype="uint8")

    def extremes(shape, low, high, dtype):
        values = g.random.integers(low, high + 1, shape)
        return np.choose(g.random.integers(0, 3, shape), [values, high, low]).astype(dtype)

    def weights(kind, *shape):
        low, high = {"int8": (-128, 127), "small": (-64, 64), "uint8": (0, 255)}[kind]
        return extremes(shape, low, high, kind.replace("small", "int8"))

    image = g.input("image", (1, 24, 11, 13), "uint8", values=weights("uint8", 1, 24, 11, 13))
    rows = g.input("rows", (2, 7, 70), "uint8", values=weights("uint8", 2, 7, 70))
    other = g.input("other", (2, 70, 21), "uint8", values=weights("uint8", 2, 70, 21))
    zero, outputs = np.uint8(3), []
    few_large = weights("small", 24, 24, 3, 3)
    few_large[3:6, 4:8, 1:, 2] = [127, -128]
    outputs.append(g.ConvInteger(image, few_large, zero, pads=[2] * 4, dilations=[2, 2]))
    outputs.append(g.MatMulInteger(rows, other, zero, np.uint8(250)))
    for kind in ("int8", "small", "uint8"):
        zeros = zero, np.uint8(5) if kind == "uint8" else np.int8(0)
        outputs.append(g.MatMulInteger(rows, weights(kind, 70, 37), *zeros))
        for groups, stride in ((1, 1), (1, 2), (6, 1), (24, 1)):
            window = {"group": groups, "strides": [stride] * 2, "pads": [1] * 4}
            filters = weights(kind, 24, 24 // groups, 3, 3)
            outputs.append(g.ConvInteger(image, filters, *zeros, **window))
    x = g.residual(Quantised(image, *g.settings(), (1, 24, 11, 13)))
    outputs.append(g.average_pool(g.max_pool(x)).name)
    outputs += g.DynamicQuantizeLinear(g.floats(x), outputs=3)
    return g.save(path, *outputs), g.values
