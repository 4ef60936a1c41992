"""Writes an MXNet model as ONNX, for given inputs."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tunery.documents import InputTensor
from tunery.errors import InputError, last_line, quoted, unsupported_operators
from tunery_formats.mxnet import signature
from tunery_formats.mxnet.builder import Builder, Tensor
from tunery_formats.mxnet.operators import OPERATORS, Call, Unsupported
from tunery_formats.mxnet.params import Parameter, read_params
from tunery_formats.mxnet.sizes import NeedsFixedSize, Size, check_size, is_fixed
from tunery_formats.mxnet.symbol import VARIABLE, Node, Symbol, read_symbol
from tunery_formats.uploads import Upload

# What a converter raises when a node's inputs or attributes are not as MXNet demands.
_MISMATCHES = (ArithmeticError, LookupError, TypeError, ValueError)
_CASTS = ("Cast", "cast", "amp_cast")


def convert(symbol_file: Path, params_file: Path, inputs: Sequence[InputTensor], to: Path) -> None:
    symbol = read_symbol(Upload(name=symbol_file.name, path=symbol_file))
    parameters = read_params(Upload(name=params_file.name, path=params_file))
    nodes = signature.needed_nodes(symbol)
    _check_operators(nodes)
    # A recurrent network's first state is zeros whose batch size is unknown. MXNet infers it from
    # the nodes after it. Here each of the inputs' sizes is tried, and those nodes refuse the rest.
    errors, graphs = [], []
    for guess in range(len(_Conversion(symbol, parameters, inputs).guesses)):
        conversion = _Conversion(symbol, parameters, inputs, guess)
        try:
            with np.errstate(all="ignore"):
                graphs.append(conversion.run(nodes))
        except InputError as error:
            errors.append((len(conversion.values), error))
        if not conversion.has_guessed or (graphs and not graphs[-1].doubts):
            break
    if not graphs:
        raise max(errors, key=lambda failure: failure[0])[1]  # The attempt that came furthest.
    min(graphs, key=lambda graph: graph.doubts).save(to)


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
        inputs: Sequence[InputTensor],
        guess: int = 0,
    ) -> None:
        self._symbol = symbol
        self._parameters = parameters
        self._guess = guess
        self._output_names = signature.output_names(symbol)
        self._graph = Builder([*(spec.name for spec in inputs), *self._output_names])
        self._variables = {spec.name: self._graph.input(spec) for spec in inputs}
        sizes = (size for tensor in self._variables.values() for size in tensor.shape)
        self.guesses = list(dict.fromkeys([*sizes, 1]))
        self.values: dict[Node, list[_Value]] = {}
        self.has_guessed = False

    def run(self, nodes: list[Node]) -> Builder:
        for node in nodes:
            self._graph.node_name = node.name
            inputs = [self._value(*entry) for entry in signature.used_inputs(node)]
            try:
                self.values[node] = self._results(node, inputs)
            except (Unsupported, NeedsFixedSize) as error:
                is_size = isinstance(error, NeedsFixedSize)
                advice = "Give that size a number" if is_size else "Export the model without that"
                raise InputError(
                    "unsupported_operator",
                    f"Tunery cannot compile {node.operator} with {error} ({quoted([node.name])}). "
                    f"{advice}.",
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
        call = Call(node.attributes, self._graph, self._guess_size)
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

    def _guess_size(self) -> Size:
        self.has_guessed = True
        return self.guesses[self._guess]


def _mismatch(node: Node, inputs: list[Tensor], error: Exception) -> InputError:
    given = ", ".join(f"{tensor.dtype}{list(tensor.shape)}" for tensor in inputs)
    problem = f"cannot take {given}" if given else "is not valid"
    kind = "Variable" if node.operator == VARIABLE else f"{node.operator} node"
    advice = (
        "Check the inputs' shapes and types, or export the model again"
        if all(is_fixed(*tensor.shape) for tensor in inputs)
        else "Give a number or a range for each size that the model does not leave open"
    )
    return InputError(
        "invalid_model", f"{kind} {node.name!r} {problem}: {last_line(error)}. {advice}."
    )
