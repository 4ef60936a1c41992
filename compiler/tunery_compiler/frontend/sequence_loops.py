"""Two forms that become loops which carry sequences."""

import numpy as np
import onnx_ir as ir

from tunery_compiler.graph import nodes
from tunery_compiler.graph.rewrite import new_constant


def _node(like: ir.Node, op_type: str, *inputs: ir.Value | None, **attributes: int) -> ir.Node:
    result = ir.Value(name=nodes.new_name())
    node = ir.node(
        op_type, inputs, attributes, outputs=[result], version=max(like.version or 0, 13)
    )
    nodes.absorb(node, [like])
    return node


def collect_concatenations(loop: ir.Node, body: ir.Graph) -> list[ir.Node]:
    """A carried value that rounds only lengthen is joined once, and not copied in each round.

    Returns the new nodes before the loop.
    """
    graph, added = loop.graph, []
    assert graph is not None
    for place, carried in enumerate(body.inputs[2:]):
        first, last = loop.inputs[place + 2], loop.outputs[place]
        if first is None or (join := _lengthening(carried, body.outputs[place + 1])) is None:
            continue
        added.append(_node(join, "SequenceConstruct", first))
        graph.insert_before(loop, added[-1])
        loop.replace_input_with(place + 2, added[-1].outputs[0])
        parts, sequence = nodes.operands(join), carried
        for position, part in enumerate(parts):
            if part is not carried:
                ahead = [new_constant(np.int64(position))] * (position < parts.index(carried))
                body.insert_before(
                    join, step := _node(join, "SequenceInsert", sequence, part, *ahead)
                )
                sequence = step.outputs[0]
        nodes.redirect(join.outputs[0], sequence)
        nodes.remove(join)
        whole = _node(join, "ConcatFromSequence", None, axis=nodes.attribute(join, "axis"))
        graph.insert_after(loop, whole)
        nodes.redirect(last, whole.outputs[0])
        whole.replace_input_with(0, last)
    return added


def _lengthening(carried: ir.Value, result: ir.Value) -> ir.Node | None:
    """The Concat that makes `result` of `carried`, if nothing else reads either."""
    if len(carried.uses()) != 1 or carried.is_graph_output():
        return None
    join = nodes.sole_consumer(carried)
    if join is None or not nodes.is_operator(join, "Concat") or "axis" not in join.attributes:
        return None
    value = join.outputs[0]
    while (copy := nodes.sole_consumer(value)) and nodes.is_operator(copy, "Identity"):
        value = copy.outputs[0]
    assert join.graph is not None
    is_own = not value.uses() and list(join.graph.outputs).count(value) == 1
    return join if value is result and is_own and len(join.inputs) > 1 else None


def expand_sequence_map(node: ir.Node, body: ir.Graph) -> None:
    """The new nodes come after it."""
    graph, inputs, results = node.graph, nodes.operands(node), list(body.outputs)
    assert graph is not None
    are_mapped = [isinstance(value.type, ir.SequenceType) for value in inputs]
    dtypes = [result.dtype for result in results if result.dtype is not None]
    if not any(are_mapped[:1]) or len(dtypes) < len(results):
        raise nodes.invalid(node, "its body", "it needs a sequence, and results that have types")
    number, goes_on, *collected = (ir.Value(name=nodes.new_name()) for _ in range(2 + len(results)))
    steps, reads = list(body), []
    for inner, outer, is_mapped in zip(body.inputs, inputs, are_mapped, strict=True):
        operands = (outer, number) if is_mapped else (outer,)
        reads.append(_node(node, "SequenceAt" if is_mapped else "Identity", *operands))
        inner.replace_all_uses_with(reads[-1].outputs[0], replace_graph_outputs=True)
    writes = [
        _node(node, "SequenceInsert", *pair) for pair in zip(collected, body.outputs, strict=True)
    ]
    body.outputs.clear()
    body.remove(steps)
    body.extend([*reads, *steps, *writes])
    body.inputs.clear()
    body.inputs.extend([number, goes_on, *collected])
    body.outputs.extend([goes_on, *(write.outputs[0] for write in writes)])
    starts = [_node(node, "SequenceEmpty", dtype=int(dtype)) for dtype in dtypes]
    count = _node(node, "SequenceLength", inputs[0])
    given = (count.outputs[0], None, *(start.outputs[0] for start in starts))
    outputs = [ir.Value(name=nodes.new_name()) for _ in results]
    del node.attributes["body"]
    loop = ir.node("Loop", given, {"body": body}, outputs=outputs, version=node.version)
    nodes.absorb(loop, [node])
    graph.insert_after(node, [count, *starts, loop])
    for old, new in zip(node.outputs, outputs, strict=True):
        nodes.redirect(old, new)
    nodes.remove(node)
