"""Seeded inputs for a model that came without samples."""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from tunery.arrays import Array
from tunery.types import FixedTensor
from tunery_compiler.graph import nodes

_KEEP_VALUES = (
    *("Cast", "Concat", "Expand", "Flatten", "Reshape", "Slice", "Split", "Squeeze", "Tile"),
    *("Transpose", "Unsqueeze"),
)


def input_guesses(graph: ir.Graph, inputs: list[FixedTensor]) -> Iterator[dict[str, Array]]:
    """From the most telling to the most harmless. The reference shows which a model accepts."""
    bounds = {value.name: _index_bound(value) for value in graph.inputs}
    for caution in range(4):
        random = np.random.default_rng(0)
        yield {
            spec.name: np.asarray(_draw(spec, bounds[spec.name], caution, random), spec.dtype)
            for spec in inputs
        }


def _draw(spec: FixedTensor, bound: int | None, caution: int, random: np.random.Generator) -> Array:
    dtype, shape = np.dtype(spec.dtype), spec.shape
    if caution < 3 and (dtype.kind == "b" or "mask" in spec.name.lower()):
        mask = np.array(random.random(shape) < 0.8)
        mask[(..., slice(1)) if shape else ...] = True  # No row is masked whole.
        return mask
    if dtype.kind == "f":
        return random.standard_normal(shape) if caution == 0 else random.uniform(0.1, 0.9, shape)
    if bound is not None and caution < 2:
        return random.integers(0, min(bound, np.iinfo(dtype).max), shape)
    if caution == 0 and dtype.itemsize == 1:  # Pixels or quantised values.
        return random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, endpoint=True)
    if caution < 2:
        return random.integers(1, 10, shape)
    return np.full(shape, 1 if caution == 2 else 0)


def _index_bound(value: ir.Value) -> int | None:
    """The size of the smallest table that `value` indexes, as token ids do an embedding."""
    bounds = []
    for node, position in value.uses():
        if nodes.is_operator(node, "Gather", "GatherElements") and position == 1:
            table = nodes.operands(node)[0]
            if nodes.has_shape(table):
                bounds.append(nodes.shape(table)[nodes.attribute(node, "axis", 0)])
        elif nodes.is_operator(node, *_KEEP_VALUES) and (position == 0 or node.op_type == "Concat"):
            bounds += [bound for output in node.outputs if (bound := _index_bound(output))]
    return min(bounds, default=None)
