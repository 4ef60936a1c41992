"""What a phase can promise of each node. `earlier` are the nodes before it in its graph."""

import onnx_ir as ir

from tunery_compiler.graph import nodes
from tunery_compiler.workloads import dims


def is_in_order(node: ir.Node, earlier: set[ir.Node]) -> bool:
    producers = map(nodes.producer, nodes.operands(node))
    return all(each in earlier for each in producers if each and each.graph is node.graph)


def is_no_kernel(node: ir.Node, earlier: set[ir.Node]) -> bool:
    return nodes.kernel_of(node) is None


def has_no_epilogue(node: ir.Node, earlier: set[ir.Node]) -> bool:
    """A scale behind a kernel can move into its weights only until it has one."""
    kernel = nodes.kernel_of(node)
    return kernel is None or not kernel.workload.epilogue.steps


def fits_signature(node: ir.Node, earlier: set[ir.Node]) -> bool:
    """A kernel sees flat memory, so nothing else would notice a wrong type or size."""
    if (kernel := nodes.kernel_of(node)) is None:
        return True
    given = nodes.signature_of(node, kernel).map(lambda tensor: (tensor.dtype, tensor.size))
    wanted = kernel.workload.signature.map(
        lambda tensor: (tensor.dtype, dims.evaluate(tensor.size, kernel.sizes.__getitem__))
    )
    return given == wanted
