"""Looks each element up in a table, by bisection."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tvm import tirx

from tunery_compiler.kernels.routines.routine import Routine
from tunery_compiler.target import Target
from tunery_compiler.tir.program import Memory, Program, Register, as_index


@dataclass(frozen=True)
class Lookup(Routine):
    """Takes data, rising keys and their values. One more value is for what equals no key."""

    name = "lookup"

    def emit(self, program: Program, target: Target, tensors: Sequence[Memory]) -> None:
        data, keys, values, result = tensors
        count = keys.shape[0]
        with program.loop("element", math.prod(data.shape)) as element:
            wanted, first = program.let(data.load(element)), Register(program, as_index(0))
            left = count
            while half := left // 2:
                middle = program.let(first.get() + half)
                first.set(tirx.Select(keys.load(middle) <= wanted, middle, first.get()))
                left -= half
            is_found = tirx.EQ(keys.load(first.get()), wanted)
            result.store(element, values.load(tirx.Select(is_found, first.get(), as_index(count))))
