"""Adds noise, about as large as rounding errors are, to a model that ONNX Runtime is to run."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from tunery.arrays import Array
from tunery_compiler.frontend.loading import imported_opset
from tunery_compiler.graph import nodes
from tunery_compiler.graph.roundings import rounding_of
from tunery_compiler.verification import editing
from tunery_compiler.verification.editing import constant_before, downstream, insert_before


@dataclass(frozen=True)
class Noise:
    """Its sizes, relative to the values."""

    layers: float
    sums: float
    float16: float
    functions: float  # For the results of those that runtimes approximate.
    is_absolute: bool = False  # That for functions, as ONNX Runtime's own error is.
    totals: float = 0.0  # Of the running total, at each step of a CumSum.


# About the error of a long sum, at every step. A small cap goes with it.
COARSE = Noise(layers=1e-5, sums=1e-5, float16=4e-3, functions=1e-6, is_absolute=True)
# About the error that each step has.
FINE = Noise(layers=1e-6, sums=2.0**-23, float16=2.0**-11, functions=1e-6, totals=2.0**-24)

# For each operator that quantises, the input to disturb: its data, or its result's scale.
_QUANTISERS = {
    **dict.fromkeys(("DynamicQuantizeLinear", "DynamicQuantizeLSTM", "DynamicQuantizeMatMul"), 0),
    **dict.fromkeys(("QGemm", "QLinearWhere"), 7),
    "QLinearReduceMean": 3,
    "QuantizeLinear": 0,
    **dict.fromkeys(("QLinearAdd", "QLinearConv", "QLinearMatMul", "QLinearMul"), 6),
    **dict.fromkeys(("QLinearAveragePool", "QLinearGlobalAveragePool", "QLinearSoftmax"), 3),
}
_LAYERS = (
    *("Attention", "Conv", "ConvTranspose", "DFT", "Einsum", "Gemm", "GRU", "LSTM", "MatMul"),
    *("RNN", "STFT", "BatchNormalization", "GroupNormalization", "InstanceNormalization"),
    *("LayerNormalization", "MeanVarianceNormalization", "LogSoftmax", "Softmax"),
    *("FusedConv", "FusedGemm", "FusedMatMul", "TransposeMatMul", "MatMulNBits"),
    *(
        "GroupQueryAttention",
        "RotaryEmbedding",
        "MultiHeadAttention",
        "SimplifiedLayerNormalization",
    ),
    *("SkipLayerNormalization", "SkipSimplifiedLayerNormalization"),
)
# They take integers, but their results are inexact.
_LAYERS_OF_INTEGERS = (
    *("EmbedLayerNormalization", "QEmbedLayerNormalization", "MatMulIntegerToFloat", "QAttention"),
)
_IN_BYTES = 4  # The `accuracy_level` at which MatMulNBits quantises its input.
# These also work on masks, sizes and indices, which are exact and must stay so.
_SUMS = (
    *("Add", "Sub", "Sum", "Mean", "CumSum", "ReduceMean", "ReduceSum", "AveragePool"),
    *("GlobalAveragePool", "GridSample", "Resize", "Cos", "Sin", "Log"),
)
_APPROXIMATED = ("Erf", "Gelu", "Sigmoid", "Tanh", "BiasGelu", "FastGelu", "QuickGelu")
_SIZES = ("Shape", "Size")
_DECISIONS = (
    *("ArgMax", "ArgMin", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"),
    *("NonMaxSuppression", "NonZero", *_SIZES),
)
_LAST_OPSET_WITH_UNIFORM = 21  # In ONNX Runtime.


class Flow:
    """Which values of a graph come through which kind of rounding."""

    def __init__(self, graph: ir.Graph, inputs: Mapping[str, Array], in_float16: bool) -> None:
        self._graph = graph
        self._live = downstream(graph, (v for v in graph.inputs if v.name in inputs), _SIZES)
        fractions = [v for v in graph.inputs if _has_fractions(inputs.get(str(v.name)))]
        layers = self._results((*_LAYERS, *_LAYERS_OF_INTEGERS))
        self._inexact = downstream(graph, fractions + layers, _DECISIONS)
        types = {value.dtype for value in (*graph.inputs, *graph.initializers.values())}
        # ONNX infers no types behind another domain's node.
        self._has_only_float32 = types.isdisjoint((ir.DataType.FLOAT16, ir.DataType.DOUBLE))
        narrow = (v for v in self._live if in_float16 or v.dtype == ir.DataType.FLOAT16)
        self.float16_values = downstream(graph, narrow, _SIZES)
        self._rounders = {
            found.rounder
            for node in graph.all_nodes()
            if nodes.is_operator(node, "Conv", "Gemm", "MatMul")
            if (found := rounding_of(nodes.operands(node)[0]))
        }
        self._rounders.update(
            node
            for node in graph.all_nodes()
            if node.op_type == "MatMulNBits"
            and nodes.attribute(node, "accuracy_level") == _IN_BYTES
        )
        rounded = self._results(_QUANTISERS)
        rounded += (node.outputs[0] for node in self._rounders if node.outputs[0] in self._live)
        self.quantised = downstream(graph, rounded, _SIZES)
        # Those that no decision, such as an ArgMax, has turned into labels.
        self.amounts = downstream(graph, rounded, _DECISIONS)

    def outputs_among(self, values: set[ir.Value]) -> frozenset[str]:
        return frozenset(str(value.name) for value in self._graph.outputs if value in values)

    def disturb(self, noise: Noise = COARSE) -> None:
        everything = list(self._graph.all_nodes())
        for seed, node in enumerate(everything):
            if (position := self._disturbed_input(node)) is not None:
                value = node.inputs[position]
                assert value is not None
                size = noise.sums if node.op_type in _SUMS else noise.layers
                size = noise.float16 if value in self.float16_values else size
                noisy = self._with_noise(
                    node, value, value.dtype, "Mul", (1 - size, 1 + size), seed
                )
                if noise.totals and node.op_type == "CumSum":
                    (totals,) = editing.copy_before(node, node.inputs).outputs
                    bounds, other = (-noise.totals, noise.totals), seed + len(everything)
                    errors = self._with_noise(node, totals, value.dtype, "Mul", bounds, other)
                    noisy = insert_before(node, "Add", noisy, errors)
                node.replace_input_with(position, noisy)
        for seed, node in enumerate(everything):
            if node.op_type in _APPROXIMATED and node.outputs[0] in self._inexact:
                (result,) = editing.copy_before(node, node.inputs).outputs
                op_type, neutral = ("Add", 0) if noise.is_absolute else ("Mul", 1)
                bounds = neutral - noise.functions, neutral + noise.functions
                noisy = self._with_noise(node, result, node.outputs[0].dtype, op_type, bounds, seed)
                editing.replace_results(node, [noisy])

    def _disturbed_input(self, node: ir.Node) -> int | None:
        if self._live.isdisjoint(node.outputs):
            return None
        if node in self._rounders:
            return 0
        if (position := _QUANTISERS.get(node.op_type)) is not None:
            return position if any(node.inputs[position : position + 1]) else None
        if node.op_type in (*_LAYERS, *_SUMS):
            among = self._live if node.op_type in _LAYERS else self._inexact
            for position, value in enumerate(node.inputs[:2]):
                if value is not None and value in among and self._is_float(value, node):
                    return position
        return None

    def _is_float(self, value: ir.Value, reader: ir.Node) -> bool:
        if value.dtype is None:
            return self._has_only_float32 and reader.op_type in _LAYERS
        return value.dtype in editing.FLOATS

    def _with_noise(
        self,
        node: ir.Node,
        value: ir.Value,
        dtype: ir.DataType | None,
        op_type: str,
        bounds: tuple[float, float],
        seed: int,
    ) -> ir.Value:
        """Each run of a session draws anew."""
        like = insert_before(node, "Cast", value, to=int(ir.DataType.FLOAT))
        if imported_opset(self._graph) <= _LAST_OPSET_WITH_UNIFORM:
            low, high = bounds
            noise = insert_before(
                node, "RandomUniformLike", like, low=low, high=high, seed=seed + 1.0
            )
        else:
            settings = [constant_before(node, 0.5), constant_before(node, True, ir.DataType.BOOL)]
            results = [ir.Value(name=nodes.new_name()) for _ in range(2)]
            node.prepend(ir.node("Dropout", [like, *settings], {"seed": seed + 1}, outputs=results))
            noise = insert_before(
                node, "Where", results[1], *(constant_before(node, b) for b in bounds)
            )
        noise = insert_before(node, "Cast", noise, to=int(dtype or ir.DataType.FLOAT))
        return insert_before(node, op_type, value, noise)

    def _results(self, op_types: Collection[str]) -> list[ir.Value]:
        found = (node for node in self._graph.all_nodes() if node.op_type in op_types)
        return [value for node in found for value in node.outputs if value in self._live]


def _has_fractions(array: Array | None) -> bool:
    return array is not None and array.dtype.kind == "f" and bool((np.rint(array) != array).any())
