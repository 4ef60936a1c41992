"""A cast to bfloat16 and back becomes one node on float32, so that no tensor has that type."""

import onnx_ir as ir

from tunery_compiler.graph import nodes
from tunery_compiler.graph.rewrite import Rewrite
from tunery_compiler.graph.roundings import is_round_trip


def join_bfloat16_casts(graph: ir.Graph) -> None:
    for cast in list(filter(is_round_trip, graph)):
        (data,) = nodes.operands(cast)
        for back in cast.outputs[0].consumers():
            rewrite = Rewrite(back)
            rewrite.cover([cast])
            rewrite.finish(rewrite.own(nodes.IN_BFLOAT16, [data], nodes.shape(data)))
