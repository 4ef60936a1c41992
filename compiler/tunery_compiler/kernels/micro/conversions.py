"""Between the types in which tensors lie in memory, and those that instructions take."""

from tvm import tirx

from tunery_compiler.tir.program import Expr, cast, dtype_of, lanes_of, reinterpreted, splat

BFLOAT16_BITS = "uint16"  # TVM cannot compile vectors of bfloat16, so kernels hold their bits.

_QUIET_NAN = 0x7FC0


def converted(dtype: str, values: Expr) -> Expr:
    """Bytes as int8 are 128 less."""
    if dtype == BFLOAT16_BITS and dtype_of(values) == "float32":
        return _rounded_to_bfloat16(values)
    if dtype == "int8":
        values = tirx.bitwise_xor(values, splat(128, lanes_of(values), "uint8"))
    return cast(dtype, values)


def widened(dtype: str, values: Expr) -> Expr:
    """The same numbers, in the type of their sums."""
    if dtype_of(values) == BFLOAT16_BITS:
        values = reinterpreted("float32", cast("uint32", values) * 2**16)
    return cast(dtype, values)


def _rounded_to_bfloat16(values: Expr) -> Expr:
    """To the nearest, and halves to the even."""

    def number(value: int) -> Expr:
        return splat(value, lanes_of(values), "uint32")

    bits = reinterpreted("uint32", values)
    is_odd = tirx.bitwise_and(bits >> number(16), number(1))
    nearest = (bits + number(0x7FFF) + is_odd) >> number(16)
    return cast(BFLOAT16_BITS, tirx.Select(tirx.isnan(values), number(_QUIET_NAN), nearest))
