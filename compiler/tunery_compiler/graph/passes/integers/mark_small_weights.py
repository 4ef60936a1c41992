"""Tells a kernel what its weights cannot overflow, where it may be faster for knowing that.

It is part of the workload, and so of the records' key: other weights never get such a kernel.
"""

import onnx_ir as ir

from tunery_compiler.graph import nodes
from tunery_compiler.kernels.cpu.winograd.template import WinogradTemplate
from tunery_compiler.kernels.micro import microkernel_for
from tunery_compiler.kernels.micro.microkernel import Microkernel
from tunery_compiler.target import Target
from tunery_compiler.workloads import BlockDense, Conv, Workload
from tunery_compiler.workloads.small_weights import are_few_large, are_small, have_small_sums


def mark_small_weights(graph: ir.Graph, target: Target) -> None:
    for kernel in filter(None, map(nodes.kernel_of, graph)):
        work, weights = kernel.workload, kernel.weights
        if weights is None or not work.multiplies_integers or isinstance(work, BlockDense):
            continue
        marks = {"small_sums": WinogradTemplate.accepts(work) and have_small_sums(weights)}
        if pairs := _saturating(work, target):
            if are_small(weights):
                marks["small_weights"] = True
            elif not isinstance(work, Conv) or work.groups == 1:
                marks["few_large_weights"] = are_few_large(weights, pairs.lanes_on(target))
        kernel.workload = work.model_copy(update=marks)


def _saturating(work: Workload, target: Target) -> Microkernel | None:
    """The faster microkernel that small weights would get."""
    if work.dtypes.constants != "int8" or (isinstance(work, Conv) and work.is_depthwise):
        return None
    found = microkernel_for(work.model_copy(update={"small_weights": True}), target)
    return found if found and found.needs_small_weights else None
