"""Reads a model into a flat, sorted graph with pinned inputs and no constant computation."""

from dataclasses import dataclass

import onnx_ir as ir
from onnx_ir.passes import common

from tunery.errors import InputError, last_line
from tunery_compiler.graph import nodes
from tunery_compiler.graph.fold_constants import fold_constants
from tunery_compiler.kernels.suppression import Suppression
from tunery_compiler.source import Source
from tunery_formats.suppression import SUPPRESS

_OLDEST_OPSET = 7  # Before it, broadcasting followed other rules.


@dataclass
class ModelGraph:
    graph: ir.Graph
    output_names: list[str]  # Passes replace the graph's outputs, and keep only their order.


def load_graph(source: Source) -> ModelGraph:
    try:
        model = ir.load(source.model, format="protobuf")
        output_names = [str(value.name) for value in model.graph.outputs]
        if source.is_converted:
            _keep_suppressions(model.graph)
        else:
            common.InlinePass()(model)
        common.TopologicalSortPass()(model)
        common.RemoveInitializersFromInputsPass()(model)
    except (ValueError, RuntimeError) as error:
        problem = last_line(error.__cause__ or error)
        message = f"The model's graph is not valid ({problem}). Export the model again."
        raise InputError("invalid_model", message) from error
    graph = model.graph
    _check_opset(graph)
    _forget_declared_shapes(graph)
    for value, pinned in zip(graph.inputs, source.inputs, strict=True):
        assert value.name == pinned.name
        value.shape = ir.Shape(pinned.shape)
    for position, node in enumerate(ir.traversal.RecursiveGraphIterator(graph)):
        nodes.sources_of(node).append(node.name or f"{node.op_type}#{position}")
    nodes.remove_dead_nodes(graph)
    fold_constants(graph)
    _bypass_identities(graph)
    nodes.remove_dead_nodes(graph)
    return ModelGraph(graph, output_names)


def _keep_suppressions(graph: ir.Graph) -> None:
    """A conversion's only function. Its results come with their shapes."""
    for node in graph:
        if (node.domain, node.op_type) == (SUPPRESS.domain, SUPPRESS.name):
            node.meta["routine"] = Suppression()


def _check_opset(graph: ir.Graph) -> None:
    opset = graph.opset_imports.setdefault("", graph.opset_imports.get("ai.onnx", _OLDEST_OPSET))
    if opset < _OLDEST_OPSET:
        raise InputError(
            "unsupported_opset",
            f"The model uses ONNX opset {opset}, and the oldest supported is {_OLDEST_OPSET}. "
            "Export it again, or upgrade it with onnx.version_converter.",
        )


def _forget_declared_shapes(graph: ir.Graph) -> None:
    """They describe the shapes of the export, which the pinned ones may differ from."""
    for node in graph:
        for output in () if nodes.routine_of(node) else node.outputs:
            output.shape = None
    for value in graph.initializers.values():
        assert value.const_value is not None
        nodes.set_constant(value, value.const_value)


def _bypass_identities(graph: ir.Graph) -> None:
    for node in nodes.find(graph, "Identity", "Dropout"):
        training = node.inputs[2] if len(node.inputs) > 2 else None
        if training is None or nodes.constant(training) == 0:
            nodes.redirect(node.outputs[0], nodes.operands(node)[0])
    for node in nodes.find(graph, "Cast", "Reshape", "Expand", "Concat"):
        data, result = nodes.operands(node)[0], node.outputs[0]
        if nodes.has_shape(data) and (data.type, data.shape) == (result.type, result.shape):
            nodes.redirect(result, data)
