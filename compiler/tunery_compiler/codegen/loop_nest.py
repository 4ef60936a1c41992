"""Takes a default kernel apart: its loops, and what it computes at each step of them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from tunery_compiler.tir.program import Expr, Index, as_index


class Loop(NamedTuple):
    variable: Expr
    extent: Index


@dataclass(frozen=True)
class LoopNest:
    """An index has a place for each of the `spatial` loops, and then for each `reduced` one."""

    spatial: list[Loop]
    reduced: list[Loop]
    _single: list[Loop]  # Those of one step.
    _block: Any

    @classmethod
    def of(cls, function: Any) -> "LoopNest":
        blocks: list[Any] = []
        tvm_ffi.structural_walk(function.body, (s_tir.SBlock, blocks.append))
        (block,) = (each for each in blocks if each.name_hint != "root")
        nest = cls([], [], [], block)
        for axis in block.iter_vars:
            extent = axis.dom.extent
            loop = Loop(axis.var, extent.value if isinstance(extent, tirx.IntImm) else extent)
            if isinstance(loop.extent, int) and loop.extent == 1:
                nest._single.append(loop)
            else:
                is_spatial = axis.iter_type == tirx.IterVar.DataPar
                (nest.spatial if is_spatial else nest.reduced).append(loop)
        return nest

    @property
    def dtype(self) -> str:
        return str(self._term.ty.dtype)

    @property
    def start(self) -> Expr:
        """Of a reduction."""
        return self._block.init.value

    def term(self, index: Sequence[Index]) -> Expr:
        """An element of the result, or one term of it."""
        return self._at(self._term, index)

    def join(self, total: Expr, term: Expr) -> Expr:
        def replaced(part: Expr) -> Expr:
            if tvm_ffi.structural_equal(part, self._term):
                return term
            is_result = isinstance(part, tvm.ir.TensorLoad) and part.source.same_as(result)
            return total if is_result else part

        result = self._block.body.buffer
        return tvm_ffi.structural_map(self._block.body.value, (tvm.ir.Expr, replaced))

    def store(self, index: Sequence[Index], value: Expr) -> Any:
        store = self._block.body
        return tirx.BufferStore(store.buffer, value, [self._at(n, index) for n in store.indices])

    def reduces_rows(self, shortest: int) -> bool:
        """Whether vectors along the last reduced loop load better than along the result."""
        if not self.reduced or not self.spatial:
            return bool(self.reduced)
        row, column = self.reduced[-1], self.spatial[-1]
        is_short, has_few = (isinstance(n, int) and n < shortest for _, n in (row, column))
        return not is_short and (has_few or self._scattered(row) < self._scattered(column))

    def without_broadcasts(self, loop: Loop) -> tuple["LoopNest", list[Expr]]:
        """The same, for runs in which no tensor is broadcast along `loop`, and what those meet."""
        conditions: list[Expr] = []

        def chosen(choice: Any) -> Expr:
            if not choice.false_value.same_as(loop.variable) or self._varies(choice.condition):
                return choice
            conditions.append(tirx.Not(choice.condition))
            return choice.false_value

        block = tvm_ffi.structural_map(self._block, (tirx.Select, chosen))
        return replace(self, _block=block), conditions

    def is_irregular(self, loop: Loop) -> bool:
        """Whether its steps take different branches, or only copy from places that are clamped."""
        calls = _parts(self._term, tvm.ir.Call)
        choices = [call.args[0] for call in calls if "if_then_else" in call.op.name]
        if isinstance(self._term, tvm.ir.TensorLoad):
            choices += _parts(self._term, tirx.Min)
        return any(_uses(choice, loop) for choice in choices)

    @property
    def _term(self) -> Expr:
        """Every combiner has its new term last, in a sum as in a choice."""
        value = self._block.body.value
        if self._block.init is None:
            return value
        return value.false_value if isinstance(value, tirx.Select) else value.b

    def _varies(self, expression: Expr) -> bool:
        """Whether more than the kernel's sizes decides it."""
        loops = (*self.spatial, *self.reduced, *self._single)
        reads = bool(_parts(expression, tvm.ir.TensorLoad))
        return reads or any(_uses(expression, loop) for loop in loops)

    def _scattered(self, loop: Loop) -> int:
        """The number of loads that `loop` takes across the rows of their tensors."""

        def leaves_row(load: Any) -> bool:
            axes = zip(load.indices, load.source.shape, strict=True)
            moving = [n for n, size in axes if not (isinstance(size, tirx.IntImm) and size == 1)]
            return any(_uses(place, loop) for place in moving[:-1])

        return sum(map(leaves_row, _parts(self._term, tvm.ir.TensorLoad)))

    def _at(self, expression: Expr, index: Sequence[Index]) -> Expr:
        pairs = zip((*self.spatial, *self.reduced), index, strict=False)
        places = {loop.variable: as_index(place) for loop, place in pairs}
        places |= {loop.variable: as_index(0) for loop in self._single}
        return tvm_ffi.structural_map(expression, (tvm.ir.Var, lambda v: places.get(v, v)))


def _parts(expression: Expr, kind: type) -> list[Any]:
    found: list[Any] = []
    tvm_ffi.structural_walk(expression, (kind, found.append))
    return found


def _uses(expression: Expr, loop: Loop) -> bool:
    return any(map(loop.variable.same_as, _parts(expression, tvm.ir.Var)))
