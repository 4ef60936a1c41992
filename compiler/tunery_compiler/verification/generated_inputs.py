"""Seeded inputs for a model that came without samples."""

import math
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from tunery.arrays import Array
from tunery.documents import FixedTensor
from tunery_compiler.graph import nodes
from tunery_compiler.kernels.routines.recurrence import GATES

_KEEP_VALUES = (
    *("Cast", "Concat", "Expand", "Flatten", "Reshape", "Slice", "Split", "Squeeze", "Tile"),
    *("Transpose", "Unsqueeze", "Clip", "Mod"),
)
_NEUTRAL = {"Add": 0, "Mul": 1}  # MXNet's models broadcast so.


def input_guesses(graph: ir.Graph, inputs: list[FixedTensor]) -> Iterator[dict[str, Array]]:
    """From the most telling to the most harmless. The reference shows which a model accepts."""
    ranges = {value.name: _meaningful_values(value) for value in graph.inputs}
    sizes = {value.name: _fitting_sizes(value) for value in graph.inputs}
    settings = {
        str(value.name): np.full(nodes.shape(value), number, nodes.dtype(value))
        for value in graph.inputs
        if (number := _awaited_setting(value)) is not None
    }
    for caution in range(4):
        random = np.random.default_rng(0)
        guess = {
            spec.name: np.asarray(
                sizes[spec.name] or _draw(spec, ranges[spec.name], caution, random), spec.dtype
            )
            for spec in inputs
        }
        if settings:
            yield guess | settings
        yield guess


def _draw(
    spec: FixedTensor, values: range | None, caution: int, random: np.random.Generator
) -> Array:
    dtype, shape = np.dtype(spec.dtype), spec.shape
    if caution < 3 and (dtype.kind == "b" or "mask" in spec.name.lower()):
        mask = np.array(random.random(shape) < 0.8)
        mask[(..., slice(1)) if shape else ...] = True  # No row is masked whole.
        return mask
    if values and caution < 2:  # MXNet's token ids and lengths are floats.
        stop = values.stop if dtype.kind == "f" else min(values.stop, np.iinfo(dtype).max)
        return random.integers(values.start, stop, shape)
    if dtype.kind == "f":
        return random.standard_normal(shape) if caution == 0 else random.uniform(0.1, 0.9, shape)
    if caution == 0 and dtype.itemsize == 1:  # Pixels or quantised values.
        return random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, endpoint=True)
    if caution < 2:
        return random.integers(1, 10, shape)
    return np.full(shape, 1 if caution == 2 else 0)


def _awaited_setting(value: ir.Value) -> float | None:
    """The number that selects a branch, as a sample rate may. No draw would hit it."""
    for node in value.consumers():
        found = nodes.with_number(node) if nodes.is_operator(node, "Equal") else None
        if found and any(nodes.is_operator(user, "If") for user in node.successors()):
            return found[1]
    return None


def _fitting_sizes(value: ir.Value) -> list[int] | None:
    """If it gives the sizes to which a tensor is split or reshaped."""
    for node, position in value.uses():
        data = nodes.operands(node)[0]
        if position != 1 or not nodes.has_elements(data) or len(nodes.shape(value)) != 1:
            continue
        shape, (count,) = nodes.shape(data), nodes.shape(value)
        if nodes.is_operator(node, "Split"):
            total = shape[nodes.attribute(node, "axis", 0)]
            return [(total + n) // count for n in range(count)]
        if nodes.is_operator(node, "Reshape"):
            return [math.prod(shape), *[1] * count][:count]
    return None


def _meaningful_values(value: ir.Value) -> range | None:
    """Those that fit every table that it indexes, and every sequence whose length it gives."""
    found = []
    for node, position in value.uses():
        first = nodes.operands(node)[0]
        if nodes.is_operator(node, "Gather", "GatherElements") and position == 1:
            if nodes.has_shape(first):
                found.append(range(nodes.shape(first)[nodes.attribute(node, "axis", 0)]))
        elif position and (steps := _steps_limited_by(node, position)):
            found.append(range(1, steps + 1))
        elif _keeps_values(node, position):
            found += filter(None, map(_meaningful_values, node.outputs))
    starts, stops = [each.start for each in found], [each.stop for each in found]
    return range(max(starts, default=0), min(stops, default=0)) or None


def _steps_limited_by(node: ir.Node, position: int) -> int | None:
    first = nodes.operands(node)[0]
    if nodes.is_operator(node, *GATES) and position == 4 and nodes.has_shape(first):
        return nodes.shape(first)[nodes.attribute(node, "layout", 0)]
    times = nodes.constant(first) if nodes.is_operator(node, "Less") else None
    if times is not None and times.size > 1 and (times.ravel() == np.arange(times.size)).all():
        return times.size
    return None


def _keeps_values(node: ir.Node, position: int) -> bool:
    if nodes.is_operator(node, *_NEUTRAL):
        other = nodes.constant(node.inputs[1 - position])
        return other is not None and bool((other == _NEUTRAL[node.op_type]).all())
    return nodes.is_operator(node, *_KEEP_VALUES) and (position == 0 or node.op_type == "Concat")
