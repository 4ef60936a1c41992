"""Products of bytes and int8 weights, summed in int32."""

import functools
from dataclasses import replace

from tvm import tirx

from tunery_compiler.kernels.micro.microkernel import Microkernel
from tunery_compiler.tir.program import Expr

integer_microkernel = functools.partial(Microkernel, right="int8", sums="int32")

# Compilers know widening multiplications, such as Arm's `smlal`.
PORTABLE = integer_microkernel("portable", left="int16", steps_per_cycle=1)


def with_int16_weights(microkernel: Microkernel) -> Microkernel:
    """Of one that widens its weights anyway."""
    return replace(microkernel, name=f"{microkernel.name}_int16", right="int16")


def intrinsic(name: str, result: str, *arguments: Expr) -> Expr:
    return tirx.call_llvm_pure_intrin(result, f"llvm.{name}", *arguments)
