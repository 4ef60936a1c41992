"""Integer products on 64-bit Arm."""

from tunery_compiler.kernels.micro.integers import integer_microkernel, intrinsic
from tunery_compiler.tir.lanes import joined, shuffled
from tunery_compiler.tir.program import Expr


def _sdot(left: Expr, right: Expr, sums: Expr) -> Expr:
    return intrinsic("aarch64.neon.sdot", "int32x4", sums, left, right)


def _usmmla(left: Expr, right: Expr, sums: Expr) -> Expr:
    """Two instructions. Each multiplies two rows by two columns, to a depth of 8."""

    def square(half: int) -> Expr:
        sides = (shuffled(side, range(16 * half, 16 * half + 16)) for side in (left, right))
        own = shuffled(sums, range(4 * half, 4 * half + 4))
        return intrinsic("aarch64.neon.usmmla", "int32x4", own, *sides)

    return joined([square(0), square(1)])


DOT_PRODUCT = integer_microkernel(
    "asimddp", left="int8", depth_step=4, instruction=_sdot, features=("asimddp",), lanes=4
)
I8MM = integer_microkernel(
    "i8mm",
    left="uint8",
    depth_step=8,
    instruction=_usmmla,
    features=("i8mm",),
    lanes=4,
    rows=2,
    spare_registers=4,
)
