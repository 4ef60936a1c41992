"""A classifier's choice. Labels that were strings have become their positions by now."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from tunery_compiler.frontend.expansions.registry import Spelling
from tunery_compiler.graph import nodes
from tunery_compiler.graph.rewrite import new_constant


def named(spelling: Spelling, positions: ir.Value, labels: Sequence[int]) -> ir.Value:
    """The labels at these positions."""
    if list(labels) == list(range(len(labels))):
        return positions
    return spelling.operator("Gather", new_constant(np.array(labels, np.int64)), positions)


def second_if(spelling: Spelling, holds: ir.Value) -> ir.Value:
    """The positions for a column of conditions."""
    flags = spelling.reshape(holds, nodes.shape(holds)[:1])
    return spelling.operator("Cast", flags, to=ir.DataType.INT64)


def best(spelling: Spelling, scores: ir.Value) -> ir.Value:
    """The position of the first of each row's highest."""
    return spelling.operator("ArgMax", scores, axis=1, keepdims=0)
