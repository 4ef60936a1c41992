"""Measures what each layer adds to the outputs' error, in each precision that it may take.

A layer's own error is measured in all of them. One of them is carried through the rest of the
model, and shows how much of such an error reaches the outputs. Squared errors of different layers
roughly add up, since their roundings are independent.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from tunery.documents import SearchProgress
from tunery.documents.accuracy import LayerPrecision
from tunery_compiler.narrowing.budget import Budget
from tunery_compiler.narrowing.calibration import in_pieces, side_by_side, width
from tunery_compiler.narrowing.errors import gap
from tunery_compiler.narrowing.inputs import InputFile
from tunery_compiler.narrowing.layers import Layer
from tunery_compiler.narrowing.pieces import Piece, PiecewiseModel, Values
from tunery_compiler.narrowing.writing import NarrowWriter

Choices = Mapping[Layer, Sequence[LayerPrecision]]  # Beside float32.
Table = dict[tuple[Layer, LayerPrecision], float]

_SHARE = 0.15  # Of the budget.
_MOST_INPUTS = 8  # All their activations are held at once.


@dataclass
class Sensitivity:
    pieces: PiecewiseModel
    writer: NarrowWriter
    choices: Choices
    budget: Budget

    def squared_errors(self, files: Sequence[InputFile], run_s: float) -> Table:
        """`run_s` is the time of a whole run, with as many inputs as go side by side."""
        layers, budget = list(self.choices), self.budget
        pass_s = run_s * sum(
            1 - layer.number / len(layers) for layer in layers if self.choices[layer]
        )
        count = width() * budget.count(_SHARE, pass_s, 1, math.ceil(_MOST_INPUTS / width()))
        stride = math.ceil(pass_s / (_SHARE * budget.total_s))  # Those between take the last gain.
        with in_pieces():
            states = [file.read() for file in files[: min(count, _MOST_INPUTS)]]
            self._expected = side_by_side(self._outputs, states)
            self._gain, found = 1.0, Table()
            for layer in layers:
                budget.require()
                before = side_by_side(partial(self.pieces.up_to, layer), states)
                states = side_by_side(partial(self.pieces.through, layer), before)
                if self.choices[layer]:
                    found |= self._of_layer(layer, before, states, layer.number % stride == 0)
                budget.report(
                    SearchProgress(done=layer.number + 1, total=len(layers), unit="layers")
                )
        return found

    def _outputs(self, inputs: Values) -> Values:
        first = next(iter(self.choices))
        return self.pieces.after(
            first, self.pieces.through(first, self.pieces.up_to(first, inputs))
        )

    def _of_layer(
        self, layer: Layer, before: list[Values], after: list[Values], is_carried: bool
    ) -> Table:
        changes = {each: self._narrowed(layer, each, before) for each in self.choices[layer]}
        own = {each: _error(new, after, [layer.output]) for each, new in changes.items()}

        def carried(precision: LayerPrecision) -> float:
            states = [old | new for old, new in zip(after, changes[precision], strict=True)]
            outputs = side_by_side(partial(self.pieces.after, layer), states)
            floats = [name for name, each in self._expected[0].items() if each.dtype.kind == "f"]
            return _error(outputs, self._expected, floats)

        # Bytes that other nodes read too have more ways to the outputs.
        alone = [each for each in own if not (each == "int8" and layer.shares_image)]
        probe = min(alone, key=lambda each: ("int8" not in each, own[each]), default=None)
        if is_carried and probe and 0 < own[probe] < math.inf:
            self._gain = carried(probe) / own[probe]
        return {
            (layer, each): carried(each) if is_carried and each not in alone else error * self._gain
            for each, error in own.items()
        }

    def _narrowed(
        self, layer: Layer, precision: LayerPrecision, states: list[Values]
    ) -> list[Values]:
        fragment, names = self.writer.fragment(layer, precision), {layer.output: layer.output}
        if precision == "int8" and layer.shares_image:
            names[fragment.rounded_input] = layer.input
        piece = Piece(layer.model, fragment.nodes, list(names), fragment.constants)
        results = side_by_side(piece.run, states)
        return [{names[name]: array for name, array in each.items()} for each in results]


def _error(actual: Sequence[Values], expected: Sequence[Values], names: Sequence[str]) -> float:
    """Squared, and of the worst of these values."""

    def of(name: str) -> float:
        found = [gap(one[name], other[name]) for one, other in zip(actual, expected, strict=True)]
        difference, size, _ = np.sum(found, axis=0)
        return float(difference / size) if size else 0

    return max(map(of, names), default=0)
