"""A model's layers: its convolutions and matrix products with constant float32 weights."""

import difflib
import fnmatch
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import onnx
from onnx import helper, numpy_helper

from tunery.arrays import Array
from tunery.errors import InputError, some
from tunery_compiler.graph.windows import RANKS
from tunery_compiler.narrowing.float_model import FloatModel


@dataclass(frozen=True, eq=False)
class Layer:
    number: int
    node: onnx.NodeProto = field(repr=False)
    model: FloatModel = field(repr=False)

    @property
    def name(self) -> str:
        return str(self.node.name)

    @property
    def input(self) -> str:
        return str(self.node.input[0])

    @property
    def output(self) -> str:
        return str(self.node.output[0])

    @property
    def is_conv(self) -> bool:
        return bool(self.node.op_type == "Conv")

    @property
    def shape(self) -> tuple[int, ...]:
        """Of its weights."""
        return tuple(self.model.constants[self.node.input[1]].dims)

    @property
    def column_axis(self) -> int:
        """That of its weights which has the output's channels."""
        return 0 if self.is_conv or self.attribute("transB") else 1

    @property
    def channel_axis(self) -> int:
        """Of its input and its output."""
        return 1 if self.is_conv else -1

    @property
    def groups(self) -> int:
        return int(self.attribute("group", 1))

    @property
    def is_dense(self) -> bool:
        """Whether each row of its output comes from one row of its input."""
        slides = max(self.attribute("strides", [1])) > 1 or any(self.attribute("pads", []))
        return self.groups == 1 and max(self.shape[2:], default=1) == 1 and not slides

    @property
    def shares_image(self) -> bool:
        """Whether it is a convolution whose input other nodes read too."""
        return self.is_conv and len(self.model.readers[self.input]) > 1

    def attribute(self, name: str, default: Any = None) -> Any:
        found = (helper.get_attribute_value(a) for a in self.node.attribute if a.name == name)
        return next(found, default)

    def weights(self) -> Array:
        tensor = onnx.TensorProto()
        tensor.CopyFrom(self.model.constants[self.node.input[1]])  # Reading loads the data into it.
        return numpy_helper.to_array(tensor, str(self.model.path.parent))

    def by_channel(self, values: Array) -> Array:
        """In a shape that broadcasts to its input or its output."""
        return values.reshape(-1, *[1] * (len(self.shape) - 2))


def layers_of(model: FloatModel) -> list[Layer]:
    """Those within a loop or a branch are left out."""
    found = list[Layer]()
    for node in model.graph.node:
        if node.domain not in ("", "ai.onnx") or node.op_type not in ("Conv", "Gemm", "MatMul"):
            continue
        weights, layer = model.constants.get(node.input[1]), Layer(len(found), node, model)
        if weights is None or weights.data_type != onnx.TensorProto.FLOAT or 0 in weights.dims:
            continue
        has_rank = len(weights.dims) in (RANKS if layer.is_conv else (2,))
        if has_rank and not layer.attribute("transA") and layer.input not in model.constants:
            found.append(layer)
    return found


def pinned(layers: Sequence[Layer], patterns: Sequence[str], model: FloatModel) -> set[Layer]:
    """A pattern may name a node, or its result. Other nodes are in float32 anyway."""

    def matches(node: onnx.NodeProto, pattern: str) -> bool:
        names = node.name, *node.output
        return any(name == pattern or fnmatch.fnmatchcase(name, pattern) for name in names)

    for pattern in patterns:
        if not any(matches(node, pattern) for node in model.graph.node):
            names = [layer.name for layer in layers]
            near = difflib.get_close_matches(pattern, names)
            hint = f"Did you mean {some(near)}?" if near else f"Its layers are {some(names)}."
            message = f"The model has no layer {pattern!r} to keep in float32. {hint * bool(names)}"
            raise InputError("invalid_request", message.strip())
    return {layer for layer in layers if any(matches(layer.node, each) for each in patterns)}
