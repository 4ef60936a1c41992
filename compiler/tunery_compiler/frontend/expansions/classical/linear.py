"""Linear models."""

from collections.abc import Sequence

import onnx_ir as ir

from tunery_compiler.frontend.expansions.classical.labels import best, named, second_if
from tunery_compiler.frontend.expansions.classical.scores import for_both_classes, transformed
from tunery_compiler.frontend.expansions.classical.values import affine, as_rows, matrix_of
from tunery_compiler.frontend.expansions.registry import ML, Spelling, expands


@expands(ML, "LinearRegressor")
def regressor(
    spelling: Spelling,
    data: ir.Value,
    coefficients: Sequence[float],
    intercepts: Sequence[float] = (),
    targets: int = 1,
    post_transform: str = "NONE",
) -> ir.Value:
    """ONNX Runtime drops intercepts that are not one for each target."""
    weights = matrix_of(spelling, coefficients, targets, "coefficients")
    offsets = intercepts if len(intercepts) == targets else [0.0] * targets
    scores = affine(spelling, as_rows(spelling, data), weights, offsets)
    return transformed(spelling, scores, post_transform)


@expands(ML, "LinearClassifier", also=["multi_class"])
def classifier(
    spelling: Spelling,
    data: ir.Value,
    classlabels_ints: Sequence[int],
    coefficients: Sequence[float],
    intercepts: Sequence[float] = (),
    post_transform: str = "NONE",
    **_: int,
) -> tuple[ir.Value, ir.Value]:
    labels = classlabels_ints
    intercepts = intercepts or [0.0] * len(labels)
    weights = matrix_of(spelling, coefficients, len(intercepts), "coefficients")
    scores = affine(spelling, as_rows(spelling, data), weights, intercepts)
    if len(intercepts) > 1:
        spelling.require(len(labels) >= len(intercepts), "it has fewer labels than scores")
        label = named(spelling, best(spelling, scores), labels)
        return label, transformed(spelling, scores, post_transform)
    position = second_if(spelling, spelling.operator("Greater", scores, spelling.number(0, scores)))
    if len(labels) == 2:
        both = for_both_classes(spelling, scores, post_transform, is_probability=True)
        return named(spelling, position, labels), both
    return position, transformed(spelling, scores, post_transform)
