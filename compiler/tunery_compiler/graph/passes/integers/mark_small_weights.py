"""Tells a kernel what its weights cannot overflow, where it may be faster for knowing that.

It is part of the workload, and so of the records' key: other weights never get such a kernel.
"""

import onnx_ir as ir

from tunery_compiler.graph import nodes
from tunery_compiler.kernels.cpu.winograd.template import WinogradTemplate
from tunery_compiler.kernels.micro import microkernel_for
from tunery_compiler.target import Target
from tunery_compiler.workloads import Conv, Workload
from tunery_compiler.workloads.small_weights import are_small, have_small_sums


def mark_small_weights(graph: ir.Graph, target: Target) -> None:
    for kernel in filter(None, map(nodes.kernel_of, graph)):
        work, weights = kernel.workload, kernel.weights
        if weights is None or not work.is_integer_product:
            continue
        marks = {
            "small_weights": _gains_by_pairs(work, target) and are_small(weights),
            "small_sums": WinogradTemplate.accepts(work) and have_small_sums(weights),
        }
        kernel.workload = work.model_copy(update=marks)


def _gains_by_pairs(work: Workload, target: Target) -> bool:
    found = microkernel_for(work.model_copy(update={"small_weights": True}), target)
    is_depthwise = isinstance(work, Conv) and work.is_depthwise
    is_shifted = work.dtypes.constants != "int8"
    return bool(found and found.needs_small_weights and not (is_depthwise or is_shifted))
