"""All that a matrix product's loops need to know of a number type and an instruction set."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tunery_compiler.kernels.micro.conversions import widened
from tunery_compiler.target import Target
from tunery_compiler.tir.lanes import joined, padded, shuffled
from tunery_compiler.tir.program import Expr, Program, lanes_of


class InWords(NamedTuple):
    """The halves of an instruction that sums in int16 first. Small products can stay there."""

    multiply_add: Callable[[Expr, Expr, Expr], Expr]
    widen: Callable[[Expr, Expr], Expr]  # Takes such sums, and those that they are added to.


@dataclass(frozen=True)
class Microkernel:
    """One step adds, to each lane of a vector of sums, `depth_step` products.

    So the left and right vectors have `depth_step` neighbouring elements for each lane, and the
    right side is packed in that order.
    """

    name: str
    left: str
    right: str
    sums: str
    depth_step: int = 1
    # Takes the left, the right and the sums, and gives the new sums. With none, it is portable.
    instruction: Callable[[Expr, Expr, Expr], Expr] | None = None
    llvm_ir: str = ""  # Functions that the instruction calls.
    features: tuple[str, ...] = ()  # What the instruction needs, as Linux spells it.
    lanes: int | None = None  # Of sums, for one row. By default, those of the target's vectors.
    # With 2, a step works on two rows. Its sums are squares: two columns of one, then of the other.
    rows: int = 1
    needs_small_weights: bool = False  # With others, its instruction would saturate.
    in_words: InWords | None = None
    spare_registers: int = 1  # Beside the sums and a row of the right side.
    # For estimates only. These are a typical core's for a fused multiply-add.
    steps_per_cycle: float = 2
    latency: float = 4

    @property
    def portable(self) -> "Microkernel":
        """Its twin, with the same packing, loops and results on any machine."""
        return replace(self, instruction=None, in_words=None, llvm_ir="", features=())

    def runs_on(self, target: Target) -> bool:
        has_features = set(self.features) <= {
            *target.hardware.features,
            *target.hardware.extensions,
        }
        return self.instruction is None or (has_features and not target.is_gpu)

    def lanes_on(self, target: Target) -> int:
        return self.lanes or target.lanes

    def broadcast(self, rows: Sequence[Expr], lanes: int) -> Expr:
        """A step's left values in each row, for every lane. Those past a row's end are zeros."""
        step = joined([padded(values, self.depth_step, 0, self.left) for values in rows])
        return shuffled(step, list(range(lanes_of(step))) * (lanes // self.rows))

    def multiply_add(self, program: Program, left: Expr, right: Expr, sums: Expr) -> Expr:
        if self.instruction:
            program.link(self.llvm_ir)
            return self.instruction(left, right, sums)
        step = self.depth_step
        if self.rows > 1:  # Each lane gets the values of its own row, and of its own column.
            places = [(lane, n) for lane in range(lanes_of(sums)) for n in range(step)]
            left = shuffled(left, [lane // 2 * step + n for lane, n in places])
            right = shuffled(right, [(lane // 4 * 2 + lane % 2) * step + n for lane, n in places])
        products = widened(self.sums, left) * widened(self.sums, right)
        if step > 1:
            products = program.let(products)
        for first in range(step):
            sums = shuffled(products, range(first, lanes_of(products), step)) + sums
        return sums

    def by_row(self, sums: Expr) -> list[Expr]:
        return [shuffled(sums, lanes) for lanes in self._lanes_by_row(lanes_of(sums))]

    def in_every_row(self, values: Expr) -> Expr:
        """Sums that have a value for each column."""
        rows = self._lanes_by_row(self.rows * lanes_of(values))
        columns = {lane: column for lanes in rows for column, lane in enumerate(lanes)}
        return shuffled(values, [columns[lane] for lane in sorted(columns)])

    def _lanes_by_row(self, lanes: int) -> list[list[int]]:
        return [[n for n in range(lanes) if n // 2 % self.rows == row] for row in range(self.rows)]
