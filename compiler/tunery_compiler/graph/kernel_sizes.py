"""Gives a workload names of its own for a graph's open sizes, so that other models share it."""

import math
from collections.abc import Sequence

from tunery_compiler.workloads import dims
from tunery_compiler.workloads.dims import Dim, Open, Symbol

# Times a power of two, as in images of 256 x 256 and of 224 x 224.
USUAL_SIDES, USUAL_AREAS = (1, 7), (1, 49)


class KernelSizes:
    def __init__(self) -> None:
        self.values: dict[Symbol, Dim] = {}  # What the kernel is called with.

    def name(self, name: str, size: Dim, least: int = 1, bases: Sequence[int] = (1,)) -> Dim:
        """A whole factor stays outside the name, as the 49 does in `49 * rows`.

        The name's typical value is one of the `bases` times a power of two, so that jobs with
        similar sizes find each other's records. The result's is no less than `least`.
        """
        if not isinstance(size, Open):
            return size
        factor = math.gcd(*size.terms.values())
        wanted = max(dims.typical(size) / factor, 1)
        values = (base << n for base in bases for n in range(64) if factor * (base << n) >= least)
        symbol = Symbol(name, min(values, key=lambda value: abs(math.log(value / wanted))))
        self.values[symbol] = size // factor
        return dims.named(symbol) * factor

    def express(self, size: Dim) -> Dim | None:
        """As a product of the names given so far, if it is one."""
        product: Dim = 1
        for symbol, value in self.values.items():
            while size != 0 and (rest := dims.exact_quotient(size, value)) is not None:
                size, product = rest, product * dims.named(symbol)
        return product * size if dims.is_fixed(size) else None

    def shared(self, name: str, size: Dim) -> Dim:
        """A new name only if those given so far cannot say it."""
        found = self.express(size)
        return self.name(name, size) if found is None else found
