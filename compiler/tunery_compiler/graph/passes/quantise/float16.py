"""For `--precision float16`: kernels keep their tensors in it, and still compute in float32."""

import numpy as np
import onnx_ir as ir

from tunery.arrays import Array
from tunery_compiler.graph import nodes
from tunery_compiler.graph.rewrite import Rewrite
from tunery_compiler.workloads.dtypes import DTypes

# The others see attention's scores and masks, which float16 holds too coarsely or not at all.
_NARROWED = {"average_pool", "concatenate", "conv", "dense", "max_pool", "normalise"}
_LARGEST = float(np.finfo(np.float16).max)


def narrow_to_float16(graph: ir.Graph) -> None:
    for node in list(graph):
        if (kernel := nodes.kernel_of(node)) and kernel.workload.operator in _NARROWED:
            constants = [kernel.weights, *map(nodes.constant, nodes.operands(node))]
            if all(_fits(each) for each in constants if each is not None):
                _narrow(node, kernel)


def _narrow(node: ir.Node, kernel: nodes.KernelOp) -> None:
    """A kernel reads what another has left in float16 as it is, and the cast between is dead."""
    workload = kernel.workload.model_copy(update={"dtypes": DTypes.all("float16")})
    weights = None if kernel.weights is None else kernel.weights.astype(np.float16)
    rewrite, shape = Rewrite(node), nodes.shape(node.outputs[0])
    inputs = [rewrite.stored_as(value, "float16") for value in nodes.operands(node)]
    result = rewrite.kernel(nodes.KernelOp(workload, weights, kernel.sizes), inputs, shape)
    rewrite.finish(rewrite.stored_as(result, "float32"))


def _fits(values: Array) -> bool:
    return float(np.abs(values).max(initial=0)) <= _LARGEST
