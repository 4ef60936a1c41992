"""Sizes that only a run shows, and arithmetic on them.

An open size is a polynomial in named sizes, and in quotients, minima and maxima of others. Each has
one spelling. So `==` says that two sizes are equal in every run, and `!=` that they may differ.
"""

import ast
import functools
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from pydantic_core import core_schema

Operation = Literal["quotient", "min", "max", "broadcast"]
Operations = Mapping[Operation, Callable[[Any, Any], Any]]


@dataclass(frozen=True)
class Symbol:
    """A named size. Kernels are chosen for its `typical` value."""

    name: str
    typical: int
    low: int = 0
    high: int | None = None

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class _Call:
    operation: Operation
    first: "Dim"
    second: "Dim"

    def __str__(self) -> str:
        return f"{self.operation}({self.first}, {self.second})"


_Factor = Symbol | _Call
_Product = tuple[_Factor, ...]  # In the order of their spellings.
_Terms = Mapping[_Product, int]


class Open:
    """Make one with `named`. Arithmetic gives an int wherever no name is left."""

    def __init__(self, terms: _Terms) -> None:
        self.terms = dict(sorted(terms.items(), key=lambda term: _order(term[0])))
        self._hash = hash(tuple(self.terms.items()))

    def __reduce__(self) -> tuple[Any, ...]:
        return Open, (self.terms,)  # Another process has other hashes.

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Open) and self.terms == other.terms

    def __hash__(self) -> int:
        return self._hash

    def __add__(self, other: "Dim") -> "Dim":
        total = Counter(self.terms)
        total.update(_terms(other))
        return _sum(total)

    def __mul__(self, other: "Dim") -> "Dim":
        total = Counter[_Product]()
        for own, count in self.terms.items():
            for theirs, factor in _terms(other).items():
                total[tuple(sorted(own + theirs, key=str))] += count * factor
        return _sum(total)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> "Dim":
        return self * -1

    def __sub__(self, other: "Dim") -> "Dim":
        return self + -other

    def __rsub__(self, other: "Dim") -> "Dim":
        return -self + other

    def __floordiv__(self, other: "Dim") -> "Dim":
        return quotient(self, other)

    def __rfloordiv__(self, other: "Dim") -> "Dim":
        return quotient(other, self)

    def __mod__(self, other: "Dim") -> "Dim":
        return self - self // other * other

    def __rmod__(self, other: "Dim") -> "Dim":
        return other - other // self * self

    def __repr__(self) -> str:
        return self._spelling

    @functools.cached_property
    def _spelling(self) -> str:
        products = (
            " * ".join(map(str, factors if count == 1 and factors else (count, *factors)))
            for factors, count in self.terms.items()
        )
        return " + ".join(products).replace("+ -1 * ", "- ").replace("+ -", "- ")

    @functools.cached_property
    def typical(self) -> int:
        return evaluate(self, lambda symbol: symbol.typical)

    @functools.cached_property
    def bounds(self) -> tuple[float, float]:
        terms = (
            functools.reduce(_times, [(count, count), *map(_factor_bounds, factors)])
            for factors, count in self.terms.items()
        )
        lows, highs = zip(*terms, strict=True)
        return sum(lows), sum(highs)

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: object) -> core_schema.CoreSchema:
        """In a record it is its spelling, and the typical value of each name."""

        def stored(dim: Dim) -> Any:
            typical = {symbol.name: symbol.typical for symbol in symbols(dim)}
            return {"size": str(dim), "typical": typical} if typical else dim

        return core_schema.no_info_plain_validator_function(
            _restored, serialization=core_schema.plain_serializer_function_ser_schema(stored)
        )


Dim: TypeAlias = int | Open  # The size of one axis.


def named(symbol: Symbol) -> Dim:
    return symbol.low if symbol.low == symbol.high else Open({(symbol,): 1})


def symbols(*dims: Dim) -> list[Symbol]:
    """Each once, in the order in which they come."""

    def within(dim: Dim) -> Iterator[Symbol]:
        for factor in (factor for factors in _terms(dim) for factor in factors):
            yield from [factor] if isinstance(factor, Symbol) else symbols(*_arguments(factor))

    return list(dict.fromkeys(symbol for dim in dims for symbol in within(dim)))


def is_fixed(*dims: object) -> bool:
    return not any(isinstance(dim, Open) for dim in dims)


def evaluate(dim: Dim, value_of: Callable[[Symbol], Any], using: Operations | None = None) -> Any:
    """With numbers or other sizes for the names. Other kinds of value bring their operations."""

    def factor_value(factor: _Factor) -> Any:
        if isinstance(factor, Symbol):
            return value_of(factor)
        values = (evaluate(each, value_of, using) for each in _arguments(factor))
        return (using or _OPERATIONS)[factor.operation](*values)

    if not isinstance(dim, Open):
        return dim
    terms = dim.terms.items()
    return sum(math.prod(map(factor_value, factors), start=count) for factors, count in terms)


def typical(dim: Dim) -> int:
    return dim.typical if isinstance(dim, Open) else dim


def least(dim: Dim) -> float:
    """No run has less. It need not be reached."""
    return dim.bounds[0] if isinstance(dim, Open) else dim


def greatest(dim: Dim) -> float:
    return dim.bounds[1] if isinstance(dim, Open) else dim


def is_at_most(one: Dim, other: Dim) -> bool:
    """Whether that is sure."""
    if least(other - one) >= 0:
        return True
    if (call := _as_call(one)) and call.operation in ("min", "max"):
        holds = any if call.operation == "min" else all
        if holds(is_at_most(each, other) for each in _arguments(call)):
            return True
    if (call := _as_call(other)) and call.operation in ("min", "max"):
        holds = all if call.operation == "min" else any
        return holds(is_at_most(one, each) for each in _arguments(call))
    return False


def minimum(one: Dim, other: Dim) -> Dim:
    if is_at_most(one, other) or is_at_most(other, one):
        return one if is_at_most(one, other) else other
    return _called("min", *sorted((one, other), key=str))


def maximum(one: Dim, other: Dim) -> Dim:
    if is_at_most(one, other) or is_at_most(other, one):
        return other if is_at_most(one, other) else one
    return _called("max", *sorted((one, other), key=str))


def broadcast(one: Dim, other: Dim) -> Dim:
    """For two sizes that are equal, or of which one is 1."""
    for kept, dropped in ((one, other), (other, one)):
        if dropped == 1 or (not isinstance(kept, Open) and kept != 1):
            return kept
    for kept, dropped in ((one, other), (other, one)):
        is_never_one = least(kept) > 1 or math.gcd(*_terms(kept).values()) > 1
        if is_never_one or _broadcast_parts(dropped) <= _broadcast_parts(kept):
            return kept
    for kept, dropped in ((one, other), (other, one)):
        # Such as a length, and as many of a table's 512 positions as there are.
        call = _as_call(dropped)
        limits = set(_arguments(call)) if call and call.operation == "min" else set()
        if kept in limits and all(least(each) >= 1 for each in limits - {kept}):
            return kept
    parts = sorted(_broadcast_parts(one) | _broadcast_parts(other), key=str)
    return functools.reduce(functools.partial(_called, "broadcast"), parts)


def quotient(total: Dim, size: Dim) -> Dim:
    """Rounded down. `size` must not be negative, and with 0 the result is any number."""
    if isinstance(size, Open):
        content = math.gcd(*size.terms.values())
        exact = exact_quotient(total, size // content)
        return _called("quotient", total, size) if exact is None else exact // content
    size = max(size, 1)
    if not isinstance(total, Open):
        return total // size
    whole = _sum({factors: count // size for factors, count in total.terms.items()})
    rest = total - whole * size
    if not isinstance(rest, Open) or (least(rest) >= 0 and greatest(rest) < size):
        return whole
    common = math.gcd(size, *(count for factors, count in rest.terms.items() if factors))
    rest, size = (
        Open({f: n // common for f, n in rest.terms.items() if n >= common}),
        size // common,
    )
    for factors, count in rest.terms.items():  # Halving twice is one quotient.
        inner = _as_call(Open({factors: count}))
        if inner and inner.operation == "quotient" and isinstance(inner.second, int):
            others = rest - Open({factors: count})
            return whole + (inner.first + others * inner.second) // (inner.second * size)
    return whole + _called("quotient", rest, size)


def exact_quotient(total: Dim, size: Dim) -> Dim | None:
    """None unless `size` is a factor of `total` in every run."""
    if size == 0:
        return None
    result: Dim = 0
    divisor, divisor_count = next(iter(_terms(size).items()))
    while total != 0:
        factors, count = next(iter(_terms(total).items()))
        if count % divisor_count or Counter(divisor) - Counter(factors):
            return None
        left_over = sorted((Counter(factors) - Counter(divisor)).elements(), key=str)
        term = _sum({tuple(left_over): count // divisor_count})
        result, total = result + term, total - term * size
    return result


def product(dims: Iterable[Dim]) -> Dim:
    return functools.reduce(operator.mul, dims, 1)


_OPERATIONS: Operations = {
    "quotient": quotient,
    "min": minimum,
    "max": maximum,
    "broadcast": broadcast,
}


def _terms(dim: Dim) -> _Terms:
    return dim.terms if isinstance(dim, Open) else {(): operator.index(dim)}


def _sum(terms: _Terms) -> Dim:
    kept = {factors: count for factors, count in terms.items() if count}
    return Open(kept) if any(kept) else kept.get((), 0)


def _order(factors: _Product) -> tuple[int, list[str]]:
    """The highest degree first, as long division needs."""
    return -len(factors), list(map(str, factors))


def _called(operation: Operation, first: Dim, second: Dim) -> Dim:
    return Open({(_Call(operation, first, second),): 1})


def _as_call(dim: Dim) -> _Call | None:
    match list(_terms(dim).items()):
        case [((_Call() as call,), 1)]:
            return call
    return None


def _arguments(call: _Call) -> tuple[Dim, Dim]:
    return call.first, call.second


def _broadcast_parts(dim: Dim) -> set[Dim]:
    if (call := _as_call(dim)) and call.operation == "broadcast":
        return _broadcast_parts(call.first) | _broadcast_parts(call.second)
    return {dim}


def _times(one: tuple[float, float], other: tuple[float, float]) -> tuple[float, float]:
    corners = [x * y if x and y else 0 for x in one for y in other]
    return min(corners), max(corners)


def _factor_bounds(factor: _Factor) -> tuple[float, float]:
    if isinstance(factor, Symbol):
        return factor.low, math.inf if factor.high is None else factor.high
    lows, highs = ([bound(each) for each in _arguments(factor)] for bound in (least, greatest))
    if factor.operation == "quotient":
        if isinstance(factor.second, Open):
            return min(lows[0], 0), max(highs[0], 0)
        low, high = (n // factor.second if math.isfinite(n) else n for n in (lows[0], highs[0]))
        return low, high
    low = max(lows) if factor.operation == "max" else min(lows)
    return low, min(highs) if factor.operation == "min" else max(highs)


_SIGNS: dict[type, Callable[..., Dim]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
}


def _restored(given: Any) -> Dim:
    def value(node: ast.expr) -> Dim:
        match node:
            case ast.Constant(int(number)):
                return number
            case ast.Name(name):
                return named(Symbol(name, operator.index(given["typical"][name])))
            case ast.UnaryOp(ast.USub(), operand):
                return -value(operand)
            case ast.BinOp(left, sign, right):
                return _SIGNS[type(sign)](value(left), value(right))
            case ast.Call(ast.Name("quotient" | "min" | "max" as name), [first, second]):
                return _OPERATIONS[name](value(first), value(second))
        raise ValueError(f"{given!r} is no size")

    try:
        return (
            given if isinstance(given, Open) else value(ast.parse(given["size"], mode="eval").body)
        )
    except (TypeError, LookupError, SyntaxError) as error:
        raise ValueError(f"{given!r} is no size") from error
