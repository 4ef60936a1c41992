"""The table of operators that ONNX itself lacks, and that are spelled out in those that it has.

An expansion takes a `Spelling`, the node's inputs by position and its attributes by name. An
attribute that it does not name is refused. It gives a value, or a tuple of them, with None for a
result that the model does not use.
"""

import inspect
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from tunery.errors import InputError, unsupported_operators
from tunery_compiler.frontend.data_sizes import Measurer
from tunery_compiler.graph import conditions, nodes
from tunery_compiler.graph.rewrite import Rewrite, new_constant
from tunery_compiler.workloads import dims
from tunery_compiler.workloads.dims import Dim
from tunery_compiler.workloads.signature import Shape

MICROSOFT, ML = "com.microsoft", "ai.onnx.ml"
_CHECKED = (int, float, str, ir.Value)

Function = TypeVar("Function", bound=Callable[..., Any])
Shared = TypeVar("Shared")


@dataclass(frozen=True)
class Expansion:
    expand: Callable[..., Any]
    attributes: frozenset[str]
    applies: Callable[[ir.Node], bool]


EXPANSIONS: dict[str, Expansion] = {}


class Spelling(Rewrite):
    """The nodes that stand for one. No schema has checked its inputs."""

    def __init__(self, node: ir.Node, measurer: Measurer | None) -> None:
        super().__init__(node)
        self.node, self._measurer = node, measurer

    def once(self, key: Hashable, make: Callable[[], Shared]) -> Shared:
        """What many layers need alike, such as a mask, is written by the first."""
        made = self._graph.meta.setdefault("spelled", {})
        if (self._graph, key) not in made:  # A copy of the graph has its meta too.
            made[self._graph, key] = make()
        return made[self._graph, key]

    def size_in(self, value: ir.Value) -> Dim:
        """The one integer that it holds. If that is data, it gets a name."""
        self.require(dims.product(self.shape(value)) == 1, "a length is not a single number")
        if (known := nodes.integers(value)) is not None:
            return known.item()
        if self._measurer is None:
            raise self.unsupported("a length that depends on data, on a GPU")
        shape = self.reshape(self.operator("Cast", value, to=ir.DataType.INT64), [1])
        reader = self.operator(
            "Identity", zeros := self.operator("ConstantOfShape", shape)
        ).producer()
        assert reader is not None
        nodes.set_shape(zeros, [None])
        self._measurer.measure(zeros, self._graph)
        return nodes.shape(*nodes.operands(reader))[0]

    def wants(self, result: int) -> bool:
        return any(map(nodes.is_used, self.node.outputs[result : result + 1]))

    def shape(self, value: ir.Value, *ranks: int) -> Shape:
        """It must have one of `ranks`, if any are given."""
        if not nodes.has_shape(value):
            raise self.unsupported("an input whose shape depends on data")
        self.require(not ranks or len(nodes.shape(value)) in ranks, "an input has a wrong rank")
        return nodes.shape(value)

    def number(self, value: ArrayLike, like: ir.Value) -> ir.Value:
        if like.dtype in nodes.FLOATS_OF_16_BITS:  # A folded Cast keeps the unrounded number.
            return self.operator("Cast", new_constant(np.asarray(value, np.float32)), to=like.dtype)
        return new_constant(np.asarray(value, nodes.dtype(like)))

    def require(self, holds: object, problem: str) -> None:
        if not holds:
            raise nodes.invalid(self.node, nodes.describe_inputs(self.node), problem)

    def require_equal(self, one: Dim, other: Dim, problem: str) -> None:
        """Open sizes are compared in each run."""
        conditions.require_equal(self.node, one, other, problem)

    def unsupported(self, form: str) -> InputError:
        what = f"{nodes.operator_of(self.node)} with {form}"
        return unsupported_operators({what: nodes.sources_of(self.node)})


def expands(
    domain: str,
    *operators: str,
    also: Iterable[str] = (),
    when: Callable[[ir.Node], bool] = lambda _: True,
) -> Callable[[Function], Function]:
    """`also` are attributes that the function takes without naming them.

    `when` picks the nodes to expand, of an operator that ONNX has too.
    """

    def register(function: Function) -> Function:
        attributes = frozenset([*inspect.signature(function).parameters, *also])
        names = (f"{domain}.{operator}".lstrip(".") for operator in operators)
        EXPANSIONS.update(dict.fromkeys(names, Expansion(function, attributes, when)))
        return function

    return register


def can_expand(node: ir.Node) -> bool:
    expansion = EXPANSIONS.get(nodes.operator_of(node))
    if expansion is None or not expansion.applies(node):
        return False
    return node.attributes.keys() <= expansion.attributes


def expand(node: ir.Node, measurer: Measurer | None = None) -> None:
    """Its inputs must have their types. One that is left out is None."""
    spelling, inputs = Spelling(node, measurer), list(node.inputs)
    while inputs and inputs[-1] is None:
        inputs.pop()
    attributes = {name: each.value for name, each in node.attributes.items()}
    function = EXPANSIONS[nodes.operator_of(node)].expand
    try:
        call = inspect.signature(function).bind(spelling, *inputs, **attributes)
    except TypeError as error:
        raise nodes.invalid(node, "its inputs and attributes", str(error)) from error
    for name, given in call.arguments.items():
        own = call.signature.parameters[name]
        if own.annotation in _CHECKED and own.kind not in (own.VAR_POSITIONAL, own.VAR_KEYWORD):
            problem = f"its {name} is missing or of a wrong type"
            spelling.require(isinstance(given, own.annotation), problem)
    results = function(*call.args, **call.kwargs)
    spelling.finish(*(results if isinstance(results, tuple) else (results,)))
    if node.graph is not None:
        raise spelling.unsupported("all of these results")
