"""What `frontend/randomness.py` leaves of the random operators.

The generator is Widynski's Squares. It turns a counter into 32 bits, so it keeps no state.
"""

from tunery_compiler.operators.registry import converts
from tunery_compiler.operators.wrapping import add, multiply, shifted_left, shifted_right
from tunery_compiler.tensors import scalars as s
from tunery_compiler.tensors.builder import Builder
from tunery_compiler.tensors.scalars import Value
from tunery_compiler.tensors.serial import Code
from tunery_compiler.tensors.tensor import Tensor

SQUARES_KEY = 0x7B3EA6C1D4928F5B  # As it asks: odd, and with no digit twice in either half.
BITS = 23  # A draw is the middle of one of 2**BITS steps, which float32 holds exactly.


@converts("RandomUniformLike")
def uniform(b: Builder, keys: Tensor, dtype: int) -> Tensor:
    """All of `keys` is one number: the counter of the first element."""
    if keys.is_empty:
        return b.empty(keys.shape, "float32")
    key = b.compute((), keys.dtype, lambda _: keys[(0,) * keys.rank]).stored()
    result = b.empty(keys.shape, "float32")
    with b.serial() as code:
        first = code.let(key[()])
        with code.loop(result.size) as place:
            bits = _squares(code, add(first, s.cast(place, "uint64")))
            step = s.cast(s.cast(shifted_right(bits, 64 - BITS), "int32"), "float32")
            code.memory(result).store(
                code.expression(place), ((step + 0.5) * 2.0**-BITS).expression
            )
    return result


def _squares(code: Code, counter: Value) -> Value:
    """The upper half of its result is random."""

    def held(value: Value) -> Value:
        return s.Scalar(code.program.hold(code.expression(value)))

    def squared_plus(x: Value, term: Value) -> Value:
        return held(add(held(multiply(x, x)), term))

    key = s.cast(SQUARES_KEY, "uint64")
    x = y = held(multiply(held(counter), key))
    z = held(add(y, key))
    for term in (y, z, y):
        x = squared_plus(x, term)
        x = held(shifted_right(x, 32) | shifted_left(x, 32))
    return squared_plus(x, z)


@converts("Dropout")
def dropout(
    b: Builder,
    data: Tensor,
    ratio: Tensor | float | None = None,
    training_mode: Tensor | None = None,
    seed: int = 0,
) -> tuple[Tensor, Tensor]:
    """In training mode, the nodes behind it do the dropping."""
    if training_mode is not None and isinstance(ratio, Tensor):
        is_share = s.is_within(ratio.number(), 0, 1)
        problem = "the ratio is not at least 0 and under 1"
        b.require(is_share | s.negate(training_mode.number()), problem)
    return data, b.compute(data.shape, "bool" if b.node.opset >= 10 else data.dtype, lambda _: 1)
