"""Softmax and the normalisations become kernels, also where an exporter has spelled them out.

Gains and shifts stay nodes of their own, which become the kernel's epilogue.
"""

from collections.abc import Callable, Sequence

import onnx_ir as ir

from tunery_compiler.graph import nodes, windows
from tunery_compiler.graph.kernel_sizes import KernelSizes
from tunery_compiler.graph.rewrite import Rewrite
from tunery_compiler.workloads import Normalise, Softmax, Workload, dims

_SHORTEST_ROW = 8  # Shorter ones fill no vector.


def lower_row_wise(graph: ir.Graph) -> None:
    for node in graph:
        lower = _LOWERINGS.get(node.op_type) if node.domain == "" else None
        if lower and nodes.suits_templates(node):
            lower(node)


def softmax_axes(node: ir.Node) -> list[int]:
    rank = len(nodes.shape(node.outputs[0]))
    if nodes.opset_of(node) >= 13:
        return [nodes.attribute(node, "axis", -1) % rank]
    return list(range(nodes.attribute(node, "axis", 1) % rank, rank))


def _along(
    rewrite: Rewrite,
    data: ir.Value,
    axes: Sequence[int],
    kind: Callable[..., Workload],
    **fields: object,
) -> ir.Value | None:
    """A kernel over the last axes, or over the channels of an image."""
    shape = nodes.shape(data)
    rank, channels = len(shape), dims.product(shape[axis] for axis in axes)
    is_last = list(axes) == list(range(rank - len(axes), rank))
    if dims.greatest(channels) < _SHORTEST_ROW or not (
        is_last or (axes == [1] and rank in windows.RANKS)
    ):
        return None
    own, rows = KernelSizes(), dims.product(n for axis, n in enumerate(shape) if axis not in axes)
    work = kind(rows=own.name("rows", rows), channels=own.name("channels", channels), **fields)
    kernel = nodes.KernelOp(work, sizes=own.values)
    if not is_last:
        data = rewrite.transpose(data, windows.to_channels_last(rank))
        result = rewrite.kernel(kernel, [data], nodes.shape(data))
        return rewrite.transpose(result, windows.to_channels_first(rank))
    return rewrite.reshape(rewrite.kernel(kernel, [data], (*shape[: -len(axes)], channels)), shape)


def _softmax(node: ir.Node) -> None:
    rewrite = Rewrite(node)
    if result := _along(rewrite, nodes.operands(node)[0], softmax_axes(node), Softmax):
        rewrite.finish(result)


def _normalisation(node: ir.Node) -> None:
    data, *terms = nodes.operands(node)
    if any(term.dtype != ir.DataType.FLOAT or not nodes.has_shape(term) for term in terms):
        return
    rewrite, rank = Rewrite(node), len(nodes.shape(data))
    first_axis = nodes.attribute(node, "axis", -1) % rank
    if node.op_type == "InstanceNormalization":
        first_axis = 2
        terms = [rewrite.reshape(term, (*nodes.shape(term), *[1] * (rank - 2))) for term in terms]
    epsilon, centres = nodes.attribute(node, "epsilon", 1e-5), node.op_type != "RMSNormalization"
    axes = list(range(first_axis, rank))
    if result := _along(rewrite, data, axes, Normalise, epsilon=epsilon, centres=centres):
        for op_type, term in zip(("Mul", "Add"), terms, strict=False):
            result = rewrite.operator(op_type, result, term)
        rewrite.finish(result)


def _spelled_out(node: ir.Node) -> None:
    """x / sqrt(mean(x * x) + epsilon), where x may be y - mean(y)."""
    for data, root in _quotients(node):
        addition = nodes.producer(nodes.operands(root)[0], "Add")
        mean_square, epsilon = (addition and nodes.with_number(addition)) or (None, None)
        if addition is None or mean_square is None or not (mean := _mean(mean_square)):
            continue
        averaging, squares, axes = mean
        squaring = nodes.producer(squares, "Pow", "Mul")
        if squaring is None or not _is_square(squaring, data):
            continue
        members, centres = [squaring, averaging, addition, root], False
        if subtraction := nodes.producer(data, "Sub"):
            uncentred, centre = nodes.operands(subtraction)
            if (found := _mean(centre)) and found[1] is uncentred and found[2] == axes:
                data, members, centres = uncentred, [found[0], subtraction, *members], True
        rewrite = Rewrite(node)
        rewrite.cover(members)
        if nodes.shape(data) == nodes.shape(node.outputs[0]) and (
            result := _along(rewrite, data, axes, Normalise, epsilon=epsilon, centres=centres)
        ):
            rewrite.finish(result)
        return


def _quotients(node: ir.Node) -> list[tuple[ir.Value, ir.Node]]:
    """The ways to read the node as a value over a square root."""
    first, second = nodes.operands(node)
    pairs = [(first, second)]
    if node.op_type == "Mul":
        pairs = []
        for data, factor in ((first, second), (second, first)):
            if inverse := nodes.producer(factor, "Reciprocal", "Div"):
                *numerator, divisor = nodes.operands(inverse)
                if all(nodes.number(value) == 1 for value in numerator):
                    pairs.append((data, divisor))
    return [(data, root) for data, divisor in pairs if (root := nodes.producer(divisor, "Sqrt"))]


def _is_square(node: ir.Node, base: ir.Value) -> bool:
    first, second = nodes.operands(node)
    return first is base and (
        second is base if node.op_type == "Mul" else nodes.number(second) == 2
    )


def _mean(value: ir.Value) -> tuple[ir.Node, ir.Value, list[int]] | None:
    """If `value` is a mean that keeps its axes: its node, its input and those axes."""
    node = nodes.producer(value, "ReduceMean")
    if node and nodes.attribute(node, "keepdims", 1) and (axes := nodes.reduced_axes(node)):
        return node, nodes.operands(node)[0], axes
    return None


_LOWERINGS = {
    "Softmax": _softmax,
    "LayerNormalization": _normalisation,
    "RMSNormalization": _normalisation,
    "InstanceNormalization": _normalisation,
    "Div": _spelled_out,
    "Mul": _spelled_out,
}
