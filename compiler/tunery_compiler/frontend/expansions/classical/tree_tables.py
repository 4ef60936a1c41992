"""Lays trees out for the routine that walks them.

That asks one question: whether a feature lies in an interval. NaN lies in none. Every mode of
branching, and either way for missing values, is spelled with it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tunery.arrays import Array
from tunery_compiler.kernels.routines import forest

MODES = ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ", "MEMBER", "LEAF")  # In their numbers' order.
LEQ, LT, GTE, GT, EQ, NEQ, MEMBER, LEAF = range(len(MODES))

_SMALL_SET = 30  # ONNX Runtime compares whole parts if a set has more members, or a larger one.


@dataclass
class Trees:
    """Each array has an entry for each node, but `roots`. A leaf's children mean nothing."""

    roots: Array
    modes: Array
    features: Array
    thresholds: Array
    if_true: Array
    if_false: Array
    missing_is_true: Array
    members: Mapping[int, Array]  # By node.

    @property
    def is_leaf(self) -> Array:
        return np.asarray(self.modes == LEAF)

    def has_cycle(self) -> bool:
        children, is_branch = np.stack([self.if_true, self.if_false], axis=1), ~self.is_leaf
        parents = np.bincount(children[is_branch].ravel(), minlength=len(is_branch))
        free = np.flatnonzero(parents == 0)
        while free.size:
            below, counts = np.unique(children[free[is_branch[free]]], return_counts=True)
            parents[below] -= counts
            free = below[parents[below] == 0]
        return bool(parents.any())


def node_table(trees: Trees) -> Array:
    """The leaves are numbered in the order of the nodes."""
    tests, real = _tests(trees), trees.thresholds.dtype
    is_leaf = np.append(trees.is_leaf, np.zeros(len(tests) - len(trees.modes), bool))
    first = len(trees.roots) + len(trees.roots) % 2  # So that no pair straddles a cache line.
    pairs = np.stack([tests["outside"], tests["inside"]], axis=1)[~is_leaf]
    placed = np.concatenate([np.resize(trees.roots, first), pairs.ravel()])
    table = np.empty((len(placed), forest.WORDS), f"int{8 * real.itemsize}")
    table[:, forest.FEATURE] = tests["feature"][placed]
    table[:, forest.LOW] = tests["low"][placed].view(table.dtype)
    table[:, forest.HIGH] = tests["high"][placed].view(table.dtype)
    table[:, forest.NEXT] = forest.WORDS * (first + 2 * (np.cumsum(~is_leaf) - 1)[placed])
    ends = np.flatnonzero(is_leaf[placed])
    table[ends, forest.FEATURE] = 0
    table[ends, forest.LOW] = np.array(np.nan, real).view(table.dtype)
    table[ends, forest.HIGH] = (np.cumsum(is_leaf) - 1)[placed[ends]]
    table[ends, forest.NEXT] = forest.WORDS * ends
    return table


def _tests(trees: Trees) -> Array:
    """One for each node, and then those that some need besides."""
    modes, bound, real = trees.modes, trees.thresholds, trees.thresholds.dtype
    fields = [("feature", int), ("low", real), ("high", real), ("inside", int), ("outside", int)]
    # Where NaN must count as true, the opposite is asked.
    is_opposite = (modes == NEQ) | (trees.missing_is_true & (modes <= GT) & np.isfinite(bound))
    asked = np.where(is_opposite, np.array([GT, GTE, LT, LEQ, EQ, EQ, EQ, EQ])[modes], modes)
    with np.errstate(over="ignore", under="ignore"):
        above, below = (
            np.where(bound == end, np.nan, np.nextafter(bound, real.type(end)))
            for end in (np.inf, -np.inf)
        )
    tests = np.zeros(len(modes), fields)
    tests["feature"] = trees.features
    tests["low"] = np.select([asked <= LT, asked == GT], [-np.inf, above], bound)
    tests["high"] = np.select([asked == LT, np.isin(asked, (GTE, GT))], [below, np.inf], bound)
    tests["inside"] = np.where(is_opposite, trees.if_false, trees.if_true)
    tests["outside"] = np.where(is_opposite, trees.if_true, trees.if_false)
    added: list[tuple[float, ...]] = []

    def add(*test: float) -> int:
        added.append(test)
        return len(tests) + len(added) - 1

    def search(node: int, spans: Sequence[tuple[float, float]]) -> tuple[float, ...]:
        """The first test of a bisection."""
        if (half := len(spans) // 2) == 0:
            return trees.features[node], *spans[0], trees.if_true[node], trees.if_false[node]
        parts = (add(*search(node, part)) for part in (spans[half:], spans[:half]))
        return trees.features[node], spans[half][0], np.inf, *parts

    for node, members in trees.members.items():
        tests[node] = search(node, _spans(members) or [(np.nan, np.nan)])
    # The others that take NaN for true first ask whether the feature is a number.
    for node in np.flatnonzero(trees.missing_is_true & ~is_opposite & ~trees.is_leaf).tolist():
        if_number = add(*tests[node].item())
        tests[node] = trees.features[node], -np.inf, np.inf, if_number, trees.if_true[node]
    return np.concatenate([tests, np.array(added, fields)])


def _spans(members: Array) -> list[tuple[float, float]]:
    """The intervals of the values that are in a set, rising."""
    if len(members) <= _SMALL_SET and np.all((members >= 0) & (members <= _SMALL_SET)):
        return [(member, member) for member in np.unique(members)]
    whole = np.unique(np.trunc(members))
    lows = np.where(whole > 0, whole, np.nextafter(whole - 1, whole))
    highs = np.where(whole < 0, whole, np.nextafter(whole + 1, whole))
    return list(zip(lows, highs, strict=True))
