"""softmax(Q K' * scale + mask) V becomes one kernel, with the copies around it left out."""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace

import numpy as np
import onnx_ir as ir

from tunery_compiler.graph import nodes, views
from tunery_compiler.graph.kernel_sizes import KernelSizes
from tunery_compiler.graph.passes.lower.row_wise import softmax_axes
from tunery_compiler.graph.rewrite import Rewrite, new_constant
from tunery_compiler.workloads import Attention, View, dims
from tunery_compiler.workloads.dims import Dim
from tunery_compiler.workloads.signature import Shape

_HIDING = -1e30  # A Where that fills with less than this is taken for a mask.

_Copies = dict[Hashable, ir.Value | None]  # Layers share a mask, and so its transposed copy.


@dataclass
class _Match:
    members: list[ir.Node]
    scale: float = 1.0
    cap: float | None = None
    maskings: list[tuple[ir.Value, ir.Node]] = field(default_factory=list)
    zeroes_nan: bool = False


def lower_attention(graph: ir.Graph) -> None:
    flipped: _Copies = {}
    for softmax in list(nodes.find(graph, "Softmax")):
        if not nodes.suits_templates(softmax):
            continue
        shape = nodes.shape(softmax.outputs[0])
        if len(shape) < 2 or softmax_axes(softmax) != [len(shape) - 1]:
            continue
        _zero_rows_later(softmax.outputs[0])
        match = _Match([softmax])
        first, second = _scores(softmax, match), _weighing(softmax, match)
        if first and second and _may_be_equal(nodes.shape(second.outputs[0])[:-1], shape[:-1]):
            _fuse(first, second, match, flipped)


def _may_be_equal(one: Shape, other: Shape) -> bool:
    """A mask's open sizes often have other names than the scores', or have none."""
    return len(one) == len(other) and all(
        size == same or not any(map(dims.is_fixed, (size, same)))
        for size, same in zip(one, other, strict=True)
    )


def _zero_rows_later(weights: ir.Value) -> None:
    """ONNX's Attention zeroes the weights of wholly masked queries. Their results will do."""
    choice = nodes.sole_consumer(weights)
    if choice is None or not nodes.is_operator(choice, "Where"):
        return
    condition, zero, _ = nodes.operands(choice)
    product = nodes.sole_consumer(choice.outputs[0])
    if not product or not _is_product(product) or product.inputs[1] is choice.outputs[0]:
        return
    is_by_rows = nodes.has_shape(condition) and nodes.shape(condition)[-1:] == (1,)
    if is_by_rows and nodes.number(zero) == 0 and weights.shape == choice.outputs[0].shape:
        rewrite, flags = Rewrite(product), nodes.constant(condition)
        values = nodes.operands(product)[1]
        result = rewrite.operator("MatMul", weights, values)
        if flags is None or flags.any():
            result = rewrite.operator(
                "Where", condition, _weighed_by_zeros(rewrite, values), result
            )
        rewrite.finish(result)
        nodes.remove(choice)


def _weighed_by_zeros(rewrite: Rewrite, values: ir.Value) -> ir.Value:
    """0 for each column whose values are all finite, and else NaN."""
    (own, group), shape = _unrepeated(values), nodes.shape(values)
    small = rewrite.operator("Mul", own, new_constant(np.float32(2**-30)))  # No sum overflows.
    total = rewrite.operator("ReduceSum", small, new_constant([-2]))
    if own is not values:
        total = rewrite.broadcast(total, (*nodes.shape(own)[:-3], group, 1, shape[-1]))
        total = rewrite.reshape(total, (*shape[:-2], 1, shape[-1]))
    return rewrite.operator("Sub", total, total)


def _is_product(node: ir.Node) -> bool:
    return nodes.is_operator(node, "MatMul") and all(
        nodes.has_elements(side) and len(nodes.shape(side)) > 1 for side in nodes.operands(node)
    )


def _scores(softmax: ir.Node, match: _Match) -> ir.Node | None:
    """The product of queries and keys, if only scaling, a soft cap and masking lie between."""
    shape, value = nodes.shape(softmax.outputs[0]), nodes.operands(softmax)[0]
    while (node := nodes.producer(value)) and nodes.sole_consumer(value):
        if not nodes.has_shape(value) or not _may_be_equal(nodes.shape(value), shape):
            break
        match.members.append(node)
        if _is_product(node):
            return node
        if scaling := nodes.scaling(node):
            value, match.scale = scaling[0], match.scale * scaling[1]
        elif match.cap is None and nodes.is_operator(node, "Tanh"):
            value, match.cap, match.scale = nodes.operands(node)[0], match.scale, 1.0
        elif match.scale == 1 and match.cap is None and (masking := _masking(node)):
            value = masking[0]
            match.maskings.insert(0, masking)
        else:
            break
    return None


def _masking(node: ir.Node) -> tuple[ir.Value, ir.Node] | None:
    """If the node adds to its scores, or hides some of them: those scores, and the node."""
    inputs = nodes.operands(node)
    if not all(map(nodes.has_elements, inputs)) or len(set(inputs)) < len(inputs):
        return None
    if nodes.is_operator(node, "Add"):
        return max(inputs, key=_comes_from_product), node
    if nodes.is_operator(node, "Where"):
        for scores, filler in (inputs[1:], inputs[:0:-1]):
            if (nodes.number(filler) or 0) < _HIDING:
                return scores, node
    return None


def _mask(rewrite: Rewrite, maskings: list[tuple[ir.Value, ir.Node]]) -> ir.Value:
    """What the nodes make of scores that are all zero."""
    mask = zero = new_constant(np.float32(0))
    for scores, node in maskings:
        inputs = [mask if value is scores else value for value in nodes.operands(node)]
        if node.op_type == "Add" and mask is zero:
            (mask,) = (value for value in inputs if value is not zero)
        else:
            mask = rewrite.operator(node.op_type, *inputs)
    return mask


def _identity(masking: tuple[ir.Value, ir.Node]) -> Hashable:
    """The same for the layers that mask alike."""
    scores, node = masking

    def described(value: ir.Value) -> Hashable:
        return value if nodes.number(value) is None else (nodes.number(value), nodes.shape(value))

    return node.op_type, *(None if v is scores else described(v) for v in nodes.operands(node))


def _comes_from_product(value: ir.Value, reach: int = 5) -> bool:
    node = nodes.producer(value)
    if node is None or not nodes.is_operator(node, "MatMul", "Add", "Mul", "Div", "Tanh", "Where"):
        return False
    earlier = nodes.operands(node) if reach else []
    return _is_product(node) or any(_comes_from_product(v, reach - 1) for v in earlier)


def _weighing(softmax: ir.Node, match: _Match) -> ir.Node | None:
    """The product of the softmax and the values."""
    weights = softmax.outputs[0]
    users = {node.op_type: node for node in weights.consumers() if node.domain == ""}
    # PyTorch writes this, so that a query whose keys are all masked gives zeros.
    if len(weights.consumers()) == 2 and users.keys() == {"IsNaN", "Where"}:
        test, choice = users["IsNaN"], users["Where"]
        condition, chosen, otherwise = nodes.operands(choice)
        is_guard = condition is test.outputs[0] and nodes.sole_consumer(condition) is choice
        if not is_guard or nodes.number(chosen) != 0 or otherwise is not weights:
            return None
        if weights.is_graph_output() or nodes.shape(choice.outputs[0]) != nodes.shape(weights):
            return None
        match.members += [test, choice]
        weights, match.zeroes_nan = choice.outputs[0], True
    product = nodes.sole_consumer(weights)
    if product and _is_product(product) and product.inputs[1] is not weights:
        return product
    return None


def _fuse(first: ir.Node, second: ir.Node, match: _Match, flipped: _Copies) -> None:
    (left, right), values = nodes.operands(first), nodes.operands(second)[1]
    *batch, queries, columns = nodes.shape(second.outputs[0])
    depth, keys = nodes.shape(left)[-1], nodes.shape(values)[-2]
    if not (isinstance(depth, int) and isinstance(columns, int)) or nodes.shape(right)[-2] != depth:
        return
    own = KernelSizes()
    own_queries, own_keys = own.name("queries", queries), own.shared("keys", keys)
    own_batch = tuple(own.shared(f"batch{axis or ''}", size) for axis, size in enumerate(batch))
    if any(own.express(size) is None for size in (*batch, queries, keys)):
        return
    group = _unrepeated(values)[1] if batch[-1:] == [*nodes.shape(values)[-3:-2]] else 1
    if group > 1:
        own_batch = (*own_batch[:-1], own_batch[-1] // group, group)
    output = views.destination_view(second.outputs[0], own)
    last = [second, *output.passed][-1]
    rewrite = Rewrite(last)

    def flip(value: ir.Value, rewrite: Rewrite) -> ir.Value:
        *outer, rows, columns = (1, 1, *nodes.shape(value))
        stacked = rewrite.reshape(value, (*outer[2:], rows, columns))
        rank = len(nodes.shape(stacked))
        return rewrite.transpose(stacked, [*range(rank - 2), rank - 1, rank - 2])

    def grouped(found: views.Viewed) -> views.Viewed:
        return found if group == 1 else replace(found, view=_in_groups(found.view, group))

    def viewed(value: ir.Value, *matrix: Dim, scales: bool = False) -> views.Viewed:
        shape = (*batch, *matrix)
        value = rewrite.conformed(value, shape)
        if group == 1 or nodes.shape(value) != shape:
            return grouped(views.source_view(value, shape, own, scales))
        shape = (*batch[:-1], batch[-1] // group, group, *matrix)
        return views.source_view(rewrite.reshape(value, shape), shape, own, scales)

    inputs = [
        viewed(left, queries, depth, scales=True),
        viewed(flip(right, rewrite), keys, depth, scales=True),
        viewed(values, keys, columns),
    ]
    early = Rewrite(match.members[0])  # Before every later layer, which may share the copy.

    def mask_of(maskings: list[tuple[ir.Value, ir.Node]]) -> views.Viewed | None:
        shape = (*batch, keys, queries)
        if (key := (shape, *map(_identity, maskings))) not in flipped:
            mask = _mask(early, maskings)
            is_idle = (known := nodes.constant(mask)) is not None and not known.any()
            flipped[key] = None if is_idle else early.conformed(flip(mask, early), shape)
        found = flipped[key]
        return None if found is None else grouped(views.source_view(found, shape, own))

    # A Where is no addition: the score that it hides may be NaN, infinite or huge.
    choices = [masking for masking in match.maskings if masking[1].op_type == "Where"]
    selects, selector = False, None
    if mask := mask_of(match.maskings):
        inputs.append(mask)
        selector = mask_of(choices) if choices != match.maskings else None
        selects = choices == match.maskings or selector is not None
    work = Attention(
        batch=own_batch,
        queries=own_queries,
        keys=own_keys,
        depth=depth,
        columns=columns,
        scale=match.scale * inputs[0].factor * inputs[1].factor,
        inputs=tuple(found.view for found in inputs),
        output=grouped(output).view,
        cap=match.cap,
        zeroes_nan=match.zeroes_nan,
        selects=selects,
        selector=selector.view if selector else None,
    )
    inputs += [selector] if selector else []
    passed = [node for found in (*inputs, output) for node in found.passed]
    rewrite.cover([*passed, *match.members, second])
    kernel, sources = nodes.KernelOp(work, sizes=own.values), [found.value for found in inputs]
    rewrite.finish(rewrite.kernel(kernel, sources, nodes.shape(output.value)))


def _unrepeated(values: ir.Value) -> tuple[ir.Value, int]:
    """Where an exporter has repeated each head: those before that, and how often. Else 1."""
    shape, source = nodes.shape(values), values
    while merging := nodes.producer(source, "Reshape", "Unsqueeze"):
        source = nodes.operands(merging)[0]
    repeating = nodes.producer(source, "Expand")
    if not repeating or not all(
        map(nodes.has_shape, (source, own := nodes.operands(repeating)[0]))
    ):
        return values, 1
    if len(shape) > 2 and len(repeated := nodes.shape(source)) == len(shape) + 1:
        *batch, heads, group, keys, columns = repeated
        is_merged = dims.is_fixed(heads, group) and shape == (*batch, heads * group, keys, columns)
        if is_merged and nodes.shape(own) == (*batch, heads, 1, keys, columns):
            return own, dims.typical(group)
    return values, 1


def _in_groups(view: View, group: int) -> View:
    """With its axis of heads split in two."""
    *outer, head, row, column = view.strides
    return view.model_copy(update={"strides": (*outer, head * group, head, row, column)})
