"""RNN, GRU and LSTM as a loop of plain kernels, for the forms that the recurrence routine lacks."""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tunery_compiler.kernels.routines.recurrence import BACKWARDS, DEFAULT_ACTIVATIONS, GATES
from tunery_compiler.operators.activations import ACTIVATIONS
from tunery_compiler.operators.cutting import concatenate
from tunery_compiler.operators.registry import converts, option
from tunery_compiler.tensors import scalars as s
from tunery_compiler.tensors.builder import Builder
from tunery_compiler.tensors.combiners import SUM
from tunery_compiler.tensors.flow import Iteration, repeat
from tunery_compiler.tensors.scalars import Index, Size, Value
from tunery_compiler.tensors.tensor import Element, Tensor

_Activation = Callable[[Value], Value]

_FUNCTIONS: dict[str, Callable[..., Value]] = {
    "affine": lambda x, alpha, beta: alpha * x + beta,
    "scaledtanh": lambda x, alpha, beta: alpha * s.tanh(beta * x),
    "sigmoid": lambda x: s.sigmoid(x),
    "tanh": lambda x: s.tanh(x),
    **{name.lower(): function for name, function in ACTIVATIONS.items()},
}


def _activations(b: Builder, names: Sequence[str], **values: Sequence[float]) -> list[_Activation]:
    """Each takes the next alpha and the next beta, if it has such a parameter."""
    unused, found = {name: list(given) for name, given in values.items()}, list[_Activation]()
    for name in names:
        function = option(b, name.lower(), _FUNCTIONS)
        own = inspect.signature(function).parameters
        given = {key: left.pop(0) for key, left in unused.items() if key in own and left}
        needed = (key for key in values if key in own and own[key].default is own[key].empty)
        b.require(all(key in given for key in needed), f"{name} has no alpha or no beta")
        found.append(functools.partial(function, **given))
    return found


@dataclass
class _Way:
    """One direction of a layer. States are [batch, units]."""

    b: Builder
    way: int
    activations: Sequence[_Activation]
    weights: Tensor
    recurrent: Tensor
    bias: Tensor | None
    peepholes: Tensor | None
    clip: float | None = None
    linear_before_reset: int = 0
    input_forget: int = 0

    def rnn(self, data: Tensor, hidden: Tensor) -> list[Tensor]:
        total = self._total(data, hidden, 0)
        return [self._like(hidden, lambda i: self._gate(total(i), 0))]

    def gru(self, data: Tensor, hidden: Tensor) -> list[Tensor]:
        updating, resetting = self._total(data, hidden, 0), self._total(data, hidden, 1)
        reset = self._like(hidden, lambda i: self._gate(resetting(i), 0))
        source = (
            hidden if self.linear_before_reset else self.b.map(lambda x, y: x * y, hidden, reset)
        )
        outer, inner = self._product(data, 2, is_inner=False), self._product(source, 2, True)

        def element(i: Index) -> Value:
            new = self._gate(outer(i) + inner(i) * (reset[i] if self.linear_before_reset else 1), 1)
            return new + self._gate(updating(i), 0) * (hidden[i] - new)

        return [self._like(hidden, element)]

    def lstm(self, data: Tensor, hidden: Tensor, old: Tensor) -> list[Tensor]:
        totals = [self._total(data, hidden, number) for number in range(4)]

        def gate(number: int, i: Index, cells: Tensor) -> Value:
            at = self.way, number * hidden.shape[1] + i[1]
            seen = self.peepholes[at] * cells[i] if self.peepholes else 0
            return self._gate(totals[number](i) + seen, 0)

        def cell(i: Index) -> Value:
            kept = 1 - gate(0, i, old) if self.input_forget else gate(2, i, old)
            return kept * old[i] + gate(0, i, old) * self._gate(totals[3](i), 1)

        new = self._like(old, cell)
        return [self._like(hidden, lambda i: gate(1, i, new) * self.activations[2](new[i])), new]

    def _like(self, state: Tensor, element: Element) -> Tensor:
        return self.b.compute(state.shape, state.dtype, element).stored()

    def _gate(self, total: Value, activation: int) -> Value:
        bounded = total if self.clip is None else s.clamp(total, -self.clip, self.clip)
        return self.activations[activation](bounded)

    def _total(self, data: Tensor, hidden: Tensor, gate: int) -> Element:
        outer, inner = self._product(data, gate, is_inner=False), self._product(hidden, gate, True)
        return lambda index: outer(index) + inner(index)

    def _product(self, source: Tensor, gate: int, is_inner: bool) -> Element:
        weights, way = self.recurrent if is_inner else self.weights, self.way
        _, rows, units = self.recurrent.shape
        product = self.b.reduce(
            SUM,
            (source.shape[0], units),
            source.shape[1:],
            source.dtype,
            lambda i, k: source[i[0], k[0]] * weights[way, gate * units + i[1], k[0]],
        )
        start = is_inner * rows + gate * units
        return lambda i: product[i] + (self.bias[way, start + i[1]] if self.bias else 0)


@converts(*GATES, also=("clip", "linear_before_reset", "input_forget"))
def recur(
    b: Builder,
    *inputs: Tensor | None,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    direction: str = "forward",
    hidden_size: int = 0,
    layout: int = 0,
    **settings: Any,
) -> tuple[Tensor, ...]:
    def time_first(tensor: Tensor) -> Tensor:
        return tensor.transpose((1, 0, 2)) if layout else tensor

    data, weights, recurrent, bias, lengths, *states, peepholes = [*inputs, *[None] * 5][:8]
    assert data and weights and recurrent
    cell, backwards = b.node.operator, option(b, direction, BACKWARDS)
    data, states = time_first(data), [each and time_first(each) for each in states]
    (steps, batch, depth), ways, units = data.shape, len(backwards), recurrent.shape[-1]
    rows = GATES[cell] * units
    for tensor, shape in (
        *((state, (ways, batch, units)) for state in states),
        (data, data.shape),
        (weights, (ways, rows, depth)),
        (recurrent, (ways, rows, units)),
        (bias, (ways, 2 * rows)),
        (lengths, [batch]),
        (peepholes, (ways, 3 * units)),
    ):
        if tensor:
            b.require_shape(tensor.stored().shape, shape, "an input")
    if lengths:
        b.require_within(lengths, 0, steps + 1, "a sequence's length")
    defaults = DEFAULT_ACTIVATIONS[cell]
    names = activations or defaults * ways
    b.require(len(names) >= len(defaults) * ways, "there are too few activations")
    functions = _activations(b, names, alpha=activation_alpha, beta=activation_beta)
    results = []
    for n, goes_back in enumerate(backwards):
        own = functions[n * len(defaults) :]
        way = _Way(b, n, own, weights, recurrent, bias, peepholes, **settings)
        first = [_first_state(b, each, n, (batch, units), data.dtype) for each in states]
        advance = getattr(way, cell.lower())
        results.append(_run(b, advance, data, lengths, first[: 1 + (cell == "LSTM")], goes_back))
    sequence, *last = (concatenate(b, *each, axis=-3) for each in zip(*results, strict=True))
    return sequence.transpose((2, 0, 1, 3)) if layout else sequence, *map(time_first, last)


def _first_state(b: Builder, given: Tensor | None, way: int, shape: Index, dtype: str) -> Tensor:
    return b.compute(shape, dtype, lambda index: given[(way, *index)] if given else 0)


def _run(
    b: Builder,
    advance: Callable[..., list[Tensor]],
    data: Tensor,
    lengths: Tensor | None,
    first: list[Tensor],
    goes_back: bool,
) -> list[Tensor]:
    """The hidden states of all steps and then the last states, each with an axis for the way."""
    steps, shape = data.shape[0], first[0].shape

    def time(step: Size) -> Size:
        return steps - 1 - step if goes_back else step

    def if_running(step: Size, new: Tensor, otherwise: Element) -> Tensor:
        def element(index: Index) -> Value:
            length = s.cast(lengths[index[0]], "int64") if lengths else steps
            return s.where(step < length, new[index], otherwise(index))

        return b.compute(shape, data.dtype, element)

    def body(number: Tensor, states: list[Tensor]) -> Iteration:
        now = time(number[()])
        states = [b.view(state, shape).stored() for state in states]
        new = advance(b.compute(data.shape[1:], data.dtype, lambda i: data[(now, *i)]), *states)
        kept = [if_running(now, x, old.__getitem__) for x, old in zip(new, states, strict=True)]
        return Iteration(kept, [if_running(now, new[0], lambda _: 0)])

    *last, stacked = repeat(b, body, steps, first)
    return [
        b.compute((steps, 1, *shape), data.dtype, lambda i: stacked[(time(i[0]), *i[2:])]),
        *(if_running(0, state, lambda _: 0).reshape((1, *shape)) for state in last),
    ]
