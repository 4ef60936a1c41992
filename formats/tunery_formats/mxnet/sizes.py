"""Sizes that only a run shows. The graph computes them, and the compiler simplifies that.

Here only products cancel, which a reshape's -1 needs. So `==` says that two sizes are surely equal,
and whether shapes fit is checked at their typical values.
"""

import functools
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

_MOST_ELEMENTS = 2**31 - 1  # As in MXNet's standard builds.
_MOST_COMPUTED = 2**23


class NeedsFixedSize(Exception):
    """The message completes "an operator with ..."."""


@dataclass(frozen=True)
class Axis:
    tensor: str
    index: int
    typical: int


@dataclass(frozen=True)
class Formula:
    op_type: str
    first: "Size"
    second: "Size"
    typical: int


@dataclass(frozen=True)
class Open:
    factors: tuple[Axis | Formula, ...]
    multiple: int = 1

    def __mul__(self, other: "Size") -> "Size":
        other = _as_product(other)
        return _product(self.factors + other.factors, self.multiple * other.multiple)

    def __add__(self, other: "Size") -> "Size":
        return self if other == 0 else _formula("Add", operator.add, self, other)

    __rmul__, __radd__ = __mul__, __add__

    def __sub__(self, other: "Size") -> "Size":
        return self + -1 * other

    def __rsub__(self, other: "Size") -> "Size":
        return -1 * self + other

    def __floordiv__(self, other: "Size") -> "Size":
        """Neither may be negative."""
        divisor = _as_product(other)
        own, theirs = Counter(self.factors), Counter(divisor.factors)
        if self.multiple % divisor.multiple or theirs - own:
            return _formula("Div", operator.floordiv, self, other)
        return _product((own - theirs).elements(), self.multiple // divisor.multiple)

    def __rfloordiv__(self, other: "Size") -> "Size":
        return _formula("Div", operator.floordiv, other, self)

    def __mod__(self, other: int) -> "Size":
        return self - self // other * other

    def __repr__(self) -> str:
        return f"typically {typical(self)}"


Size: TypeAlias = int | Open
Shape = tuple[Size, ...]


def typical(size: Size) -> int:
    if isinstance(size, Open):
        return size.multiple * math.prod(factor.typical for factor in size.factors)
    return size


def typical_shape(shape: Iterable[Size]) -> tuple[int, ...]:
    return tuple(map(typical, shape))


def is_fixed(*sizes: Size | None) -> bool:
    return not any(isinstance(size, Open) for size in sizes)


def fixed(size: Size, role: str) -> int:
    if isinstance(size, Open):
        raise NeedsFixedSize(f"an open {role}")
    return size


def product(sizes: Iterable[Size]) -> Size:
    return functools.reduce(operator.mul, sizes, 1)


def minimum(one: Size, other: Size) -> Size:
    if isinstance(one, Open) or isinstance(other, Open):
        return _formula("Min", min, one, other)
    return min(one, other)


def check_size(shape: Sequence[Size], most: int = _MOST_ELEMENTS) -> None:
    """MXNet has no empty tensors. A step of a conversion may have, at some of its open sizes."""
    is_too_small = any(typical(size) < is_fixed(size) for size in shape)
    if is_too_small or math.prod(typical_shape(shape)) > most:
        raise ValueError(f"it would need a tensor of shape {list(shape)}")


def check_table_size(shape: Sequence[Size]) -> None:
    """For what is computed while compiling, where a few bytes of text must not fill the memory."""
    check_size(shape, _MOST_COMPUTED)


def _as_product(size: Size) -> Open:
    return size if isinstance(size, Open) else Open((), size)


def _product(factors: Iterable[Axis | Formula], multiple: int) -> Size:
    ordered = tuple(sorted(factors, key=repr))
    return Open(ordered, multiple) if ordered and multiple else multiple


def _formula(op_type: str, compute: Callable[[int, int], int], first: Size, second: Size) -> Open:
    return Open((Formula(op_type, first, second, compute(typical(first), typical(second))),))
