"""Where an artifact came from. It holds no upload's name, since the cache shares artifacts."""

from typing import Any, Literal

from pydantic import BaseModel

from tunery.constants import Precision


class SourceDigests(BaseModel):
    format: Literal["onnx", "mxnet"]
    sha256: str  # Of the ONNX file, or of the MXNet symbol as Tunery lays it out.
    weights: dict[str, str] = {}  # Of each file of external data by its location, or of "params".


class BuildOptions(BaseModel):
    target: str
    threads: int
    precision: Precision
    shapes: list[dict[str, str]]  # For each set, each input's type and sizes.
    calibration: str | None = None  # The id of the data.
    max_error: float | None = None
    keep_float32: list[str] = []
    pin: str | None = None  # The file's SHA-256.
    force: bool = False
    # Not `TuningOptions`, which would refuse the options of a later release. The library has none.
    tuning: dict[str, Any] | None = None


class Provenance(BaseModel):
    source: SourceDigests
    options: BuildOptions
