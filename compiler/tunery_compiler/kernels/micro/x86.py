"""Products of integers and of bfloat16 on x86-64."""

from dataclasses import replace

from tvm import tirx

from tunery_compiler.kernels.micro.conversions import BFLOAT16_BITS
from tunery_compiler.kernels.micro.integers import integer_microkernel, intrinsic
from tunery_compiler.kernels.micro.microkernel import InWords, Microkernel
from tunery_compiler.tir.program import Expr, cast, dtype_of, lanes_of, reinterpreted, splat

# By the lanes of their sums.
_WORDS = {4: "x86.sse2.pmadd.wd", 8: "x86.avx2.pmadd.wd", 16: "x86.avx512.pmaddw.d.512"}
_PAIRS = {8: "x86.avx2.pmadd.ub.sw", 16: "x86.avx512.pmaddubs.w.512"}

# TVM has no way to give an intrinsic vectors of bfloat16.
_BFLOAT16_SUPPORT = """
declare <16 x float> @llvm.x86.avx512bf16.dpbf16ps.512(<16 x float>, <32 x bfloat>, <32 x bfloat>)

define <16 x float> @tunery_dpbf16ps(<16 x float> %sums, <32 x i16> %left, <32 x i16> %right) {
  %l = bitcast <32 x i16> %left to <32 x bfloat>
  %r = bitcast <32 x i16> %right to <32 x bfloat>
  %new = call <16 x float> @llvm.x86.avx512bf16.dpbf16ps.512(
    <16 x float> %sums, <32 x bfloat> %l, <32 x bfloat> %r)
  ret <16 x float> %new
}
"""


def _vdpbf16ps(left: Expr, right: Expr, sums: Expr) -> Expr:
    return tirx.call_pure_extern("float32x16", "tunery_dpbf16ps", sums, left, right)


def _vpdpbusd(left: Expr, right: Expr, sums: Expr) -> Expr:
    lanes = lanes_of(sums)
    return intrinsic(f"x86.avx512.vpdpbusd.{32 * lanes}", f"int32x{lanes}", sums, left, right)


def _vpdpwssd(left: Expr, right: Expr, sums: Expr) -> Expr:
    lanes = lanes_of(sums)
    return intrinsic(f"x86.avx512.vpdpwssd.{32 * lanes}", f"int32x{lanes}", sums, left, right)


def _fenced(sums: Expr) -> Expr:
    """Else LLVM regroups the additions of an unrolled loop, and runs out of registers."""
    bits = reinterpreted("float32", sums)
    fenced = intrinsic("arithmetic.fence", f"float32x{lanes_of(bits)}", bits)
    return reinterpreted(dtype_of(sums), fenced)


def _pmaddwd(left: Expr, right: Expr, sums: Expr) -> Expr:
    lanes = lanes_of(sums)
    return _fenced(sums + intrinsic(_WORDS[lanes], f"int32x{lanes}", left, cast("int16", right)))


def _pairs(left: Expr, right: Expr) -> Expr:
    """It adds two products in 16 bits, with saturation."""
    words = lanes_of(left) // 2
    return intrinsic(_PAIRS[words // 2], f"int16x{words}", left, right)


def _add_words(words: Expr, sums: Expr) -> Expr:
    return _pmaddwd(words, splat(1, lanes_of(words), "int16"), sums)


def _pmaddubsw(left: Expr, right: Expr, sums: Expr) -> Expr:
    return _add_words(_pairs(left, right), sums)


def _add_pairs(left: Expr, right: Expr, words: Expr) -> Expr:
    return _fenced(words + _pairs(left, right))


AVX512_BF16 = Microkernel(
    "avx512_bf16",
    left=BFLOAT16_BITS,
    right=BFLOAT16_BITS,
    sums="float32",
    depth_step=2,
    instruction=_vdpbf16ps,
    llvm_ir=_BFLOAT16_SUPPORT,
    features=("avx512_bf16",),
    lanes=16,
    latency=6,
)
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
        in_words=InWords(_add_pairs, _add_words),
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
