"""For `--precision float16`: kernels keep their tensors in halves, and still compute in float32."""

import numpy as np
import onnx_ir as ir

from tunery.arrays import Array
from tunery_compiler.graph import nodes

# The others see attention's scores and masks, which float16 holds too coarsely or not at all.
_NARROWED = {"average_pool", "concatenate", "conv", "dense", "max_pool", "normalise"}
_HALF = np.finfo(np.float16)


def narrow_kernels(graph: ir.Graph) -> None:
    for node in graph.all_nodes():
        if (kernel := nodes.kernel_of(node)) and kernel.workload.operator in _NARROWED:
            constants = [kernel.weights, *map(nodes.constant, nodes.operands(node))]
            if all(_fits(each) for each in constants if each is not None):
                kernel.workload = kernel.workload.model_copy(update={"dtype": "float16"})


def _fits(values: Array) -> bool:
    return float(np.abs(values).max(initial=0)) <= float(_HALF.max)
