"""Rough cycles of a product. They choose the default, and the cost model learns their error."""

from tunery_compiler.kernels.bandwidth import (
    L2_BYTES_PER_CYCLE,
    L3_BYTES_PER_CYCLE,
    MEMORY_BYTES_PER_CYCLE,
)
from tunery_compiler.kernels.gemm.tiling import Gemm
from tunery_compiler.tir.program import ceil_div, itemsize

_LOADS_PER_CYCLE, _WIDEST_LOADS_PER_CYCLE = 2, 1.15  # Some cores load one whole line in a cycle.
_SPILLING, _MOST_REGISTERS = 1.12, 32  # Unrolled, the largest tiles keep a sum on the stack.
_SHORT_TILE = 1.2  # Its loop is not unrolled, and its sums go through memory.


def arithmetic_cycles(product: Gemm, stretch: int | None = None) -> float:
    """Open rows end their tiles after each `stretch`, if there is one."""
    knobs, micro = product.knobs, product.microkernel
    vector_bytes = product.lanes * micro.depth_step * itemsize(micro.right)
    loads_per_cycle = _WIDEST_LOADS_PER_CYCLE if vector_bytes >= 64 else _LOADS_PER_CYCLE

    def tile_cycles(height: int, vectors: int) -> float:
        height += -height % micro.rows
        loads = height + vectors + knobs["prefetch"]
        step = max(
            height * vectors / micro.steps_per_cycle,
            loads / loads_per_cycle,
            vectors * vector_bytes / L2_BYTES_PER_CYCLE,
            micro.latency,
        )
        # Loads and the loop's own instructions never hide completely.
        step += 0.1 * loads + 0.2 / knobs["unroll"]
        if knobs["unroll"] > 1 and (height + 2) * vectors > _MOST_REGISTERS:
            step *= _SPILLING
        return product.layout.steps * step + 2 * height * vectors + 20

    heights = _counted(product.rows, knobs["rows"])
    if product.has_open_rows:  # The mean of the typical size, and of any size near it.
        stretch = stretch or product.rows
        whole, rest = divmod(stretch, knobs["rows"])
        shorts = _SHORT_TILE * ceil_div(rest, product.short_rows) + 0.25
        heights = [
            (product.rows / stretch * (whole + stretch / knobs["rows"]) / 2, knobs["rows"]),
            (product.rows / stretch * shorts / 2, product.short_rows),
        ]
    return sum(
        tiles * panels * tile_cycles(height, width)
        for tiles, height in heights
        for panels, width in _counted(ceil_div(product.columns, product.lanes), knobs["vectors"])
    )


def cycles(
    product: Gemm, left_row_size: int, products: float = 1, stretch: int | None = None
) -> float:
    """For `products` whose weights start cold, and which share the cache."""
    room, micro = product.target.hardware.l2_bytes / 2, product.microkernel
    weight_bytes = itemsize(micro.right) * product.layout.size * products
    block_bytes = itemsize(micro.left) * product.block_rows * left_row_size * products
    fetching = weight_bytes / MEMORY_BYTES_PER_CYCLE
    if weight_bytes > room:
        fetching += (product.blocks - 1) * weight_bytes / L3_BYTES_PER_CYCLE
    total = arithmetic_cycles(product, stretch) * products
    if block_bytes > room:
        total += product.blocks * product.panels * block_bytes / L3_BYTES_PER_CYCLE / 6
    hidden = 0.8 if product.knobs["prefetch"] and product.knobs["block"] > 1 else 0.3
    return total + fetching - hidden * min(total, fetching)


def on_threads(product: Gemm, total: float, groups: int = 1) -> float:
    """The time of the first thread in `multiply`, which gets no short block if there is another."""
    jobs = groups * product.blocks * product.panels
    share = ceil_div(jobs, product.target.concurrency) / jobs
    if groups == 1 and not product.has_open_rows:
        share *= product.blocks * product.block_rows / product.rows
    return total * min(share, 1)


def _counted(total: int, size: int) -> list[tuple[float, int]]:
    whole, tail = divmod(total, size)
    return [(whole, size), (1 if tail else 0, tail)]
