"""Float16 is computed in float32, so that sums are accurate and templates apply.

A value is rounded to float16 only where the model casts it, or where it leaves its graph.
"""

import onnx_ir as ir

from tunery_compiler.graph import nodes
from tunery_compiler.graph.fold_constants import READ_ROUNDED
from tunery_compiler.graph.rewrite import Rewrite, new_constant

_HALF, _FLOAT = ir.DataType.FLOAT16, ir.DataType.FLOAT


def widen_float16(graph: ir.Graph) -> None:
    wide: dict[ir.Value, ir.Value] = {}
    for node in list(graph):
        narrow = [value for value in nodes.operands(node) if value.dtype == _HALF]
        if not narrow or _needs_float16(node):
            continue
        rewrite = Rewrite(node)
        for value in narrow:
            if value not in wide:
                data = nodes.unrounded(value)
                wide[value] = (
                    rewrite.operator("Cast", value, to=_FLOAT)
                    if data is None
                    else new_constant(data)
                )
        results = rewrite.like_old([value and wide.get(value, value) for value in node.inputs])
        for n, (old, new) in enumerate(zip(node.outputs, results, strict=True)):
            if (old.dtype, new.dtype) == (_HALF, _FLOAT):
                results[n] = rewrite.operator("Cast", new, to=_HALF)
                wide[results[n]] = new
        rewrite.finish(*results)


def _needs_float16(node: ir.Node) -> bool:
    values = (*nodes.operands(node), *node.outputs)
    return (
        node.domain != ""
        or node.op_type in (*READ_ROUNDED, "Identity")
        or bool(nodes.subgraphs(node))
        or not all(isinstance(v.type, ir.TensorType) for v in values if nodes.is_used(v))
    )
