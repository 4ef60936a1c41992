"""Alters the uploaded model for ONNX Runtime. None of our own passes see it."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

import onnx_ir as ir

from tunery_compiler.graph import nodes

FLOATS = (ir.DataType.FLOAT16, ir.DataType.FLOAT, ir.DataType.DOUBLE)


def serialised(model: ir.Model) -> bytes:
    for node in model.graph.all_nodes():
        for value in node.outputs:
            value.shape = None  # ONNX Runtime infers its own, and refuses any that differ.
    return bytes(ir.to_proto(model).SerializeToString())


def insert_before(node: ir.Node, op_type: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
    added = ir.node(op_type, inputs, attributes, outputs=[ir.Value(name=nodes.new_name())])
    node.prepend(added)
    return added.outputs[0]


def constant_before(node: ir.Node, values: Any, dtype: ir.DataType = ir.DataType.FLOAT) -> ir.Value:
    return insert_before(node, "Constant", value=ir.tensor(values, dtype))


def copy_before(node: ir.Node, inputs: Sequence[ir.Value | None]) -> ir.Node:
    results = [ir.Value(name=value.name and nodes.new_name()) for value in node.outputs]
    copy = ir.Node(node.domain, node.op_type, inputs, node.attributes.values(), outputs=results)
    node.prepend(copy)
    return copy


def replace_results(node: ir.Node, results: Sequence[ir.Value]) -> None:
    """Remove the node. The new values take over its results' readers, names and types."""
    for old, new in zip(node.outputs, results, strict=True):
        new.name, new.type = old.name, old.type
        old.replace_all_uses_with(new, replace_graph_outputs=True)
    nodes.remove(node)


def downstream(
    graph: ir.Graph, sources: Iterable[ir.Value], stops: Collection[str]
) -> set[ir.Value]:
    """The sources, and what is computed from them other than through the operators in `stops`."""
    owners = {inner: node for node in graph.all_nodes() for inner in nodes.subgraphs(node)}
    reached, waiting, seen = set[ir.Value](), list(sources), set[ir.Node]()
    while waiting:
        if (value := waiting.pop()) in reached:
            continue
        reached.add(value)
        readers = list(value.consumers())
        if value.is_graph_output() and value.graph in owners:
            readers.append(owners[value.graph])
        for node in readers:
            if node not in seen and node.op_type not in stops:
                seen.add(node)
                waiting += node.outputs
                waiting += (each for inner in nodes.subgraphs(node) for each in inner.inputs)
    return reached
