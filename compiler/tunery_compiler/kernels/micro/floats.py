"""Floating-point products. They need no instruction: LLVM and nvcc fuse a multiply with its add."""

from tunery_compiler.kernels.micro.conversions import BFLOAT16_BITS
from tunery_compiler.kernels.micro.microkernel import Microkernel

FLOAT32 = Microkernel("float32", left="float32", right="float32", sums="float32")
FLOAT16 = Microkernel("float16", left="float16", right="float16", sums="float32")
# Their weights are widened in registers.
BFLOAT16_WEIGHTS, INT8_WEIGHTS = (
    Microkernel(f"float32_{name}", left="float32", right=right, sums="float32", spare_registers=2)
    for name, right in (("bfloat16", BFLOAT16_BITS), ("int8", "int8"))
)
