"""What a project uploads: models, samples, calibration data and pins."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from pydantic import BaseModel, Field

from tunery.digests import FileDigest
from tunery.documents.base import Page, Request
from tunery.documents.tensors import FixedTensor, TensorSpec

SHA256 = r"^[0-9a-f]{64}$"
LONGEST_NAME = 200


class Model(BaseModel):
    id: str
    name: str | None = Field(default=None, description="That of its first upload's main file.")
    names: list[str] = Field(default=[], description="Those of all its uploads, the last first.")
    format: str
    inputs: list[TensorSpec]
    outputs: list[TensorSpec]
    optional_inputs: list[TensorSpec] | None = Field(
        default=None,
        description="Inputs that have a value in the file. Each stays a weight, unless a job's "
        "shapes or samples name it. Null for an upload of an earlier release.",
    )

    @property
    def last_name(self) -> str | None:
        return self.names[0] if self.names else self.name


class Samples(BaseModel):
    id: str
    inputs: list[FixedTensor]
    outputs: list[FixedTensor] | None = None


class Calibration(BaseModel):
    """Sets of real inputs. The id follows from their arrays alone."""

    id: str
    name: str | None = Field(default=None, description="That of its last upload.")
    sets: int = Field(description="How many distinct ones it has.")
    duplicates: int = Field(default=0, description="Files that repeated another's arrays.")
    inputs: list[TensorSpec] = Field(description="A size that differs between the sets is null.")


class Pin(BaseModel):
    id: str
    records: int


class NamedDigest(Request):
    name: str = Field(max_length=1024)
    sha256: str = Field(pattern=SHA256)


class ModelLookup(Request):
    files: list[NamedDigest] = Field(min_length=1, description="Those that an upload would send.")


class CalibrationLookup(Request):
    """One digest stands for all the files, since a list of thousands would not fit a request."""

    sha256: str = Field(
        pattern=SHA256,
        description="That of the sole file that an upload would send. For several, that of their "
        "sorted lines, each with a file's SHA-256, two spaces, its name and a newline.",
    )

    @classmethod
    def of(cls, files: Sequence[tuple[str, Path]]) -> Self:
        if len(files) == 1:
            return cls(sha256=FileDigest.of(files[0][1]).sha256)
        lines = sorted(f"{FileDigest.of(path).sha256}  {name}\n" for name, path in files)
        return cls(sha256=hashlib.sha256("".join(lines).encode(errors="replace")).hexdigest())


class ModelPage(Page):
    models: list[Model]


class SamplesPage(Page):
    samples: list[Samples]


class CalibrationPage(Page):
    calibrations: list[Calibration]


class PinPage(Page):
    pins: list[Pin]
