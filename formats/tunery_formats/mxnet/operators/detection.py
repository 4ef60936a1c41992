"""Anchors, box decoding and non-maximum suppression, as SSD and its kin use them.

MXNet's results have a fixed size: rows of -1 stand where a box was dropped.
"""

import math
from collections.abc import Sequence

import numpy as np

from tunery_formats.mxnet.builder import Tensor
from tunery_formats.mxnet.operators.call import Call, expect_rank, expect_shape
from tunery_formats.mxnet.operators.ordering import best
from tunery_formats.mxnet.operators.registry import numbered, operator
from tunery_formats.mxnet.sizes import Size, check_table_size, fixed, minimum
from tunery_formats.suppression import SUPPRESS


@operator("_contrib_MultiBoxPrior", "MultiBoxPrior")
def anchors(call: Call, features: Tensor) -> Tensor:
    expect_rank(features, 4)
    height, width = features.shape[2:]
    sizes, ratios = call.numbers("sizes", [1]), call.numbers("ratios", [1])
    kinds = [*((size, ratios[0]) for size in sizes), *((sizes[0], ratio) for ratio in ratios[1:])]
    check_table_size([height, width, len(kinds), 4])
    rows, columns = (call.graph.size(size).cast("float64") for size in (height, width))
    widths = rows / columns * np.array([[s * math.sqrt(r) / 2] for s, r in kinds])
    halves = widths.concat(1, widths.beside(np.array([[s / math.sqrt(r) / 2] for s, r in kinds])))
    steps, offsets = call.numbers("steps", [-1, -1]), call.numbers("offsets", [0.5, 0.5])

    def middles(axis: int, count: Tensor) -> Tensor:
        pixels = call.graph.positions(features.shape[2 + axis], "float64") + offsets[axis]
        shares = pixels * steps[axis] if min(steps) > 0 else pixels / count
        return shares.along(axis, 4).expand(height, width, 1, 1)

    centres = middles(1, columns).concat(3, middles(0, rows))
    boxes = (centres - halves).concat(3, centres + halves).reshape(1, -1, 4).cast(features.dtype)
    return boxes.apply("Clip", 0, 1) if call.flag("clip") else boxes


def _halves(boxes: Tensor) -> tuple[Tensor, Tensor]:
    return boxes.slice(-1, 0, 2), boxes.slice(-1, 2, 4)


def _as_centres(boxes: Tensor) -> Tensor:
    low, high = _halves(boxes)
    return ((low + high) / 2).concat(-1, high - low)


def _as_corners(boxes: Tensor) -> Tensor:
    centre, size = _halves(boxes)
    return (centre - size / 2).concat(-1, centre + size / 2)


def _decoded(offsets: Tensor, priors: Tensor, scales: Sequence[float], cap: float = -1) -> Tensor:
    """`priors` have centres and sizes. The result has corners."""
    expect_shape(priors, "anchors", 1, *offsets.shape[1:2], 4)
    shift, growth = _halves(offsets * np.array(scales, offsets.dtype))
    centre, size = _halves(priors)
    growth = growth.apply("Min", cap) if cap > 0 else growth
    return _as_corners((shift * size + centre).concat(-1, growth.apply("Exp") * size))


@operator("_contrib_box_decode")
def box_decode(call: Call, offsets: Tensor, priors: Tensor) -> Tensor:
    expect_rank(offsets, 3)
    if call.choice("format", "center", "corner", default="center") == "corner":
        priors = _as_centres(priors)
    scales = [call.number(f"std{n}", 1.0) for n in range(4)]
    return _decoded(offsets, priors, scales, call.number("clip", -1.0))


def _width(rows: Tensor) -> int:
    return fixed(rows.shape[2], "number of columns")


def _column(rows: Tensor, index: int) -> Tensor:
    if not 0 <= index < _width(rows):
        raise ValueError(f"the rows have no column {index}")
    return rows.slice(2, index, index + 1).squeeze(2)


def _reordered(rows: Tensor, order: Tensor) -> Tensor:
    return rows.apply(
        "GatherElements", order.unsqueeze(2).expand(*order.shape, rows.shape[2]), axis=1
    )


def _best_first(
    rows: Tensor, scores: Tensor, is_valid: Tensor, count: Size
) -> tuple[Tensor, Tensor]:
    """The `count` best rows, and which of those are valid."""
    ranked, order = best(is_valid.where(scores, -math.inf), count, axis=1)
    return _reordered(rows, order), ranked > -math.inf


def _packed(rows: Tensor, is_kept: Tensor) -> Tensor:
    """The kept rows in their order, and then rows of -1."""
    flags, order = best(is_kept.cast("float32"), rows.shape[1], axis=1)
    return (flags > 0).unsqueeze(2).where(_reordered(rows, order), -1)


def _survivors(boxes: Tensor, classes: Tensor | None, is_valid: Tensor, overlap: float) -> Tensor:
    graph = boxes.graph
    classes = classes.cast("int32") if classes else graph.full(is_valid.shape, 0, "int32")
    limit = graph.constant(np.array([overlap], np.float32))
    flags = is_valid.cast("int32")
    return graph.call(SUPPRESS, [boxes.cast("float32"), classes, flags, limit], like=flags) > 0


@operator("_contrib_box_nms", "_contrib_box_non_maximum_suppression", name_output=numbered)
def box_nms(call: Call, data: Tensor) -> Tensor:
    rows = data.reshape(-1, *data.shape[-2:])
    expect_rank(rows, 3)
    total, limit = rows.shape[1], call.integer("topk", -1)
    if limit == 0:
        return data
    start, id_index = call.integer("coord_start", 2), call.integer("id_index", -1)
    if not 0 <= start <= _width(rows) - 4:
        raise ValueError(f"the rows have no box at column {start}")
    given, wanted = (
        call.choice(name, "corner", "center", default="corner")
        for name in ("in_format", "out_format")
    )
    scores = _column(rows, call.integer("score_index", 1))
    is_valid = scores > call.number("valid_thresh", 0.0)
    if id_index >= 0:
        is_valid &= ~_column(rows, id_index).apply("Equal", call.integer("background_id", -1))
    count = total if limit < 0 else minimum(limit, total)
    rows, is_valid = _best_first(rows, scores, is_valid, count)

    boxes = rows.slice(2, start, start + 4)
    by_class = id_index >= 0 and not call.flag("force_suppress")
    is_kept = _survivors(
        boxes if given == "corner" else _as_corners(boxes),
        _column(rows, id_index) if by_class else None,
        is_valid,
        call.number("overlap_thresh", 0.5),
    )
    if given != wanted:
        converted = _as_corners(boxes) if wanted == "corner" else _as_centres(boxes)
        # MXNet takes a box that starts below 0 for a dropped one, and leaves it as it is.
        parts = [(boxes.slice(2, 0, 1) < 0).where(boxes, converted)]
        parts[:0] = [rows.slice(2, 0, start)] if start else []
        parts += [rows.slice(2, start + 4, None)] if start + 4 < _width(rows) else []
        rows = parts[0].concat(2, *parts[1:])
    missing = call.graph.sizes([0, 0, 0, 0, total - count, 0])
    return _packed(rows, is_kept).apply("Pad", missing, -1).reshape(*data.shape)


@operator("_contrib_MultiBoxDetection", "MultiBoxDetection")
def detections(call: Call, chances: Tensor, offsets: Tensor, priors: Tensor) -> Tensor:
    """Rows of class, score and box. Class 0 of `chances` is the background."""
    expect_rank(chances, 3)
    batch, _, total = chances.shape
    scales = call.numbers("variances", [0.1, 0.1, 0.2, 0.2])
    boxes = _decoded(offsets.reshape(batch, total, 4), _as_centres(priors), scales)
    boxes = boxes.apply("Clip", 0, 1) if call.flag("clip", True) else boxes
    objects = chances.slice(1, 1, None)
    scores = objects.reduce("ReduceMax", [1], keep=False)
    classes = objects.apply("ArgMax", axis=1, keepdims=0).cast(scores.dtype)
    rows = classes.unsqueeze(2).concat(2, scores.unsqueeze(2), boxes)
    is_valid = ~(scores < call.number("threshold", 0.01))
    unsorted = _packed(rows, is_valid)
    overlap, limit = call.number("nms_threshold", 0.5), call.integer("nms_topk", -1)
    if not 0 < overlap <= 1:
        return unsorted

    count = minimum(limit, total) if limit > 0 else total
    rows, is_valid = _best_first(rows, scores, is_valid, count)
    rows = is_valid.unsqueeze(2).where(rows, -1)
    is_kept = _survivors(
        rows.slice(2, 2, None),
        None if call.flag("force_suppress") else _column(rows, 0),
        is_valid,
        float(np.nextafter(np.float32(overlap), np.float32(0))),  # Here an equal overlap counts.
    )
    # A dropped box keeps its place and loses only its class. Past `nms_topk`, so does what was
    # there before the sorting.
    classes, rest = is_kept.where(_column(rows, 0), -1), rows.slice(2, 1, None)
    if count != total:
        classes = classes.apply("Pad", call.graph.sizes([0, 0, 0, total - count]), -1)
        rest = rest.concat(1, unsorted.slice(1, count, None).slice(2, 1, None))
    return classes.unsqueeze(2).concat(2, rest)
