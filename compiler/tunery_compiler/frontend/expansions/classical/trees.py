"""Ensembles of trees: the regressor and the classifier, and the one operator of opset 5."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from tunery.arrays import Array
from tunery_compiler.frontend.expansions.classical.labels import best, named, second_if
from tunery_compiler.frontend.expansions.classical.scores import (
    TRANSFORMS,
    for_both_classes,
    transformed,
)
from tunery_compiler.frontend.expansions.classical.tree_attributes import (
    BY_ID,
    BY_POSITION,
    Leaves,
    by_id,
    by_position,
    reals,
    weight_attributes,
)
from tunery_compiler.frontend.expansions.classical.tree_tables import Trees, node_table
from tunery_compiler.frontend.expansions.classical.values import DOUBLE, FLOAT, as_rows, converted
from tunery_compiler.frontend.expansions.registry import ML, Spelling, expands
from tunery_compiler.graph import conditions, nodes
from tunery_compiler.graph.rewrite import new_constant
from tunery_compiler.kernels.routines.forest import Forest, Join

# In their numbers' order.
_AGGREGATES: Mapping[str, Join] = {"AVERAGE": "sum", "SUM": "sum", "MIN": "min", "MAX": "max"}


@dataclass
class _Ensemble:
    spelling: Spelling
    rows: ir.Value
    trees: Trees
    leaves: Leaves
    targets: int

    def __post_init__(self) -> None:
        spelling, ids = self.spelling, self.leaves.targets
        fits = self.targets > 0 and np.all((ids >= 0) & (ids < self.targets))
        spelling.require(fits, f"a weight is for none of its {self.targets} targets")
        needed = int(self.trees.features[~self.trees.is_leaf].max(initial=0)) + 1
        problem = f"a row must have {needed} features or more"
        conditions.require_at_most(spelling.node, needed, nodes.shape(self.rows)[1], problem)
        self._table = new_constant(node_table(self.trees))

    def aggregated(self, function: str) -> ir.Value:
        """A target that no leaf has a weight for gets 0."""
        self.spelling.require(function in _AGGREGATES, f"there is no aggregate {function!r}")
        op, scores = self.spelling.operator, self._joined(self.leaves, _AGGREGATES[function])
        if function == "AVERAGE":
            return op("Div", scores, self.spelling.number(len(self.trees.roots), scores))
        if function == "SUM":
            return scores
        return op("Where", op("IsNaN", scores), self.spelling.number(0, scores), scores)

    def is_scored(self) -> ir.Value:
        """Whether a row reaches a leaf with a weight for a target. Mostly that is a constant."""
        trees, leaves = self.trees, self.leaves
        owners = np.searchsorted(trees.roots, np.arange(len(trees.modes)), side="right") - 1
        sizes = np.bincount(owners[trees.is_leaf], minlength=len(trees.roots))
        distinct = np.unique(leaves.nodes * self.targets + leaves.targets)
        counts = np.zeros((len(trees.roots), self.targets), int)
        np.add.at(counts, (owners[distinct // self.targets], distinct % self.targets), 1)
        always, sometimes = (counts == sizes[:, None]).any(axis=0), counts.any(axis=0)
        if np.array_equal(always, sometimes):
            return new_constant(always[None])
        hits = self._joined(replace(leaves, weights=np.ones_like(leaves.weights)), "sum")
        return self.spelling.operator("Greater", hits, self.spelling.number(0, hits))

    def where_scored(self, scores: ir.Value, otherwise: float) -> ir.Value:
        known = nodes.constant(is_scored := self.is_scored())
        if known is not None and known.all():
            return scores
        filler = self.spelling.number(otherwise, scores)
        return self.spelling.operator("Where", is_scored, scores, filler)

    def _joined(self, leaves: Leaves, join: Join) -> ir.Value:
        """Each leaf keeps as many neighbouring targets as the widest needs."""
        is_leaf = self.trees.is_leaf
        numbers = (np.cumsum(is_leaf) - 1)[leaves.nodes]
        firsts = np.full(is_leaf.sum(), self.targets, np.int32)
        np.minimum.at(firsts, numbers, leaves.targets)
        width = int((leaves.targets - firsts[numbers]).max(initial=0)) + 1
        firsts = np.minimum(firsts, self.targets - width)
        weights = np.full(
            (len(firsts), width), 0 if join == "sum" else np.nan, leaves.weights.dtype
        )
        combine = {"sum": np.add, "min": np.fmin, "max": np.fmax}[join]
        combine.at(weights, (numbers, leaves.targets - firsts[numbers]), leaves.weights)
        inputs = [self.rows, self._table, new_constant(weights), new_constant(firsts)]
        assert self.rows.dtype is not None
        result = (nodes.shape(self.rows)[0], self.targets), self.rows.dtype
        return self.spelling.routine(Forest(len(self.trees.roots), join), inputs, [result])[0]


def _rows(spelling: Spelling, data: ir.Value) -> ir.Value:
    """Thresholds and weights are float64 if the data is, and else float32."""
    return as_rows(spelling, data, DOUBLE if data.dtype == DOUBLE else FLOAT)


def _plus(spelling: Spelling, scores: ir.Value, base: Array) -> ir.Value:
    fits = base.size in (0, nodes.shape(scores)[1])
    spelling.require(fits, "it does not have a base value for each target")
    return spelling.operator("Add", scores, new_constant(base)) if base.any() else scores


@expands(ML, "TreeEnsemble", also=BY_POSITION)
def ensemble(
    spelling: Spelling,
    data: ir.Value,
    n_targets: int,
    aggregate_function: int = 1,
    post_transform: int = 0,
    **attributes: Any,
) -> ir.Value:
    spelling.require(aggregate_function in range(len(_AGGREGATES)), "there is no such aggregate")
    spelling.require(post_transform in range(len(TRANSFORMS)), "there is no such transform")
    rows = _rows(spelling, data)
    model = _Ensemble(
        spelling, rows, *by_position(spelling, attributes, nodes.dtype(rows)), n_targets
    )
    scores = model.aggregated(list(_AGGREGATES)[aggregate_function])
    assert data.dtype is not None
    return converted(
        spelling, transformed(spelling, scores, TRANSFORMS[post_transform]), data.dtype
    )


@expands(ML, "TreeEnsembleRegressor", also=(*BY_ID, *weight_attributes("target")))
def regressor(
    spelling: Spelling,
    data: ir.Value,
    n_targets: int,
    aggregate_function: str = "SUM",
    post_transform: str = "NONE",
    **attributes: Any,
) -> ir.Value:
    rows = _rows(spelling, data)
    real = nodes.dtype(rows)
    model = _Ensemble(spelling, rows, *by_id(spelling, attributes, "target", real), n_targets)
    base = reals(attributes, "base_values", real)
    scores = _plus(spelling, model.aggregated(aggregate_function), base)
    if n_targets > 1 and base.any():  # ONNX Runtime adds none to a target without a weight.
        scores = model.where_scored(scores, otherwise=0)
    return transformed(spelling, converted(spelling, scores), post_transform)


@expands(ML, "TreeEnsembleClassifier", also=(*BY_ID, *weight_attributes("class")))
def classifier(
    spelling: Spelling,
    data: ir.Value,
    classlabels_int64s: Sequence[int],
    post_transform: str = "NONE",
    **attributes: Any,
) -> tuple[ir.Value, ir.Value]:
    rows = _rows(spelling, data)
    labels, real = classlabels_int64s, nodes.dtype(rows)
    trees, leaves = by_id(spelling, attributes, "class", real)
    base = reals(attributes, "base_values", real)
    if len(labels) < 2:
        raise spelling.unsupported("fewer than two classes")
    if len(labels) > 2:
        position, scores = _among_many(_Ensemble(spelling, rows, trees, leaves, len(labels)), base)
        return named(spelling, position, labels), transformed(spelling, scores, post_transform)

    # ONNX Runtime reads the weights of one class as probabilities, if none is negative.
    spelling.require(base.size <= 2, "it has more base values than classes")
    has_one_side = len(np.unique(leaves.targets)) == 1
    is_probability = has_one_side and leaves.weights.min() >= 0
    if base.size < 2 and not leaves.targets.any():
        score = _plus(spelling, _Ensemble(spelling, rows, trees, leaves, 1).aggregated("SUM"), base)
        scores = for_both_classes(spelling, score, post_transform, is_probability)
    else:
        score, scores = _of_two(_Ensemble(spelling, rows, trees, leaves, 2), base)
        scores = transformed(spelling, scores, post_transform)
    is_second = spelling.operator("Greater", score, spelling.number(is_probability / 2, score))
    # With weights for both classes, ONNX Runtime gives 0 or 1, whatever numbers the labels are.
    names = labels if has_one_side else range(2)
    return named(spelling, second_if(spelling, is_second), names), converted(spelling, scores)


def _among_many(model: _Ensemble, base: Array) -> tuple[ir.Value, ir.Value]:
    """The best class's position, and the scores. A class with no weight or base cannot win."""
    spelling = model.spelling
    scores = _plus(spelling, model.aggregated("SUM"), base)
    rivals = scores if base.size else model.where_scored(scores, otherwise=-np.inf)
    return best(spelling, rivals), converted(spelling, scores)


def _of_two(model: _Ensemble, base: Array) -> tuple[ir.Value, ir.Value]:
    """The score that decides, and those of both classes, as ONNX Runtime has them."""
    spelling, op = model.spelling, model.spelling.operator
    sums, is_scored = model.aggregated("SUM"), model.is_scored()
    has_second = spelling.slice(is_scored, 1, 1, 2)
    if base.size < 2 and nodes.number(has_second) != 1:
        raise spelling.unsupported("weights for the second of two classes in only some leaves")
    scores = _plus(spelling, sums, np.append(base, np.zeros(2 - base.size, base.dtype)))
    if base.size == 2:
        second = op("Add", spelling.slice(sums, 1, 0, 1), new_constant(base[1]))
        scores = op("Where", has_second, op("Mul", second, spelling.number([-1, 1], sums)), scores)
    scores = op("Where", is_scored, scores, spelling.number(0, sums))
    first, second = (spelling.slice(scores, 1, column, column + 1) for column in range(2))
    return op("Where", has_second, second, first), scores
