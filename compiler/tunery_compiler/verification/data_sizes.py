"""Asks the reference how large the tensors are whose sizes depend on data, to tune for that."""

from collections.abc import Mapping
from dataclasses import replace

import onnx_ir as ir
from onnx_ir.passes import common

from tunery.arrays import Array
from tunery_compiler.frontend.source import Source
from tunery_compiler.graph import nodes
from tunery_compiler.verification.editing import serialised
from tunery_compiler.verification.reference import open_session
from tunery_compiler.verification.reference_model import load_typed
from tunery_compiler.workloads import dims

_HEAVY = (
    *("Conv", "ConvTranspose", "ConvInteger", "QLinearConv", "GRU", "LSTM", "RNN"),
    *("Einsum", "Gemm", "MatMul", "MatMulInteger", "QLinearMatMul"),
)


def with_data_sizes(source: Source, graph: ir.Graph, inputs: Mapping[str, Array]) -> Source:
    """It stays as it is if no heavy node has such a size, or the reference cannot tell."""
    names = _measured_for_heavy_nodes(graph)
    if not names or source.data_shapes:
        return source
    try:
        return replace(source, data_shapes=_shapes(source, names, inputs))
    except Exception:  # The guesses cost only speed.
        return source


def _measured_for_heavy_nodes(graph: ir.Graph) -> list[str]:
    results = (value for node in nodes.find(graph, *_HEAVY) for value in node.outputs)
    sizes = {size for value in results if nodes.has_shape(value) for size in nodes.shape(value)}
    wanted, names = set(dims.symbols(*sizes)), []
    for node in graph:
        if nodes.is_own(node, nodes.MEASURE):
            (given,), (named,) = nodes.operands(node), node.outputs
            pairs = zip(nodes.known_sizes(given), nodes.shape(named), strict=True)
            if wanted.intersection(dims.symbols(*(new for old, new in pairs if old is None))):
                names.append(str(given.name))
    return names


def _shapes(source: Source, names: list[str], inputs: Mapping[str, Array]) -> dict[str, list[int]]:
    """Of those values that the file has too. Only the nodes before them are run."""
    model = load_typed(source.model, inputs)
    values = {v.name: v for node in model.graph for v in node.outputs if v.name in names}
    if not values:
        return {}
    shapes = [
        ir.node("Shape", [value], outputs=[ir.Value(name=nodes.new_name())])
        for value in values.values()
    ]
    model.graph.extend(shapes)
    model.graph.outputs[:] = [node.outputs[0] for node in shapes]
    common.RemoveUnusedNodesPass()(model)
    session = open_session(
        source.model,
        serialised(model),
        optimised=False,
        keeps_memory=False,
        limit=source.loop_limit,
    )
    found = session.run(None, inputs)
    return {str(name): shape.tolist() for name, shape in zip(values, found, strict=True)}
