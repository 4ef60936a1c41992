"""The files of an artifact, and the formats of its two JSON documents."""

from typing import Literal

from pydantic import BaseModel

from tunery.digests import FileDigest
from tunery.gpus import Gpu
from tunery.types import FixedTensor, Precision, TensorSpec, Verification

LIBRARY = "model.so"
PARAMS = "model.params"
GRAPH = "graph.json"
RECORDS = "records.jsonl"
MANIFEST = "manifest.json"


class KernelCall(BaseModel):
    kernel: str
    nodes: list[str]


class Variant(BaseModel):
    """A VM function for one set of shapes. It takes the inputs, then the parameters."""

    function: str
    inputs: list[FixedTensor]
    outputs: list[TensorSpec]
    parameters: list[str]
    calls: list[KernelCall]


class Graph(BaseModel):
    format: Literal[1] = 1
    variants: list[Variant]


class ManifestTarget(BaseModel):
    name: str
    triple: str
    cpu: str
    features: list[str]
    threads: int
    gpu: Gpu | None = None
    precision: Precision = "float32"


class Manifest(BaseModel):
    format: Literal[1] = 1
    files: dict[str, FileDigest]
    target: ManifestTarget
    versions: dict[str, str]
    verification: Verification = Verification()
    latency_ms: float | None = None
