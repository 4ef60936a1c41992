"""Writes narrow layers in standard ONNX: each rounds its input and its weights, and then runs in
float32. `graph/roundings.py` and the integer passes turn that into narrow kernels."""

import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import onnx
import onnx_ir as ir
from onnx import TensorProto, external_data_helper, helper, numpy_helper

from tunery.arrays import Array
from tunery.documents.accuracy import LayerPrecision
from tunery.documents.manifest import NARROWED, NARROWED_DATA
from tunery_compiler.narrowing.float_model import FloatModel
from tunery_compiler.narrowing.layers import Layer
from tunery_compiler.narrowing.quantising import quantise, scale_and_zero
from tunery_compiler.narrowing.statistics import Statistics
from tunery_compiler.workloads.rounding import LEAST_STEP, ROW_STEPS

Plan = tuple[LayerPrecision, ...]  # For each layer.

_OPSET_OF_AXES_INPUT = 18
_LARGEST_FILE_BYTES = 2**31 - 2**26  # Protobuf's limit, less room for the nodes.


@dataclass
class Fragment:
    """The nodes that stand for a layer. Their names begin with its own."""

    prefix: str
    nodes: list[onnx.NodeProto] = field(default_factory=list)
    constants: list[TensorProto] = field(default_factory=list)
    rounded_input: str = ""

    @property
    def rounding(self) -> list[onnx.NodeProto]:
        """The first nodes, which give the rounded input."""
        return self.nodes[: [node.name for node in self.nodes].index(self.rounded_input) + 1]

    def node(self, op_type: str, *inputs: str | Array, **attributes: Any) -> str:
        names = [each if isinstance(each, str) else self.constant(each) for each in inputs]
        name = f"{self.prefix}/{op_type}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, names, [name], name, **attributes))
        return name

    def constant(self, values: Array) -> str:
        name = f"{self.prefix}/constant_{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(values), name))
        return name

    def weights(self, values: Array, folder: Path) -> str:
        """In a file, so that they take no memory, and every plan can share them."""
        name, tensor, file = self.constant(values), self.constants[-1], uuid.uuid4().hex
        (folder / file).write_bytes(tensor.raw_data)
        external_data_helper.set_external_data(tensor, file, 0, values.nbytes)
        tensor.ClearField("raw_data")
        # A message keeps the memory of a field that was cleared.
        self.constants[-1] = TensorProto.FromString(tensor.SerializeToString())
        return name


class NarrowWriter:
    def __init__(self, model: FloatModel, seen: Mapping[Layer, Statistics]) -> None:
        self._model, self._seen, self._layers = model, seen, list(seen)
        self._fragments: dict[tuple[Layer, LayerPrecision], Fragment] = {}

    def fragment(self, layer: Layer, precision: LayerPrecision) -> Fragment:
        if (layer, precision) not in self._fragments:
            self._fragments[layer, precision] = self._write(layer, precision)
        return self._fragments[layer, precision]

    def save(self, plan: Plan, path: Path) -> None:
        """Beside the float model, whose files it needs."""
        graph, by_output = self._model.graph, {layer.output: layer for layer in self._layers}
        members, constants = list[onnx.NodeProto](), list[TensorProto]()
        shared, rounded = self._shared_bytes(plan), dict[str, str]()
        for node in graph.node:
            for name in (name for name in node.input if name in shared and name not in rounded):
                members += shared[name].rounding
                rounded[name] = shared[name].rounded_input
            layer = by_output.get(node.output[0])
            if layer is None or plan[layer.number] == "float32":
                members.append(_reading(node, rounded))
                continue
            fragment = self.fragment(layer, plan[layer.number])
            constants += fragment.constants
            if layer.input in shared:
                renamed = {fragment.rounded_input: rounded[layer.input]}
                members += (_reading(n, renamed) for n in fragment.nodes[len(fragment.rounding) :])
            else:
                members += fragment.nodes
        onnx.save(self._model.variant(members, constants, graph.input, graph.output), path)

    def _shared_bytes(self, plan: Plan) -> dict[str, Fragment]:
        """An image that only int8 convolutions multiply is kept in bytes, for all its readers."""
        found, others = dict[str, Fragment](), set[str]()
        for layer, precision in zip(self._layers, plan, strict=True):
            if precision == "int8" and layer.shares_image:
                found.setdefault(layer.input, self.fragment(layer, precision))
            else:
                others.add(layer.input)
        return {name: fragment for name, fragment in found.items() if name not in others}

    def _write(self, layer: Layer, precision: LayerPrecision) -> Fragment:
        new, folder = Fragment(f"{layer.name}/narrowed"), self._model.path.parent
        data, correction = layer.input, None
        if precision in ("bfloat16", "bfloat16_weights"):
            if precision == "bfloat16":
                data = new.node("Cast", data, to=TensorProto.BFLOAT16)
                data = new.node("Cast", data, to=TensorProto.FLOAT)
            stored = new.weights(layer.weights().astype(ml_dtypes.bfloat16), folder)
            weights = new.node("Cast", stored, to=TensorProto.FLOAT)
        else:
            balances = precision == "int8_rows" or (precision == "int8" and not layer.shares_image)
            numbers = quantise(layer, self._seen[layer], balances)
            if balances:
                data = new.node("Mul", data, layer.by_channel(numbers.balance))
            if precision == "int8":
                settings = list(
                    map(new.constant, scale_and_zero(self._seen[layer], numbers.balance))
                )
                data = new.node("QuantizeLinear", data, *settings)
                data = new.node("DequantizeLinear", data, *settings)
            elif precision == "int8_rows":
                data = self._on_row_levels(new, data, layer.channel_axis)
            stored, correction = new.weights(numbers.weights, folder), numbers.correction
            zeros = np.zeros(len(numbers.scales), np.int8)
            weights = new.node(
                "DequantizeLinear", stored, numbers.scales, zeros, axis=layer.column_axis
            )
        new.rounded_input = data
        new.nodes.append(own := _reading(layer.node, {}))
        own.input[:2] = data, weights
        if correction is not None:
            own.output[0] = f"{new.prefix}/uncorrected"
            new.node("Add", own.output[0], layer.by_channel(correction))
            new.nodes[-1].output[0] = layer.output
        return new

    def _on_row_levels(self, new: Fragment, rows: str, axis: int) -> str:
        def reduced(op_type: str) -> str:
            if self._model.opset < _OPSET_OF_AXES_INPUT:
                return new.node(op_type, rows, axes=[axis])
            return new.node(op_type, rows, np.array([axis]))

        zero = new.constant(np.zeros((), np.float32))
        low = new.node("Min", reduced("ReduceMin"), zero)
        high = new.node("Max", reduced("ReduceMax"), zero)
        step = new.node("Div", new.node("Sub", high, low), np.array(ROW_STEPS, np.float32))
        step = new.node("Max", step, np.array(LEAST_STEP, np.float32))
        return new.node("Mul", new.node("Round", new.node("Div", rows, step)), step)


def _reading(node: onnx.NodeProto, renamed: Mapping[str, str]) -> onnx.NodeProto:
    copy = onnx.NodeProto()
    copy.CopyFrom(node)
    copy.input[:] = [renamed.get(name, name) for name in node.input]
    return copy


def save_whole(path: Path, folder: Path) -> None:
    """A plan's file with its weights, for the user."""
    model = ir.load(path, format="protobuf")
    ir.external_data.load_to_model(model)
    tensors = (value.const_value for value in model.graph.initializers.values())
    if sum(tensor.nbytes for tensor in tensors if tensor) < _LARGEST_FILE_BYTES:
        ir.save(model, folder / NARROWED, format="protobuf")
    else:
        ir.save(model, folder / NARROWED, format="protobuf", external_data=NARROWED_DATA)
