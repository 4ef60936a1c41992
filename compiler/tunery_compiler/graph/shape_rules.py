"""The shapes of results that follow from open sizes. ONNX's inference can only pass names on.

A rule gives None for a size that depends on data. Each also states what its node asks of the sizes.
"""

import functools
import itertools
from collections.abc import Callable, Sequence

import onnx_ir as ir

from tunery_compiler.graph import nodes
from tunery_compiler.graph.conditions import require_at_most, require_equal
from tunery_compiler.operators.equations import Equation, Label, read_equation
from tunery_compiler.workloads import dims
from tunery_compiler.workloads.dims import Dim
from tunery_compiler.workloads.signature import Shape

Span = tuple[Dim, Dim, int]  # A first position, a length and a step.
Sizes = Sequence[Dim | None]
# It takes the node and the shape of its first input. It gives a shape for each result, or none.
Rule = Callable[[ir.Node, Shape], list[Sizes]]

RULES: dict[str, Rule] = {}

_FAR = 2**31 - 1  # Exporters write this or more for "to the end".


def rule(*operators: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(operators, function))
        return function

    return register


def broadcast(node: ir.Node, *shapes: Sequence[Dim]) -> list[Dim]:
    result = []
    for sizes in itertools.zip_longest(*map(reversed, shapes), fillvalue=1):
        result.append(size := functools.reduce(dims.broadcast, sizes))
        for own in sizes:
            misfit = (own - 1) * (own - size)
            require_equal(node, misfit, 0, "the shapes cannot be broadcast together")
    return result[::-1]


def slice_span(start: Dim, stop: Dim, step: int, size: Dim) -> tuple[Dim, Dim]:
    """The first position of a slice, and its length."""

    def position(bound: Dim, low: int, high: Dim) -> Dim:
        if dims.least(bound) >= _FAR or dims.greatest(bound) <= -_FAR:
            return high if dims.least(bound) > 0 else low
        is_negative = dims.minimum(dims.maximum(-bound, 0), 1)
        return dims.minimum(dims.maximum(bound + size * is_negative, low), high)

    if step < 0:
        first = position(start, 0, size - 1)
        return first, dims.maximum(first - position(stop, -1, size - 1) - step - 1, 0) // -step
    first, end = position(start, 0, size), position(stop, 0, size)
    # So that [1:] and [:-1] have lengths of one spelling.
    length = dims.maximum(end - (start if dims.least(start) >= 0 else first), 0)
    if end == size and dims.greatest(start) < 0:
        length = dims.minimum(-start, size)
    return first, (length + step - 1) // step


def slice_spans(node: ir.Node, shape: Shape) -> dict[int, Span | None] | None:
    """For each axis that a Slice cuts. None for what depends on data."""
    starts, stops = nodes.setting(node, 1, "starts"), nodes.setting(node, 2, "ends")
    count = len(starts) if starts else (nodes.pattern(nodes.operands(node)[-1]) or [0])[0]
    axes = nodes.fixed_setting(node, 3, "axes", range(count or 0))
    if not axes or not all(-len(shape) <= axis < len(shape) for axis in axes):
        return None
    axes, steps = [n % len(shape) for n in axes], nodes.fixed_setting(node, 4, "", [1] * len(axes))
    if not (starts and stops and steps and all(steps)):
        return dict.fromkeys(axes)
    if not len(starts) == len(stops) == len(steps) == len(set(axes)) == len(axes):
        return None
    return {
        axis: (*slice_span(start, stop, step, shape[axis]), step)
        for axis, start, stop, step in zip(axes, starts, stops, steps, strict=True)
    }


@rule(
    *("Add", "Sub", "Mul", "Div", "Mod", "Pow", "Max", "Min", "Mean", "Sum", "Where", "BitShift"),
    *("And", "Or", "Xor", "BitwiseAnd", "BitwiseOr", "BitwiseXor"),
    *("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "PRelu"),
)
def _element_wise(node: ir.Node, _: Shape) -> list[Sizes]:
    return [broadcast(node, *map(nodes.shape, nodes.operands(node)))]


@rule("Expand")
def _expand(node: ir.Node, shape: Shape) -> list[Sizes]:
    wanted = _new_sizes(node, 1)
    return [] if wanted is None else [broadcast(node, shape, wanted)]


@rule("ConstantOfShape")
def _filled(node: ir.Node, _: Shape) -> list[Sizes]:
    wanted = _new_sizes(node, 0)
    return [] if wanted is None else [wanted]


@rule("Tile")
def _tile(node: ir.Node, shape: Shape) -> list[Sizes]:
    counts = _new_sizes(node, 1)
    if counts is None or len(counts) != len(shape):
        return []
    return [[size * count for size, count in zip(shape, counts, strict=True)]]


def _new_sizes(node: ir.Node, position: int) -> list[Dim] | None:
    sizes = nodes.setting(node, position)
    for size in sizes or ():
        require_at_most(node, 0, size, "a size would be negative")
    return sizes


@rule("Range")
def _range(node: ir.Node, _: Shape) -> list[Sizes]:
    start, stop, step = nodes.setting(node, 0), nodes.setting(node, 1), nodes.fixed_setting(node, 2)
    if not (start and stop and step and step[0]):
        return []
    distance, size = (stop[0] - start[0]) * (1 if step[0] > 0 else -1), abs(step[0])
    return [[(dims.maximum(distance, 0) + size - 1) // size]]


@rule("MatMul", "MatMulInteger", "QLinearMatMul")
def _product(node: ir.Node, left: Shape) -> list[Sizes]:
    right = nodes.shape(nodes.operands(node)[3 if node.op_type == "QLinearMatMul" else 1])
    require_equal(node, left[-1], right[-2:][0], "the inner sizes differ")
    batch = broadcast(node, left[:-2], right[:-2])
    return [[*batch, *left[-2:-1], *(right[-1:] if len(right) > 1 else ())]]


def label_sizes(node: ir.Node, equation: Equation) -> dict[Label, Dim]:
    sizes: dict[Label, Dim] = {}
    for labels, value in zip(equation.operands, nodes.operands(node), strict=True):
        for label, size in zip(labels, nodes.shape(value), strict=True):
            (sizes[label],) = broadcast(node, [sizes.get(label, 1)], [size])
    return sizes


def equation_of(node: ir.Node) -> Equation | None:
    ranks = [len(nodes.shape(value)) for value in nodes.operands(node)]
    return read_equation(nodes.attribute(node, "equation"), ranks)


@rule("Einsum")
def _einsum(node: ir.Node, _: Shape) -> list[Sizes]:
    if (equation := equation_of(node)) is None:
        return []
    sizes = label_sizes(node, equation)
    return [[sizes[label] for label in equation.result]]


@rule("Reshape")
def _reshape(node: ir.Node, shape: Shape) -> list[Sizes]:
    sizes = nodes.setting(node, 1)
    if sizes is None or sizes.count(-1) > 1:
        return []
    if not nodes.attribute(node, "allowzero"):  # A 0 then keeps the size that the axis has.
        for axis, size in enumerate(sizes):
            kept = shape[axis] if axis < len(shape) else 1
            if size == 0 and axis < len(shape):
                sizes[axis] = kept
            elif size not in (-1, kept):
                require_at_most(node, dims.minimum(kept, 1), size, "the new shape has a 0")
    count = dims.product(shape)
    if -1 in sizes:
        sizes[sizes.index(-1)] = count // -dims.product(sizes)
    for size in sizes:
        require_at_most(node, 0, size, "the new shape has a negative size")
    require_equal(node, count, dims.product(sizes), "the new shape has another size")
    return [sizes]


@rule("Flatten")
def _flatten(node: ir.Node, shape: Shape) -> list[Sizes]:
    axis = nodes.attribute(node, "axis", 1)
    return [[dims.product(shape[:axis]), dims.product(shape[axis:])]]


@rule("Squeeze")
def _squeeze(node: ir.Node, shape: Shape) -> list[Sizes]:
    for axis in nodes.fixed_setting(node, 1, "axes") or ():
        require_equal(node, shape[axis], 1, "a size is not 1")
    return []


@rule("Concat")
def _concatenate(node: ir.Node, shape: Shape) -> list[Sizes]:
    result: list[Dim] = []
    for axis, sizes in enumerate(zip(*map(nodes.shape, nodes.operands(node)), strict=True)):
        if axis == nodes.attribute(node, "axis") % len(shape):
            result.append(sum(sizes))
            continue
        result.append(min(sizes, key=lambda size: (not dims.is_fixed(size), len(str(size)))))
        for size in sizes:
            require_equal(node, size, result[-1], "the parts differ in their other sizes")
    return [result]


@rule("Split")
def _split(node: ir.Node, shape: Shape) -> list[Sizes]:
    axis, count = nodes.attribute(node, "axis", 0) % len(shape), len(node.outputs)
    total, even = shape[axis], (shape[axis] + count - 1) // count
    last = total - even * (count - 1) if nodes.attribute(node, "num_outputs") else even
    sizes = nodes.setting(node, 1, "split", [*[even] * (count - 1), last])
    if sizes is None or len(sizes) != count:
        return [[*shape[:axis], None, *shape[axis + 1 :]]] * count
    problem = "the parts' sizes do not add up to that of the axis"
    for size in sizes:
        require_at_most(node, 0, size, problem)
    require_equal(node, sum(sizes), total, problem)
    return [[*shape[:axis], size, *shape[axis + 1 :]] for size in sizes]


@rule("Slice")
def _slice(node: ir.Node, shape: Shape) -> list[Sizes]:
    if (spans := slice_spans(node, shape)) is None:
        return []
    lengths = {axis: span[1] if span else None for axis, span in spans.items()}
    return [[lengths.get(axis, size) for axis, size in enumerate(shape)]]


@rule("Pad")
def _pad(node: ir.Node, shape: Shape) -> list[Sizes]:
    pads, axes = nodes.setting(node, 1, "pads"), nodes.fixed_setting(node, 3, "", range(len(shape)))
    if pads is None or axes is None or len(pads) != 2 * len(axes):
        return []
    result = list(shape)
    for axis, before, after in zip(axes, pads, pads[len(axes) :], strict=False):
        result[axis] += before + after
        require_at_most(node, 0, result[axis], "a size would be negative")
    return [result]


@rule("DepthToSpace", "SpaceToDepth")
def _move_blocks(node: ir.Node, shape: Shape) -> list[Sizes]:
    (batch, channels, height, width), side = shape, nodes.attribute(node, "blocksize")
    if node.op_type == "DepthToSpace":
        result = [batch, channels // side**2, height * side, width * side]
    else:
        result = [batch, channels * side**2, height // side, width // side]
    require_equal(node, dims.product(shape), dims.product(result), "the blocks do not fit")
    return [result]


@rule("Resize", "Upsample")
def _resize(node: ir.Node, shape: Shape) -> list[Sizes]:
    if nodes.attribute(node, "keep_aspect_ratio_policy", "stretch") != "stretch":
        return []
    axes, result = nodes.attribute(node, "axes", range(len(shape))), list[Dim | None](shape)
    scales, sizes = nodes.scales_of(node), _new_sizes(node, 3)
    if sizes and len(sizes) == len(axes):
        for axis, size in zip(axes, sizes, strict=True):
            result[axis] = size
    elif scales is not None and len(scales) == len(axes):
        inferred = nodes.pattern(node.outputs[0]) or [None] * len(shape)
        for axis, scale in zip(axes, scales, strict=True):
            top, bottom = float(scale).as_integer_ratio()
            # With a longer fraction, the product's rounding to float32 decides.
            result[axis] = shape[axis] * top // bottom if top < 2**8 else inferred[axis]
    else:
        return []
    return [result]
