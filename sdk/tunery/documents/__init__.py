"""The documents of the HTTP API. `records`, `releases` and `manifest` go by their own names."""

from tunery.documents.accuracy import Accuracy, SearchProgress
from tunery.documents.base import Page, PageRequest, Problem, Request
from tunery.documents.gates import JobGates
from tunery.documents.jobs import (
    IDEMPOTENCY_KEY,
    MOST_SHAPE_SETS,
    Artifact,
    ArtifactList,
    Job,
    JobError,
    JobLog,
    JobPage,
    JobPageRequest,
    JobRequest,
    LogLine,
    check_idempotency_key,
)
from tunery.documents.metadata import ModelMetadata
from tunery.documents.results import Check, Speed, Verification
from tunery.documents.sizes import Shapes, SizeRange
from tunery.documents.targets import DeviceInfo, DeviceState, Gpu, GpuApi, TargetInfo, TargetList
from tunery.documents.tensors import (
    FixedTensor,
    InputTensor,
    OpenSize,
    TensorSpec,
    describe_shapes,
    open_sizes_of,
)
from tunery.documents.tuning import Operator, TuningOptions, TuningSummary
from tunery.documents.uploads import (
    Calibration,
    CalibrationLookup,
    CalibrationPage,
    Model,
    ModelLookup,
    ModelPage,
    NamedDigest,
    Pin,
    PinPage,
    Samples,
    SamplesPage,
)
from tunery.documents.waiting import Waiting

__all__ = [
    "IDEMPOTENCY_KEY",
    "MOST_SHAPE_SETS",
    "Accuracy",
    "Artifact",
    "ArtifactList",
    "Calibration",
    "CalibrationLookup",
    "CalibrationPage",
    "Check",
    "DeviceInfo",
    "DeviceState",
    "FixedTensor",
    "Gpu",
    "GpuApi",
    "InputTensor",
    "Job",
    "JobError",
    "JobGates",
    "JobLog",
    "JobPage",
    "JobPageRequest",
    "JobRequest",
    "LogLine",
    "Model",
    "ModelLookup",
    "ModelMetadata",
    "ModelPage",
    "NamedDigest",
    "OpenSize",
    "Operator",
    "Page",
    "PageRequest",
    "Pin",
    "PinPage",
    "Problem",
    "Request",
    "Samples",
    "SamplesPage",
    "SearchProgress",
    "Shapes",
    "SizeRange",
    "Speed",
    "TargetInfo",
    "TargetList",
    "TensorSpec",
    "TuningOptions",
    "TuningSummary",
    "Verification",
    "Waiting",
    "check_idempotency_key",
    "describe_shapes",
    "open_sizes_of",
]
