"""Moves values between the lanes of vectors."""

from collections.abc import Callable, Sequence

from tvm import tirx

from tunery_compiler.tir.program import Expr, Program, ceil_div, lanes_of, reinterpreted, splat


def shuffled(vector: Expr, lanes: Sequence[int]) -> Expr:
    """The given lanes of `vector`, in that order."""
    if list(lanes) == list(range(lanes_of(vector))):
        return vector
    if lanes_of(vector) == 1:
        return splat(vector, len(lanes))
    # TVM wants as many lanes in as out.
    return tirx.Shuffle([vector] * ceil_div(len(lanes), lanes_of(vector)), list(lanes))


def resized(vector: Expr, lanes: int) -> Expr:
    """Cut short, or lengthened by repeating the last lane."""
    return shuffled(vector, [min(lane, lanes_of(vector) - 1) for lane in range(lanes)])


def padded(vector: Expr, lanes: int, filler: float, dtype: str = "float32") -> Expr:
    """Lengthened with `filler`."""
    if (own := lanes_of(vector)) == lanes:
        return vector
    is_own = tirx.Ramp(0, 1, lanes) < tirx.Broadcast(own, lanes)
    return tirx.Select(is_own, resized(vector, lanes), splat(filler, lanes, dtype))


def interleaved(vectors: Sequence[Expr]) -> Expr:
    """The first lane of each, then the second of each, and so on."""
    if len(vectors) == 1:
        return vectors[0]
    size = lanes_of(vectors[0])
    return tirx.Shuffle(
        vectors, [n * size + lane for lane in range(size) for n in range(len(vectors))]
    )


def joined(vectors: Sequence[Expr]) -> Expr:
    """One after another."""
    lanes = sum(map(lanes_of, vectors))
    return tirx.Shuffle(vectors, list(range(lanes))) if vectors[1:] else vectors[0]


def across_lanes(program: Program, vector: Expr, combine: Callable[[Expr, Expr], Expr]) -> Expr:
    """All the lanes combined into one value. Their number must be a power of two."""
    while (half := lanes_of(vector) // 2) > 0:
        vector = program.let(vector)
        vector = combine(shuffled(vector, range(half)), shuffled(vector, range(half, 2 * half)))
    return program.let(vector)


def magnitude_bits(vector: Expr) -> Expr:
    """Of floats, in int32. Unlike a maximum of floats, one of these keeps a NaN."""
    mask = splat(2**31 - 1, lanes_of(vector), "int32")
    return tirx.bitwise_and(reinterpreted("int32", vector), mask)


def transposed(program: Program, square: Sequence[Expr]) -> list[Expr]:
    """Swaps the blocks off the diagonal, and then those within each block."""
    rows = [program.let(row) for row in square]
    size = distance = len(rows)
    while distance := distance // 2:
        upper = [n - distance + size if n & distance else n for n in range(size)]
        lower = [n + size if n & distance else n + distance for n in range(size)]
        for first in (n for n in range(size) if not n & distance):
            pair = [rows[first], rows[first + distance]]
            rows[first] = program.let(tirx.Shuffle(pair, upper))
            rows[first + distance] = program.let(tirx.Shuffle(pair, lower))
    return rows


def sums_of_lanes(program: Program, square: Sequence[Expr]) -> Expr:
    """A vector with the sum of each one's lanes."""
    rows, size = [program.let(row) for row in square], len(square)
    while half := len(rows) // 2:
        # Each row holds partial sums in runs of `2 * half` lanes, whose halves are added.
        low = [n - half + size if n & half else n for n in range(size)]
        high = [n + size if n & half else n + half for n in range(size)]
        pairs = zip(rows[:half], rows[half:], strict=True)
        rows = [program.let(tirx.Shuffle(pair, low) + tirx.Shuffle(pair, high)) for pair in pairs]
    return rows[0]
