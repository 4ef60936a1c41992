"""The documents of the HTTP API."""

import re
from datetime import datetime
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from tunery.constants import HOST, JobState, LossType, Precision, TuningDefaults
from tunery.errors import InputError, TuneryError

MOST_SHAPE_SETS = 64

GpuApi = Literal["cuda", "opencl", "metal"]
DeviceState = Literal["free", "busy", "gone"]
Shapes = dict[str, list[Annotated[int, Field(strict=True, ge=1, lt=2**31)]]]
Operator = Literal[
    "attention",
    "average_pool",
    "concatenate",
    "conv",
    "dense",
    "matmul",
    "max_pool",
    "normalise",
    "softmax",
    "transpose",
]
_RELAY_NAMES = {
    "avg_pool2d": "average_pool",
    "batch_matmul": "matmul",
    "conv1d": "conv",
    "conv2d": "conv",
    "layer_norm": "normalise",
    "max_pool2d": "max_pool",
}


def _our_operator(name: Any) -> Any:
    if not isinstance(name, str):
        return name
    bare = name.strip().lower().removeprefix("nn.")
    return _RELAY_NAMES.get(bare, bare)


def check_idempotency_key(key: str) -> str:
    if not re.fullmatch(r"[!-~]{1,255}", key):
        message = "An Idempotency-Key is 1 to 255 ASCII signs, with no spaces."
        raise InputError("invalid_request", message)
    return key


class Gpu(BaseModel, frozen=True):
    api: GpuApi
    model: str
    arch: str | None = None  # CUDA's, such as sm_80.

    def can_run(self, wanted: "Gpu") -> bool:
        """An artifact also holds PTX, which the driver translates for a later architecture."""
        own, other = (int((gpu.arch or "0").removeprefix("sm_")) for gpu in (self, wanted))
        return self.api == wanted.api and own >= other


class TensorSpec(BaseModel):
    """A tensor's name, type and shape. An open dimension is a name or null."""

    name: str
    dtype: str
    shape: list[int | str | None] | None = Field(description="Null if even the rank is open.")

    @property
    def is_open(self) -> bool:
        return self.shape is None or not all(isinstance(size, int) for size in self.shape)

    @property
    def example_shape(self) -> list[int]:
        shape = [1, 3, 224, 224] if self.shape is None else self.shape
        return [size if isinstance(size, int) else 1 for size in shape]

    def describe(self) -> str:
        if self.shape is None:
            return f"{self.dtype} of any shape"
        return f"{self.dtype}[{', '.join('?' if d is None else str(d) for d in self.shape)}]"


class FixedTensor(BaseModel):
    """A tensor whose every dimension is known."""

    name: str
    dtype: str
    shape: list[int]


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


class Request(BaseModel):
    # A misspelt option must not be ignored.
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class NamedDigest(Request):
    name: str = Field(max_length=1024)
    sha256: str = Field(pattern=r"^[0-9a-f]{64}$")


class ModelLookup(Request):
    files: list[NamedDigest] = Field(min_length=1, description="Those that an upload would send.")


class TuningOptions(Request):
    """Named as in AutoTVM, where it has the option."""

    budget_s: float = Field(
        default=TuningDefaults.budget_s, ge=0, le=7 * 86400, description="Wall time for tuning."
    )
    trials: int | None = Field(
        default=None, ge=0, lt=2**31, description="0 uses stored records and defaults only."
    )
    tuner: str = Field(
        default=TuningDefaults.tuner, max_length=64, description="The search algorithm."
    )
    loss_type: LossType = Field(
        default=TuningDefaults.loss_type,
        description="Whether `xgb` learns the order of times, or the times.",
    )
    early_stopping: int | None = Field(
        default=None,
        ge=1,
        lt=2**31,
        description="Leave a workload after so many trials without a gain.",
    )
    ops: list[Annotated[Operator, BeforeValidator(_our_operator)]] | None = Field(
        default=None, min_length=1, description="Tune only workloads of these operators."
    )
    seed: int = Field(
        default=TuningDefaults.seed, ge=0, lt=2**63, description="For the tuner's random choices."
    )
    number: int = Field(
        default=TuningDefaults.number, ge=1, le=10**6, description="The fewest calls in a repeat."
    )
    repeat: int = Field(
        default=TuningDefaults.repeat, ge=1, le=1000, description="Repeats in a timing."
    )
    min_repeat_ms: float = Field(
        default=TuningDefaults.min_repeat_ms,
        ge=0,
        le=60_000,
        description="The shortest that a repeat lasts.",
    )
    timeout: float | None = Field(
        default=None, gt=0, le=86400, description="Seconds to build, and to time, one candidate."
    )
    enable_cpu_cache_flush: bool = Field(
        default=TuningDefaults.enable_cpu_cache_flush,
        description="Time with cold weights, as a whole model has them.",
    )


class JobRequest(Request):
    model: str
    target: str = HOST
    shapes: Shapes | Annotated[list[Shapes], Field(max_length=MOST_SHAPE_SETS)] | None = None
    dtypes: dict[str, str] | None = None
    threads: int | None = Field(default=None, ge=1, le=1024)
    precision: Precision = Field(
        default="float32", description="What a GPU's tuned kernels keep their tensors in."
    )
    samples: str | None = None
    force: bool = Field(default=False, description="Tune settled workloads too.")
    pin: str | None = Field(default=None, description="Build from these records alone.")
    tuning: TuningOptions = Field(default_factory=TuningOptions)

    @model_validator(mode="after")
    def _pin_excludes_trials(self) -> Self:
        if self.pin is not None and (self.force or self.tuning.trials):
            raise ValueError("a pinned job runs no trials, so it takes no force and no trials")
        return self

    @property
    def effective_tuning(self) -> TuningOptions:
        return self.tuning if self.pin is None else TuningOptions(trials=0)


class TuningSummary(BaseModel):
    """At a job's end, `kernels` equals `reused + tuned + default`."""

    kernels: int = 0
    reused: int = 0
    tuned: int = 0
    default: int = 0
    trials: int = 0
    seconds: float = 0.0


class Check(BaseModel):
    status: Literal["passed", "failed", "not_run"] = Field(
        default="not_run", description="It is also `not_run` if there was no value to compare."
    )
    reference: str | None = Field(default=None, description="The one that decided.")
    inputs: Literal["samples", "generated"] | None = None
    max_error: float | None = Field(
        default=None, description="As a share of the output's largest magnitude, outliers aside."
    )
    rounding_spread: float | None = Field(
        default=None,
        description="If the model needed that allowance: how far its rounding alone "
        "moves the reference, as such a share.",
    )
    empty_outputs: list[str] = Field(
        default=[], description="Those with no elements, of which only the shape was compared."
    )
    onnxruntime_disagrees: bool | None = Field(
        default=None,
        description="After a failure: whether ONNX Runtime disagrees with the artifact too. "
        "False if only the sample outputs do, and null if it cannot run the model.",
    )

    @property
    def compared_nothing(self) -> bool:
        """Whether the model was run, but every output was empty or NaN."""
        return self.status == "not_run" and self.reference is not None

    @property
    def gaps(self) -> str | None:
        """What the check had no values for, as a clause."""
        gaps = ["no value was compared"] * self.compared_nothing
        if names := self.empty_outputs:
            listed = ", ".join(map(repr, names))
            gaps.append(f"outputs {listed} are empty" if names[1:] else f"output {listed} is empty")
        elif gaps:
            gaps.append("the outputs hold only NaN")
        return ", since ".join(gaps) or None


class Verification(Check):
    device: str | None = Field(default=None, description="The tracker's device that ran it.")
    host_check: Check | None = Field(
        default=None,
        description="For a target with no device: how the same graph fared when built for the "
        "worker's CPU. The artifact itself has not been run.",
    )


class Speed(BaseModel):
    """The artifact beside its rivals, timed by turns. A ratio above 1 is in its favour."""

    onnxruntime_ms: float | None = None
    speedup: float | None = Field(default=None, description="Over ONNX Runtime.")
    not_compared: str | None = Field(default=None, description="Why there is no `speedup`.")
    untuned_ms: float | None = Field(default=None, description="With default kernels alone.")
    tuning_gain: float | None = Field(default=None, description="Over that untuned build.")
    untuned_is_estimate: bool = Field(
        default=False, description="Those two follow from records: the job made no trials."
    )


class JobError(BaseModel):
    code: str
    message: str
    fault: Literal["input", "service"] = "service"

    @classmethod
    def of(cls, error: TuneryError) -> Self:
        fault: Literal["input", "service"] = "input" if isinstance(error, InputError) else "service"
        return cls(code=error.code, message=error.message, fault=fault)

    def as_exception(self) -> TuneryError:
        return (InputError if self.fault == "input" else TuneryError)(self.code, self.message)


class Job(BaseModel):
    id: str
    state: JobState
    stage: str
    progress: float = Field(default=0, description="A rough share of the work, from 0 to 1.")
    cache: Literal["hit", "miss"]
    model: str
    model_name: str | None = None
    target: str
    threads: int | None
    precision: Precision = "float32"
    inputs: list[FixedTensor] = Field(description="Those of the first set of shapes.")
    shape_sets: list[list[FixedTensor]] = []
    tuning: TuningSummary
    verification: Verification
    latency_ms: float | None
    speed: Speed = Speed()
    warnings: list[str] = Field(default=[], description="What to know before deploying it.")
    error: JobError | None
    attempts: int = Field(default=0, description="How often a worker has taken it.")
    created_at: datetime
    finished_at: datetime | None

    @property
    def finished(self) -> bool:
        return self.state not in ("queued", "running")


class LogLine(BaseModel):
    time: datetime
    message: str


class JobLog(BaseModel):
    """Lines are only ever added, at the end."""

    lines: list[LogLine]


class PageRequest(Request):
    after: str | None = Field(
        default=None,
        pattern=r"^[0-9]{1,12}\.[0-9]{1,20}_[0-9a-f]{1,64}$",
        description="The `next` of the page before.",
    )
    limit: int = Field(default=100, ge=1, le=1000)


class JobPageRequest(PageRequest):
    state: JobState | None = None


class Page(BaseModel):
    """The newest come first."""

    next: str | None = Field(description="Null on the last page.")


class JobPage(Page):
    jobs: list[Job]


class ModelPage(Page):
    models: list[Model]


class SamplesPage(Page):
    samples: list[Samples]


class PinPage(Page):
    pins: list[Pin]


class Artifact(BaseModel):
    name: str
    size: int
    sha256: str
    url: str


class ArtifactList(BaseModel):
    artifacts: list[Artifact]


class DeviceInfo(BaseModel):
    address: str
    state: DeviceState


class TargetInfo(BaseModel):
    name: str
    resolves_to: str | None = Field(default=None, description="For an alias: what it means now.")
    cpu: str | None = None
    triple: str | None = None
    features: list[str] = []
    cores: int | None = None
    workers: int = Field(default=0, description="Live workers that can take its jobs.")
    gpu: Gpu | None = None
    runs_on: Literal["worker", "devices", "nothing"] = Field(
        default="worker", description="Where it is tuned and verified."
    )
    devices: list[DeviceInfo] = []
    tracker_error: str | None = Field(default=None, description="Why no devices can be listed.")


class TargetList(BaseModel):
    targets: list[TargetInfo]


class Problem(BaseModel):
    """An RFC 9457 problem document."""

    type: str = "about:blank"
    title: str
    status: int
    detail: str
    code: str
