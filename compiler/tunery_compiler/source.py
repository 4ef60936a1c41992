"""What a user gives the compiler."""

from dataclasses import dataclass
from pathlib import Path

from tunery.types import FixedTensor


@dataclass(frozen=True)
class Source:
    model: Path  # An ONNX file, with any external data beside it.
    inputs: list[FixedTensor]
    sample_inputs: Path | None = None
    sample_outputs: Path | None = None
    pin: Path | None = None  # Records to build from, in place of the store.
