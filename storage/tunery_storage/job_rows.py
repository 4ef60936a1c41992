"""A job as it is stored, and as clients see it."""

from datetime import UTC, datetime
from typing import Literal

from pydantic import BaseModel

from tunery.constants import JobState
from tunery.digests import FileDigest
from tunery.documents import (
    Accuracy,
    InputTensor,
    Job,
    JobError,
    JobGates,
    JobRequest,
    LogLine,
    SearchProgress,
    Speed,
    TuningSummary,
    Verification,
    open_sizes_of,
)
from tunery.documents.releases import Actor, Reference
from tunery.documents.waiting import WAITING_FOR_CORES, WAITING_FOR_DEVICE
from tunery.errors import NotFoundError, gate_message
from tunery_common.accuracy_words import accuracy_facts
from tunery_common.hardware import Hardware

_SEARCH_STAGES = ("calibrating", "choosing precisions")
_SEARCH_SHARE, _TUNING_SHARE = 0.4, 0.9  # Where each ends.
_HALFWAY_S = 15
_SEARCH_SPANS = {"inputs": (0.0, 0.1), "layers": (0.1, 0.25), "plans": (0.25, _SEARCH_SHARE)}
_PROGRESS_AT = {
    "comparing": 0.91,
    "building": 0.92,
    "verifying": 0.95,
    "racing": 0.96,
    "packing": 0.98,
    "storing": 0.99,
    "done": 1.0,
}


def job_not_found(job_id: str) -> NotFoundError:
    return NotFoundError("job_not_found", f"There is no job {job_id!r}.")


class Submitter(Actor, from_attributes=True):
    service_url: str | None = None  # As the caller reached it. A command's own service has none.


class Origin(BaseModel):
    """What is kept about the call that made a job."""

    request_id: str | None = None
    submitted_by: Submitter | None = None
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
    search: SearchProgress | None = None  # The last that its attempt reported.
    tuning: TuningSummary = TuningSummary()
    verification: Verification = Verification()
    accuracy: Accuracy | None = None
    latency_ms: float | None = None
    speed: Speed = Speed()
    warnings: list[str] = []
    log: list[LogLine] = []  # What its workers wrote.
    error: JobError | None = None
    artifacts: dict[str, FileDigest] | None = None
    release_version: int | None = None
    attempts: int = 0
    crashes: int = 0
    created_at: float
    finished_at: float | None = None

    @property
    def threads(self) -> int | None:
        return self.request.threads or (self.hardware.cores if self.hardware else None)

    @property
    def target(self) -> str:
        return self.hardware.name if self.hardware else self.request.target

    @property
    def page_url(self) -> str | None:
        root = self.submitted_by and self.submitted_by.service_url
        return f"{root}jobs/{self.id}" if root else None

    @property
    def shape_sets(self) -> list[list[InputTensor]]:
        return [self.inputs, *self.more_inputs]

    @property
    def progress(self) -> float:
        options, search = self.request.effective_tuning, self.search
        budget_s = options.fixed_budget_s - (search.seconds if search else 0)
        if options.is_automatic:  # Its end is not known, so the share slows down as it grows.
            budget_s = self.tuning.seconds + _HALFWAY_S
        start, end = _SEARCH_SHARE if search else 0, _TUNING_SHARE
        share = max(
            self.tuning.seconds / budget_s if budget_s > 0 else 0,
            self.tuning.trials / options.trials if options.trials else 0,
        )
        if search and self.stage != "tuning" and not self.tuning.kernels:
            (start, end), share = _SEARCH_SPANS[search.unit], search.done / (search.total or 1)
        if self.stage in (WAITING_FOR_CORES, WAITING_FOR_DEVICE) and self.tuning.stopped:
            return _PROGRESS_AT["comparing"]
        return _PROGRESS_AT.get(self.stage, round(start + (end - start) * min(share, 1), 3))

    def failures_of(self, gates: JobGates | None) -> list[str]:
        if not gates or self.state != "succeeded":
            return []
        return gates.failures(self.latency_ms, self.speed, self.verification)

    def public_log(self) -> list[LogLine]:
        job = self.public()
        lines = [LogLine(time=job.created_at, message="Submitted."), *self.log]
        if job.finished_at:
            ending = {
                "succeeded": f"Succeeded{' from the cache' * (job.cache == 'hit')}.",
                "failed": f"Failed: {job.error and job.error.message}",
            }
            facts = accuracy_facts(job.accuracy) if job.accuracy else []
            messages = [f"{label}: {text.rstrip('.')}." for label, text in facts]
            messages += [*job.warnings, ending.get(job.state, "Cancelled.")]
            if job.failed_gates:
                messages.append(gate_message(job.failed_gates))
            if job.release and job.release_version:
                messages.append(f"Released as {Reference(job.release, job.release_version)}.")
            lines += [LogLine(time=job.finished_at, message=message) for message in messages]
        return lines

    def public(self) -> Job:
        typical = [[spec.at_typical_sizes() for spec in inputs] for inputs in self.shape_sets]
        is_searching = self.state == "running" and self.stage in _SEARCH_STAGES
        # A request that names the default limit shares its artifact with one that names none.
        asked = {"limit_is_default": self.request.max_error is None}
        return Job(
            id=self.id,
            state=self.state,
            stage=self.stage,
            progress=self.progress,
            cache=self.cache,
            model=self.request.model,
            model_name=self.model_name,
            target=self.target,
            threads=self.threads,
            precision=self.request.precision,
            calibration=self.request.calibration,
            max_error=self.request.effective_max_error,
            keep_float32=self.request.keep_float32,
            inputs=typical[0],
            shape_sets=typical,
            open_shape_sets=self.shape_sets if any(map(open_sizes_of, self.shape_sets)) else [],
            search=self.search if is_searching else None,
            tuning=self.tuning,
            verification=self.verification,
            accuracy=self.accuracy.model_copy(update=asked) if self.accuracy else None,
            latency_ms=self.latency_ms,
            speed=self.speed,
            warnings=self.warnings,
            gates=(self.request.gates or JobGates()).model_dump(exclude_defaults=True),
            failed_gates=self.failures_of(self.request.gates),
            release=self.request.release,
            release_version=self.release_version,
            error=self.error,
            attempts=self.attempts,
            created_at=datetime.fromtimestamp(self.created_at, UTC),
            finished_at=datetime.fromtimestamp(self.finished_at, UTC) if self.finished_at else None,
        )
