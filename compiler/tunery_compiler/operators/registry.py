"""The table of converters.

A converter takes the builder, the node's inputs by position and its attributes by name. An
attribute that it does not name is refused. It gives a tensor, or a tuple of them.
"""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import onnx_ir as ir

from tunery_compiler.tensors.builder import Builder
from tunery_compiler.tensors.tensor import Tensor

Function = TypeVar("Function", bound=Callable[..., Any])
Option = TypeVar("Option")
# Many inputs were attributes in older opsets.
Setting = Tensor | Sequence[float] | None


@dataclass(frozen=True)
class Converter:
    convert: Callable[..., Any]
    attributes: frozenset[str]


CONVERTERS: dict[str, Converter] = {}


def converts(*operators: str, also: Iterable[str] = ()) -> Callable[[Function], Function]:
    """`also` are attributes that the function takes without naming them."""

    def register(function: Function) -> Function:
        attributes = frozenset([*inspect.signature(function).parameters, *also])
        CONVERTERS.update(dict.fromkeys(operators, Converter(function, attributes)))
        return function

    return register


def convert(b: Builder, inputs: Sequence[Any], attributes: Mapping[str, Any]) -> tuple[Any, ...]:
    """The results of the builder's present node. An input that is left out is None."""
    given = list(inputs)
    while given and given[-1] is None:
        given.pop()
    results = CONVERTERS[b.node.operator].convert(b, *given, **attributes)
    return results if isinstance(results, tuple) else (results,)


def numbers(setting: Setting) -> list[Any]:
    return setting.numbers() if isinstance(setting, Tensor) else list(setting or ())


def type_named(code: int) -> str:
    return ir.DataType(code).numpy().name


def option(b: Builder, name: str, options: Mapping[str, Option]) -> Option:
    if name not in options:
        raise b.unsupported(f"the setting {name!r}")
    return options[name]
