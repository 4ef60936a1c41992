"""The shape of a ConvTranspose's result, where ONNX's inference departs from its definition.

It adds `output_padding` to a size that SAME padding has fixed, and it drops the axes of an
`output_shape` that is smaller than the input.
"""

import onnx_ir as ir

from tunery_compiler.graph import nodes


def correct_transposed_shape(node: ir.Node) -> None:
    data, inferred = nodes.pattern(nodes.operands(node)[0]), nodes.pattern(node.outputs[0])
    if data is None or inferred is None:
        return
    sizes = nodes.attribute(node, "output_shape")
    if sizes is None and nodes.attribute(node, "auto_pad", "NOTSET").startswith("SAME"):
        strides = nodes.attribute(node, "strides", [1] * len(data))
        # The padding is never negative, so a window shorter than its stride gives less.
        sizes = [
            None if size is None or count is None else min(size, count * stride)
            for size, count, stride in zip(inferred[2:], data[2:], strides, strict=False)
        ]
    if sizes is not None:
        node.outputs[0].shape = ir.Shape([*inferred[:2], *sizes])
