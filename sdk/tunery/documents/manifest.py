"""The files of an artifact, and the formats of its two JSON documents."""

from typing import Literal, Self

from pydantic import BaseModel, model_validator

from tunery.constants import Precision
from tunery.digests import FileDigest
from tunery.documents.accuracy import Accuracy
from tunery.documents.metadata import ModelMetadata
from tunery.documents.provenance import Provenance
from tunery.documents.results import Speed, Verification
from tunery.documents.targets import Gpu
from tunery.documents.tensors import InputTensor, TensorSpec
from tunery.documents.tuning import TuningSummary

LIBRARY = "model.so"
PARAMS = "model.params"
GRAPH = "graph.json"
RECORDS = "records.jsonl"
NARROWED = "narrowed.onnx"
NARROWED_DATA = "narrowed.onnx.data"  # Its weights, if they are too large for one file.
MANIFEST = "manifest.json"
REPORT = "report.html"
BUNDLE = "bundle.tar.gz"
ARTIFACTS = (LIBRARY, PARAMS, GRAPH, RECORDS, NARROWED, NARROWED_DATA, REPORT, BUNDLE, MANIFEST)

RANDOM_STATE = "random_state"  # A parameter: a seed and the call's number. Each call gives its own.

# By output: the class of each column of its scores, or the strings that it has the indices of.
Labels = dict[str, list[int | str]]


class KernelCall(BaseModel):
    kernel: str
    nodes: list[str]


class Default(BaseModel):
    """The value of an optional input."""

    shape: list[int]
    parameter: str | None  # None if it is empty.


class Variant(BaseModel):
    """A VM function for one set of shapes. It takes the inputs, then the parameters."""

    function: str
    inputs: list[InputTensor]
    outputs: list[TensorSpec]
    parameters: list[str]
    calls: list[KernelCall]
    defaults: dict[str, Default] = {}
    alignment: int = 64  # What its kernels assume of an address, beyond the element's size.

    @property
    def is_open(self) -> bool:
        return any(spec.is_open for spec in self.inputs)

    @property
    def is_random(self) -> bool:
        return RANDOM_STATE in self.parameters


class Graph(BaseModel):
    format: Literal[1, 2, 3] = 1
    variants: list[Variant]

    @model_validator(mode="after")
    def _least_format(self) -> Self:
        """A runtime that knows nothing of open sizes, or of the random state, must refuse them."""
        self.format = 2 if any(variant.is_open for variant in self.variants) else 1
        self.format = 3 if any(variant.is_random for variant in self.variants) else self.format
        return self


class ManifestTarget(BaseModel):
    name: str
    triple: str
    cpu: str
    features: list[str]
    # On Arm: the same features, as bits of the kernel's AT_HWCAP and AT_HWCAP2.
    hwcap: int | None = None
    hwcap2: int | None = None
    threads: int
    gpu: Gpu | None = None
    precision: Precision = "float32"


class KernelFigures(BaseModel):
    """One kernel of the first variant. Times and operations are those of all its calls."""

    kernel: str
    ms: float | None = None
    operations: int | None = None
    workload: str | None = None  # None if it has no template, and so cannot be tuned.
    template: str | None = None
    origin: Literal["tuned", "reused", "default"] | None = None  # As a job counts its workload.
    tuner: str | None = None  # That of the applied record.


class CurvePoint(BaseModel):
    trials: int
    seconds: float
    kernels_ms: float  # The sum of each workload's best time so far.


class Findings(BaseModel):
    """What the job that built the artifact learned. The report shows it."""

    model_name: str | None = None
    tuning: TuningSummary
    curve: list[CurvePoint] = []
    kernels: list[KernelFigures] = []
    kernels_timed: Literal["in the model", "alone"] = "alone"
    is_untuned: bool  # Every kernel is its workload's default.


class Manifest(BaseModel):
    format: Literal[1] = 1
    files: dict[str, FileDigest]
    target: ManifestTarget
    versions: dict[str, str]
    provenance: Provenance | None = None
    metadata: ModelMetadata = ModelMetadata()
    labels: Labels = {}
    verification: Verification = Verification()
    accuracy: Accuracy | None = None
    latency_ms: float | None = None
    speed: Speed = Speed()
    warnings: list[str] = []
    findings: Findings | None = None
