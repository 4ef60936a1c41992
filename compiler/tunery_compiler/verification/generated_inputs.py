"""Seeded inputs for a model that came without samples."""

import math
import re
from collections.abc import Iterator, Mapping

import numpy as np
import onnx_ir as ir

from tunery.arrays import Array
from tunery.documents import InputTensor, open_sizes_of
from tunery_compiler.graph import nodes
from tunery_compiler.kernels.routines.recurrence import GATES
from tunery_compiler.verification.editing import downstream
from tunery_compiler.verification.sizes import Sizes, size_at

_KEEP_VALUES = (
    *("Cast", "Concat", "Expand", "Flatten", "Reshape", "Slice", "Split", "Squeeze", "Tile"),
    *("Transpose", "Unsqueeze", "Clip", "Mod"),
)
_NEUTRAL = {"Add": 0, "Mul": 1}  # MXNet's models broadcast so.
_VOICE = "style|speaker|spk|voice|ref_s"  # Such a vector has a norm of about 1.
_MOST_SETTINGS = 4  # In one input.


def input_guesses(graph: ir.Graph, inputs: list[InputTensor]) -> Iterator[dict[str, Array]]:
    """From the most telling to the most harmless. The reference shows which a model accepts.

    They have the typical sizes of `inputs`, which need not be the graph's.
    """
    named = {size.name: size.typical for size in open_sizes_of(inputs)}
    ranges = {value.name: _meaningful_values(value, named) for value in graph.inputs}
    sizes = {value.name: _fitting_sizes(value, named) for value in graph.inputs}
    settings = {
        str(value.name): np.full(_shape(value, named), number, nodes.dtype(value))
        for value in graph.inputs
        if (number := 1 if _is_counted(value) else _awaited_setting(value)) is not None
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


def with_samples(
    guesses: Iterator[dict[str, Array]], inputs: list[InputTensor], samples: Mapping[str, Array]
) -> Iterator[dict[str, Array]]:
    """Guesses for other sizes than the samples have.

    An input of fixed sizes is often a setting, so at first it keeps its sample. Tiled samples come
    only after that, because their repeated values make ties.
    """
    first = next(guesses)
    kept = {spec.name: samples[spec.name] for spec in inputs if not spec.is_open}
    yield first | kept
    yield first | {
        spec.name: _tiled(samples[spec.name], spec.typical_shape)
        for spec in inputs
        if samples[spec.name].size
    }
    if kept:
        yield first
    yield from guesses


def _tiled(array: Array, shape: list[int]) -> Array:
    for axis, size in enumerate(shape):
        array = array.take(range(size), axis, mode="wrap")
    return array


def _shape(value: ir.Value, named: Sizes) -> list[int]:
    return [size_at(size, named) for size in nodes.shape(value)]


def _draw(
    spec: InputTensor, values: range | None, caution: int, random: np.random.Generator
) -> Array:
    dtype, shape = np.dtype(spec.dtype), spec.typical_shape
    if caution < 3 and (dtype.kind == "b" or "mask" in spec.name.lower()):
        mask = np.array(random.random(shape) < 0.8)
        mask[(..., slice(1)) if shape else ...] = True  # No row is masked whole.
        return mask
    if values and caution < 2:  # MXNet's token ids and lengths are floats.
        stop = values.stop if dtype.kind == "f" else min(values.stop, np.iinfo(dtype).max)
        return random.integers(values.start, stop, shape)
    if dtype.kind == "f" and caution == 0 and shape and re.search(_VOICE, spec.name.lower()):
        return random.standard_normal(shape) / math.sqrt(max(shape[-1], 1))
    if dtype.kind == "f":
        return random.standard_normal(shape) if caution == 0 else random.uniform(0.1, 0.9, shape)
    if caution == 0 and dtype.itemsize == 1:  # Pixels or quantised values.
        return random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, endpoint=True)
    if caution < 2:
        return random.integers(1, 10, shape)
    return np.full(shape, 1 if caution == 2 else 0)


def _is_counted(value: ir.Value) -> bool:
    """Whether it is a mask of which only the sum is read, as a length. It can have no gaps."""

    def is_summed(node: ir.Node) -> bool:
        users = list(node.successors()) if nodes.is_operator(node, "Cast") else []
        return nodes.is_operator(node, "ReduceSum") or (bool(users) and all(map(is_summed, users)))

    users = value.consumers()
    return "mask" in str(value.name).lower() and bool(users) and all(map(is_summed, users))


def _awaited_setting(value: ir.Value) -> float | None:
    """The number that selects a branch, as a sample rate may. No draw would hit it."""
    for node in value.consumers():
        found = nodes.with_number(node) if nodes.is_operator(node, "Equal") else None
        if found and any(nodes.is_operator(user, "If") for user in node.successors()):
            return found[1]
    return 1 if _scales_durations(value) else None


def _scales_durations(value: ir.Value) -> bool:
    """As a speed does, before they are rounded and counted out. A draw may be negative or tiny."""
    is_small = nodes.is_fixed(value) and math.prod(nodes.fixed_shape(value)) <= _MOST_SETTINGS
    if not is_small or value.dtype != ir.DataType.FLOAT or not isinstance(value.graph, ir.Graph):
        return False
    scaled = downstream(value.graph, [value], ())
    rounded = (each for each in scaled if nodes.producer(each, "Ceil", "Round"))
    return any(nodes.producer(each, "Range") for each in downstream(value.graph, rounded, ()))


def _fitting_sizes(value: ir.Value, named: Sizes) -> list[int] | None:
    """If it gives the sizes to which a tensor is split or reshaped."""
    for node, position in value.uses():
        data = nodes.operands(node)[0]
        if position != 1 or not nodes.has_elements(data) or len(nodes.shape(value)) != 1:
            continue
        shape, (count,) = _shape(data, named), _shape(value, named)
        if nodes.is_operator(node, "Split"):
            total = shape[nodes.attribute(node, "axis", 0)]
            return [(total + n) // count for n in range(count)]
        if nodes.is_operator(node, "Reshape"):
            return [math.prod(shape), *[1] * count][:count]
    return None


def _meaningful_values(value: ir.Value, named: Sizes) -> range | None:
    """Those that fit every table that it indexes, and every sequence whose length it gives."""
    found = []
    for node, position in value.uses():
        first = nodes.operands(node)[0]
        if nodes.is_operator(node, "Gather", "GatherElements") and position == 1:
            if nodes.has_shape(first):
                found.append(range(_shape(first, named)[nodes.attribute(node, "axis", 0)]))
        elif position and (steps := _steps_limited_by(node, position, named)):
            found.append(range(1, steps + 1))
        elif _keeps_values(node, position):
            found += filter(None, (_meaningful_values(each, named) for each in node.outputs))
    starts, stops = [each.start for each in found], [each.stop for each in found]
    return range(max(starts, default=0), min(stops, default=0)) or None


def _steps_limited_by(node: ir.Node, position: int, named: Sizes) -> int | None:
    first = nodes.operands(node)[0]
    if nodes.is_operator(node, *GATES) and position == 4 and nodes.has_shape(first):
        return _shape(first, named)[nodes.attribute(node, "layout", 0)]
    if not nodes.is_operator(node, "Less"):
        return None
    while source := nodes.producer(first, "Cast", "Reshape", "Unsqueeze"):
        first = nodes.operands(source)[0]
    if nodes.producer(first, "Range") and nodes.has_shape(first):
        return _shape(first, named)[0]
    times = nodes.constant(nodes.operands(node)[0])
    if times is not None and times.size > 1 and (times.ravel() == np.arange(times.size)).all():
        return times.size
    return None


def _keeps_values(node: ir.Node, position: int) -> bool:
    if nodes.is_operator(node, *_NEUTRAL):
        other = nodes.constant(node.inputs[1 - position])
        return other is not None and bool((other == _NEUTRAL[node.op_type]).all())
    return nodes.is_operator(node, *_KEEP_VALUES) and (position == 0 or node.op_type == "Concat")
