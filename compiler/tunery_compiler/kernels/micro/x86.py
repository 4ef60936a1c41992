"""Integer products on x86-64."""

from dataclasses import replace

from tunery_compiler.kernels.micro.integers import integer_microkernel, intrinsic
from tunery_compiler.tir.program import Expr, cast, lanes_of, reinterpreted, splat

# By the lanes of their sums.
_WORDS = {4: "x86.sse2.pmadd.wd", 8: "x86.avx2.pmadd.wd", 16: "x86.avx512.pmaddw.d.512"}
_PAIRS = {8: "x86.avx2.pmadd.ub.sw", 16: "x86.avx512.pmaddubs.w.512"}


def _vpdpbusd(left: Expr, right: Expr, sums: Expr) -> Expr:
    lanes = lanes_of(sums)
    return intrinsic(f"x86.avx512.vpdpbusd.{32 * lanes}", f"int32x{lanes}", sums, left, right)


def _vpdpwssd(left: Expr, right: Expr, sums: Expr) -> Expr:
    lanes = lanes_of(sums)
    return intrinsic(f"x86.avx512.vpdpwssd.{32 * lanes}", f"int32x{lanes}", sums, left, right)


def _pmaddwd(left: Expr, right: Expr, sums: Expr) -> Expr:
    lanes = lanes_of(sums)
    total = sums + intrinsic(_WORDS[lanes], f"int32x{lanes}", left, cast("int16", right))
    # Else LLVM regroups the additions of an unrolled loop, and runs out of registers.
    fenced = intrinsic("arithmetic.fence", f"float32x{lanes}", reinterpreted("float32", total))
    return reinterpreted("int32", fenced)


def _pmaddubsw(left: Expr, right: Expr, sums: Expr) -> Expr:
    """It adds two products in 16 bits, with saturation."""
    words = 2 * lanes_of(sums)
    pairs = intrinsic(_PAIRS[words // 2], f"int16x{words}", left, right)
    return _pmaddwd(pairs, splat(1, words, "int16"), sums)


AVX512_VNNI, AVX_VNNI = (
    integer_microkernel(
        flag, left="uint8", depth_step=4, instruction=_vpdpbusd, features=(flag,), lanes=lanes
    )
    for flag, lanes in (("avx512_vnni", 16), ("avx_vnni", 8))
)
VNNI_WORDS = [
    replace(
        each,
        name=f"{each.name}_int16",
        left="int16",
        right="int16",
        depth_step=2,
        instruction=_vpdpwssd,
    )
    for each in (AVX512_VNNI, AVX_VNNI)
]
AVX512_PAIRS, AVX2_PAIRS = (
    integer_microkernel(
        f"{flag}_pairs",
        left="uint8",
        depth_step=4,
        instruction=_pmaddubsw,
        features=(flag,),
        lanes=lanes,
        needs_small_weights=True,
        spare_registers=3,
        steps_per_cycle=1,
        latency=1,
    )
    for flag, lanes in (("avx512bw", 16), ("avx2", 8))
)
AVX512_WORDS, AVX2_WORDS, SSE2_WORDS = (
    integer_microkernel(
        f"{flag}_words",
        left="int16",
        depth_step=2,
        instruction=_pmaddwd,
        features=(flag,),
        lanes=lanes,
        spare_registers=spare,
        steps_per_cycle=1.5,
        latency=1,
    )
    for flag, lanes, spare in (("avx512bw", 16, 5), ("avx2", 8, 3), ("sse2", 4, 3))
)
