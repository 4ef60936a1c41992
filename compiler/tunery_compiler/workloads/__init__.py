"""What a kernel computes, without names or weights.

Images are channels-last, and a weight's last axis is the output channel. Each workload also says
what it means in NumPy, against which every candidate kernel is checked.
"""

from typing import Annotated, Any

from pydantic import Field, TypeAdapter

from tunery_compiler.workloads.attention import Attention, View
from tunery_compiler.workloads.blocks import BlockDense
from tunery_compiler.workloads.chain import Chain
from tunery_compiler.workloads.copies import Concatenate, Transpose
from tunery_compiler.workloads.products import Dense, MatMul
from tunery_compiler.workloads.rotary import Rotary
from tunery_compiler.workloads.row_wise import Normalise, RowWise, Softmax
from tunery_compiler.workloads.windowed import Axis, Conv, Pool, Windowed
from tunery_compiler.workloads.workload import Workload

__all__ = [
    "Attention",
    "Axis",
    "BlockDense",
    "Chain",
    "Concatenate",
    "Conv",
    "Dense",
    "MatMul",
    "Normalise",
    "Pool",
    "Rotary",
    "RowWise",
    "Softmax",
    "Transpose",
    "View",
    "Windowed",
    "Workload",
    "parse_workload",
]


_ANY_WORKLOAD: TypeAdapter[Workload] = TypeAdapter(
    Annotated[
        Dense
        | BlockDense
        | MatMul
        | Attention
        | Rotary
        | Softmax
        | Normalise
        | Transpose
        | Concatenate
        | Conv
        | Pool
        | Chain,
        Field(discriminator="operator"),
    ]
)


def parse_workload(fields: dict[str, Any]) -> Workload:
    return _ANY_WORKLOAD.validate_python(fields)
