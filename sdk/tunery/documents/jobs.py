"""A job, from its request to its log and its files."""

import re
from datetime import datetime
from typing import Annotated, Literal, Self

from pydantic import BaseModel, Field, model_validator

from tunery.constants import HOST, MOST_THREADS, OPTION_HELP, UNFINISHED, JobState, Precision
from tunery.documents.base import Page, PageRequest, Request
from tunery.documents.results import Speed, Verification
from tunery.documents.tensors import FixedTensor, Shapes
from tunery.documents.tuning import TuningOptions, TuningSummary
from tunery.errors import InputError, TuneryError

MOST_SHAPE_SETS = 64
IDEMPOTENCY_KEY = "[!-~]{1,255}"


def check_idempotency_key(key: str) -> str:
    if not re.fullmatch(IDEMPOTENCY_KEY, key):
        message = "An Idempotency-Key is 1 to 255 ASCII characters, with no spaces."
        raise InputError("invalid_request", message)
    return key


class JobRequest(Request):
    model: str
    target: str = HOST
    shapes: Shapes | Annotated[list[Shapes], Field(max_length=MOST_SHAPE_SETS)] | None = None
    dtypes: dict[str, str] | None = None
    threads: int | None = Field(default=None, ge=1, le=MOST_THREADS)
    precision: Precision = Field(default="float32", description=OPTION_HELP["precision"])
    samples: str | None = None
    force: bool = Field(default=False, description=OPTION_HELP["force"])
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
        return self.state not in UNFINISHED


class LogLine(BaseModel):
    time: datetime
    message: str


class JobLog(BaseModel):
    """Lines are only ever added, at the end."""

    lines: list[LogLine]


class JobPageRequest(PageRequest):
    state: JobState | None = None


class JobPage(Page):
    jobs: list[Job]


class Artifact(BaseModel):
    name: str
    size: int
    sha256: str
    url: str


class ArtifactList(BaseModel):
    artifacts: list[Artifact]
