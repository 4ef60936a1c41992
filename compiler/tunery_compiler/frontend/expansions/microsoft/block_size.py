"""Finds the blocks of channels in a file that was saved with ONNX Runtime's NCHWc layout.

They have 16 channels if the CPU that saved it had AVX-512, and else 8. The file does not say which.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import onnx_ir as ir

from tunery.arrays import Array
from tunery_compiler.graph import nodes

NCHWC = "com.microsoft.nchwc"
_SMALL, _LARGE = 8, 16
# Weights that show nothing reach this lead by chance less than once in a billion files.
_LEAST_LEAD_IN_DEVIATIONS = 6.5
_LEAST_MAJORITY = 0.8


def block_size(members: Sequence[ir.Node]) -> int | None:
    """Of these NCHWc nodes. None unless they show it."""
    shown = {size for node in members for size in _shown_by_shapes(node)}
    values = dict.fromkeys(node.inputs[1] for node in members if _has_filters(node))
    filters = [np.asarray(nodes.constant(value)) for value in values]
    if shown := shown or {size for each in filters for size in _shown_by_padding(each)}:
        return shown.pop() if len(shown) == 1 else None
    if not filters:  # Pooling treats all channels alike.
        return 1
    votes = np.concatenate(list(map(_votes, filters)))
    lead, count = abs(votes.sum()), np.count_nonzero(votes)
    if lead <= max(_LEAST_LEAD_IN_DEVIATIONS * count**0.5, (2 * _LEAST_MAJORITY - 1) * count):
        return None
    return _LARGE if votes.sum() > 0 else _SMALL


def _has_filters(node: ir.Node) -> bool:
    filters = nodes.constant(node.inputs[1]) if node.op_type == "Conv" and node.inputs[1:] else None
    return filters is not None and filters.ndim == 4 and filters.size > 0


def _shown_by_shapes(node: ir.Node) -> Iterator[int]:
    """Channels are padded to whole blocks, and only a first layer reads less than a block."""
    for reader in node.successors():
        sizes = nodes.fixed_setting(reader, 1) if nodes.is_operator(reader, "Reshape") else None
        if sizes and len(sizes) == 5 and sizes[-1] in (_SMALL, _LARGE):
            yield sizes[-1]
    if not _has_filters(node):
        return
    columns, depth = nodes.fixed_shape(nodes.operands(node)[1])[:2]
    source = nodes.operands(node)[0].producer()
    groups = nodes.attribute(node, "group", 1)
    is_grouped = groups > 1 and depth > 1
    padded = [columns // groups, depth] if is_grouped else [columns, depth * (depth > _LARGE)]
    if any(size % _LARGE for size in padded):
        yield _SMALL
    if groups == 1 and (_SMALL < depth < _LARGE or (depth == _SMALL and source is None)):
        yield _LARGE
    given = _channels_of(source) if source and source.op_type == "ReorderInput" else None
    if given and depth * groups - given >= _SMALL:
        yield _LARGE
    for reader in node.successors():
        if columns - nodes.attribute(reader, "channels", columns) >= _SMALL:
            yield _LARGE


def _channels_of(reorder: ir.Node) -> int | None:
    """If they are known this early."""
    sizes = nodes.pattern(nodes.operands(reorder)[0])
    return sizes[-1 if nodes.attribute(reorder, "channels_last") else 1] if sizes else None


def _shown_by_padding(filters: Array) -> list[int]:
    """The size at which the last filters are all zeros, and no other weight is."""

    def is_padded(block: int) -> bool:
        is_zero = filters.reshape(-1, filters[0].size, block).swapaxes(1, 2) == 0
        by_filter = is_zero.reshape(len(filters), -1)
        first = len(filters) - by_filter.all(1).sum()
        return bool(first < len(filters) and not by_filter[:first].any())

    found = [block for block in (_SMALL, _LARGE) if is_padded(block)]
    return found if len(found) == 1 and filters[0].size >= _SMALL else []


def _votes(filters: Array) -> Array:
    """1 for large blocks and -1 for small ones, from each pair among every 16 filters.

    Trained filters differ in magnitude, and neighbours in memory belong to neighbouring filters. In
    large blocks, the same filters recur in the second half of the 16's memory. In small blocks,
    other filters are there, but each recurs after 8 numbers.
    """
    runs = filters[0].size // 2
    if not runs:
        return np.zeros(0)
    blocks = np.abs(filters.reshape(-1, filters[0].size, 2, _SMALL // 2, 2))
    halves = np.stack([blocks[:, :runs].sum(1), blocks[:, -runs:].sum(1)], axis=1)
    with np.errstate(all="ignore"):
        ratios = np.log(halves[..., 0] / halves[..., 1])  # By block, half, side and pair.
        between_sides = np.abs(ratios[:, :, 0] - ratios[:, :, 1]).sum(1)
        between_halves = np.abs(ratios[:, 0] - ratios[:, 1]).sum(1)
        return np.nan_to_num(np.sign(between_sides - between_halves)).ravel()
