"""Computes a node whose inputs are constant, with the result that running it would have.

Compiling a node takes a tenth of a second, and exporters write thousands for shapes alone. So the
plain operators go to ONNX's evaluator. It agrees on those, as tests show, but not on all others.
"""

import contextlib
from collections.abc import Sequence

import numpy as np
import onnx
import onnx_ir as ir
from onnx.reference import ReferenceEvaluator

from tunery.arrays import Array
from tunery_compiler.graph import nodes
from tunery_compiler.graph.eager import run_eagerly
from tunery_compiler.operators import CONVERTERS
from tunery_compiler.tensors.scalars import limits

PLAIN = frozenset(
    """
    Concat ConstantOfShape Expand Flatten Gather Identity Reshape ScatterND Slice Split Squeeze Tile
    Transpose Trilu Unsqueeze Where
    Abs Add And Cast Ceil Div Equal Floor Greater GreaterOrEqual Less LessOrEqual Max Min Mul Neg
    Not Or Reciprocal Sqrt Sub
    DequantizeLinear DequantizePacked QuantizeLinear OptionalGetElement OptionalHasElement
    """.split()  # noqa: SIM905
)
PLAIN_ON_INTEGERS = frozenset({"Mod", "Range", "ReduceProd"})
_MOST_STEPS = 2**30  # The evaluator counts a quantised value's steps in int32.


def evaluate(node: ir.Node, inputs: Sequence[Array | None]) -> list[Array]:
    """Empty if it cannot be done. The node then stays, and what is wrong with it is found later."""
    if _is_plain(node, inputs) and (results := evaluate_plainly(node, inputs)):
        return results
    if node.op_type in CONVERTERS:
        attributes = {name: each.value for name, each in node.attributes.items()}
        with contextlib.suppress(Exception):
            return _if_as_inferred(node, run_eagerly(nodes.described(node), inputs, attributes))
    return []


def _is_plain(node: ir.Node, inputs: Sequence[Array | None]) -> bool:
    given = [data for data in inputs if data is not None]
    if node.op_type == "QuantizeLinear":
        largest, step = np.abs(given[0]).max(initial=0), np.abs(given[1]).min(initial=1)
        return float(largest) < _MOST_STEPS * float(step)
    if node.op_type == "Cast" and given[0].dtype.kind == "f":
        dtype = ir.DataType(nodes.attribute(node, "to")).numpy()
        if dtype.kind in "iu":  # NumPy leaves a number that is out of range to the CPU.
            least, most = float(given[0].min(initial=0)), float(given[0].max(initial=0))
            low, high = limits(dtype.name)
            return bool(low <= least and most <= high)
    if node.op_type in PLAIN_ON_INTEGERS:
        return given[0].dtype.kind in "iu"
    return node.op_type in PLAIN


def evaluate_plainly(node: ir.Node, inputs: Sequence[Array | None]) -> list[Array]:
    """Empty where the evaluator has a gap, or NumPy meets a case that it leaves to the CPU."""
    opset = nodes.opset_of(node)
    if nodes.is_operator(node, "QuantizeLinear", "DequantizeLinear"):
        opset = max(opset, 21)  # The evaluator lacks the older ones, which this includes.
    # Given a bare node, the evaluator would ignore the opset.
    alone = onnx.GraphProto(node=[ir.serde.serialize_node(node)])
    arrays = {str(v.name): data for v, data in zip(node.inputs, inputs, strict=True) if v}
    with contextlib.suppress(Exception), np.errstate(all="raise", under="ignore", over="ignore"):
        evaluator = ReferenceEvaluator(alone, opsets={"": opset})
        results = evaluator.run(list(alone.node[0].output), arrays)
        return _if_as_inferred(node, list(map(np.asarray, results)))
    return []


def _if_as_inferred(node: ir.Node, results: list[Array]) -> list[Array]:
    """NumPy's backward slice from before the start is empty, for one, and ONNX's is not."""
    pairs = zip(node.outputs, results, strict=False)
    fits = all(nodes.shape(v) == result.shape for v, result in pairs if nodes.is_fixed(v))
    return results if fits else []
