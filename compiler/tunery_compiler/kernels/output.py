"""Where a kernel puts its results."""

import math
from collections.abc import Sequence

from tunery_compiler.tir.program import (
    Expr,
    Index,
    Memory,
    Program,
    Register,
    cast,
    lanes_of,
    splat,
)
from tunery_compiler.workloads.epilogue import RESIDUALS, Epilogue


class Output:
    """A kernel's output as rows of channels. What is stored passes the epilogue, in float32."""

    def __init__(
        self,
        program: Program,
        memory: Memory,
        shape: Sequence[Index],
        epilogue: Epilogue,
        operands: Sequence[Memory],
    ) -> None:
        self._program = program
        self.memory = memory
        self.size = math.prod(shape)
        self._channels = shape[-1]
        self._epilogue = epilogue
        self.operands = operands

    def store(self, row: Index, channel: Index, result: Expr) -> None:
        at, lanes = row * self._channels + channel, lanes_of(result)
        if self._epilogue.steps:
            operands = [
                cast("float32", operand.load(channel if kind == "channel" else at, lanes))
                if kind != "scalar"
                else splat(operand.load(0), lanes)
                for kind, operand in zip(self._epilogue.operands, self.operands, strict=True)
            ]
            result = self._epilogue.on_vectors(self._program, cast("float32", result), operands)
        self.memory.store(at, cast(self.memory.dtype, result))

    def prefetch(self, row: Index, channel: Index, size: int) -> None:
        """Fetch what `store` will write and read. It has not been used for a while."""
        pairs = zip(self._epilogue.operands, self.operands, strict=True)
        residuals = (operand for kind, operand in pairs if kind in RESIDUALS)
        for memory in (self.memory, *residuals):
            memory.prefetch_span(row * self._channels + channel, size)

    def add(self, vectors: Sequence[tuple[Index, Index, Expr]], part: Index, parts: int) -> None:
        """Store one of several parts of some results. Their sum passes through the epilogue.

        The parts wait in the output, so it must have their type.
        """
        program = self._program
        if parts == 1:
            for vector in vectors:
                self.store(*vector)
            return
        places = [row * self._channels + channel for row, channel, _ in vectors]
        totals = [Register(program, value) for *_, value in vectors]
        with program.when(part > 0):
            for at, total in zip(places, totals, strict=True):
                total.set(total.get() + self.memory.load(at, lanes_of(total.get())))
        with program.when(part < parts - 1):
            for at, total in zip(places, totals, strict=True):
                self.memory.store(at, total.get())
        with program.when(part >= parts - 1):
            for (row, channel, _), total in zip(vectors, totals, strict=True):
                self.store(row, channel, total.get())
