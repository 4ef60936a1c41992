"""Where one head of attention lies in its tensors."""

import math
from dataclasses import dataclass

import numpy as np

from tunery_compiler.kernels.template import Buffers
from tunery_compiler.tir.lanes import interleaved, resized
from tunery_compiler.tir.program import (
    Expr,
    Index,
    Memory,
    Program,
    divided,
    equal,
    is_known,
    smaller,
    splat,
)
from tunery_compiler.workloads import View

LOWEST = float(np.finfo(np.float32).min)  # Unlike -inf, it can be subtracted from itself.


@dataclass
class Matrix:
    """One head's share of a tensor."""

    memory: Memory
    start: Index
    row_stride: Index
    column_stride: Index

    @classmethod
    def of(
        cls, program: Program, memory: Memory, view: View, batch: tuple[Index, ...], head: Index
    ) -> "Matrix":
        start: Index = view.offset
        for axis, size in enumerate(batch):
            outer, _ = divided(head, math.prod(batch[axis + 1 :]))
            start += divided(outer, size)[1] * view.strides[axis]
        return cls(memory, program.let(start), view.strides[-2], view.strides[-1])

    def at(self, row: Index, column: Index) -> Index:
        return self.start + row * self.row_stride + column * self.column_stride

    def load_some(self, row: Index, column: Index, count: Index, lanes: int) -> Expr:
        """Lanes beyond the `count` repeat the last."""
        if is_known(count) or equal(self.column_stride, 0) is True:
            return resized(self.load(row, column, count if is_known(count) else 1), lanes)
        return interleaved(
            [self.load(row, column + smaller(n, count - 1), 1) for n in range(lanes)]
        )

    def load(self, row: Index, column: Index, lanes: int) -> Expr:
        if equal(self.column_stride, 0) is True:
            return splat(self.memory.load(self.at(row, 0)), lanes)
        return self.memory.load(self.at(row, column), lanes)


@dataclass
class Head:
    output: Matrix
    queries: Matrix
    keys: Matrix
    values: Matrix
    masks: list[Matrix]

    @classmethod
    def of(cls, program: Program, buffers: Buffers, number: Index) -> "Head":
        work = buffers.sizes.workload
        memories = [buffers.output.memory, *buffers.inputs]
        pairs = zip(memories, [work.output, *work.views], strict=True)
        output, queries, keys, values, *masks = (
            Matrix.of(program, *pair, work.batch, number) for pair in pairs
        )
        return cls(output, queries, keys, values, masks)
