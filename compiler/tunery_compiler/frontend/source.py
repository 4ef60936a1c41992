"""What a user gives the compiler."""

import contextlib
import tempfile
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from tunery.arrays import read_npz
from tunery.constants import Precision
from tunery.documents import InputTensor
from tunery_common.limits import Limits
from tunery_common.shape_sets import ShapeSet
from tunery_compiler.frontend.endless_loops import LoopLimit
from tunery_formats.mxnet.conversion import convert


@dataclass(frozen=True)
class Narrowing:
    """A request to search for narrower precisions."""

    precision: Precision
    # Distinct sets of inputs that fit, by the user's file names, in the order of their digests.
    calibration: Mapping[str, Path]
    max_error: float | None = None
    keep_float32: Sequence[str] = ()  # Names of layers, or patterns of them.


@dataclass(frozen=True)
class Source:
    model: Path  # An ONNX file with any external data beside it or, with `params`, an MXNet symbol.
    shape_sets: list[list[InputTensor]]
    sample_inputs: Path | None = None
    sample_outputs: Path | None = None
    pin: Path | None = None  # Records to build from, in place of the store.
    params: Path | None = None
    limits: Limits | None = None  # A service's.
    is_converted: bool = False
    is_narrowed: bool = False  # The file is the result of a search for precisions.
    narrowing: Narrowing | None = None
    # Of values whose sizes depend on data, in one run.
    data_shapes: Mapping[str, Sequence[int]] | None = None
    loop_limit: LoopLimit | None = None  # Once a reference has found a loop that may not end.

    @property
    def inputs(self) -> list[InputTensor]:
        (only,) = self.shape_sets
        return only


def each_shape_set(source: Source) -> Generator[Source, None, None]:
    """As ONNX, with one set of shapes, and with the samples if they have those."""
    samples = read_npz(source.sample_inputs) if source.sample_inputs else {}
    for inputs in source.shape_sets:
        single = replace(source, shape_sets=[inputs])
        if samples and ShapeSet(inputs).misfit(samples):
            single = replace(single, sample_inputs=None, sample_outputs=None)
        with as_onnx(single) as converted:
            yield converted


@contextlib.contextmanager
def as_onnx(source: Source) -> Iterator[Source]:
    if source.params is None:
        yield source
        return
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder, "converted.onnx")
        convert(source.model, source.params, source.inputs, model)
        yield replace(source, model=model, params=None, is_converted=True)
