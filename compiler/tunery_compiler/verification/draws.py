"""Gives the reference the draws that an artifact makes, by spelling the generator out in ONNX.

It shares no code with the kernel. Old opsets have no operators on bits, so it uses arithmetic.
"""

import numpy as np
import onnx_ir as ir

from tunery_compiler.frontend.loading import imported_opset
from tunery_compiler.frontend.randomness import UNIFORM, add_random_state
from tunery_compiler.graph import nodes
from tunery_compiler.operators.random import BITS, SQUARES_KEY
from tunery_compiler.verification.editing import constant_before, insert_before, replace_results

LEAST_OPSET = 9  # It has NonZero and ConstantOfShape.

_INT64 = ir.DataType.INT64


def repeat_draws(graph: ir.Graph) -> None:
    """The state is an input whose default is that of an artifact's parameters."""
    if (state := add_random_state(graph, imported_opset(graph), _INT64)) is None:
        return
    state.const_value = ir.tensor(np.zeros(2, np.int64), name=state.name)
    graph.register_initializer(state)
    for node in list(graph.all_nodes()):
        if nodes.is_operator(node, UNIFORM):
            replace_results(node, [_Generator(node).uniform()])
        elif nodes.is_operator(node, "Dropout") and node.inputs[2:]:
            node.replace_input_with(2, None)  # The nodes behind it do the dropping.


class _Generator:
    def __init__(self, node: ir.Node) -> None:
        self._node = node

    def uniform(self) -> ir.Value:
        node, (keys,) = self._node, nodes.operands(self._node)
        x = y = self._apply("Mul", self._apply("Add", keys, self._positions(keys)), SQUARES_KEY)
        z = self._apply("Add", y, SQUARES_KEY)
        for term in (y, z, y):
            x = self._apply("Add", self._apply("Mul", x, x), term)
            x = self._apply("Add", self._apply("Mul", x, 2**32), self._upper_half(x))
        bits = self._upper_half(self._apply("Add", self._apply("Mul", x, x), z))
        step = self._cast(self._apply("Div", bits, 2 ** (32 - BITS)), ir.DataType.FLOAT)
        middle = self._apply("Add", step, constant_before(node, 0.5))
        return self._apply("Mul", middle, constant_before(node, 2.0**-BITS))

    def _positions(self, like: ir.Value) -> ir.Value:
        """An empty axis has one place here, since a Reshape gives 0 another meaning."""
        shape, one = self._apply("Shape", like), ir.tensor(np.ones(1, np.float32))
        shape = self._apply("Add", shape, self._cast(self._apply("Equal", shape, 0), _INT64))
        ones = insert_before(self._node, "ConstantOfShape", shape, value=one)
        flat = self._apply("Reshape", ones, constant_before(self._node, [-1], _INT64))
        return self._apply("Reshape", self._apply("NonZero", flat), shape)

    def _upper_half(self, x: ir.Value) -> ir.Value:
        multiple = self._apply("Sub", x, self._lower_half(x))
        return self._lower_half(self._apply("Div", multiple, 2**32))

    def _lower_half(self, x: ir.Value) -> ir.Value:
        return self._cast(self._cast(x, ir.DataType.UINT32), _INT64)

    def _cast(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        return insert_before(self._node, "Cast", value, to=int(dtype))

    def _apply(self, op_type: str, *inputs: ir.Value | int) -> ir.Value:
        node = self._node
        values = (constant_before(node, v, _INT64) if isinstance(v, int) else v for v in inputs)
        return insert_before(node, op_type, *values)
