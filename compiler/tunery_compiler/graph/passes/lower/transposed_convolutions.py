"""ConvTranspose becomes a plain Conv with a set of filters for each phase of the stride.

An output at `stride * n + phase` is reached only by every stride-th tap. So the convolution runs at
the input's resolution, and its sets of channels are then interleaved into pixels.

Where the stride does not divide the window, some phases' filters end in zeros, which would spread a
NaN or an infinity. If a run finds a NaN among their results, it computes the ConvTranspose itself.
"""

import numpy as np
import onnx_ir as ir

from tunery.arrays import Array
from tunery_compiler.graph import nodes, windows
from tunery_compiler.graph.rewrite import Rewrite, new_constant


def lower_transposed_convolutions(graph: ir.Graph) -> None:
    for node in nodes.find(graph, "ConvTranspose"):
        weights = nodes.constant(node.inputs[1])
        if weights is None or weights.ndim not in windows.RANKS or not nodes.suits_templates(node):
            continue
        if (
            nodes.attribute(node, "group", 1) == 1
            and nodes.attribute(node, "auto_pad", "NOTSET") == "NOTSET"
            and "output_shape" not in node.attributes
            and set(nodes.attribute(node, "dilations", [1])) == {1}
            and min(nodes.attribute(node, "pads", [0])) >= 0
            and np.isfinite(weights).all()  # The Conv multiplies them by its padding.
        ):
            _expand(node, weights)


def _expand(node: ir.Node, weights: Array) -> None:
    data, _, *bias = nodes.operands(node)
    (batch, filters, *outputs), rank = nodes.shape(node.outputs[0]), weights.ndim - 2
    strides = np.array(nodes.attribute(node, "strides", [1] * rank))
    first = np.array(nodes.attribute(node, "pads", [0] * rank)[:rank])
    taps = -(-np.array(weights.shape[2:]) // strides)
    # The convolution must reach the last output, and its padding cannot be negative.
    after = np.maximum(-(-(first + outputs) // strides) - nodes.shape(data)[2:], 0)
    pads = [*(taps - 1).tolist(), *after.tolist()]

    rewrite = Rewrite(node)
    parameters = [new_constant(_filters_by_phase(weights, taps, strides))]
    parameters += [rewrite.operator("Tile", b, new_constant([strides.prod()])) for b in bias]
    to_last, to_first = windows.to_channels_last(rank + 2), windows.to_channels_first(rank + 2)
    if has_zeros := bool((weights.shape[2:] % strides).any()):
        source = rewrite.transpose(data, to_last)  # One copy for both ways, if any is left.
        data = rewrite.transpose(source, to_first)
    phases = rewrite.operator("Conv", data, *parameters, pads=pads)
    sizes = np.array(nodes.shape(phases)[2:])
    image = phases = rewrite.transpose(phases, to_last)
    if rank == 2:
        image = rewrite.reshape(
            image, (batch * sizes[0], sizes[1], strides[0], strides[1] * filters)
        )
        image = rewrite.transpose(image, (0, 2, 1, 3))
    image = rewrite.reshape(image, (batch, *(sizes * strides).tolist(), filters))
    if has_zeros:
        # The last phase has a zero wherever any other has one, so one of its channels tells.
        count = nodes.shape(phases)[-1]
        total = rewrite.operator("ReduceSum", rewrite.slice(phases, rank + 1, count - 1, count))
        exact = _uncropped(rewrite, node, source, sizes * strides)
        image = _either(rewrite, rewrite.operator("IsNaN", total), exact, image)
    if list(sizes * strides) != outputs:
        bounds = (first, first + outputs, np.arange(1, rank + 1))
        image = rewrite.operator("Slice", image, *map(new_constant, bounds))
    rewrite.finish(rewrite.transpose(image, to_first))


def _uncropped(rewrite: Rewrite, node: ir.Node, source: ir.Value, sizes: Array) -> list[ir.Value]:
    """The steps of the ConvTranspose itself, with channels last, up to `sizes`."""
    _, weights, *bias = nodes.operands(node)
    rank = len(sizes)
    strides = nodes.attribute(node, "strides", [1] * rank)
    reach = (np.array(nodes.shape(source)[1:-1]) - 1) * strides + nodes.shape(weights)[2:]
    data = rewrite.transpose(source, windows.to_channels_first(rank + 2))
    result = rewrite.operator(
        "ConvTranspose",
        data,
        weights,
        *bias,
        strides=strides,
        pads=[0] * rank + np.maximum(reach - sizes, 0).tolist(),
        output_padding=np.maximum(sizes - reach, 0).tolist(),
    )
    return [data, result, rewrite.transpose(result, windows.to_channels_last(rank + 2))]


def _either(rewrite: Rewrite, flag: ir.Value, steps: list[ir.Value], usual: ir.Value) -> ir.Value:
    """An If, into which the nodes of `steps` move. No pass sees its branches."""

    def branch(values: list[ir.Value]) -> ir.Graph:
        members = [node for value in values if (node := value.producer())]
        assert members[0].graph is not None
        members[0].graph.remove(members)
        return ir.Graph([], values[-1:], nodes=members)

    otherwise = branch([rewrite.operator("Identity", usual)])
    result = rewrite.operator("If", flag, then_branch=branch(steps), else_branch=otherwise)
    result.type, result.shape = usual.type, usual.shape
    return result


def _filters_by_phase(weights: Array, taps: Array, strides: Array) -> Array:
    channels, _, *window = weights.shape
    padded = np.pad(weights, [(0, 0), (0, 0), *((0, n) for n in taps * strides - window)])
    phases = [
        np.flip(
            padded[:, :, *map(slice, phase, taps * strides, strides)], tuple(range(2, weights.ndim))
        )
        for phase in np.ndindex(*strides)
    ]
    return np.concatenate(phases, axis=1).swapaxes(0, 1).reshape(-1, channels, *taps)
