"""Finds the runs of layers that one kernel could compute. Their records decide whether one does."""

import onnx_ir as ir

from tunery_compiler.graph import nodes
from tunery_compiler.workloads import Chain, Conv, Dense, Pool, Windowed, Workload
from tunery_compiler.workloads.dims import typical

_LEAST_ELEMENTS = 2**17  # A smaller result stays in the cache anyway.
_MOST_LAYERS, _MOST_WEIGHTS = 6, 2**17  # Every line reads them all.
_FEWEST_LINES, _TALLEST_WINDOW = 4, 9
# A convolution that mixes channels joins only as a model's first layer. Others need whole images.
_MOST_FIRST_CHANNELS = 8


def mark_chains(graph: ir.Graph) -> None:
    for node in graph:
        if nodes.chain_of(node) or not _may_join(node, is_first=True):
            continue
        members = [node]
        while (follower := _follower(members[-1])) and _fit([*members, follower]):
            members.append(follower)
        layers = tuple(map(_layer, members))
        if len(layers) > 1 and any(isinstance(layer, Windowed) for layer in layers):
            chain = nodes.ChainOp(Chain.model_validate({"layers": layers}), members)
            for member in members:
                member.meta["chain"] = chain


def _layer(node: ir.Node) -> Workload:
    kernel = nodes.kernel_of(node)
    assert kernel is not None
    return kernel.workload


def _may_join(node: ir.Node, is_first: bool = False) -> bool:
    if nodes.kernel_of(node) is None or not (layer := _layer(node)).is_plain or layer.rounds:
        return False
    if not isinstance(layer, Conv | Pool):
        return isinstance(layer, Dense)
    if typical(layer.y.outputs) < _FEWEST_LINES or typical(layer.y.span) > _TALLEST_WINDOW:
        return False
    if isinstance(layer, Pool) or layer.is_depthwise:
        return True
    return is_first and layer.groups == 1 and layer.channels <= _MOST_FIRST_CHANNELS


def _follower(node: ir.Node) -> ir.Node | None:
    (result,) = node.outputs
    follower = nodes.sole_consumer(result)
    if follower is None or len(result.uses()) > 1 or follower.inputs[0] is not result:
        return None
    is_large = typical(_layer(node).signature.outputs[0].size) >= _LEAST_ELEMENTS
    return follower if is_large and _may_join(follower) else None


def _fit(members: list[ir.Node]) -> bool:
    """A reshape that an epilogue has absorbed may have cut the pixels into other lines."""
    layers = list(map(_layer, members))
    weights = sum(typical(tensor.size) for layer in layers for tensor in layer.signature.constants)
    *earlier, last = layers
    before = [layer.output_shape[:3] for layer in earlier if isinstance(layer, Windowed)]
    return (
        len(layers) <= _MOST_LAYERS
        and weights <= _MOST_WEIGHTS
        and last.input_shapes[0][-1] == earlier[-1].output_shape[-1]
        and not (isinstance(last, Windowed) and before and last.input_shapes[0][:3] != before[-1])
    )
