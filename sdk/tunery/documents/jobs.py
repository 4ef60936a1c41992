"""A job, from its request to its log and its files."""

import operator
import re
from collections.abc import Mapping
from datetime import datetime
from typing import Annotated, Literal, Self

from pydantic import BaseModel, Field, TypeAdapter, field_validator, model_validator

from tunery.constants import (
    DEFAULT_MAX_ERROR,
    HOST,
    MOST_THREADS,
    OPTION_HELP,
    SEARCHED_PRECISIONS,
    UNFINISHED,
    JobState,
    Precision,
)
from tunery.documents.accuracy import Accuracy, SearchProgress
from tunery.documents.base import Page, PageRequest, Request
from tunery.documents.gates import JobGates
from tunery.documents.precision_options import (
    LONGEST_LAYER_NAME,
    MOST_KEPT_LAYERS,
    OptionNames,
    precision_problem,
)
from tunery.documents.releases import ReleaseName
from tunery.documents.results import Speed, Verification
from tunery.documents.sizes import Shapes
from tunery.documents.tensors import FixedTensor, InputTensor
from tunery.documents.tuning import TuningOptions, TuningSummary
from tunery.documents.uploads import LONGEST_NAME
from tunery.documents.waiting import Waiting
from tunery.errors import InputError, TuneryError

MOST_SHAPE_SETS = 64
IDEMPOTENCY_KEY = "[!-~]{1,255}"

_ShapeSets = Annotated[list[Shapes], Field(max_length=MOST_SHAPE_SETS)]
_LayerName = Annotated[str, Field(min_length=1, max_length=LONGEST_LAYER_NAME)]


def check_idempotency_key(key: str) -> str:
    if not re.fullmatch(IDEMPOTENCY_KEY, key):
        message = "An Idempotency-Key is 1 to 255 ASCII characters, with no spaces."
        raise InputError("invalid_request", message)
    return key


class JobRequest(Request):
    model: str
    model_name: str | None = Field(
        default=None,
        max_length=LONGEST_NAME,
        description="The file name that the job shows. By default that of the model's last upload.",
        exclude_if=operator.not_,
    )
    target: str = HOST
    shapes: Shapes | _ShapeSets | None = Field(
        default=None,
        description='By input, or a list of such sets. A size is a whole number, "?" or null to '
        'leave it open, or a range: "16..2048", "16.." or "..2048".',
    )
    # Left out unless it is set, since a server or a worker of an earlier release refuses it.
    open: bool = Field(default=False, description=OPTION_HELP["open"], exclude_if=operator.not_)
    dtypes: dict[str, str] | None = None
    threads: int | None = Field(default=None, ge=1, le=MOST_THREADS)
    precision: Precision = Field(default="float32", description=OPTION_HELP["precision"])
    calibration: str | None = Field(
        default=None,
        description="The id of the inputs that bfloat16, int8 and auto are calibrated on.",
        exclude_if=operator.not_,
    )
    max_error: float | None = Field(
        default=None, gt=0, lt=1, description=OPTION_HELP["max_error"], exclude_if=operator.not_
    )
    keep_float32: list[_LayerName] = Field(
        default=[],
        max_length=MOST_KEPT_LAYERS,
        description=OPTION_HELP["keep_float32"],
        exclude_if=operator.not_,
    )
    samples: str | None = None
    force: bool = Field(default=False, description=OPTION_HELP["force"])
    pin: str | None = Field(default=None, description="Build from these records alone.")
    tuning: TuningOptions = Field(default_factory=TuningOptions)
    gates: JobGates | None = Field(
        default=None, description="What it must pass to be released.", exclude_if=operator.not_
    )
    release: ReleaseName | None = Field(
        default=None, description=OPTION_HELP["release"], exclude_if=operator.not_
    )

    @field_validator("shapes", mode="before")
    @classmethod
    def _one_set_or_several(cls, shapes: object) -> object:
        """A union's own error would list what is wrong with each of its forms."""
        form = Shapes if isinstance(shapes, Mapping) else _ShapeSets
        return shapes if shapes is None else TypeAdapter(form).validate_python(shapes)

    @model_validator(mode="after")
    def _pin_excludes_trials(self) -> Self:
        if self.pin is not None and (self.force or self.tuning.trials):
            raise ValueError("a pinned job runs no trials, so it takes no force and no trials")
        return self

    @model_validator(mode="after")
    def _options_suit_the_precision(self) -> Self:
        if problem := precision_problem(dict(self), OptionNames()):
            raise ValueError(problem)
        return self

    @property
    def searches_precisions(self) -> bool:
        return self.precision in SEARCHED_PRECISIONS

    @property
    def effective_max_error(self) -> float | None:
        return (self.max_error or DEFAULT_MAX_ERROR) if self.searches_precisions else None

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
    waiting: Waiting | None = Field(
        default=None, description="While it is queued, or waits for cores or a device."
    )
    cache: Literal["hit", "miss"]
    model: str
    model_name: str | None = None
    target: str
    threads: int | None
    precision: Precision = "float32"
    calibration: str | None = None
    max_error: float | None = Field(default=None, description="The request's, or the default.")
    keep_float32: list[str] = []
    inputs: list[FixedTensor] = Field(description="Those of the first set of shapes.")
    shape_sets: list[list[FixedTensor]] = Field(
        default=[], description="An open size is given as its typical value."
    )
    open_shape_sets: list[list[InputTensor]] = Field(
        default=[], description="The same sets with their open sizes. Empty if none is open."
    )
    search: SearchProgress | None = Field(
        default=None, description="While it calibrates and chooses precisions."
    )
    tuning: TuningSummary
    verification: Verification
    accuracy: Accuracy | None = Field(
        default=None, description="Once a job with bfloat16, int8 or auto has succeeded."
    )
    latency_ms: float | None
    speed: Speed = Speed()
    warnings: list[str] = Field(default=[], description="What to know before deploying it.")
    gates: dict[str, bool | float] = Field(default={}, description="Those that were asked for.")
    failed_gates: list[str] = Field(default=[], description="Why it cannot be released.")
    release: str | None = Field(default=None, description="The one that it was submitted for.")
    release_version: int | None = Field(default=None, description="The version that it became.")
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
    """A job must match every field that is given."""

    state: JobState | None = None
    name: str | None = Field(
        default=None,
        max_length=LONGEST_NAME,
        description="Part of the job's `model_name`, in any case.",
    )
    target: str | None = Field(
        default=None,
        max_length=LONGEST_NAME,
        description="Part of the name of its target, as asked for or as resolved, in any case.",
    )
    model: str | None = Field(default=None, max_length=LONGEST_NAME, description="A model's id.")


class JobPage(Page):
    jobs: list[Job]


class Artifact(BaseModel):
    name: str
    size: int
    sha256: str
    url: str


class ArtifactList(BaseModel):
    artifacts: list[Artifact]
