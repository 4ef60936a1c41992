"""Tells a kernel that its weights cannot saturate, where the target is faster for knowing that.

It is part of the workload, and so of the records' key: other weights never get such a kernel.
"""

import onnx_ir as ir

from tunery_compiler.graph import nodes
from tunery_compiler.kernels.micro import microkernel_for
from tunery_compiler.target import Target
from tunery_compiler.workloads import Conv
from tunery_compiler.workloads.small_weights import are_small


def mark_small_weights(graph: ir.Graph, target: Target) -> None:
    for kernel in filter(None, map(nodes.kernel_of, graph)):
        work = kernel.workload.model_copy(update={"small_weights": True})
        if kernel.weights is None or not work.is_integer_product or work.dtypes.constants != "int8":
            continue
        microkernel = microkernel_for(work, target)
        is_depthwise = isinstance(work, Conv) and work.is_depthwise
        gains = microkernel and microkernel.needs_small_weights and not is_depthwise
        if gains and are_small(kernel.weights):
            kernel.workload = work
