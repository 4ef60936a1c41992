"""Questions about quantised tensors."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from tunery.arrays import Array
from tunery_compiler.graph import nodes
from tunery_compiler.graph.blocks import note_blocks

QUANTISE, DEQUANTISE = "QuantizeLinear", "DequantizeLinear"
BYTE_TYPES = (ir.DataType.UINT8, ir.DataType.INT8)

_KEEPS_BYTES, _SCALES, _WAS_BFLOAT16 = "keeps_bytes", "scales", "was_bfloat16"


@dataclass(frozen=True)
class Quantiser:
    """A QuantizeLinear or DequantizeLinear between float32 and bytes, with all its inputs."""

    node: ir.Node
    data: ir.Value
    scale: ir.Value
    zero: ir.Value
    axis: int | None  # None if the whole tensor has one scale.

    @property
    def numbers(self) -> tuple[Array, Array] | None:
        """The scale and the zero point, if they are constants, and the scale an ordinary one."""
        scale, zero = nodes.constant(self.scale), nodes.constant(self.zero)
        if scale is None or zero is None:
            return None
        return (scale, zero) if ((scale > 0) & np.isfinite(scale)).all() else None

    def is_like(self, other: "Quantiser") -> bool:
        own, theirs = self.numbers, other.numbers
        if own is None or theirs is None or self.zero.dtype != other.zero.dtype:
            return False
        return self.axis == other.axis and all(map(np.array_equal, own, theirs))


def keeps_bytes(graph: ir.Graph | None) -> bool:
    """Whether it is quantised, and its target has kernels for bytes."""
    return graph is not None and graph.meta.get(_KEEPS_BYTES, False)


def keep_bytes(graph: ir.Graph) -> None:
    graph.meta[_KEEPS_BYTES] = True


def suits_byte_templates(node: ir.Node) -> bool:
    return keeps_bytes(node.graph) and nodes.suits_templates(node, ir.DataType.UINT8)


def quantiser(node: ir.Node | None, *op_types: str) -> Quantiser | None:
    """If the node is one of `op_types`, by default either, as `normalise_quantisers` leaves it."""
    if node is None or not nodes.is_operator(node, *(op_types or (QUANTISE, DEQUANTISE))):
        return None
    given, axis = nodes.operands(node), nodes.attribute(node, "axis")
    if not keeps_bytes(node.graph) or len(given) < 3 or node.attributes.keys() - {"axis"}:
        return None
    data, scale, zero = given
    floats = (data if node.op_type == QUANTISE else node.outputs[0]), scale
    is_typed = zero.dtype in BYTE_TYPES and all(v.dtype == ir.DataType.FLOAT for v in floats)
    if not is_typed or not all(map(nodes.has_elements, (*given, *node.outputs))):
        return None
    shape = nodes.shape(data)
    if axis is not None and not 0 <= axis < len(shape):
        return None
    wanted = () if axis is None else (shape[axis],)
    fits = nodes.shape(scale) == nodes.shape(zero) == wanted
    return Quantiser(node, data, scale, zero, axis) if fits else None


def dequantised(value: ir.Value) -> Quantiser | None:
    return quantiser(nodes.producer(value), DEQUANTISE)


def per_tensor(found: Quantiser | None) -> Quantiser | None:
    return found if found and found.axis is None else None


def scales_of(value: ir.Value) -> Array | None:
    """For a constant that was dequantised: the scale of each element."""
    return value.meta.get(_SCALES)


def set_scales(value: ir.Value, scales: Array) -> None:
    value.meta[_SCALES] = np.broadcast_to(scales, nodes.fixed_shape(value))


def was_bfloat16(value: ir.Value) -> bool:
    """For a float32 constant: whether the file holds it so."""
    return value.meta.get(_WAS_BFLOAT16, False)


def pass_origin_on(node: ir.Node) -> None:
    """To the result of a node that has been folded. Its narrow values can then be found again."""
    (data, *others), result = nodes.operands(node), node.outputs[0]
    shape, scales = nodes.fixed_shape(result), scales_of(data)
    if was_bfloat16(data) or (node.op_type == "Cast" and data.dtype == ir.DataType.BFLOAT16):
        result.meta[_WAS_BFLOAT16] = True
    elif node.op_type == DEQUANTISE:
        scale = np.asarray(nodes.constant(others[0]))
        if nodes.attribute(node, "block_size"):
            note_blocks(node)
            return
        if scale.ndim > 1 and scale.size > 1:
            return
        after = len(shape) - 1 - nodes.attribute(node, "axis", 1) % max(len(shape), 1)
        set_scales(result, scale.reshape((-1, *[1] * after) if scale.size > 1 else ()))
    elif scales is not None and node.op_type == "Transpose":
        set_scales(result, scales.transpose(nodes.order_of(node)))
    elif scales is not None and node.op_type != "Cast":
        set_scales(result, scales.reshape(shape))


def integers_of(value: ir.Value, axis: int) -> tuple[Array, Array] | None:
    """If a constant is whole numbers times a scale for each index of `axis`: both."""
    data, scales = nodes.constant(value), scales_of(value)
    if data is None or scales is None or data.dtype != np.float32 or not data.size:
        return None
    others = tuple(n for n in range(data.ndim) if n != axis % data.ndim)
    scale = scales.max(others, keepdims=True)
    with np.errstate(all="ignore"):
        steps = np.rint(np.divide(data, scale, out=np.zeros_like(data), where=data != 0))
        return (steps, scale.ravel()) if np.array_equal(steps * scale, data) else None


def are_per_tensor(values: Iterable[ir.Value | None]) -> bool:
    return all(
        v is None or (nodes.is_fixed(v) and np.prod(nodes.fixed_shape(v)) == 1) for v in values
    )
