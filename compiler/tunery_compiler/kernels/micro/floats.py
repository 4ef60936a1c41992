"""Floating-point products. They need no instruction: LLVM and nvcc fuse a multiply with its add."""

from tunery_compiler.kernels.micro.microkernel import Microkernel

FLOAT32 = Microkernel("float32", left="float32", right="float32", sums="float32")
FLOAT16 = Microkernel("float16", left="float16", right="float16", sums="float32")
