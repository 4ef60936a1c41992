"""CUDA kernels for products, convolutions of one group and attention, in tiles of several sizes."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from tunery_compiler.codegen.gpu_rules import by_rules
from tunery_compiler.codegen.gpu_tiles import SIDE, TiledProducts
from tunery_compiler.kernels.scheduled import definitions
from tunery_compiler.kernels.scheduled.template import DefinedTemplate
from tunery_compiler.kernels.space import Knobs
from tunery_compiler.target import Target
from tunery_compiler.workloads import Attention, Conv, Dense, MatMul, Workload
from tunery_compiler.workloads.signature import fixed

FEWEST_ROWS = 8  # With fewer, most of a tile would be padding.

_TILES = ((1, 1, 128), (1, 1, 64), (2, 2, 64), (2, 2, 32), (2, 2, 16), (4, 2, 32), (4, 4, 32))
# Cycles, fitted on an H200: of a launch, of loading a tile, and of each value that a thread reads
# from it. Alone on a multiprocessor a block waits for those reads, and among others it takes turns.
_LAUNCH, _LOAD, _READ_ALONE, _READ_IN_TURNS = 2000, 600, 10, 5
_MULTIPROCESSORS = 128


class _Product(NamedTuple):
    batch: int
    rows: int
    columns: int
    depth: int


class GpuTilesTemplate(DefinedTemplate[Workload]):
    name = "gpu_tiles"
    version = 1

    @staticmethod
    def accepts(workload: Workload) -> bool:
        products = _products(workload).values()
        return bool(products) and all(
            each.rows >= FEWEST_ROWS and each.columns > 1 and each.depth > 1 for each in products
        )

    @classmethod
    def serves(cls, workload: Workload, target: Target) -> bool:
        gpu = target.hardware.gpu
        return gpu is not None and gpu.api == "cuda" and cls.accepts(workload)

    def space(self) -> Iterable[Knobs]:
        return [dict(zip(("rows", "columns", "depth"), tile, strict=True)) for tile in _TILES]

    def estimate(self, knobs: Knobs) -> float:
        rows, columns, depth = knobs["rows"], knobs["columns"], knobs["depth"]

        def cycles(product: _Product) -> float:
            tiles = math.ceil(product.rows / SIDE / rows)
            tiles *= math.ceil(product.columns / SIDE / columns)
            read = max(_READ_ALONE, _READ_IN_TURNS * product.batch * tiles / _MULTIPROCESSORS)
            piece = _LOAD + depth * (rows + columns) * read
            return _LAUNCH + math.ceil(product.depth / depth) * piece

        return sum(map(cycles, _products(self.workload).values()))

    def define(self, knobs: Knobs) -> list[Any]:
        return definitions.define(self.workload, self.sums, self.computes_in, as_product=True)

    def scheduled(self, knobs: Knobs) -> Any:
        rule = TiledProducts(tuple(_products(self.workload)), **knobs)
        return by_rules(self.unscheduled(knobs), [rule], self.target)


def _products(work: Workload) -> dict[str, _Product]:
    """By the names of their blocks."""
    if isinstance(work, Attention):
        heads = math.prod(fixed(work.batch))
        return {
            "products": _Product(heads, *fixed([work.queries, work.keys, work.depth])),
            work.operator: _Product(heads, *fixed([work.queries, work.columns, work.keys])),
        }
    if isinstance(work, MatMul):
        return {work.operator: _Product(*fixed([work.batch, work.rows, work.columns, work.depth]))}
    if isinstance(work, Dense) or (isinstance(work, Conv) and work.groups == 1):
        (*rows, columns), (*depth, _) = fixed(work.output_shape), fixed(work.weight_shape or ())
        return {work.operator: _Product(1, math.prod(rows), columns, math.prod(depth))}
    return {}
