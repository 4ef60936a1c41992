"""Makes a model's random operators functions of one more input, the random state.

The state is a seed and the number of the call. Each operator derives a key from it, and from the
rounds of the loops around it. All that is left of them is `RandomUniformLike` nodes whose input
is filled with such a key, and `operators/random.py` hashes that with each element's position.
"""

import hashlib
import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from tunery.errors import quoted, unsupported_operators
from tunery_compiler.graph import nodes

STATE = "tunery.random_state"  # The input's name.
UNIFORM = "RandomUniformLike"
_OPSET = 15  # The new nodes mean the same from opset 9 on, but CastLike came later.

_FLOAT, _INT32, _INT64 = ir.DataType.FLOAT, ir.DataType.INT32, ir.DataType.INT64


@dataclass(frozen=True)
class _Context:
    state: ir.Value
    opset: int
    key_type: ir.DataType


class _Draws:
    """Writes the nodes that stand for one random operator, before it."""

    def __init__(
        self, node: ir.Node, number: int, rounds: Sequence[ir.Value], context: _Context
    ) -> None:
        self.node, self._context = node, context
        seed, state = nodes.attribute(node, "seed"), self.cast(context.state, context.key_type)
        key = self.add("Mul", self.add("Gather", state, self.constant(1)), self._scattered("call"))
        if seed is None:
            given = self.add("Gather", state, self.constant(0))
            key = self.add("Add", key, self.add("Mul", given, self._scattered("seed")))
        # As in ONNX Runtime, nodes with the same seed draw the same values.
        stream = f"node {number}" if seed is None else f"seed {float(seed)}"
        key = self.add("Add", key, self._scattered(stream))
        for each in rounds:
            key = self.add("Add", key, self.cast(self.scalar(each), context.key_type))
            key = self.add("Mul", key, self._scattered("round"))
        self._key = key

    def _scattered(self, text: str) -> ir.Value:
        """An odd number with no pattern, so that the keys of different draws lie far apart."""
        dtype = self._context.key_type.numpy()
        return self.constant(np.frombuffer(hashlib.sha256(text.encode()).digest(), dtype)[0] | 1)

    def scalar(self, value: ir.Value) -> ir.Value:
        return self.add("Reshape", value, self.constant(np.zeros(0, np.int64)))

    def add(self, op_type: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        return _insert(self.node, op_type, inputs, attributes)

    def constant(self, values: ArrayLike) -> ir.Value:
        data = np.asarray(values, np.float32 if isinstance(values, float) else None)
        return self.add("Constant", value=ir.tensor(data))

    def times(self, value: ir.Value, factor: float) -> ir.Value:
        return value if factor == 1 else self.add("Mul", value, self.constant(factor))

    def plus(self, value: ir.Value, term: float) -> ir.Value:
        return value if term == 0 else self.add("Add", value, self.constant(term))

    def cast(self, value: ir.Value, dtype: int, like: ir.Value | None = None) -> ir.Value:
        """To `dtype` or, if that is 0, to the type of `like`."""
        if dtype or like is None or self._context.opset < _OPSET:
            return self.add("Cast", value, to=int(dtype or (like and like.dtype) or _FLOAT))
        return self.add("CastLike", value, like)

    def uniform(self, shape: ir.Value) -> ir.Value:
        """Strictly between 0 and 1, in float32. Each use has other values."""
        self._key = self.add("Add", self._key, self._scattered("use"))
        return self.add(UNIFORM, self.add("Expand", self._key, shape), dtype=int(_FLOAT))

    def normal(self, shape: ir.Value) -> ir.Value:
        """By the Box-Muller transform."""
        radius = self.add("Sqrt", self.times(self.add("Log", self.uniform(shape)), -2.0))
        return self.add("Mul", radius, self.add("Cos", self.times(self.uniform(shape), math.tau)))

    def shape(self, like: ir.Value | None, sizes: Sequence[int] | None) -> ir.Value:
        if like is not None:
            return self.add("Shape", like)
        if sizes is None or min(sizes, default=0) < 0:
            raise nodes.invalid(self.node, "its shape", "it is missing, or has a negative size")
        return self.constant(np.array(sizes, np.int64))


def _uniform(
    draws: _Draws,
    like: ir.Value | None = None,
    *,
    shape: Sequence[int] | None = None,
    low: float = 0.0,
    high: float = 1.0,
    dtype: int = 0,
) -> list[ir.Value]:
    spread = draws.times(draws.uniform(draws.shape(like, shape)), float(high - low))
    return [draws.cast(draws.plus(spread, float(low)), dtype, like)]


def _normal(
    draws: _Draws,
    like: ir.Value | None = None,
    *,
    shape: Sequence[int] | None = None,
    mean: float = 0.0,
    scale: float = 1.0,
    dtype: int = 0,
) -> list[ir.Value]:
    spread = draws.times(draws.normal(draws.shape(like, shape)), float(scale))
    return [draws.cast(draws.plus(spread, float(mean)), dtype, like)]


def _bernoulli(draws: _Draws, chances: ir.Value, *, dtype: int = 0) -> list[ir.Value]:
    """ONNX's function for it compares the other way round, against ONNX's own description."""
    uniform = draws.uniform(draws.add("Shape", chances))
    return [draws.cast(draws.add("Less", uniform, draws.cast(chances, _FLOAT)), dtype, chances)]


def _multinomial(
    draws: _Draws, logits: ir.Value, *, sample_size: int = 1, dtype: int = _INT32
) -> list[ir.Value]:
    """The largest logit after Gumbel noise. Unlike a running sum, that hides no rare class."""
    if sample_size < 1:
        raise nodes.invalid(draws.node, "its sample_size", "it is not positive")
    shape = draws.add("Concat", draws.constant([sample_size]), draws.add("Shape", logits), axis=0)
    noise = draws.add("Log", draws.add("Neg", draws.add("Log", draws.uniform(shape))))
    scores = draws.add("Sub", draws.add("LogSoftmax", draws.cast(logits, _FLOAT), axis=1), noise)
    winners = draws.add("ArgMax", scores, axis=2, keepdims=0)
    return [draws.cast(draws.add("Transpose", winners, perm=[1, 0]), dtype)]


def _dropout(
    draws: _Draws, data: ir.Value, ratio: ir.Value | None, training: ir.Value
) -> list[ir.Value]:
    ratio = ratio or draws.constant(0.5)
    checked = draws.add("Dropout", data, ratio, training)  # Its converter only checks the ratio.
    share = draws.add("Mul", draws.cast(ratio, _FLOAT), draws.cast(training, _FLOAT))
    share = draws.scalar(share)
    kept = draws.add("Less", share, draws.uniform(draws.add("Shape", data)))
    rest = draws.add("Sub", draws.constant(1.0), share)
    factors = draws.cast(draws.add("Div", draws.cast(kept, _FLOAT), rest), 0, data)
    return [draws.add("Mul", checked, factors), kept]


_SPELLINGS: dict[str, Callable[..., list[ir.Value]]] = {
    **dict.fromkeys(("RandomUniform", "RandomUniformLike"), _uniform),
    **dict.fromkeys(("RandomNormal", "RandomNormalLike"), _normal),
    "Bernoulli": _bernoulli,
    "Multinomial": _multinomial,
    "Dropout": _dropout,
}
MAY_BE_RANDOM = frozenset(_SPELLINGS)


def is_random(node: ir.Node) -> bool:
    if not nodes.is_operator(node, "Dropout"):
        return nodes.is_operator(node, *MAY_BE_RANDOM)
    ratio, training = [*node.inputs, None, None][1:3]
    return training is not None and not (_is_zero(training) or (ratio and _is_zero(ratio)))


def _is_zero(value: ir.Value) -> bool:
    while source := nodes.producer(value, "Identity"):
        value = nodes.operands(source)[0]
    tensor = None if value.is_graph_input() else ir.convenience.get_const_tensor(value)
    return tensor is not None and not tensor.numpy().any()


def add_random_state(
    graph: ir.Graph, opset: int = _OPSET, key_type: ir.DataType = ir.DataType.UINT64
) -> ir.Value | None:
    """Returns the new last input, if the graph needs one. `opset` is the new nodes'.

    Keys wrap round. In an artifact only uint64 does that, and old opsets have only int64.
    """
    state = ir.Value(name=STATE, type=ir.TensorType(_INT64), shape=ir.Shape([2]))
    found = list(_random_nodes(graph, ()))
    for number, (node, rounds) in enumerate(found):
        spell = _SPELLINGS[node.op_type]
        attributes = {name: each.value for name, each in node.attributes.items() if name != "seed"}
        if unknown := sorted(attributes.keys() - inspect.signature(spell).parameters.keys()):
            raise _unsupported(node, f"with the attribute {quoted(unknown)}")
        draws = _Draws(node, number, rounds, _Context(state, opset, key_type))
        try:
            call = inspect.signature(spell).bind(draws, *node.inputs, **attributes)
        except TypeError as error:
            raise nodes.invalid(node, "its inputs and attributes", str(error)) from error
        _replace(node, spell(*call.args, **call.kwargs))
    if found:
        graph.inputs.append(state)
    return state if found else None


def _random_nodes(
    graph: ir.Graph, rounds: tuple[ir.Value, ...]
) -> Iterator[tuple[ir.Node, tuple[ir.Value, ...]]]:
    """Each with the numbers of the rounds that its loops are in."""
    for node in list(graph):
        if is_random(node):
            yield node, rounds
        for inner in nodes.subgraphs(node):
            if first := next(filter(is_random, inner.all_nodes()), None):
                yield from _random_nodes(inner, (*rounds, *_round_of(node, inner, first)))


def _round_of(owner: ir.Node, body: ir.Graph, random: ir.Node) -> Sequence[ir.Value]:
    if nodes.is_operator(owner, "If", "Loop"):
        return body.inputs[:1]
    if not nodes.is_operator(owner, "Scan") or None in owner.inputs or not len(body):
        raise _unsupported(random, f"inside this {owner.op_type}")
    # A Scan does not tell its body the round, so it gets one more state, which counts.
    zero = _insert(owner, "Constant", [], {"value": ir.tensor(np.int64(0))})
    counter = ir.Value(name=nodes.new_name(), type=ir.TensorType(_INT64), shape=ir.Shape([]))
    one = _insert(body[0], "Constant", [], {"value": ir.tensor(np.int64(1))})
    following = _insert(body[1], "Add", [counter, one], {})
    following.type = counter.type
    body.inputs.insert(0, counter)
    body.outputs.insert(0, following)
    count = 1 + len(owner.outputs)
    longer = _new_node(owner, "Scan", [zero, *owner.inputs], dict(owner.attributes), count)
    longer.version = owner.version
    owner.attributes.clear()
    _replace(owner, longer.outputs[1:])
    return [counter]


def _new_node(
    place: ir.Node,
    op_type: str,
    inputs: Sequence[ir.Value | None],
    attributes: dict[str, Any],
    count: int = 1,
) -> ir.Node:
    outputs = [ir.Value(name=nodes.new_name()) for _ in range(count)]
    added = ir.node(op_type, inputs, attributes, outputs=outputs, version=_OPSET)
    place.prepend(added)
    nodes.absorb(added, [place])
    return added


def _insert(
    place: ir.Node, op_type: str, inputs: Sequence[ir.Value | None], attributes: dict[str, Any]
) -> ir.Value:
    return _new_node(place, op_type, inputs, attributes).outputs[0]


def _replace(node: ir.Node, results: Sequence[ir.Value]) -> None:
    for old, new in zip(node.outputs, results, strict=False):
        if old.name:
            new.name, new.type = old.name, old.type
            old.replace_all_uses_with(new, replace_graph_outputs=True)
    nodes.remove(node)


def _unsupported(node: ir.Node, form: str) -> Exception:
    return unsupported_operators({f"{node.op_type} {form}": nodes.sources_of(node)})
