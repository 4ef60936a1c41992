"""A check of data, for operators that are spelled out in others which would not make it."""

from dataclasses import replace

from tunery_compiler.tensors.builder import Builder
from tunery_compiler.tensors.tensor import Tensor

GUARD = "Guard"  # A node that passes its first input on, if all of its second is true.


def guard(b: Builder, data: Tensor, holds: Tensor, operator: str, problem: str) -> Tensor:
    with b.working_on(replace(b.node, operator=operator)):
        b.require_each(holds, lambda flag: flag != 0, problem)
    return data
