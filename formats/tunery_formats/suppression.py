"""Non-maximum suppression as an ONNX function whose result has a fixed shape.

ONNX's own operator needs a row of scores for every class, and MXNet's models do not say how many
classes there are. The compiler has a kernel for this function. ONNX Runtime runs its body.
"""

import onnx.parser

# boxes: float[batch, count, 4] as corners, the best first. classes: int32[batch, count].
# valid: int32[batch, count], 0 or 1. overlap: float[1].
# kept: the valid boxes that overlap no better kept box of their class by more than `overlap`.
SUPPRESS = onnx.parser.parse_function("""
<domain: "tunery.formats", opset_import: ["" : 17]>
Suppress (boxes, classes, valid, overlap) => (kept) {
    zero = Constant <value = float {0}> ()
    one = Constant <value = int64[1] {1}> ()
    first = Constant <value = int64 {0}> ()
    step = Constant <value = int64 {1}> ()
    sizes = Shape (valid)
    count = Gather (sizes, step)
    ranks = Range (first, count, step)
    low, high = Split <axis = 2> (boxes)
    sides = Sub (high, low)
    areas = ReduceProd <axes = [2], keepdims = 0> (sides)
    is_valid = Cast <to = 9> (valid)
    is_left = Loop (count, "", is_valid) <body = turn (int64 rank, bool going, bool[b, n] before)
            => (bool going_on, bool[b, n] after) {
        at = Reshape (rank, one)
        its_low = Gather <axis = 1> (low, at)
        its_high = Gather <axis = 1> (high, at)
        its_area = Gather <axis = 1> (areas, at)
        its_class = Gather <axis = 1> (classes, at)
        is_kept = Gather <axis = 1> (before, at)
        inner_low = Max (low, its_low)
        inner_high = Min (high, its_high)
        inner_sides = Sub (inner_high, inner_low)
        shared_sides = Max (inner_sides, zero)
        shared = ReduceProd <axes = [2], keepdims = 0> (shared_sides)
        both = Add (its_area, areas)
        either = Sub (both, shared)
        share = Div (shared, either)
        overlaps = Greater (share, overlap)
        is_alike = Equal (classes, its_class)
        is_worse = Greater (ranks, rank)
        is_rival = And (is_alike, is_worse)
        is_covered = And (is_rival, overlaps)
        is_dropped = And (is_covered, is_kept)
        stays = Not (is_dropped)
        after = And (before, stays)
        going_on = Identity (going)
    }>
    kept = Cast <to = 6> (is_left)
}
""")
