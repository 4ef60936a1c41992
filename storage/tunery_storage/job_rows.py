"""A job as it is stored, and as clients see it."""

from datetime import UTC, datetime
from typing import Literal

from pydantic import BaseModel

from tunery.constants import JobState
from tunery.digests import FileDigest
from tunery.documents import (
    InputTensor,
    Job,
    JobError,
    JobRequest,
    LogLine,
    Speed,
    TuningSummary,
    Verification,
    open_sizes_of,
)
from tunery_common.hardware import Hardware

_TUNING_SHARE = 0.9
_PROGRESS_AT = {
    "comparing": 0.91,
    "building": 0.92,
    "verifying": 0.95,
    "racing": 0.96,
    "packing": 0.98,
    "storing": 0.99,
    "done": 1.0,
}


class Origin(BaseModel):
    """What is kept about the call that made a job."""

    request_id: str | None = None
    model_name: str | None = None
    idempotency_key: str | None = None
    request_digest: str | None = None


class JobRow(Origin, from_attributes=True):
    id: str
    project: str
    request: JobRequest
    inputs: list[InputTensor]
    more_inputs: list[list[InputTensor]]  # The sets of shapes after the first.
    hardware: Hardware | None
    queue: str
    state: JobState = "queued"
    stage: str = "queued"
    cache: Literal["hit", "miss"] = "miss"
    tuning: TuningSummary = TuningSummary()
    verification: Verification = Verification()
    latency_ms: float | None = None
    speed: Speed = Speed()
    warnings: list[str] = []
    log: list[LogLine] = []  # What its workers wrote.
    error: JobError | None = None
    artifacts: dict[str, FileDigest] | None = None
    attempts: int = 0
    crashes: int = 0
    created_at: float
    finished_at: float | None = None

    @property
    def threads(self) -> int | None:
        return self.request.threads or (self.hardware.cores if self.hardware else None)

    @property
    def shape_sets(self) -> list[list[InputTensor]]:
        return [self.inputs, *self.more_inputs]

    @property
    def progress(self) -> float:
        options = self.request.effective_tuning
        spent = max(
            self.tuning.seconds / options.budget_s if options.budget_s else 0,
            self.tuning.trials / options.trials if options.trials else 0,
        )
        return _PROGRESS_AT.get(self.stage, round(_TUNING_SHARE * min(spent, 1), 3))

    def public_log(self) -> list[LogLine]:
        job = self.public()
        lines = [LogLine(time=job.created_at, message="Submitted."), *self.log]
        if job.finished_at:
            ending = {
                "succeeded": f"Succeeded{' from the cache' * (job.cache == 'hit')}.",
                "failed": f"Failed: {job.error and job.error.message}",
            }
            messages = [*job.warnings, ending.get(job.state, "Cancelled.")]
            lines += [LogLine(time=job.finished_at, message=message) for message in messages]
        return lines

    def public(self) -> Job:
        typical = [[spec.at_typical_sizes() for spec in inputs] for inputs in self.shape_sets]
        return Job(
            id=self.id,
            state=self.state,
            stage=self.stage,
            progress=self.progress,
            cache=self.cache,
            model=self.request.model,
            model_name=self.model_name,
            target=self.hardware.name if self.hardware else self.request.target,
            threads=self.threads,
            precision=self.request.precision,
            inputs=typical[0],
            shape_sets=typical,
            open_shape_sets=self.shape_sets if any(map(open_sizes_of, self.shape_sets)) else [],
            tuning=self.tuning,
            verification=self.verification,
            latency_ms=self.latency_ms,
            speed=self.speed,
            warnings=self.warnings,
            error=self.error,
            attempts=self.attempts,
            created_at=datetime.fromtimestamp(self.created_at, UTC),
            finished_at=datetime.fromtimestamp(self.finished_at, UTC) if self.finished_at else None,
        )
