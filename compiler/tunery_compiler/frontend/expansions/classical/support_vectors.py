"""Support vector machines, and the distances that they and nearest neighbours measure."""

import itertools
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from tunery.arrays import Array
from tunery_compiler.frontend.expansions.classical.labels import best, named, second_if
from tunery_compiler.frontend.expansions.classical.scores import for_both_classes, transformed
from tunery_compiler.frontend.expansions.classical.values import (
    DOUBLE,
    FLOAT,
    affine,
    as_rows,
    matrix_of,
    with_features,
)
from tunery_compiler.frontend.expansions.registry import MICROSOFT, ML, Spelling, expands
from tunery_compiler.graph import nodes
from tunery_compiler.graph.rewrite import new_constant
from tunery_compiler.kernels.routines.coupling import Coupling
from tunery_compiler.kernels.routines.distances import Distances

_LEAST_CHANCE = 1e-7


def _squared_distances(spelling: Spelling, rows: ir.Value, others: ir.Value) -> ir.Value:
    assert rows.dtype is not None
    shape = nodes.shape(rows)[0], nodes.shape(others)[0]
    columns = spelling.transpose(others, [1, 0])
    return spelling.routine(Distances(), [rows, columns], [(shape, rows.dtype)])[0]


@expands(MICROSOFT, "CDist")
def distances(
    spelling: Spelling, rows: ir.Value, others: ir.Value, metric: str = "sqeuclidean"
) -> ir.Value:
    if metric not in ("euclidean", "sqeuclidean"):
        raise spelling.unsupported(f"the metric {metric!r}")
    is_float = rows.dtype == others.dtype and rows.dtype in (FLOAT, DOUBLE)
    spelling.require(is_float, "both must be float32, or both float64")
    depth, other = (spelling.shape(each, 2)[1] for each in (rows, others))
    spelling.require_equal(depth, other, "the points differ in their numbers of features")
    squares = _squared_distances(spelling, rows, others)
    return spelling.operator("Sqrt", squares) if metric == "euclidean" else squares


def _similarities(
    spelling: Spelling, rows: ir.Value, vectors: Array, kind: str, settings: Sequence[float]
) -> ir.Value:
    """Of each row to each support vector."""
    spelling.require(kind in ("LINEAR", "POLY", "RBF", "SIGMOID"), f"there is no kernel {kind!r}")
    spelling.require(len(settings) in (0, 3), "its kernel does not have three parameters")
    op, (gamma, offset, degree) = spelling.operator, settings or (0, 0, 0)
    if kind == "RBF":
        rows = with_features(spelling, rows, vectors.shape[1])
        squares = _squared_distances(spelling, rows, new_constant(vectors))
        return op("Exp", op("Mul", squares, spelling.number(-gamma, rows)))
    if kind == "LINEAR":
        return affine(spelling, rows, vectors, [0.0])
    scaled = affine(spelling, rows, vectors * np.float32(gamma), [offset])
    if kind == "SIGMOID":
        return op("Tanh", scaled)
    if degree in (2, 3):
        return op("Mul", scaled, scaled if degree == 2 else op("Mul", scaled, scaled))
    return op("Pow", scaled, spelling.number(degree, rows))


@expands(ML, "SVMRegressor", also=["post_transform"])
def regressor(
    spelling: Spelling,
    data: ir.Value,
    coefficients: Sequence[float],
    rho: Sequence[float],
    support_vectors: Sequence[float] = (),
    n_supports: int = 0,
    kernel_type: str = "LINEAR",
    kernel_params: Sequence[float] = (),
    one_class: int = 0,
    **_: str,
) -> ir.Value:
    """ONNX Runtime applies no transform here."""
    spelling.require(rho, "it has no rho")
    rows, weights = as_rows(spelling, data), matrix_of(spelling, coefficients, 1, "coefficients")
    if n_supports:
        spelling.require(weights.size == n_supports, "each vector needs one coefficient")
        vectors = matrix_of(spelling, support_vectors, n_supports, "values of support vectors")
        rows = _similarities(spelling, rows, vectors, kernel_type, kernel_params)
    score = affine(spelling, rows, weights, rho[:1])
    if not one_class:
        return score
    zero, inside, outside = (spelling.number(number, score) for number in (0, 1, -1))
    return spelling.operator("Where", spelling.operator("Greater", score, zero), inside, outside)


@expands(ML, "SVMClassifier")
def classifier(
    spelling: Spelling,
    data: ir.Value,
    classlabels_ints: Sequence[int],
    coefficients: Sequence[float],
    rho: Sequence[float],
    support_vectors: Sequence[float] = (),
    vectors_per_class: Sequence[int] = (),
    kernel_type: str = "LINEAR",
    kernel_params: Sequence[float] = (),
    prob_a: Sequence[float] = (),
    prob_b: Sequence[float] = (),
    post_transform: str = "NONE",
) -> tuple[ir.Value, ir.Value]:
    spelling.require(rho, "it has no rho")
    rows, labels = as_rows(spelling, data), classlabels_ints
    if not any(vectors_per_class):
        weights = matrix_of(spelling, coefficients, len(labels), "coefficients")
        scores = affine(spelling, rows, weights, rho[:1])
        is_binary = len(labels) == 2 and not prob_a
        position = _binary(spelling, scores, weights) if is_binary else best(spelling, scores)
        return named(spelling, position, labels), transformed(spelling, scores, post_transform)

    pairs = list(itertools.combinations(range(len(labels)), 2))
    is_counted = len(vectors_per_class) == len(labels) and min(vectors_per_class) >= 0
    spelling.require(is_counted, "each class needs its number of vectors")
    fits = len(rho) == len(pairs) and len(prob_a) == len(prob_b) and len(prob_a) in (0, len(pairs))
    spelling.require(fits, "rho, prob_a and prob_b need a value for each pair of classes")
    vectors = matrix_of(spelling, support_vectors, sum(vectors_per_class), "values of vectors")
    weights = matrix_of(spelling, coefficients, len(labels) - 1, "coefficients")
    spelling.require(weights.shape[1] == len(vectors), "the coefficients do not fit the vectors")
    similar = _similarities(spelling, rows, vectors, kernel_type, kernel_params)
    scores = affine(spelling, similar, _by_pair(weights, vectors_per_class, pairs), rho)
    label = named(spelling, _elected(spelling, scores, pairs), labels)
    if prob_a:
        scores = _probabilities(spelling, scores, prob_a, prob_b, len(labels))
    elif len(labels) == 2:
        return label, for_both_classes(spelling, scores, post_transform, post_transform != "NONE")
    return label, transformed(spelling, scores, post_transform)


def _binary(spelling: Spelling, scores: ir.Value, weights: Array) -> ir.Value:
    """Without support vectors, ONNX Runtime gives the second class if either score is high."""
    op = spelling.operator
    first, second = (spelling.slice(scores, 1, column, column + 1) for column in range(2))
    test, bound = ("GreaterOrEqual", 0.5) if weights.min() >= 0 else ("Greater", 0)
    is_high = op(test, op("Max", first, second), spelling.number(bound, scores))
    return second_if(spelling, op("Or", is_high, op("Greater", second, first)))


def _by_pair(weights: Array, counts: Sequence[int], pairs: Sequence[tuple[int, int]]) -> Array:
    """A row for each pair. `weights` have one for each other class than a vector's own."""
    result = np.zeros((len(pairs), weights.shape[1]), np.float32)
    starts = [0, *itertools.accumulate(counts)]
    for row, (first, second) in zip(result, pairs, strict=True):
        for own, other in ((first, second - 1), (second, first)):
            row[starts[own] : starts[own + 1]] = weights[other, starts[own] : starts[own + 1]]
    return result


def _elected(spelling: Spelling, scores: ir.Value, pairs: Sequence[tuple[int, int]]) -> ir.Value:
    """A pair votes for its first class if its score is positive, and else for its second."""
    op = spelling.operator
    firsts, seconds = np.eye(pairs[-1][1] + 1, dtype=np.float32)[np.transpose(pairs)]
    wins = op("Cast", op("Greater", scores, spelling.number(0, scores)), to=FLOAT)
    return best(spelling, affine(spelling, wins, (firsts - seconds).T, seconds.sum(axis=0)))


def _probabilities(
    spelling: Spelling,
    scores: ir.Value,
    slopes: Sequence[float],
    offsets: Sequence[float],
    classes: int,
) -> ir.Value:
    op = spelling.operator
    scaled = op("Mul", scores, spelling.number(np.negative(slopes), scores))
    chances = op("Sigmoid", op("Sub", scaled, spelling.number(offsets, scores)))
    bounds = (spelling.number(bound, scores) for bound in (_LEAST_CHANCE, 1 - _LEAST_CHANCE))
    result = (nodes.shape(scores)[0], classes), FLOAT
    return spelling.routine(Coupling(), [op("Clip", chances, *bounds)], [result])[0]
