"""Weights in blocks stay narrow: a product gets a kernel for them, and a table stays in bytes."""

from typing import Any

import numpy as np
import onnx_ir as ir

from tunery_compiler.graph import nodes
from tunery_compiler.graph.block_tables import dequantised
from tunery_compiler.graph.blocks import Blocks, blocks_of
from tunery_compiler.graph.kernel_sizes import KernelSizes
from tunery_compiler.graph.rewrite import Rewrite, new_constant
from tunery_compiler.target import Target
from tunery_compiler.workloads import BlockDense, dims
from tunery_compiler.workloads.blocks import packed, unpacked
from tunery_compiler.workloads.rounding import BLOCK_STEPS, in_bfloat16


def lower_block_products(graph: ir.Graph, target: Target) -> None:
    for node in list(nodes.find(graph, "MatMul")):
        blocks = blocks_of(nodes.operands(node)[1])
        if blocks is None or blocks.axis != 0:
            continue
        if nodes.suits_templates(node) and not target.is_gpu and np.isfinite(blocks.scales).all():
            _lower(node, blocks)
        elif blocks.rounds_input:
            node.replace_input_with(0, _rounded(Rewrite(node), nodes.operands(node)[0], blocks))
    for node in list(nodes.find(graph, "Gather")):
        blocks = blocks_of(nodes.operands(node)[0])
        is_by_rows = nodes.attribute(node, "axis", 0) in (0, -2)
        if blocks and blocks.axis == 1 and is_by_rows and nodes.has_shape(node.outputs[0]):
            _look_up(node, blocks)


def _lower(node: ir.Node, blocks: Blocks) -> None:
    rewrite, own, shape = Rewrite(node), KernelSizes(), nodes.shape(node.outputs[0])
    steps, zeros, bits = blocks.steps, blocks.zeros, max(blocks.bits, 4)
    if bits != blocks.bits:
        steps = packed(unpacked(steps, blocks.bits), bits)
    # Models that were trained in bfloat16 often have such scales.
    is_short = np.array_equal(in_bfloat16(blocks.scales), blocks.scales)
    fields: dict[str, Any] = {
        "bits": bits,
        "scales": "bfloat16" if is_short else "float32",
        "zeros": None if (zeros == 2 ** (bits - 1)).all() else zeros.dtype.name,
        "rounds": "blocks" if blocks.rounds_input else None,
    }
    rows = own.name("rows", dims.product(shape[:-1]))
    work = BlockDense(
        rows=rows, depth=blocks.length, columns=len(steps), block=blocks.size, **fields
    )
    kernel = nodes.KernelOp(work, work.constant_of(steps, blocks.scales, zeros), own.values)
    left = rewrite.reshape(nodes.operands(node)[0], (*shape[:-1], blocks.length))
    rewrite.finish(rewrite.kernel(kernel, [left], shape))


def _rounded(rewrite: Rewrite, data: ir.Value, blocks: Blocks) -> ir.Value:
    """As the kernel would round it."""
    apply, sizes = rewrite.operator, rewrite.sizes
    spare = -blocks.length % blocks.size
    rows = apply("Pad", apply("Reshape", data, sizes([-1, blocks.length])), sizes([0, 0, 0, spare]))
    parts = apply("Reshape", rows, sizes([-1, blocks.size]))
    peaks = apply("ReduceMax", apply("Abs", parts), axes=[1])
    least, most = new_constant(np.float32(1e-30)), new_constant(np.float32(BLOCK_STEPS))
    steps = apply("Round", apply("Mul", parts, apply("Div", most, apply("Max", peaks, least))))
    levels = apply("Mul", steps, apply("Div", peaks, most))
    rows = apply("Reshape", levels, sizes([-1, blocks.length + spare]))
    rows = apply("Slice", rows, sizes([0]), sizes([blocks.length]), sizes([1]))
    return apply("Reshape", rows, apply("Shape", data), opset=14, allowzero=1)


def _look_up(node: ir.Node, blocks: Blocks) -> None:
    rewrite, shape = Rewrite(node), nodes.shape(node.outputs[0])
    steps, scales, zeros = (
        rewrite.operator("Gather", new_constant(each), nodes.operands(node)[1])
        for each in (blocks.steps.reshape(len(blocks.steps), -1), blocks.scales, blocks.zeros)
    )
    layout = blocks.size, len(shape) - 1, blocks.length
    rewrite.finish(dequantised(rewrite, steps, blocks.bits, scales, zeros, *layout))
