"""The kinds of reduction."""

from collections.abc import Callable
from dataclasses import dataclass

from tunery_compiler.tensors import scalars as s
from tunery_compiler.tensors.scalars import Value


@dataclass(frozen=True)
class Combiner:
    """How a reduction joins two values, and what it starts from for a type."""

    join: Callable[[Value, Value], Value]
    start: Callable[[str], Value]


SUM = Combiner(lambda x, y: x + y, lambda _: 0)
PRODUCT = Combiner(lambda x, y: x * y, lambda _: 1)
MAXIMUM = Combiner(s.maximum, lambda dtype: s.limits(dtype)[0])
MINIMUM = Combiner(s.minimum, lambda dtype: s.limits(dtype)[1])
