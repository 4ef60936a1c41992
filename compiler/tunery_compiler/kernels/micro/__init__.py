"""The innermost step of a matrix product, for each number type and instruction set."""

from collections.abc import Callable

from tunery_compiler.kernels.micro import arm, integers, x86
from tunery_compiler.kernels.micro.conversions import BFLOAT16_BITS
from tunery_compiler.kernels.micro.floats import BFLOAT16_WEIGHTS, FLOAT16, FLOAT32, INT8_WEIGHTS
from tunery_compiler.kernels.micro.microkernel import Microkernel
from tunery_compiler.target import Target
from tunery_compiler.workloads import Workload

# Of those for the same types, the fastest goes first.
MICROKERNELS = [
    FLOAT32,
    FLOAT16,
    BFLOAT16_WEIGHTS,
    INT8_WEIGHTS,
    x86.AVX512_BF16,
    x86.AVX512_VNNI,
    x86.AVX_VNNI,
    x86.AVX512_PAIRS,
    x86.AVX512_WORDS,
    x86.AVX2_PAIRS,
    x86.AVX2_WORDS,
    x86.SSE2_WORDS,
    arm.I8MM,
    arm.DOT_PRODUCT,
    integers.PORTABLE,
    *x86.VNNI_WORDS,
    *map(
        integers.with_int16_weights,
        (x86.AVX512_WORDS, x86.AVX2_WORDS, x86.SSE2_WORDS, integers.PORTABLE),
    ),
]


def microkernel_for(
    workload: Workload, target: Target, suits: Callable[[Microkernel], bool] = lambda _: True
) -> Microkernel | None:
    """The first that the target can run, or else a portable twin. None if none has the types."""
    fitting = [each for each in MICROKERNELS if _is_exact(each, workload) and suits(each)]
    runnable = (each for each in fitting if each.runs_on(target))
    return next(runnable, fitting[0].portable if fitting else None)


def microkernel_of(left: str, right: str, target: Target) -> Microkernel:
    """For types that have a portable one."""
    return next(m for m in MICROKERNELS if (m.left, m.right) == (left, right) and m.runs_on(target))


def microkernel_for_blocks(bits: int, target: Target) -> Microkernel:
    """Its left side takes unsigned weights of so many bits, and its right one signed bytes."""

    def suits(each: Microkernel) -> bool:
        is_exact = each.sums == "int32" and (bits < 8 or not each.needs_small_weights)
        return is_exact and each.rows == 1 and (each.left == "int16") == (each.right == "int16")

    return next(each for each in MICROKERNELS if suits(each) and each.runs_on(target))


def multiplies_bfloat16(target: Target) -> bool:
    return any(each.left == BFLOAT16_BITS and each.runs_on(target) for each in MICROKERNELS)


def _is_exact(microkernel: Microkernel, workload: Workload) -> bool:
    if workload.multiplies_integers:  # Its bytes are converted to the left type.
        is_small = workload.small_weights or workload.few_large_weights
        is_safe = is_small or not microkernel.needs_small_weights
        return (microkernel.right, microkernel.sums) == ("int8", "int32") and is_safe
    signature = workload.signature
    left, right = (
        workload.rounds or signature.inputs[0].dtype,
        signature.constants or signature.inputs,
    )
    types = tuple(BFLOAT16_BITS if each == "bfloat16" else each for each in (left, right[-1].dtype))
    return (microkernel.left, microkernel.right) == types
