"""Finds the outputs that a model's own rounding leaves uncertain."""

import contextlib
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper

from tunery.arrays import Array
from tunery_compiler.graph import nodes
from tunery_compiler.graph.loading import load_graph
from tunery_compiler.source import Source
from tunery_compiler.verification.comparison import Rounding
from tunery_compiler.verification.reference import Case, open_session

_NOISE = 1e-5  # Relative: about the error of a long float32 sum.
_DRAWS = 8
# For each operator that rounds, the input to disturb: its data, or its result's scale.
_DISTURBED = {
    "DynamicQuantizeLinear": 0,
    "QGemm": 7,
    "QuantizeLinear": 0,
    **dict.fromkeys(("QLinearAdd", "QLinearConv", "QLinearMatMul", "QLinearMul"), 6),
    **dict.fromkeys(("QLinearAveragePool", "QLinearGlobalAveragePool", "QLinearSoftmax"), 3),
}


def rounding_of(case: Case) -> Rounding:
    if case.source is None:
        return Rounding()
    return Rounding(_through_halves(case.source), _spreads(case, case.source.model))


def _through_halves(source: Source) -> frozenset[str]:
    """The outputs that are computed from float16 values, which runtimes round at other places."""
    model, tainted = load_graph(source), set[ir.Value]()
    for node in model.graph:
        inner = (each for graph in nodes.subgraphs(node) for each in graph.all_nodes())
        used = (value for each in (node, *inner) for value in nodes.operands(each))
        if any(value in tainted or value.dtype == ir.DataType.FLOAT16 for value in used):
            tainted.update(node.outputs)
    pairs = zip(model.output_names, model.graph.outputs, strict=True)
    return frozenset(name for name, value in pairs if value in tainted)


def _spreads(case: Case, path: Path) -> dict[str, float]:
    """For each output, the most that an element moves when the reference runs with a little noise.

    A value that lies halfway between two quantisation steps is rounded either way by correct
    runtimes, and in a deep model each such step moves many later ones.
    """
    model = onnx.load(path, format="protobuf", load_external_data=False)
    if not _disturb(model.graph, itertools.count(1)):
        return {}
    with contextlib.suppress(Exception):  # Sample outputs may be for what ONNX Runtime cannot run.
        session, names = open_session(path, model.SerializeToString()), list(case.expected)
        exact = open_session(path).run(names, case.inputs)
        draws = [session.run(names, case.inputs) for _ in range(_DRAWS)]
        return {
            name: max(_distance(draw[n], exact[n]) for draw in draws)
            for n, name in enumerate(names)
        }
    return {}


def _distance(one: Array, other: Array) -> float:
    if one.shape != other.shape:
        return 0.0
    gaps = np.abs(one.astype(np.float64) - other)
    return float(np.max(gaps, initial=0, where=np.isfinite(gaps)))


def _disturb(graph: onnx.GraphProto, numbers: Iterator[int]) -> bool:
    """Whether it found anything to disturb."""
    found, result = False, []
    for node in graph.node:
        for attribute in node.attribute:
            found |= attribute.HasField("g") and _disturb(attribute.g, numbers)
        position = _DISTURBED.get(node.op_type)
        if position is not None and any(node.input[position : position + 1]):
            number, original = next(numbers), node.input[position]
            noise, node.input[position] = f"tunery/noise{number}", f"tunery/disturbed{number}"
            bounds: dict[str, Any] = {"low": 1 - _NOISE, "high": 1 + _NOISE, "seed": float(number)}
            result.append(helper.make_node("RandomUniformLike", [original], [noise], **bounds))
            result.append(helper.make_node("Mul", [original, noise], [node.input[position]]))
            found = True
        result.append(node)
    rebuilt = onnx.GraphProto(node=result)
    del graph.node[:]
    graph.node.extend(rebuilt.node)
    return found
