"""What a project uploads: models, samples and pins."""

from pydantic import BaseModel, Field

from tunery.documents.base import Page, Request
from tunery.documents.tensors import FixedTensor, TensorSpec


class Model(BaseModel):
    id: str
    name: str | None = Field(default=None, description="That of its first upload's main file.")
    format: str
    inputs: list[TensorSpec]
    outputs: list[TensorSpec]


class Samples(BaseModel):
    id: str
    inputs: list[FixedTensor]
    outputs: list[FixedTensor] | None = None


class Pin(BaseModel):
    id: str
    records: int


class NamedDigest(Request):
    name: str = Field(max_length=1024)
    sha256: str = Field(pattern=r"^[0-9a-f]{64}$")


class ModelLookup(Request):
    files: list[NamedDigest] = Field(min_length=1, description="Those that an upload would send.")


class ModelPage(Page):
    models: list[Model]


class SamplesPage(Page):
    samples: list[Samples]


class PinPage(Page):
    pins: list[Pin]
