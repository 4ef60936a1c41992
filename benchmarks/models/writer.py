"""Writes ONNX graphs as an exporter would, so that the benchmark needs no PyTorch."""

import math
import os
import subprocess
import sys
import zipfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import DTypeLike
from onnx import helper, numpy_helper
from safetensors.numpy import load_file

from tunery.arrays import Array

Weights = Callable[[str, tuple[int, ...]], Array]  # By a parameter's name and shape.
OpenShape = Sequence[int | str]  # A name stands for an open size.

INPUT = "input"


@dataclass(frozen=True)
class BenchmarkModel:
    path: Path
    inputs: dict[str, Array] = field(repr=False)


def download(repository: str, name: str) -> Path:
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(repository, name))


def wheel(requirement: str, folder: Path) -> Path:
    """A package, which is downloaded into `folder` and not installed."""
    options = ["--quiet", "--no-deps", f"--dest={folder}", requirement]
    subprocess.run([sys.executable, "-m", "pip", "download", *options], check=True)
    return next(folder.glob("*.whl"))


def from_wheel(requirement: str, member: str, folder: Path) -> Path:
    with zipfile.ZipFile(wheel(requirement, folder)) as files:
        return Path(files.extract(member, folder))


def published_weights(repository: str) -> Weights:
    stored = load_file(download(repository, "model.safetensors"))
    return lambda name, shape: stored[name].reshape(shape)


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


class Writer:
    """Each method adds nodes and returns the name of their result. `at` names a layer's weights."""

    def __init__(self, weights: Weights | None = None) -> None:
        self._weights = weights or seeded_weights()
        self._nodes: list[onnx.NodeProto] = []
        self._initializers: list[onnx.TensorProto] = []

    def node(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        name = f"{op_type}_{len(self._nodes)}"
        self._nodes.append(helper.make_node(op_type, inputs, [name], name, **attributes))
        return name

    def results(self, count: int, op_type: str, x: str, **attributes: Any) -> list[str]:
        name = f"{op_type}_{len(self._nodes)}"
        outputs = [f"{name}.{number}" for number in range(count)]
        self._nodes.append(helper.make_node(op_type, [x], outputs, name, **attributes))
        return outputs

    def split(self, x: str, parts: int, axis: int) -> list[str]:
        return self.results(parts, "Split", x, axis=axis)

    def constant(self, value: Array | float | int | Sequence[int]) -> str:
        name = f"constant_{len(self._initializers)}"
        array = np.asarray(value, np.float32 if isinstance(value, float) else None)
        self._initializers.append(numpy_helper.from_array(array, name))
        return name

    def parameter(self, at: str | None, part: str, *shape: int) -> str:
        return self.constant(self._weights(f"{at}.{part}" if at else part, shape))

    def size(self, x: str, axis: int) -> str:
        return self.node("Gather", self.node("Shape", x), self.constant(axis))

    def sizes(self, *sizes: int | str) -> str:
        """A shape of numbers and of results of `size`."""
        if all(isinstance(size, int) for size in sizes):
            return self.constant(np.array(sizes))
        scalars = (self.constant(size) if isinstance(size, int) else size for size in sizes)
        lists = [self.node("Unsqueeze", each, self.constant([0])) for each in scalars]
        return self.node("Concat", *lists, axis=0)

    def reshape(self, x: str, *shape: int | str) -> str:
        return self.node("Reshape", x, self.sizes(*shape))

    def transpose(self, x: str, *order: int) -> str:
        return self.node("Transpose", x, perm=order)

    def conv(
        self,
        x: str,
        channels: int,
        filters: int,
        window: Sequence[int],
        stride: int = 1,
        groups: int = 1,
        bias: bool = False,
        at: str | None = None,
    ) -> str:
        """Odd windows are padded. Even ones cut the image into patches."""
        parameters = [self.parameter(at, "weight", filters, channels // groups, *window)]
        parameters += [self.parameter(at, "bias", filters)] if bias else []
        pads = [size // 2 * (size % 2) for size in window] * 2
        strides = [stride] * len(window)
        return self.node("Conv", x, *parameters, strides=strides, pads=pads, group=groups)

    def batch_norm(self, x: str, channels: int, at: str | None = None) -> str:
        parts = ("weight", "bias", "running_mean", "running_var")
        return self.node("BatchNormalization", x, *(self.parameter(at, p, channels) for p in parts))

    def layer_norm(self, x: str, width: int, epsilon: float = 1e-5, at: str | None = None) -> str:
        parameters = (self.parameter(at, part, width) for part in ("weight", "bias"))
        return self.node("LayerNormalization", x, *parameters, axis=-1, epsilon=epsilon)

    def linear(self, x: str, depth: int, width: int, at: str | None = None) -> str:
        weights = self.constant(self._weights(f"{at}.weight", (width, depth)).T)
        return self.node("Add", self.parameter(at, "bias", width), self.node("MatMul", x, weights))

    def gelu(self, x: str) -> str:
        erf = self.node("Erf", self.node("Div", x, self.constant(math.sqrt(2))))
        doubled = self.node("Mul", x, self.node("Add", erf, self.constant(1.0)))
        return self.node("Mul", doubled, self.constant(0.5))

    def write(self, result: str, shape: OpenShape, path: Path, dtype: DTypeLike = "f4") -> Path:
        """`shape` and `dtype` are those of the only input."""
        element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        graph = helper.make_graph(
            self._nodes,
            path.stem,
            [helper.make_tensor_value_info(INPUT, element, shape)],
            [helper.make_tensor_value_info(result, onnx.TensorProto.FLOAT, None)],
            self._initializers,
        )
        opsets = [helper.make_opsetid("", 17)]
        onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), path)
        return path

    def save(self, result: str, shape: Sequence[int], path: Path) -> BenchmarkModel:
        return BenchmarkModel(self.write(result, shape, path), noise(*shape))


def noise(*shape: int) -> dict[str, Array]:
    return {INPUT: np.random.default_rng(1).standard_normal(shape, np.float32)}
