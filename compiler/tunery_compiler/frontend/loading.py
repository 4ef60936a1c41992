"""Reads a model into a sorted graph with pinned inputs and no constant computation."""

from dataclasses import dataclass, field

import onnx
import onnx_ir as ir
from onnx_ir.passes import common

from tunery.arrays import Array
from tunery.documents import InputTensor, OpenSize
from tunery.documents.manifest import Labels
from tunery.errors import InputError, last_line
from tunery_compiler.frontend.data_sizes import Measurer
from tunery_compiler.frontend.endless_loops import note_loops, refuse_endless_loops
from tunery_compiler.frontend.labels import remove_labels
from tunery_compiler.frontend.optional_inputs import take_defaults
from tunery_compiler.frontend.randomness import add_random_state
from tunery_compiler.frontend.reading import read_model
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
    defaults: dict[str, Array] = field(default_factory=dict)  # Of the optional inputs.
    labels: Labels = field(default_factory=dict)
    is_random: bool = False  # The graph then has one more input than `inputs`: the random state.


def load_graph(source: Source, measures: bool = True) -> ModelGraph:
    """Unless it `measures` them, sizes that depend on data have no names, and get no templates."""
    try:
        model = read_model(source.model)
        output_names = [str(value.name) for value in model.graph.outputs]
        if source.is_converted:
            _keep_suppressions(model.graph)
        else:
            common.InlinePass()(model)
        # Reading leaves the tensors of functions to be read from the current folder, unchecked.
        ir.external_data.set_base_dir(model.graph, source.model.absolute().parent)
        common.TopologicalSortPass()(model)
        defaults = take_defaults(model.graph, [spec.name for spec in source.inputs])
        common.RemoveInitializersFromInputsPass()(model)  # From those of subgraphs too.
    except (ValueError, RuntimeError) as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        problem = last_line(cause)
        message = f"The model's graph is not valid ({problem}). Export the model again."
        raise InputError("invalid_model", message) from error
    graph = model.graph
    by_name = {value.name: value for value in graph.inputs}
    graph.inputs[:] = [by_name.pop(spec.name) for spec in source.inputs]  # Optional ones are last.
    assert not by_name
    for value, pinned in zip(graph.inputs, source.inputs, strict=True):
        nodes.set_shape(value, map(_dim, pinned.shape))
    for position, node in enumerate(graph.all_nodes()):
        nodes.sources_of(node).append(nodes.name_of(node, position))
        node.version = imported_opset(graph)
        _check_opset(node)
    note_loops(graph)
    state = add_random_state(graph)
    nodes.remove_dead_nodes(graph)
    labels = remove_labels(graph)
    Simplifier(source.limits, Measurer(source.data_shapes) if measures else None).simplify(graph)
    refuse_endless_loops(graph)
    if state and not state.uses():
        graph.inputs.remove(state)
    return ModelGraph(graph, source.inputs, output_names, defaults, labels, state in graph.inputs)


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
