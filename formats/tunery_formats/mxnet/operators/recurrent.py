"""The fused RNN operator, which has all its layers' weights in one vector."""

import math
from dataclasses import dataclass
from typing import Any

from tunery_formats.mxnet.builder import Tensor
from tunery_formats.mxnet.operators.call import Call, Unsupported, expect_rank, expect_shape
from tunery_formats.mxnet.operators.registry import operator
from tunery_formats.mxnet.sizes import typical


@dataclass(frozen=True)
class _Cell:
    op_type: str
    gates: tuple[int, ...]  # Where MXNet has each of ONNX's gates.
    activation: str | None = None


_CELLS = {
    "lstm": _Cell("LSTM", (0, 3, 1, 2)),
    "gru": _Cell("GRU", (1, 0, 2)),
    "rnn_tanh": _Cell("RNN", (0,), "Tanh"),
    "rnn_relu": _Cell("RNN", (0,), "Relu"),
}


class _Packed:
    """Hands out the vector piece by piece: every layer's matrices, then every layer's biases."""

    def __init__(self, vector: Tensor, cell: _Cell, units: int) -> None:
        self._vector, self._cell, self._units = vector.reshape(-1), cell, units
        self.position = 0

    def take(self, *shape: int) -> Tensor:
        start, self.position = self.position, self.position + math.prod(shape)
        if self.position > typical(self._vector.shape[0]):
            raise ValueError("it has too few parameters for an input of this width")
        return self._vector.slice(0, start, self.position).reshape(1, *shape)

    def take_gates(self, *width: int) -> Tensor:
        gates = [self.take(self._units, *width) for _ in self._cell.gates]
        return _joined([gates[position] for position in self._cell.gates], 1)


def _joined(tensors: list[Tensor], axis: int = 0) -> Tensor:
    return tensors[0].concat(axis, *tensors[1:])


def _name_output(_: Call, index: int) -> str:
    return ("output", "state_output", "statecell_output")[min(index, 2)]


@operator("RNN", weights=slice(1, 2), name_output=_name_output)
def rnn(call: Call, data: Tensor, parameters: Tensor, *rest: Tensor) -> list[Tensor]:
    expect_rank(data, 3)
    if call.has("lstm_state_clip_min"):
        raise Unsupported("lstm_state_clip_min")
    cell = _CELLS[call.choice("mode", *_CELLS)]
    units, layers = call.integer("state_size"), call.integer("num_layers")
    ways, (steps, batch, width) = 1 + call.flag("bidirectional"), data.shape
    projected = call.optional_integer("projection_size")
    sizes = [projected or units, units] if cell.op_type == "LSTM" else [units]
    states, lengths = rest[: len(sizes)], None
    for state, size in zip(states, sizes, strict=True):
        expect_shape(state, "state", layers * ways, batch, size)
    if call.flag("use_sequence_length"):
        lengths = rest[len(sizes)].cast("int32")
        expect_shape(lengths, "lengths", batch)
    if projected and (lengths or cell.op_type != "LSTM"):
        raise Unsupported("projection_size and use_sequence_length")

    packed, matrices = _Packed(parameters, cell, units), []
    for layer in range(layers):
        each_way = [
            [
                packed.take_gates(ways * sizes[0] if layer else typical(width)),  # No other fits.
                packed.take_gates(sizes[0]),
                *([packed.take(projected, units)] if projected else []),
            ]
            for _ in range(ways)
        ]
        matrices.append([_joined(list(kind)) for kind in zip(*each_way, strict=True)])
    biases = [
        _joined([packed.take_gates().concat(1, packed.take_gates()) for _ in range(ways)])
        for _ in range(layers)
    ]
    expect_shape(parameters.reshape(-1), "parameters", packed.position)

    attributes: dict[str, Any] = {
        "hidden_size": units,
        "direction": "bidirectional" if ways == 2 else "forward",
        "activations": [cell.activation] * ways if cell.activation else None,
        "linear_before_reset": 1 if cell.op_type == "GRU" else None,
    }
    finals = []
    for layer, (weights, bias) in enumerate(zip(matrices, biases, strict=True)):
        first = [state.slice(0, layer * ways, (layer + 1) * ways) for state in states]
        if projected:
            sequence, *last = _projecting_lstm(data, weights, bias, first, attributes)
        else:
            sequence, *last = data.apply_all(
                cell.op_type, 1 + len(states), *weights, bias, lengths, *first, **attributes
            )
        data = sequence.transpose(0, 2, 1, 3).reshape(steps, batch, -1)
        finals.append(last)
    return [data, *(_joined(list(kind)) for kind in zip(*finals, strict=True))]


def _projecting_lstm(
    data: Tensor,
    weights: list[Tensor],
    bias: Tensor,
    first: list[Tensor],
    attributes: dict[str, Any],
) -> list[Tensor]:
    """ONNX has no projection, so it is multiplied into the recurrent weights.

    The first state is a projected one. It enters as further inputs, which are 0 at other steps.
    """
    graph, (forward, recurrent, projection), (hidden, cells) = data.graph, weights, first
    ways, steps = typical(hidden.shape[0]), data.shape[0]
    for way, step in enumerate([0, steps - 1][:ways]):
        is_first = graph.positions(steps).along(0, 3).apply("Equal", step)
        data = data.concat(2, is_first.where(hidden.slice(0, way, way + 1), 0))
        is_ours = graph.positions(ways).along(0, 3).apply("Equal", way)
        forward = forward.concat(2, is_ours.where(recurrent, 0))
    through = recurrent.apply("MatMul", projection)
    sequence, hidden, cells = data.apply_all(
        "LSTM", 3, forward, through, bias, None, None, cells, **attributes
    )
    project = projection.transpose(0, 2, 1)
    return [sequence.apply("MatMul", project), hidden.apply("MatMul", project), cells]
