"""All that a matrix product's loops need to know of a number type and an instruction set."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from tunery_compiler.target import Target
from tunery_compiler.tir.lanes import padded, shuffled
from tunery_compiler.tir.program import Expr, Program, cast, lanes_of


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
    features: tuple[str, ...] = ()  # What the instruction needs, as Linux spells it.
    lanes: int | None = None  # Of sums. By default, those of the target's vectors.
    spare_registers: int = 1  # Beside the sums and a row of the right side.
    # For estimates only. These are a typical core's for a fused multiply-add.
    steps_per_cycle: float = 2
    latency: float = 4

    @property
    def portable(self) -> "Microkernel":
        """Its twin, with the same packing, loops and results on any machine."""
        return replace(self, instruction=None, features=())

    def runs_on(self, target: Target) -> bool:
        has_features = set(self.features) <= set(target.hardware.features)
        return self.instruction is None or (has_features and not target.is_gpu)

    def lanes_on(self, target: Target) -> int:
        return self.lanes or target.lanes

    def broadcast(self, values: Expr, lanes: int) -> Expr:
        """A step's left values, for every lane. Those past the end of a row are zeros."""
        step = padded(values, self.depth_step, 0, self.left)
        return shuffled(step, list(range(self.depth_step)) * lanes)

    def multiply_add(self, program: Program, left: Expr, right: Expr, sums: Expr) -> Expr:
        if self.instruction:
            return self.instruction(left, right, sums)
        products = cast(self.sums, left) * cast(self.sums, right)
        if self.depth_step > 1:
            products = program.let(products)
        for first in range(self.depth_step):
            sums = shuffled(products, range(first, lanes_of(products), self.depth_step)) + sums
        return sums
