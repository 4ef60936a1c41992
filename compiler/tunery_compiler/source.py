"""What a user gives the compiler."""

import contextlib
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from tunery.types import FixedTensor
from tunery_formats.mxnet.conversion import convert


@dataclass(frozen=True)
class Source:
    model: Path  # An ONNX file with any external data beside it or, with `params`, an MXNet symbol.
    inputs: list[FixedTensor]
    sample_inputs: Path | None = None
    sample_outputs: Path | None = None
    pin: Path | None = None  # Records to build from, in place of the store.
    params: Path | None = None
    is_converted: bool = False


@contextlib.contextmanager
def as_onnx(source: Source) -> Iterator[Source]:
    if source.params is None:
        yield source
        return
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder, "converted.onnx")
        convert(source.model, source.params, source.inputs, model)
        yield replace(source, model=model, params=None, is_converted=True)
