"""Turns an ONNX graph into one whose heavy nodes are kernels with templates."""

import functools

import onnx_ir as ir

from tunery_compiler.graph.passes import checks
from tunery_compiler.graph.passes.canonicalise.expand_batch_norm import expand_batch_norm
from tunery_compiler.graph.passes.canonicalise.expand_einsum import expand_einsum
from tunery_compiler.graph.passes.canonicalise.expand_fourier import expand_fourier
from tunery_compiler.graph.passes.canonicalise.expand_gemm import expand_gemm
from tunery_compiler.graph.passes.canonicalise.expand_recurrent import expand_recurrent
from tunery_compiler.graph.passes.canonicalise.join_bfloat16_casts import join_bfloat16_casts
from tunery_compiler.graph.passes.canonicalise.skip_unread_rows import skip_unread_rows
from tunery_compiler.graph.passes.canonicalise.widen_float16 import widen_float16
from tunery_compiler.graph.passes.fuse.chains import mark_chains
from tunery_compiler.graph.passes.fuse.epilogues import fuse_epilogues
from tunery_compiler.graph.passes.fuse.fold_scales import fold_scales
from tunery_compiler.graph.passes.integers.lower_dynamic_quantisers import lower_dynamic_quantisers
from tunery_compiler.graph.passes.integers.lower_products import lower_products
from tunery_compiler.graph.passes.integers.mark_small_weights import mark_small_weights
from tunery_compiler.graph.passes.integers.move_bytes import move_bytes
from tunery_compiler.graph.passes.integers.narrow_tables import narrow_tables
from tunery_compiler.graph.passes.integers.normalise_quantisers import normalise_quantisers
from tunery_compiler.graph.passes.integers.unsign_activations import unsign_activations
from tunery_compiler.graph.passes.layout.lower_concatenations import lower_concatenations
from tunery_compiler.graph.passes.layout.lower_transposes import lower_transposes
from tunery_compiler.graph.passes.layout.remove_copies import remove_copies
from tunery_compiler.graph.passes.layout.sink_transposes import sink_transposes
from tunery_compiler.graph.passes.lower.attention import lower_attention
from tunery_compiler.graph.passes.lower.block_products import lower_block_products
from tunery_compiler.graph.passes.lower.caches import lower_caches, mark_steps
from tunery_compiler.graph.passes.lower.convolutions import lower_convolutions
from tunery_compiler.graph.passes.lower.fold_padding import fold_padding
from tunery_compiler.graph.passes.lower.matmuls import lower_matmuls
from tunery_compiler.graph.passes.lower.narrow_products import lower_narrow_products
from tunery_compiler.graph.passes.lower.pooling import lower_pooling
from tunery_compiler.graph.passes.lower.regions import lower_regions
from tunery_compiler.graph.passes.lower.resizing import lower_resizing
from tunery_compiler.graph.passes.lower.rotary import lower_rotary
from tunery_compiler.graph.passes.lower.row_wise import lower_row_wise
from tunery_compiler.graph.passes.lower.run_time_filters import lower_run_time_filters
from tunery_compiler.graph.passes.lower.single_filters import split_single_filters
from tunery_compiler.graph.passes.lower.transposed_convolutions import lower_transposed_convolutions
from tunery_compiler.graph.passes.lower.volumes import lower_volumes
from tunery_compiler.graph.passes.phase import Phase
from tunery_compiler.graph.passes.quantise.float16 import narrow_to_float16
from tunery_compiler.target import Target

CANONICALISE = Phase(
    "canonicalise",
    passes=[
        join_bfloat16_casts,
        widen_float16,
        expand_recurrent,
        expand_einsum,
        expand_fourier,
        expand_batch_norm,
        expand_gemm,
        skip_unread_rows,
    ],
    ensures=[checks.is_in_order, checks.is_no_kernel],
)
NORMALISE = Phase(
    "normalise",
    passes=[narrow_tables, normalise_quantisers, unsign_activations],
    ensures=[checks.is_in_order],
)
MATCH = Phase(
    "match",
    passes=[
        # These two match runs of nodes, so they go first.
        lower_attention,
        lower_row_wise,
        lower_transposed_convolutions,
        lower_resizing,
        lower_regions,
        fold_padding,
        lower_volumes,
        lower_run_time_filters,
        split_single_filters,
    ],
    ensures=[checks.is_in_order, checks.fits_signature, checks.has_no_epilogue],
)
LAYOUT = Phase(
    "layout",
    passes=[
        sink_transposes,
        remove_copies,
        lower_concatenations,
        lower_transposes,
        lower_dynamic_quantisers,
    ],
    ensures=[checks.is_in_order, checks.fits_signature, checks.has_no_epilogue],
)
FUSE = Phase(
    "fuse",
    passes=[
        fold_scales,
        fuse_epilogues,
    ],
    ensures=[checks.is_in_order, checks.fits_signature],
)
QUANTISE = Phase(
    "quantise", passes=[narrow_to_float16], ensures=[checks.is_in_order, checks.fits_signature]
)


def _decoders(target: Target) -> Phase:
    on_cpu = [] if target.is_gpu else [lower_rotary, lower_caches]
    return Phase(
        "decoders",
        passes=[functools.partial(lower_block_products, target=target), *on_cpu],
        ensures=[checks.is_in_order, checks.fits_signature, checks.has_no_epilogue],
    )


def _lower(target: Target) -> Phase:
    return Phase(
        "lower",
        passes=[
            move_bytes,
            lower_products,
            functools.partial(lower_narrow_products, target=target),
            lower_convolutions,
            lower_matmuls,
            lower_pooling,
        ],
        ensures=[checks.is_in_order, checks.fits_signature, checks.has_no_epilogue],
    )


def optimise(graph: ir.Graph, target: Target) -> None:
    # A GPU has no kernels for bytes. Without this phase, the later ones leave quantisers alone.
    quantised = [] if target.is_gpu else [NORMALISE]
    phases = CANONICALISE, _decoders(target), *quantised, MATCH, _lower(target), LAYOUT, FUSE
    for each in (graph, *graph.subgraphs()):
        for phase in phases:
            phase.run(each, is_subgraph=each is not graph)
        mark_small_weights(each, target)
        mark_steps(each)
        if not target.is_gpu:
            mark_chains(each)
    # Once all kernels are made, since a subgraph's passes look at the nodes outside it too.
    if target.precision == "float16":
        for each in (graph, *graph.subgraphs()):
            QUANTISE.run(each, is_subgraph=each is not graph)
