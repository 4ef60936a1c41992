"""The table of operators."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from tunery_formats.mxnet.builder import Tensor
from tunery_formats.mxnet.operators.call import Call

# Takes a `Call`, and then the node's inputs.
Converter = Callable[..., Tensor | Sequence[Tensor]]
OutputNamer = Callable[[Call, int], str]

_Registered = TypeVar("_Registered", bound=Converter)

AFTER_THE_DATA = slice(1, None)
_NONE = slice(0)


@dataclass(frozen=True)
class Operator:
    convert: Converter
    weights: slice  # The inputs that are learned.
    takes_label: bool
    name_output: OutputNamer


OPERATORS: dict[str, Operator] = {}


def numbered(_: Call, index: int) -> str:
    return f"output{index}"


def operator(
    *names: str,
    weights: slice = _NONE,
    takes_label: bool = False,
    name_output: OutputNamer = lambda _call, _index: "output",
) -> Callable[[_Registered], _Registered]:
    def register(convert: _Registered) -> _Registered:
        OPERATORS.update(dict.fromkeys(names, Operator(convert, weights, takes_label, name_output)))
        return convert

    return register
