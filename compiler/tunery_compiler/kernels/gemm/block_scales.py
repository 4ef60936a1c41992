"""Rounds the left side of a product to signed bytes, with a scale for each block of a row."""

import functools
import operator

from tvm import tirx

from tunery_compiler.target import Target
from tunery_compiler.tir.lanes import across_lanes, magnitude_bits
from tunery_compiler.tir.program import Index, Memory, Program, cast, reinterpreted, spans, splat
from tunery_compiler.tir.vector_math import VectorMath
from tunery_compiler.workloads.rounding import BLOCK_STEPS


class ScaledBlocks:
    """Making one writes the code. `sums` has the sum of each block's bytes."""

    def __init__(
        self, program: Program, data: Memory, count: Index, size: int, dtype: str, target: Target
    ) -> None:
        self.bytes = program.scratch("left", count * size, dtype)
        self.scales = program.scratch("scales", count)
        self.sums = program.scratch("sums", count, "int32")
        maths, lanes = VectorMath(program.let, program.hold), target.lanes
        places = [at for at, _ in spans(size, lanes)]
        with program.loop("block", count) as block:
            values = [program.let(data.load(block * size + at, lanes)) for at in places]
            bits = map(magnitude_bits, values)  # So a NaN spoils its row.
            peak = across_lanes(program, functools.reduce(tirx.Max, bits), tirx.Max)
            peak = program.let(reinterpreted("float32", peak))
            inverse = program.let(maths.where(peak > 0.0, splat(BLOCK_STEPS, 1) / peak, 0.0))
            steps = []
            for at, value in zip(places, values, strict=True):
                scaled = program.let(value * splat(inverse, lanes))
                byte = program.let(reinterpreted("int8", maths.quantise(scaled, splat(0, lanes))))
                self.bytes.store(block * size + at, cast(dtype, byte))
                steps.append(cast("int32", byte))
            self.scales.store(block, peak / float(BLOCK_STEPS))
            total = functools.reduce(operator.add, steps)
            self.sums.store(block, across_lanes(program, total, operator.add))
