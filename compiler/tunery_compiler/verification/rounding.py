"""Measures how far a quantised model's outputs depend on the last bits of its floats.

A value that lies halfway between two steps is rounded either way by correct runtimes, and in a deep
model each such step moves many later ones. So the reference is run again with that much noise.
"""

import contextlib
import itertools
from collections.abc import Iterator

import numpy as np
import onnx
from onnx import helper

from tunery.errors import InputError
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


def rounding_spreads(case: Case) -> dict[str, float]:
    """For each output, the most that an element moved. Empty if the model does not quantise."""
    if case.model is None:
        return {}
    model = onnx.load(case.model, format="protobuf", load_external_data=False)
    if not _disturb(model.graph, itertools.count(1)):
        return {}
    with contextlib.suppress(InputError):  # ONNX Runtime may lack an operator.
        session, names = open_session(case.model, model.SerializeToString()), list(case.expected)
        exact = open_session(case.model).run(names, case.inputs)
        draws = [session.run(names, case.inputs) for _ in range(_DRAWS)]
        return {
            name: max(_distance(draw[n], exact[n]) for draw in draws)
            for n, name in enumerate(names)
        }
    return {}


def _distance(one: np.ndarray, other: np.ndarray) -> float:
    if one.shape != other.shape:
        return 0.0
    gaps = np.abs(one.astype(np.float64) - other)
    return float(np.max(gaps, initial=0, where=np.isfinite(gaps)))


def _disturb(graph: onnx.GraphProto, numbers: Iterator[int]) -> bool:
    """Whether it found anything to disturb."""
    found, result = False, []
    for node in graph.node:
        found |= any([_disturb(a.g, numbers) for a in node.attribute if a.HasField("g")])
        position = _DISTURBED.get(node.op_type)
        if position is not None and any(node.input[position : position + 1]):
            number, original = next(numbers), node.input[position]
            noise, node.input[position] = f"tunery/noise{number}", f"tunery/disturbed{number}"
            bounds = {"low": 1 - _NOISE, "high": 1 + _NOISE, "seed": float(number)}
            result.append(helper.make_node("RandomUniformLike", [original], [noise], **bounds))
            result.append(helper.make_node("Mul", [original, noise], [node.input[position]]))
            found = True
        result.append(node)
    rebuilt = onnx.GraphProto(node=result)
    del graph.node[:]
    graph.node.extend(rebuilt.node)
    return found
