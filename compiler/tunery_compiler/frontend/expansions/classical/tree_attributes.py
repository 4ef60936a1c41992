"""Reads trees from the lists in which ONNX has them, and checks that every walk ends in a leaf."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tunery.arrays import Array
from tunery_compiler.frontend.expansions.classical.tree_tables import LEAF, MEMBER, MODES, Trees
from tunery_compiler.frontend.expansions.classical.values import array_of
from tunery_compiler.frontend.expansions.registry import Spelling

_MISSING = "nodes_missing_value_tracks_true"
_LINKS = ("nodes_featureids", "nodes_truenodeids", "nodes_falsenodeids")
_SHARED = (*_LINKS, _MISSING, "nodes_modes", "nodes_hitrates")
BY_ID = (
    *(*_SHARED, "nodes_treeids", "nodes_nodeids", "nodes_values", "base_values"),
    *("nodes_values_as_tensor", "nodes_hitrates_as_tensor", "base_values_as_tensor"),
)
BY_POSITION = (
    *(*_SHARED, "nodes_trueleafs", "nodes_falseleafs", "nodes_splits", "tree_roots"),
    *("leaf_targetids", "leaf_weights", "membership_values"),
)
_MODE_NAMES = {f"BRANCH_{name}": mode for mode, name in enumerate(MODES[:MEMBER])} | {"LEAF": LEAF}

Attributes = Mapping[str, Any]


@dataclass
class Leaves:
    """Each array has an entry for each weight."""

    nodes: Array
    targets: Array
    weights: Array


def weight_attributes(role: str) -> list[str]:
    return [
        f"{role}_{part}" for part in ("treeids", "nodeids", "ids", "weights", "weights_as_tensor")
    ]


def reals(attributes: Attributes, name: str, dtype: str) -> Array:
    return array_of(attributes.get(f"{name}_as_tensor", attributes.get(name, ())), dtype)


def _integers(spelling: Spelling, attributes: Attributes, count: int, *names: str) -> list[Array]:
    lists = [array_of(attributes.get(name, ()), "int64") for name in names]
    for name, values in zip(names, lists, strict=True):
        spelling.require(len(values) == count, f"{name} has {len(values)} values, not {count}")
    return lists


def _missing_is_true(attributes: Attributes, count: int) -> Array:
    given = array_of(attributes.get(_MISSING, ()), "bool")[:count]
    return np.pad(given, (0, count - len(given)))


def _checked(spelling: Spelling, trees: Trees) -> Trees:
    spelling.require(trees.roots.size, "it has no trees")
    spelling.require(np.all(trees.features[~trees.is_leaf] >= 0), "a feature is negative")
    spelling.require(not trees.has_cycle(), "a tree has a cycle")
    return trees


def by_id(
    spelling: Spelling, attributes: Attributes, role: str, dtype: str
) -> tuple[Trees, Leaves]:
    """Up to opset 3, a node is named by its tree's id and its own. A tree's first is its root."""
    thresholds, weights = (reals(attributes, n, dtype) for n in ("nodes_values", f"{role}_weights"))
    count = len(thresholds)
    owners, ids, features, if_true, if_false = _integers(
        spelling, attributes, count, "nodes_treeids", "nodes_nodeids", *_LINKS
    )
    modes = np.array([_MODE_NAMES.get(name, -1) for name in attributes.get("nodes_modes", ())], int)
    spelling.require(0 < count == len(modes) and modes.min() >= 0, "a node has no valid mode")
    names = (owners << 32) + ids
    rising, places = np.unique(names, return_index=True)
    spelling.require(len(rising) == count, "two nodes have the same ids")

    def find(trees: Array, nodes: Array) -> Array:
        wanted = (trees << 32) + nodes
        found = places[np.searchsorted(rising, wanted).clip(max=count - 1)]
        spelling.require(np.array_equal(names[found], wanted), "it names a node that is missing")
        return np.asarray(found)

    if_true, if_false = (find(owners, np.where(modes == LEAF, ids, n)) for n in (if_true, if_false))
    roots = np.flatnonzero(np.diff(owners, prepend=owners[0] - 1))
    missing = _missing_is_true(attributes, count)
    trees = Trees(roots, modes, features, thresholds, if_true, if_false, missing, {})
    *leaf, targets = _integers(spelling, attributes, len(weights), *weight_attributes(role)[:3])
    ends = find(*leaf)
    counts = trees.is_leaf[ends]  # Old exporters gave branches weights too.
    return _checked(spelling, trees), Leaves(ends[counts], targets[counts], weights[counts])


def by_position(spelling: Spelling, attributes: Attributes, dtype: str) -> tuple[Trees, Leaves]:
    """Opset 5 lists branches and leaves apart. Here the leaves follow the branches."""
    thresholds, weights = (reals(attributes, n, dtype) for n in ("nodes_splits", "leaf_weights"))
    count, leaves = len(thresholds), len(weights)
    modes, features, *children = _integers(spelling, attributes, count, "nodes_modes", *_LINKS)
    are_leaves = _integers(spelling, attributes, count, "nodes_trueleafs", "nodes_falseleafs")
    (targets,) = _integers(spelling, attributes, leaves, "leaf_targetids")
    spelling.require(np.all((modes >= 0) & (modes < LEAF)), "a node has no valid mode")

    def find(positions: Array, is_leaf: Array | bool) -> Array:
        exists = (positions >= 0) & (positions < np.where(is_leaf, leaves, count))
        spelling.require(exists.all(), "it names a node that is missing")
        return np.where(is_leaf, positions + count, positions)

    def padded(values: Array, filler: int = 0) -> Array:
        return np.pad(values, (0, leaves), constant_values=filler)

    listed, askers = reals(attributes, "membership_values", dtype), np.flatnonzero(modes == MEMBER)
    sets = [each[~np.isnan(each)] for each in np.split(listed, np.flatnonzero(np.isnan(listed)))]
    spelling.require(len(sets) >= len(askers), "it has fewer sets than nodes that need one")
    if_true, if_false = map(padded, map(find, children, are_leaves))
    trees = Trees(
        find(array_of(attributes.get("tree_roots", ()), "int64"), False),
        padded(modes, LEAF),
        padded(features),
        padded(thresholds),
        if_true,
        if_false,
        padded(_missing_is_true(attributes, count)),
        dict(zip(askers.tolist(), sets, strict=False)),
    )
    return _checked(spelling, trees), Leaves(count + np.arange(leaves), targets, weights)
