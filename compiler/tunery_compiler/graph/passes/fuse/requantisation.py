"""Writes the epilogue of a quantised kernel, in as few steps as its nodes allow.

Scales, biases and zero points wait until a step needs them, so that a run of them becomes one
multiply-add. A Relu or Clip joins the saturation behind it. Every constant becomes an operand, and
no value decides which steps there are: a model that is calibrated again has the same workloads.
"""

from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from tunery.arrays import Array
from tunery_compiler.graph import nodes, quantisers
from tunery_compiler.graph.passes.fuse.operations import EpilogueWriter, Term, operation_of
from tunery_compiler.graph.quantisers import DEQUANTISE, QUANTISE, Quantiser
from tunery_compiler.graph.rewrite import new_constant
from tunery_compiler.workloads.epilogue import RESULT

_ONE = np.float32(1)


@dataclass(frozen=True)
class _Pending:
    """A sum of named values times factors, plus a shift, and then clipped. None is no such step."""

    terms: tuple[tuple[str, Array | None], ...]
    shift: Array | None = None
    bounds: tuple[Array, ...] | None = None  # The lower, and perhaps the upper.

    @classmethod
    def of(cls, name: str) -> "_Pending":
        return cls(((name, None),))

    def scaled(self, scale: np.ufunc, by: Array) -> "_Pending":
        terms = tuple((name, scale(_ONE if own is None else own, by)) for name, own in self.terms)
        return _Pending(terms, None if self.shift is None else scale(self.shift, by))

    def shifted(self, by: Array | None) -> "_Pending":
        if by is None:
            return self
        return replace(self, shift=by if self.shift is None else self.shift + by)


def fusable_quantiser(node: ir.Node | None, *op_types: str) -> Quantiser | None:
    found = quantisers.quantiser(node, *op_types)
    if found is None or found.numbers is None:
        return None
    return found if found.axis in (None, len(nodes.shape(found.data)) - 1) else None


class RequantisationWriter(EpilogueWriter):
    def write(self, result: ir.Value, members: list[ir.Node]) -> None:
        self._values = {result: _Pending.of(RESULT)}
        self._rounded: dict[ir.Value, Array] = {}  # Bytes, and the zero point that they lack.
        self._computed: dict[int, tuple[_Pending, str]] = {}
        self._last = members[-1]
        with np.errstate(all="ignore"):
            for member in members:
                self._values[member.outputs[0]] = self._result_of(member)
            name = self._name(self._values[self._last.outputs[0]])
        assert name == self.last_name

    def _result_of(self, node: ir.Node) -> _Pending:
        data = nodes.operands(node)[0]
        if node.op_type == "Reshape":
            if data in self._rounded:
                self._rounded[node.outputs[0]] = self._rounded[data]
            return self._values[data]
        if found := fusable_quantiser(node):
            return self._quantised(found) if node.op_type == QUANTISE else self._dequantised(found)
        operation, terms = operation_of(node) or ("", [])
        constants = list(map(self._constant, terms))
        if operation in ("add", "multiply") and constants[0] is not None:
            terms, constants = terms[::-1], constants[::-1]
        known = [each for each in constants[1:] if each is not None]
        match operation, constants[0] is None and len(known) == len(terms) - 1:
            case "add" | "subtract", True:
                return self._linear(terms[0]).shifted(known[0] if operation == "add" else -known[0])
            case "multiply" | "divide", True:
                return self._linear(terms[0]).scaled(getattr(np, operation), known[0])
            case "at_least" | "clip", True:
                return replace(self._linear(terms[0]), bounds=tuple(known))
            case "add", False:
                one, other = sorted(
                    map(self._linear, terms), key=lambda v: v.terms[0][0], reverse=True
                )
                return _Pending(one.terms + other.terms, one.shift).shifted(other.shift)
        return _Pending.of(self.step(operation, *map(self._argument, terms)))

    def _quantised(self, own: Quantiser) -> _Pending:
        assert own.numbers
        scale, zero = own.numbers
        value, limits = self._value(own.data), np.iinfo(zero.dtype)
        low, high = (np.float32(limit) - zero for limit in (limits.min, limits.max))
        ends: list[Array] = [low, high]
        for side, bound in enumerate(value.bounds or ()):
            ends[side] = np.clip(bound / scale, low, high)
        value = replace(value, bounds=None)
        if all(factor is None for _, factor in value.terms):  # Exactly as the operator divides.
            steps = self.step("divide", self._name(value), self._array(scale))
        else:
            steps = self._name(value.scaled(np.divide, scale))
        arguments = steps, *map(self._array, ends)
        if own.node is self._last:
            return _Pending.of(self.step("quantise", *arguments, self._array(zero)))
        self._rounded[own.node.outputs[0]] = zero
        return _Pending.of(self.step("round", *arguments))

    def _dequantised(self, own: Quantiser) -> _Pending:
        assert own.numbers
        scale, zero = own.numbers
        value = self._values.get(own.data) or _Pending.of(self.operand(own.data, "bytes"))
        shift = np.float32(self._rounded.get(own.data, 0)) - zero
        if own.data not in self._rounded or shift.any():
            value = value.shifted(shift)
        if self._last.op_type != QUANTISE:  # The zero point must give exactly 0.
            value = _Pending.of(self._name(value))
        return value.scaled(np.multiply, scale)

    def _value(self, term: Term) -> _Pending:
        assert isinstance(term, ir.Value)
        if term not in self._values:
            source = fusable_quantiser(nodes.producer(term), DEQUANTISE)
            is_bytes = source and source.data.dtype == ir.DataType.UINT8
            if source and is_bytes and self.kind_of(term) == "element":
                self._values[term] = self._dequantised(source)
            else:
                self._values[term] = _Pending.of(self.operand(term, self.kind_of(term)))
        return self._values[term]

    def _linear(self, term: Term) -> _Pending:
        value = self._value(term)
        is_computed = id(value) in self._computed
        return _Pending.of(self._name(value)) if value.bounds or is_computed else value

    def _constant(self, term: Term) -> Array | None:
        """If it is finite, and the same in every row."""
        data = nodes.constant(term) if isinstance(term, ir.Value) else np.asarray(term, np.float32)
        if data is None or (
            isinstance(term, ir.Value) and data.size > 1 and self.kind_of(term) == "element"
        ):
            return None
        return data.ravel() if np.isfinite(data).all() else None

    def _argument(self, term: Term) -> str | float:
        return self._name(self._value(term)) if isinstance(term, ir.Value) else term

    def _array(self, values: Array) -> str:
        operand = new_constant(np.ravel(values).astype(np.float32))
        return self.operand(operand, self.kind_of(operand))

    def _name(self, value: _Pending) -> str:
        """Writes the steps that it has put off."""
        if id(value) not in self._computed:
            self._computed[id(value)] = value, self._compute(value)
        return self._computed[id(value)][1]

    def _compute(self, value: _Pending) -> str:
        total = None if value.shift is None else self._array(value.shift)
        for name, factor in value.terms:
            term = name if factor is None else self.step("multiply", name, self._array(factor))
            total = self.step("add", term, total) if total else term
        assert total is not None
        match value.bounds:
            case (low,):
                return self.step("at_least", total, float(low[0]))
            case (low, high):
                return self.step("clip", total, self._array(low), self._array(high))
        return total
