"""Spells out how the rows that a run has picked from a table in blocks become floats."""

import numpy as np
import onnx_ir as ir

from tunery_compiler.graph import nodes
from tunery_compiler.graph.rewrite import Rewrite, new_constant


def dequantised(
    rewrite: Rewrite,
    steps: ir.Value,
    bits: int,
    scales: ir.Value,
    zeros: ir.Value,
    size: int,
    axis: int,
    width: int,
) -> ir.Value:
    """`steps` are packed along their last axis, of which `width` are wanted.

    The blocks of `size` run along `axis`.
    """
    apply, (*outer, last) = rewrite.operator, nodes.shape(steps)
    if bits < 8:
        shifts = new_constant(np.arange(0, 8, bits, dtype=np.uint8))
        parts = rewrite.reshape(steps, (*outer, last, 1))
        parts = apply("BitShift", parts, shifts, direction="RIGHT")
        parts = apply("BitwiseAnd", parts, new_constant(np.uint8(2**bits - 1)), opset=18)
        steps = rewrite.reshape(parts, (*outer, last * 8 // bits))
    steps = rewrite.slice(steps, len(outer), 0, width)
    length = nodes.shape(steps)[axis]
    assert isinstance(length, int)
    places = new_constant(np.arange(length) // size)
    steps, scales, zeros = (
        apply("Cast", each, to=ir.DataType.FLOAT) for each in (steps, scales, zeros)
    )
    scales, zeros = (apply("Gather", each, places, axis=axis) for each in (scales, zeros))
    return apply("Mul", apply("Sub", steps, zeros), scales)
