"""DynamicQuantizeLinear becomes a routine. It must have passed the transposes that can sink."""

import onnx_ir as ir

from tunery_compiler.graph import nodes, quantisers
from tunery_compiler.graph.rewrite import Rewrite
from tunery_compiler.kernels.routines.dynamic_quantisation import DynamicQuantisation


def lower_dynamic_quantisers(graph: ir.Graph) -> None:
    for node in nodes.find(graph, "DynamicQuantizeLinear"):
        (data,) = nodes.operands(node)
        if quantisers.keeps_bytes(graph) and nodes.has_elements(data):
            rewrite, shape = Rewrite(node), nodes.shape(data)
            results = [(shape, ir.DataType.UINT8), ((), ir.DataType.FLOAT), ((), ir.DataType.UINT8)]
            rewrite.finish(*rewrite.routine(DynamicQuantisation(), [data], results))
