"""Gives a workload names of its own for a graph's open sizes, so that other models share it."""

import math

from tunery_compiler.workloads import dims
from tunery_compiler.workloads.dims import Dim, Open, Symbol


class KernelSizes:
    def __init__(self) -> None:
        self.values: dict[Symbol, Dim] = {}  # What the kernel is called with.

    def name(self, name: str, size: Dim, least: int = 1) -> Dim:
        """A whole factor stays outside the name, as the 49 does in `49 * rows`.

        The result is typically no less than `least`.
        """
        if not isinstance(size, Open):
            return size
        factor = math.gcd(*size.terms.values())
        # A power of two, so that jobs with similar sizes find each other's records.
        nearest = round(math.log2(max(dims.typical(size) / factor, 1)))
        symbol = Symbol(name, 2 ** max(nearest, math.ceil(math.log2(max(least / factor, 1)))))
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
