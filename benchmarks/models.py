"""The benchmark models. Vision models are written with `onnx.helper`, so PyTorch is not needed."""

import itertools
import math
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper
from safetensors.numpy import load_file

from tunery.arrays import Array

Weights = Callable[[str, tuple[int, ...]], Array]  # By a parameter's name and shape.

_IMAGE = [1, 3, 224, 224]
_CLASSES = 1000


@dataclass(frozen=True)
class BenchmarkModel:
    path: Path
    inputs: dict[str, Array] = field(repr=False)


def _download(repository: str, name: str) -> Path:
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(repository, name))


def seeded_weights() -> Weights:
    """Scaled so that activations neither die out nor explode."""
    random = np.random.default_rng(0)

    def draw(name: str, shape: tuple[int, ...]) -> Array:
        if len(shape) > 1:
            values = random.normal(0, math.sqrt(1.5 / math.prod(shape[1:])), shape)
        elif name.endswith(("weight", "running_var")):
            values = random.uniform(0.7, 1.3, shape)
        else:
            values = random.normal(0, 0.1, shape)
        return values.astype(np.float32)

    return draw


class _Classifier:
    """Writes an image classifier as an exporter would, with BatchNorm left unfolded."""

    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self._nodes: list[onnx.NodeProto] = []
        self._initializers: list[onnx.TensorProto] = []

    def node(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        name = f"{op_type}_{len(self._nodes)}"
        self._nodes.append(helper.make_node(op_type, inputs, [name], name, **attributes))
        return name

    def constant(self, name: str, array: Array) -> str:
        self._initializers.append(numpy_helper.from_array(array, name))
        return name

    def parameter(self, name: str, *shape: int) -> str:
        return self.constant(name, self._weights(name, shape))

    def conv_norm(
        self,
        x: str,
        names: tuple[str, str],
        shape: tuple[int, int, int],
        stride: int,
        groups: int = 1,
    ) -> str:
        channels, filters, size = shape
        weight = self.parameter(f"{names[0]}.weight", filters, channels // groups, size, size)
        x = self.node("Conv", x, weight, strides=[stride] * 2, pads=[size // 2] * 4, group=groups)
        parts = ("weight", "bias", "running_mean", "running_var")
        statistics = [self.parameter(f"{names[1]}.{part}", filters) for part in parts]
        return self.node("BatchNormalization", x, *statistics)

    def finish(self, x: str, channels: int, path: Path) -> BenchmarkModel:
        x = self.node("Flatten", self.node("GlobalAveragePool", x))
        head = [
            self.parameter("fc.weight", _CLASSES, channels),
            self.parameter("fc.bias", _CLASSES),
        ]
        self._nodes.append(helper.make_node("Gemm", [x, *head], ["logits"], "fc", transB=1))
        graph = helper.make_graph(
            self._nodes,
            path.stem,
            [helper.make_tensor_value_info("image", onnx.TensorProto.FLOAT, _IMAGE)],
            [helper.make_tensor_value_info("logits", onnx.TensorProto.FLOAT, [1, _CLASSES])],
            self._initializers,
        )
        opsets = [helper.make_opsetid("", 17)]
        onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), path)
        image = np.random.default_rng(1).standard_normal(_IMAGE, np.float32)
        return BenchmarkModel(path, {"image": image})


def resnet18(folder: Path) -> BenchmarkModel:
    """He et al., 2015, with the ImageNet weights of timm's resnet18.a1_in1k (Apache-2.0)."""
    stored = load_file(_download("timm/resnet18.a1_in1k", "model.safetensors"))
    net = _Classifier(lambda name, _: stored[name])
    x = net.node("Relu", net.conv_norm("image", ("conv1", "bn1"), (3, 64, 7), 2))
    x = net.node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    channels = 64
    for (layer, filters), block in itertools.product(enumerate((64, 128, 256, 512), 1), (0, 1)):
        at, stride = f"layer{layer}.{block}", 1 if filters == channels else 2
        y = net.conv_norm(x, (f"{at}.conv1", f"{at}.bn1"), (channels, filters, 3), stride)
        y = net.conv_norm(
            net.node("Relu", y), (f"{at}.conv2", f"{at}.bn2"), (filters, filters, 3), 1
        )
        if stride == 2:
            names = (f"{at}.downsample.0", f"{at}.downsample.1")
            x = net.conv_norm(x, names, (channels, filters, 1), stride)
        x, channels = net.node("Relu", net.node("Add", y, x)), filters
    return net.finish(x, channels, folder / "resnet18.onnx")


def mobilenet_v2(folder: Path) -> BenchmarkModel:
    """Sandler et al., 2018, with seeded weights."""
    net, layers = _Classifier(seeded_weights()), itertools.count()
    bounds = [net.constant(name, np.array(v, np.float32)) for name, v in (("low", 0), ("high", 6))]

    def conv(x: str, shape: tuple[int, int, int], stride: int = 1, groups: int = 1) -> str:
        layer = next(layers)
        return net.conv_norm(x, (f"conv{layer}", f"bn{layer}"), shape, stride, groups)

    x, channels = net.node("Clip", conv("image", (3, 32, 3), 2), *bounds), 32
    stages = [(16, 1, 1), (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)]
    for filters, blocks, first_stride in stages:
        for stride in [first_stride] + [1] * (blocks - 1):
            y, wide = x, channels
            if filters != 16:
                wide = 6 * channels
                y = net.node("Clip", conv(y, (channels, wide, 1)), *bounds)
            y = net.node("Clip", conv(y, (wide, wide, 3), stride, groups=wide), *bounds)
            y = conv(y, (wide, filters, 1))
            x, channels = net.node("Add", x, y) if filters == channels else y, filters
    x = net.node("Clip", conv(x, (channels, 1280, 1)), *bounds)
    return net.finish(x, 1280, folder / "mobilenet_v2.onnx")


def minilm(folder: Path) -> BenchmarkModel:
    """Xenova/all-MiniLM-L6-v2 as published (Apache-2.0), on 128 tokens."""
    tokens = np.random.default_rng(1).integers(1000, 30000, (1, 128))
    inputs = {
        "input_ids": tokens,
        "attention_mask": np.ones_like(tokens),
        "token_type_ids": np.zeros_like(tokens),
    }
    return BenchmarkModel(_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), inputs)


MODELS = {"resnet18": resnet18, "mobilenet_v2": mobilenet_v2, "minilm": minilm}
