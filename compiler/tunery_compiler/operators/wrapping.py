"""Sums and products that wrap round in uint64. TVM promises LLVM that its own never overflow."""

from tunery_compiler.tensors import scalars as s
from tunery_compiler.tensors.scalars import Value

_TOP, _LOWER_HALF = 2**63, 2**32 - 1

shifted_left, shifted_right = s.function("shift_left"), s.function("shift_right")
_xor = s.function("bitwise_xor")


def add(x: Value, y: Value) -> Value:
    if s.dtype_of(x, y) != "uint64":
        return x + y
    return _xor((x & _TOP - 1) + (y & _TOP - 1), _xor(x, y) & _TOP)


def multiply(x: Value, y: Value) -> Value:
    if s.dtype_of(x, y) != "uint64":
        return x * y
    x_low, y_low = x & _LOWER_HALF, y & _LOWER_HALF
    one, other = shifted_right(x, 32) * y_low, x_low * shifted_right(y, 32)
    return add(x_low * y_low, shifted_left((one & _LOWER_HALF) + (other & _LOWER_HALF), 32))
