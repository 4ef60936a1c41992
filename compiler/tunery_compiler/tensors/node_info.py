"""The node whose kernels are being written."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class NodeInfo:
    """`sources` are the uploaded model's nodes that it stands for."""

    operator: str = "output"
    sources: Sequence[str] = ()
    opset: int = 0
    outputs: int = 1
