"""Writes an MXNet model as ONNX, for given inputs."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tunery.documents import FixedTensor
from tunery.errors import InputError, last_line, quoted, unsupported_operators
from tunery_formats.mxnet import signature
from tunery_formats.mxnet.builder import Builder, Tensor, check_size
from tunery_formats.mxnet.operators import OPERATORS, Call, Unsupported
from tunery_formats.mxnet.params import Parameter, read_params
from tunery_formats.mxnet.symbol import VARIABLE, Node, Symbol, read_symbol
from tunery_formats.uploads import Upload

# What a converter raises when a node's inputs or attributes are not as MXNet demands.
_MISMATCHES = (ArithmeticError, LookupError, TypeError, ValueError)
_CASTS = ("Cast", "cast", "amp_cast")


def convert(symbol_file: Path, params_file: Path, inputs: Sequence[FixedTensor], to: Path) -> None:
    symbol = read_symbol(Upload(name=symbol_file.name, path=symbol_file))
    parameters = read_params(Upload(name=params_file.name, path=params_file))
    nodes = signature.needed_nodes(symbol)
    _check_operators(nodes)
    # A recurrent network's first state is zeros whose batch size is open. MXNet infers it from
    # the nodes after it. Here each of the inputs' sizes is tried, and those nodes refuse the rest.
    errors = []
    for open_size in dict.fromkeys([*(size for spec in inputs for size in spec.shape), 1]):
        conversion = _Conversion(symbol, parameters, inputs, open_size)
        try:
            with np.errstate(all="ignore"):
                conversion.run(nodes).save(to)
            return
        except InputError as error:
            errors.append((len(conversion.values), error))
            if not conversion.has_open_sizes:
                break
    raise max(errors, key=lambda failure: failure[0])[1]  # The attempt that came furthest.


def _check_operators(nodes: list[Node]) -> None:
    unknown = defaultdict(list)
    for node in nodes:
        if node.operator != VARIABLE and node.operator not in OPERATORS:
            unknown[node.operator].append(node.name)
    if unknown:
        raise unsupported_operators(unknown)


@dataclass(frozen=True)
class _Value:
    tensor: Tensor
    # What is float16 in MXNet is computed in float32, which on a CPU is faster and more exact.
    is_half: bool = False

    @classmethod
    def of(cls, tensor: Tensor, inherits_half: bool = False) -> "_Value":
        tensor = tensor if tensor.rank else tensor.reshape(1)  # MXNet has no rank 0.
        if tensor.dtype == np.float16:
            return cls(tensor.cast(np.float32), True)
        return cls(tensor, inherits_half and tensor.dtype == np.float32)


class _Conversion:
    def __init__(
        self,
        symbol: Symbol,
        parameters: dict[str, Parameter],
        inputs: Sequence[FixedTensor],
        open_size: int,
    ) -> None:
        self._symbol = symbol
        self._parameters = parameters
        self._open_size = open_size
        self._output_names = signature.output_names(symbol)
        self._graph = Builder([*(spec.name for spec in inputs), *self._output_names])
        self._variables = {s.name: self._graph.input(s.name, s.shape, s.dtype) for s in inputs}
        self.values: dict[Node, list[_Value]] = {}
        self.has_open_sizes = False

    def run(self, nodes: list[Node]) -> Builder:
        for node in nodes:
            self._graph.node_name = node.name
            inputs = [self._value(*entry) for entry in signature.used_inputs(node)]
            try:
                self.values[node] = self._results(node, inputs)
            except Unsupported as error:
                raise InputError(
                    "unsupported_operator",
                    f"Tunery cannot compile {node.operator} with {error} ({quoted([node.name])}). "
                    "Export the model without that.",
                ) from error
            except _MISMATCHES as error:
                raise _mismatch(node, [value.tensor for value in inputs], error) from error
        for name, head in zip(self._output_names, self._symbol.heads, strict=True):
            value = self._value(*head)
            self._graph.output(
                name, value.tensor.cast("float16") if value.is_half else value.tensor
            )
        return self._graph

    def _value(self, node: Node, index: int) -> _Value:
        if index >= len(self.values[node]):
            raise InputError(
                "unsupported_operator",
                f"The model uses output {index} of {node.operator} ({quoted([node.name])}), which "
                "only training computes. Export the model without that.",
            )
        return self.values[node][index]

    def _results(self, node: Node, inputs: list[_Value]) -> list[_Value]:
        if node.operator == VARIABLE:
            return [_Value.of(self._variable(node.name))]
        call = Call(node.attributes, self._graph, self._take_open_size)
        results = OPERATORS[node.operator].convert(call, *(value.tensor for value in inputs))
        widens = node.operator == "amp_multicast" and not call.flag("cast_narrow")
        halves = [value.is_half for value in inputs]
        is_half = node.operator not in _CASTS and (all(halves) if widens else any(halves))
        tensors = [results] if isinstance(results, Tensor) else results
        return [_Value.of(tensor, is_half) for tensor in tensors]

    def _variable(self, name: str) -> Tensor:
        if name not in self._variables:
            check_size(self._parameters[name].shape)
            self._variables[name] = self._graph.constant(self._parameters[name].load())
        return self._variables[name]

    def _take_open_size(self) -> int:
        self.has_open_sizes = True
        return self._open_size


def _mismatch(node: Node, inputs: list[Tensor], error: Exception) -> InputError:
    given = ", ".join(f"{tensor.dtype}{list(tensor.shape)}" for tensor in inputs)
    problem = f"cannot take {given}" if given else "is not valid"
    kind = "Variable" if node.operator == VARIABLE else f"{node.operator} node"
    return InputError(
        "invalid_model",
        f"{kind} {node.name!r} {problem}: {last_line(error)}. "
        "Check the inputs' shapes and types, or export the model again.",
    )
