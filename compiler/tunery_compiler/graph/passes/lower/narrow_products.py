"""A product of floats gets a kernel in a narrower type, where the file has already rounded to it.

Its weights are bfloat16 or int8. Its input is rounded to bfloat16, or to bytes row by row, or not
at all. Whatever is left here still runs, on float32 kernels.
"""

import ml_dtypes
import numpy as np
import onnx_ir as ir

from tunery.arrays import Array
from tunery_compiler.graph import nodes, quantisers, windows
from tunery_compiler.graph.passes.lower.convolutions import convolution_kernel
from tunery_compiler.graph.passes.lower.matmuls import matmul_kernel
from tunery_compiler.graph.rewrite import Rewrite, new_constant
from tunery_compiler.graph.roundings import Rounding, rounding_of
from tunery_compiler.kernels.micro import multiplies_bfloat16
from tunery_compiler.target import Target
from tunery_compiler.workloads import Conv, Dense, Workload, dims
from tunery_compiler.workloads.dtypes import DTypes
from tunery_compiler.workloads.small_weights import DEEPEST_IN_INT32

# Widening weights costs arithmetic, and pays only while a product waits for memory.
MOST_ROWS_FOR_NARROW_WEIGHTS = 8


def lower_narrow_products(graph: ir.Graph, target: Target) -> None:
    for node in () if target.is_gpu else list(nodes.find(graph, "Conv", "MatMul")):
        if nodes.suits_templates(node) and (found := _narrow_weights(node)):
            _lower(node, *found, target)


def _narrow_weights(node: ir.Node) -> tuple[Array, Array | None] | None:
    """In their own type, with a scale for each column if they are integers."""
    value, is_conv = nodes.operands(node)[1], node.op_type == "Conv"
    data = nodes.constant(value)
    if data is None or data.ndim not in (windows.RANKS if is_conv else (2,)):
        return None
    if quantisers.was_bfloat16(value):
        # Their padding would turn an infinity into NaN.
        return (data.astype(ml_dtypes.bfloat16), None) if np.isfinite(data).all() else None
    found = quantisers.integers_of(value, axis=0 if is_conv else -1)
    if found is None or found[0].min() < -128 or found[0].max() > 127:
        return None
    return found[0].astype(np.int8), found[1]


def _lower(node: ir.Node, weights: Array, scales: Array | None, target: Target) -> None:
    (data, given, *bias), shape = nodes.operands(node), nodes.shape(node.outputs[0])
    rewrite, is_conv = Rewrite(node), node.op_type == "Conv"
    depth = nodes.shape(data)[1 if is_conv else -1]
    if not isinstance(depth, int):
        return
    if is_conv:
        kernel = convolution_kernel(node, depth, weights)
    else:
        kernel, _ = matmul_kernel(rewrite, data, given, weights, shape)
    rounding, work = rounding_of(data), kernel.workload
    if rounding and _can_round(node, work, rounding, weights, target):
        data = rounding.data
        rewrite.cover(rounding.members)
    elif isinstance(work, Dense) and dims.typical(work.rows) <= MOST_ROWS_FOR_NARROW_WEIGHTS:
        rounding = None
    else:
        return
    changes = {"dtypes": DTypes(constants=weights.dtype.name), "rounds": rounding and rounding.kind}
    kernel.workload = work.model_copy(update=changes)
    others = [] if not rounding or rounding.balance is None else [rounding.balance.ravel()]
    extra = list(map(new_constant, others))
    if is_conv:
        result = windows.channels_last_kernel(rewrite, node, data, kernel, extra)
    else:
        result = rewrite.kernel(kernel, [data, *extra], shape)
    by_column = (-1, *[1] * (weights.ndim - 2))
    if scales is not None:
        result = rewrite.operator("Mul", result, new_constant(scales.reshape(by_column)))
    if bias:
        result = rewrite.operator(
            "Add", result, rewrite.reshape(bias[0], (len(weights), *by_column[1:]))
        )
    rewrite.finish(result)


def _can_round(
    node: ir.Node, work: Workload, rounding: Rounding, weights: Array, target: Target
) -> bool:
    data, rounded = rounding.data, nodes.operands(node)[0]
    if data.dtype != ir.DataType.FLOAT or not nodes.has_shape(data):
        return False
    if nodes.shape(data) != nodes.shape(rounded):
        return False
    if rounding.balance is None:
        is_depthwise = isinstance(work, Conv) and work.is_depthwise
        return weights.dtype != np.int8 and not is_depthwise and multiplies_bfloat16(target)
    rank = len(nodes.shape(data))
    after = rank - 2 if node.op_type == "Conv" else 0  # The axes behind the channels.
    return (
        isinstance(work, Dense)
        and weights.dtype == np.int8
        and work.depth <= DEEPEST_IN_INT32
        and rounding.axis % rank == rank - 1 - after
        and rounding.balance.shape == (work.depth, *[1] * after)
    )
