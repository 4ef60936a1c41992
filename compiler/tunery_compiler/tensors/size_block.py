"""One kernel computes and checks all the sizes that follow from those known before it.

For most models that is one call at the start of a run. It grows while later nodes are written.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from tunery_compiler.tensors import scalars as s
from tunery_compiler.tensors.bytecode import Assembler
from tunery_compiler.tensors.instructions import Slot
from tunery_compiler.tensors.scalars import Size, Value
from tunery_compiler.tensors.serial import refusal
from tunery_compiler.tir.program import Expr, Program, Register, as_index


class SizeBlock:
    def __init__(self, assembler: Assembler, slots: Mapping[Any, Slot]) -> None:
        self.call = assembler.call_on_sizes()
        self._assembler, self._slots = assembler, slots
        self._program = Program(threaded=False)
        self._heap = self._program.parameter("heap", [tirx.Var("slots", "int64")], "int64")
        self._known: set[Slot] = set()

    def compute(self, size: Size) -> Slot:
        return self._store(size.expression, self._load(size.expression))

    def require(self, condition: Value, message: str) -> None:
        self._load(expression := s.expression_of(condition, "bool"))
        self._program.add(refusal(expression, message))

    def capacity(self, tensors: Sequence[tuple[Size, int]], least: int) -> Slot:
        """A runtime keeps free buffers by their sizes, so it must see few."""
        sizes = dict.fromkeys(
            tvm_ffi.StructuralKey(s.expression_of(n * size)) for n, size in tensors
        )
        self._load(needed := functools.reduce(tirx.Max, (each.key for each in sizes)))
        needed, capacity = self._program.let(needed), Register(self._program, as_index(least))
        with self._program.as_long_as(capacity.get() < needed):
            capacity.set(capacity.get() * 2)
        return self._store(capacity.get(), [])

    def function(self) -> Any:
        return self._program.finish("sizes")

    def _load(self, expression: Expr) -> list[Slot]:
        """The slots that it uses."""
        variables: list[Any] = []
        tvm_ffi.structural_walk(expression, (tvm.ir.Var, variables.append))
        used = [self._slots[variable] for variable in variables]
        for slot in used:
            if slot not in self._known:
                self._known.add(slot)
                self._program.add(tirx.Bind(slot.variable, self._heap.load(slot.number)))
        return used

    def _store(self, expression: Expr, used: Sequence[Slot]) -> Slot:
        """Its users load it: TVM takes exponential time over a chain of bound expressions."""
        slot = self._assembler.slot()
        slot.is_data = any(each.is_data for each in used)
        self._heap.store(slot.number, expression)
        return slot
