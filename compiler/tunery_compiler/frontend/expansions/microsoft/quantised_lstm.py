"""DynamicQuantizeLSTM: an integer product for all steps' inputs, and a routine for the steps."""

import dataclasses
import math

import numpy as np
import onnx_ir as ir

from tunery.arrays import Array
from tunery_compiler.frontend.expansions.microsoft.integer_products import dynamic_product
from tunery_compiler.frontend.expansions.microsoft.masks import positions
from tunery_compiler.frontend.expansions.registry import MICROSOFT, Spelling, expands
from tunery_compiler.graph import nodes
from tunery_compiler.graph.passes.canonicalise.expand_recurrent import Layer, form_of
from tunery_compiler.graph.rewrite import new_constant
from tunery_compiler.kernels.routines.quantised_recurrence import PAIR, QuantisedRecurrence
from tunery_compiler.kernels.routines.recurrence import BLOCK

_ATTRIBUTES = (
    "activation_alpha",
    "activation_beta",
    "activations",
    "clip",
    "direction",
    "input_forget",
)
# The places of the weights, their scales and their zero points.
_OF_INPUT, _RECURRENT = (1, 8, 9), (2, 10, 11)
_LENGTHS = 4


@expands(MICROSOFT, "DynamicQuantizeLSTM", also=_ATTRIBUTES)
def quantised_lstm(
    spelling: Spelling, data: ir.Value, *others: ir.Value | None, hidden_size: int, **_: object
) -> tuple[ir.Value, ...]:
    """Its first inputs are LSTM's, but the weights have the gates along their last axis."""
    node, depth = spelling.node, spelling.shape(data, 3)[2]
    spelling.require(len(others) == _RECURRENT[-1], "it needs all scales and zero points")
    if (plain := form_of(node, "LSTM")) is None:
        raise spelling.unsupported("input_forget, or these activations")
    if not (isinstance(depth, int) and all(map(nodes.has_elements, nodes.operands(node)))):
        raise spelling.unsupported("an empty input, or one whose width is open")
    # ONNX Runtime reads the states back from the sequence that it writes, if it is asked for that.
    form = QuantisedRecurrence(
        **dataclasses.asdict(plain), units=hidden_size, forgets_finished=bool(node.outputs[0].name)
    )
    return _Layer(spelling, node, form, depth, hidden_size).results()


class _Layer(Layer):
    _rewrite: Spelling

    def _from_input(self, bias: ir.Value) -> ir.Value:
        spelling, shape = self._rewrite, (self._ways, self._gates, self._width)

        def by_column(values: Array) -> ir.Value:
            """The padding repeats a unit, so that its weights fit its zero point."""
            padding = [(0, 0)] * 3 + [(0, self._width - self._units)]
            padded = np.pad(values, padding, "edge").swapaxes(0, 1)
            return new_constant(padded.reshape(-1, math.prod(shape)))

        weights, *settings = map(by_column, self._stored(_OF_INPUT, self._depth))
        vectors = (
            spelling.reshape(v, (math.prod(shape),)) for v in (*settings, self._padded(bias))
        )
        total = dynamic_product(spelling, self._until_longest(), weights, *vectors)
        return spelling.reshape(total, (self._steps, self._batch, *shape))

    def _until_longest(self) -> ir.Value:
        """Steps after the end of every sequence do not count for the input's scale."""
        spelling = self._rewrite
        if self._given(_LENGTHS) is None:
            return self._data
        longest = spelling.operator("ReduceMax", self._lengths())
        steps = spelling.reshape(positions(spelling, self._steps), (self._steps, 1, 1))
        is_read = spelling.operator("Less", steps, longest)
        return spelling.operator("Where", is_read, self._data, spelling.number(0, self._data))

    def _weights(self) -> ir.Value:
        weights, _, zeros = self._stored(_RECURRENT, self._units)
        padding = [(0, 0), (0, self._units % PAIR), (0, 0), (0, self._width - self._units)]
        steps = np.pad(weights.astype(np.int16) - zeros, padding)
        blocks = steps.reshape(self._ways, -1, PAIR, self._gates, self._width // BLOCK, BLOCK)
        dtype = np.int8 if np.array_equal(steps.astype(np.int8), steps) else np.int16
        return new_constant(blocks.transpose(0, 4, 1, 3, 5, 2).astype(dtype, order="C"))

    def _bias_and_vectors(self) -> tuple[ir.Value, ir.Value]:
        bias, peepholes = super()._bias_and_vectors()
        scales = self._padded(new_constant(self._stored(_RECURRENT, self._units)[1][:, 0]))
        return bias, self._rewrite.operator("Concat", peepholes, scales, axis=1)

    def _stored(self, places: tuple[int, ...], depth: int) -> list[Array]:
        """Each as [ways, depth, gates, units], where the depth of scales and zero points is 1."""
        found = [nodes.constant(self._given(place)) for place in places]
        if any(each is None for each in found):
            raise self._rewrite.unsupported("weights or scales that are no constants")
        weights, *settings = map(np.asarray, found)
        ways, columns = self._ways, self._gates * self._units
        fits = weights.shape == (ways, depth, columns) and all(
            each.shape in ((ways,), (ways, columns)) for each in settings
        )
        self._rewrite.require(fits, "the weights, scales or zero points have wrong shapes")
        spread = (
            np.broadcast_to(each.reshape(ways, 1, -1), (ways, 1, columns)) for each in settings
        )
        return [each.reshape(ways, -1, self._gates, self._units) for each in (weights, *spread)]
