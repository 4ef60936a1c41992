"""Turns an ONNX graph into one whose heavy nodes are kernels with templates."""

from tunery.errors import InputError
from tunery_compiler.frontend.loading import ModelGraph
from tunery_compiler.graph.nodes import remove_dead_nodes
from tunery_compiler.graph.passes.canonicalise.expand_batch_norm import expand_batch_norm
from tunery_compiler.graph.passes.canonicalise.expand_gemm import expand_gemm
from tunery_compiler.graph.passes.canonicalise.expand_resizing import expand_resizing
from tunery_compiler.graph.passes.canonicalise.expand_transposed_convolutions import (
    expand_transposed_convolutions,
)
from tunery_compiler.graph.passes.canonicalise.fold_padding import fold_padding
from tunery_compiler.graph.passes.canonicalise.widen_float16 import widen_halves
from tunery_compiler.graph.passes.fuse.epilogues import fuse_epilogues
from tunery_compiler.graph.passes.fuse.fold_scales import fold_scales
from tunery_compiler.graph.passes.layout.lower_concatenations import lower_concatenations
from tunery_compiler.graph.passes.layout.lower_transposes import lower_transposes
from tunery_compiler.graph.passes.layout.remove_copies import remove_copies
from tunery_compiler.graph.passes.layout.sink_transposes import sink_transposes
from tunery_compiler.graph.passes.lower.attention import fuse_attention
from tunery_compiler.graph.passes.lower.convolutions import lower_convolutions
from tunery_compiler.graph.passes.lower.matmuls import lower_matmuls
from tunery_compiler.graph.passes.lower.pooling import lower_pooling
from tunery_compiler.graph.passes.lower.recurrent import lower_recurrent
from tunery_compiler.graph.passes.lower.row_wise import lower_row_wise
from tunery_compiler.tensors.frame import is_misfit

PASSES = [
    widen_halves,
    lower_recurrent,
    expand_batch_norm,
    expand_gemm,
    fuse_attention,
    lower_row_wise,
    expand_transposed_convolutions,
    expand_resizing,
    fold_padding,
    lower_convolutions,
    lower_matmuls,
    lower_pooling,
    sink_transposes,
    remove_copies,
    lower_concatenations,
    lower_transposes,
    fold_scales,
    fuse_epilogues,
]


def optimise(model: ModelGraph) -> None:
    for graph in (model.graph, *model.graph.subgraphs()):
        for rewrite in PASSES:
            try:
                rewrite(graph)
            except InputError as error:
                # A branch need not fit. The node's converter refuses the runs that take it.
                if graph is model.graph or not is_misfit(error):
                    raise
            remove_dead_nodes(graph)
