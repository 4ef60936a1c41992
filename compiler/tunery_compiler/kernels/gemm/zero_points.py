"""Turns a product of bytes into that of their differences from their zero points.

    sum((x - a) * (w - b)) = sum(x * w) - a * sum(w - b) - b * sum(x)

The second term has a value for each column, and is where the sums start. The third needs a sum of
each row, but most weights have no zero point. All wraps in int32, so only the result must fit.
"""

import contextlib
import functools
import operator
from collections.abc import Callable, Sequence

import numpy as np

from tunery.arrays import Array
from tunery_compiler.kernels.gemm.loops import Correction, Left
from tunery_compiler.kernels.gemm.packing import Panel
from tunery_compiler.kernels.gemm.tiling import Gemm
from tunery_compiler.kernels.micro.conversions import converted
from tunery_compiler.kernels.template import Buffers
from tunery_compiler.tir.lanes import across_lanes, padded
from tunery_compiler.tir.program import (
    Expr,
    Index,
    Memory,
    Program,
    Register,
    as_index,
    cast,
    divided,
    lanes_of,
    reinterpreted,
    splat,
)


def pack(product: Gemm, matrices: Sequence[Array], whole: Sequence[Array] = ()) -> Array:
    """The panels in int8, then each column's sum in int32. Those of int16 weights are shifted
    into range, and their shifts come last. The sums are of `whole`, if panels lack some weights."""
    tables = [[matrix.sum(0, np.int32) for matrix in whole or matrices]]
    if matrices[0].dtype == np.int16:
        tables.append([127 - matrix.max(0).astype(np.int32) for matrix in matrices])
        matrices = [
            (m + shifts).astype(np.int8) for m, shifts in zip(matrices, tables[1], strict=True)
        ]
    panels = [product.layout.pack(matrix) for matrix in matrices]
    return np.concatenate([*panels, np.ravel(tables).astype("<i4").view(np.int8)])


def table(
    weights: Memory, product: Gemm, groups: int, number: int, column: Index, lanes: int
) -> Expr:
    """Of those behind the panels: the columns' sums, or their shifts."""
    at = groups * product.layout.size + 4 * (number * groups * product.columns + column)
    return reinterpreted("int32", weights.load(at, 4 * lanes))


def of_weights(
    program: Program,
    buffers: Buffers,
    product: Gemm,
    left: Callable[[Index], Left],
    groups: int,
    is_shifted: bool,
) -> Correction:
    (_, zero_point, bias), (weights,) = buffers.inputs, buffers.constants
    columns, zero = groups * product.columns, _zero(program, zero_point, product.microkernel.left)
    packed = functools.partial(table, weights, product, groups)
    starts = program.scratch("starts", columns + product.lanes, "int32")
    starts.store(columns, splat(0, product.lanes, "int32"))  # A last vector may reach there.
    for column, lanes in program.pieces("column", columns, product.lanes):
        starts.store(
            column, bias.load(column, lanes) - packed(0, column, lanes) * splat(zero, lanes)
        )
    if not is_shifted:
        return Correction(starts.load)
    totals = row_sums(program, product, left, groups, product.rows)

    def finish(row: Index, column: Index, sums: Expr) -> Expr:
        group, lanes = column // product.columns if groups > 1 else 0, lanes_of(sums)
        return sums - packed(1, column, lanes) * splat(
            totals.load(group * product.rows + row), lanes
        )

    return Correction(starts.load, finish)


def of_panel(
    program: Program, buffers: Buffers, product: Gemm, panel: Panel, totals: Memory, first: Index
) -> Correction:
    """For a right side that was packed at run time. Its `first` row's sum is there in `totals`."""
    micro, lanes, width = product.microkernel, product.lanes, product.layout.width(panel.columns)
    left_zero = _zero(program, buffers.inputs[2], micro.left)
    right_zero = _zero(program, buffers.inputs[3], micro.right)
    ones = micro.broadcast([splat(1, micro.depth_step, micro.left)] * micro.rows, lanes)
    sums = [Register(program, splat(0, micro.rows * lanes, "int32")) for _ in range(width // lanes)]
    with program.loop("step", product.layout.steps) as step:
        for n, total in enumerate(sums):
            at = panel.at + (step * width + n * lanes) * micro.depth_step
            values = panel.memory.load(at, lanes * micro.depth_step)
            total.set(micro.multiply_add(program, ones, values, total.get()))
    starts = program.scratch("starts", width, "int32", on_stack=True)
    shift = splat(right_zero * cast("int32", as_index(product.depth)), lanes)
    for n, total in enumerate(sums):
        starts.store(n * lanes, (shift - micro.by_row(total.get())[0]) * splat(left_zero, lanes))

    def finish(row: Index, _: Index, sums: Expr) -> Expr:
        return sums - splat(right_zero * totals.load(first + row), lanes_of(sums))

    return Correction(starts.load, finish)


def row_sums(
    program: Program, product: Gemm, left: Callable[[Index], Left], groups: Index, rows: Index
) -> Memory:
    totals, lanes = program.scratch("row_sums", groups * rows, "int32"), product.lanes
    with program.loop("row", groups * rows, parallel=True) as job:
        group, row = divided(job, rows)
        side, total = left(group), Register(program, splat(0, lanes, "int32"))
        *outer, (length, _) = side.walk
        at = program.let(side.row_start(row))
        with contextlib.ExitStack() as loops:
            for count, stride in outer:
                at += loops.enter_context(program.loop("tap", count)) * stride
            for start, count in program.pieces("vector", length, lanes):
                values = cast("int32", side.memory.load(at + start, count))
                total.set(total.get() + padded(values, lanes, 0, "int32"))
        totals.store(job, across_lanes(program, total.get(), operator.add))
    return totals


def _zero(program: Program, zero_point: Memory, dtype: str) -> Expr:
    return program.let(cast("int32", converted(dtype, zero_point.load(0))))
