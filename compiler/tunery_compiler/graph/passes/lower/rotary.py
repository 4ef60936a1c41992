"""x * cosines + rotate_half(x) * sines becomes one kernel, with the copies before it left out."""

import itertools

import onnx_ir as ir

from tunery_compiler.graph import nodes, views
from tunery_compiler.graph.kernel_sizes import KernelSizes
from tunery_compiler.graph.rewrite import Rewrite
from tunery_compiler.graph.shape_rules import slice_spans
from tunery_compiler.workloads import Rotary


def lower_rotary(graph: ir.Graph) -> None:
    for node in list(nodes.find(graph, "Add")):
        products = [nodes.producer(value, "Mul") for value in nodes.operands(node)]
        if not nodes.suits_templates(node) or None in products:
            continue
        for plain, turned in itertools.permutations(filter(None, products)):
            orders = (itertools.permutations(nodes.operands(each)) for each in (plain, turned))
            for (data, cosines), (swapped, sines) in itertools.product(*orders):
                if node.graph and (members := _swapping(data, swapped)):
                    _lower(node, [*members, plain, turned], data, cosines, sines)


def _swapping(data: ir.Value, swapped: ir.Value) -> list[ir.Node]:
    """The nodes that make `swapped`, if it is minus the second half of `data`, and its first."""
    join = nodes.producer(swapped, "Concat")
    if join is None or len(join.inputs) != 2 or not nodes.has_elements(data):
        return []
    (negative, first), shape = nodes.operands(join), nodes.shape(data)
    negation, depth = nodes.producer(negative, "Neg"), shape[-1] if shape else None
    if not negation or not isinstance(depth, int) or depth % 2:
        return []
    halves = [_half(each, data, n) for n, each in enumerate([first, *nodes.operands(negation)])]
    is_last = nodes.attribute(join, "axis") in (-1, len(shape) - 1)
    return [*filter(None, halves), negation, join] if is_last and all(halves) else []


def _half(part: ir.Value, data: ir.Value, number: int) -> ir.Node | None:
    """The node that cuts it off, if `part` is that half of the last axis."""
    node, (*outer, depth) = nodes.producer(part, "Slice", "Split"), nodes.shape(data)
    if not node or node.inputs[0] is not data or not nodes.has_shape(part):
        return None
    if nodes.shape(part) != (*outer, depth // 2):
        return None
    if node.op_type == "Split":
        return node if len(node.outputs) == 2 and node.outputs[number] is part else None
    wanted = {len(outer): (number * depth // 2, depth // 2, 1)}
    return node if slice_spans(node, nodes.shape(data)) == wanted else None


def _lower(node: ir.Node, members: list[ir.Node], *inputs: ir.Value) -> None:
    rewrite, own, shape = Rewrite(node), KernelSizes(), nodes.shape(node.outputs[0])
    *batch, depth = shape
    if not all(nodes.has_elements(v) and nodes.shape(v)[-1:] == (depth,) for v in inputs):
        return
    own_batch = tuple(own.shared(f"batch{axis or ''}", size) for axis, size in enumerate(batch))
    if any(own.express(size) is None for size in batch):
        return
    found = [views.source_view(rewrite.conformed(value, shape), shape, own) for value in inputs]
    rewrite.cover([*(passed for each in found for passed in each.passed), *members])
    assert isinstance(depth, int)
    data, cosines, sines = (each.view for each in found)
    work = Rotary(batch=own_batch, depth=depth, inputs=(data, cosines, sines))
    kernel = nodes.KernelOp(work, sizes=own.values)
    rewrite.finish(rewrite.kernel(kernel, [each.value for each in found], shape))
