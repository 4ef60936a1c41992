"""Reads a model into a sorted graph with pinned inputs and no constant computation."""

from dataclasses import dataclass

import onnx
import onnx_ir as ir
from onnx_ir.passes import common

from tunery.documents import InputTensor, OpenSize
from tunery.errors import InputError, last_line
from tunery_compiler.frontend.data_sizes import Measurer
from tunery_compiler.frontend.simplify import Simplifier
from tunery_compiler.frontend.source import Source
from tunery_compiler.graph import nodes
from tunery_compiler.kernels.routines.suppression import Suppression
from tunery_compiler.workloads import dims
from tunery_formats.suppression import SUPPRESS

_OLDEST_OPSET = 7  # Before it, broadcasting followed other rules.


@dataclass
class ModelGraph:
    graph: ir.Graph
    inputs: list[InputTensor]
    output_names: list[str]  # Passes replace the graph's outputs, and keep only their order.


def load_graph(source: Source, measures: bool = True) -> ModelGraph:
    """Unless it `measures` them, sizes that depend on data have no names, and get no templates."""
    try:
        model = ir.load(source.model, format="protobuf")
        output_names = [str(value.name) for value in model.graph.outputs]
        if source.is_converted:
            _keep_suppressions(model.graph)
        else:
            common.InlinePass()(model)
        # `load` leaves the tensors of functions to be read from the current folder, unchecked.
        ir.external_data.set_base_dir(model.graph, source.model.absolute().parent)
        common.TopologicalSortPass()(model)
        common.RemoveInitializersFromInputsPass()(model)
    except (ValueError, RuntimeError) as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        problem = last_line(cause)
        message = f"The model's graph is not valid ({problem}). Export the model again."
        raise InputError("invalid_model", message) from error
    graph = model.graph
    for value, pinned in zip(graph.inputs, source.inputs, strict=True):
        assert value.name == pinned.name
        nodes.set_shape(value, map(_dim, pinned.shape))
    for position, node in enumerate(graph.all_nodes()):
        nodes.sources_of(node).append(nodes.name_of(node, position))
        node.version = imported_opset(graph)
        _check_opset(node)
    nodes.remove_dead_nodes(graph)
    Simplifier(source.limits, Measurer() if measures else None).simplify(graph)
    return ModelGraph(graph, source.inputs, output_names)


def _dim(size: int | OpenSize) -> dims.Dim:
    if isinstance(size, int):
        return size
    return dims.named(dims.Symbol(size.name, size.typical, size.min, size.max))


def imported_opset(graph: ir.Graph) -> int:
    return graph.opset_imports.get("", graph.opset_imports.get("ai.onnx", _OLDEST_OPSET))


def _keep_suppressions(graph: ir.Graph) -> None:
    """A conversion's only function. Its result comes with its type."""
    for node in graph:
        if (node.domain, node.op_type) == (SUPPRESS.domain, SUPPRESS.name):
            node.meta["routine"] = Suppression()


def _check_opset(node: ir.Node) -> None:
    """An older opset is accepted where it means the same."""
    opset, schema = nodes.opset_of(node), nodes.schema_of(node)
    if opset >= _OLDEST_OPSET or schema is None:
        return
    if schema.since_version != onnx.defs.get_schema(node.op_type, _OLDEST_OPSET).since_version:
        raise InputError(
            "unsupported_opset",
            f"The model has the {node.op_type} of ONNX opset {opset}, and the oldest supported is "
            f"{_OLDEST_OPSET}. Export it again, or upgrade it with onnx.version_converter.",
        )
