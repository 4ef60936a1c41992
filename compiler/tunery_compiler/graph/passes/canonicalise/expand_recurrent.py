"""RNN, GRU and LSTM become one product for all steps' inputs, and a routine for the steps."""

import math

import numpy as np
import onnx_ir as ir

from tunery_compiler.graph import nodes
from tunery_compiler.graph.conditions import require_equal
from tunery_compiler.graph.rewrite import Rewrite, new_constant
from tunery_compiler.kernels.routines.recurrence import (
    ACTIVATIONS,
    BACKWARDS,
    BLOCK,
    DEFAULT_ACTIVATIONS,
    GATES,
    Recurrence,
)
from tunery_compiler.tir.program import ceil_div
from tunery_compiler.workloads.dims import Dim


def expand_recurrent(graph: ir.Graph) -> None:
    for node in nodes.find(graph, *GATES):
        inputs = nodes.operands(node)
        is_plain = inputs[0].dtype == ir.DataType.FLOAT and all(map(nodes.has_elements, inputs))
        if (
            is_plain
            and all(map(nodes.is_fixed, inputs[1:3]))
            and (form := form_of(node, node.op_type))
        ):
            rewrite, sizes = Rewrite(node), (nodes.fixed_shape(each)[-1] for each in inputs[1:3])
            rewrite.finish(*Layer(rewrite, node, form, *sizes).results())


def form_of(node: ir.Node, cell: str) -> Recurrence | None:
    """None unless the routine can compute it."""
    backwards = BACKWARDS.get(nodes.attribute(node, "direction", "forward"))
    if backwards is None or nodes.attribute(node, "input_forget", 0):
        return None
    ways, defaults = len(backwards), DEFAULT_ACTIVATIONS[cell]
    names = tuple(name.lower() for name in nodes.attribute(node, "activations", defaults * ways))
    each_way = names[: len(defaults)]
    is_alike = len(each_way) == len(defaults) and names[: len(defaults) * ways] == each_way * ways
    if not is_alike or not set(each_way) <= ACTIVATIONS.keys():
        return None
    return Recurrence(
        cell=cell,
        backwards=backwards,
        activations=each_way,
        clip=nodes.attribute(node, "clip"),
        resets_product=bool(nodes.attribute(node, "linear_before_reset", 0)),
        has_peepholes=len(node.inputs) > 7 and node.inputs[7] is not None,
    )


class Layer:
    """Weights are rearranged by ordinary operators, which fold where they are constant."""

    def __init__(
        self, rewrite: Rewrite, node: ir.Node, form: Recurrence, depth: int, units: int
    ) -> None:
        self._node, self._form, self._rewrite = node, form, rewrite
        self._batch_first = bool(nodes.attribute(node, "layout", 0))
        self._data = self._time_first(nodes.operands(node)[0])
        self._steps, self._batch, _ = nodes.shape(self._data)
        self._ways, self._gates = len(form.backwards), GATES[form.cell]
        self._depth, self._units = depth, units
        self._state_inputs = (5, 6) if form.cell == "LSTM" else (5,)
        self._width = ceil_div(self._units, BLOCK) * BLOCK

    def results(self) -> tuple[ir.Value, ...]:
        rewrite, ways = self._rewrite, self._ways
        bias, vectors = self._bias_and_vectors()
        states = self._first_states()
        sequence, last = rewrite.routine(
            self._form,
            [self._from_input(bias), self._weights(), vectors, self._lengths(), states],
            [
                ((self._steps, self._batch, ways, self._width), ir.DataType.FLOAT),
                (nodes.shape(states), ir.DataType.FLOAT),
            ],
        )
        if (lengths := self._given(4)) is not None:  # An empty sequence ends in zeros.
            has_steps = rewrite.operator("Greater", lengths, new_constant(np.int32(0)))
            by_row = rewrite.reshape(has_steps, (self._batch, 1))
            last = rewrite.operator("Where", by_row, last, new_constant(np.float32(0)))
        sequence, last = (rewrite.slice(value, 3, 0, self._units) for value in (sequence, last))
        finals = (
            rewrite.reshape(rewrite.slice(last, 0, n, n + 1), nodes.shape(last)[1:])
            for n in range(len(self._state_inputs))
        )
        order = (1, 0, 2, 3) if self._batch_first else (0, 2, 1, 3)
        return rewrite.transpose(sequence, order), *map(self._time_first, finals)

    def _from_input(self, bias: ir.Value) -> ir.Value:
        rewrite, shape = self._rewrite, (self._ways, self._gates, self._width)
        weights = self._input(1, self._ways, self._gates * self._units, self._depth)
        by_gate = rewrite.reshape(weights, (self._ways * self._gates, self._units, self._depth))
        matrix = self._padded(rewrite.transpose(by_gate, (2, 0, 1)))
        product = rewrite.operator(
            "MatMul", self._data, rewrite.reshape(matrix, (self._depth, math.prod(shape)))
        )
        total = rewrite.operator(
            "Add", product, rewrite.reshape(self._padded(bias), (math.prod(shape),))
        )
        return rewrite.reshape(total, (self._steps, self._batch, *shape))

    def _weights(self) -> ir.Value:
        rewrite, ways, gates, units = self._rewrite, self._ways, self._gates, self._units
        weights = self._input(2, ways, gates * units, units)
        by_source = rewrite.transpose(
            rewrite.reshape(weights, (ways, gates, units, units)), (0, 3, 1, 2)
        )
        blocks = rewrite.reshape(
            self._padded(by_source), (ways, units, gates, self._width // BLOCK, BLOCK)
        )
        return rewrite.transpose(blocks, (0, 3, 1, 2, 4))

    def _bias_and_vectors(self) -> tuple[ir.Value, ir.Value]:
        rewrite, ways, gates, units = self._rewrite, self._ways, self._gates, self._units
        both = rewrite.reshape(self._input(3, ways, 2 * gates * units), (ways, 2 * gates, units))
        outer, inner = (rewrite.slice(both, 1, start, start + gates) for start in (0, gates))
        if self._form.cell == "GRU":  # The reset gate may act on the last inner bias.
            vectors = rewrite.slice(inner, 1, 2, 3)
            inner = rewrite.operator("Mul", inner, new_constant(np.array([[1], [1], [0]], "f4")))
        else:
            vectors = rewrite.reshape(self._input(7, ways, 3 * units), (ways, 3, units))
        return rewrite.operator("Add", outer, inner), self._padded(vectors)

    def _lengths(self) -> ir.Value:
        if self._given(4) is None:
            steps = self._rewrite.operator(
                "Cast", self._rewrite.sizes([self._steps]), to=ir.DataType.INT32
            )
            return self._rewrite.broadcast(steps, [self._batch])
        return self._input(4, self._batch)

    def _first_states(self) -> ir.Value:
        shape = (self._batch, self._ways) if self._batch_first else (self._ways, self._batch)
        states = [self._time_first(self._input(n, *shape, self._units)) for n in self._state_inputs]
        joined = self._rewrite.operator("Concat", *states, axis=0) if states[1:] else states[0]
        stacked = self._rewrite.reshape(joined, (len(states), *nodes.shape(states[0])))
        return self._padded(stacked)

    def _given(self, position: int) -> ir.Value | None:
        return self._node.inputs[position] if position < len(self._node.inputs) else None

    def _input(self, position: int, *shape: Dim) -> ir.Value:
        """Zeros if it is left out."""
        value = self._given(position)
        if value is None:
            return self._rewrite.broadcast(
                new_constant(np.zeros([1] * len(shape), np.float32)), shape
            )
        # ONNX's inference looks only at the first input.
        found, problem = nodes.shape(value), f"input {position} would have to be {list(shape)}"
        for own, wanted in zip((len(found), *found), (len(shape), *shape), strict=False):
            require_equal(self._node, own, wanted, problem)
        return self._rewrite.reshape(value, shape)

    def _time_first(self, value: ir.Value) -> ir.Value:
        """Swaps the batch with the steps or the ways, if the node has it first."""
        return self._rewrite.transpose(value, (1, 0, 2)) if self._batch_first else value

    def _padded(self, value: ir.Value) -> ir.Value:
        if self._width == self._units:
            return value
        pads = np.zeros(2 * len(nodes.shape(value)), np.int64)
        pads[-1] = self._width - self._units
        return self._rewrite.operator("Pad", value, new_constant(pads))
