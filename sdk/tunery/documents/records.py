"""The documents of the routes under /v1/records."""

from datetime import datetime
from typing import Any

from pydantic import BaseModel, Field

from tunery.constants import MOST_THREADS
from tunery.documents.base import Page, Request


class RecordPlace(Request):
    pool: bool = Field(
        default=False, description="The records that every project reads, not the project's own."
    )


class RecordFilter(RecordPlace):
    """Picks workloads and plans. A field that is left out picks all."""

    cpu: str | None = Field(default=None, description="Part of the CPU's name, in any case.")
    threads: int | None = Field(default=None, ge=1, le=MOST_THREADS)
    operator: str | None = Field(default=None, description="As in `ops`, or `plan`.")
    key: str | None = Field(default=None, description="The start of a key.")


class RecordPageRequest(RecordFilter):
    after: str = Field(default="", description="The `next` of the page before.")
    limit: int = Field(default=100, ge=1, le=1000)


class ExportRequest(RecordFilter):
    best: bool = Field(default=False, description="Only what a build would apply.")


class PruneRequest(RecordFilter):
    keep: int = Field(
        default=1,
        ge=0,
        description="The fastest records to keep per workload and template. "
        "0 forgets the workloads, so that they are tuned again.",
    )
    older_than_s: float | None = Field(
        default=None, ge=0, description="Only workloads with no new record for so long."
    )
    dry_run: bool = False


class BestRecord(BaseModel):
    template: str
    knobs: dict[str, int]
    seconds: float
    tuner: str


class WorkloadRecords(BaseModel):
    """What is stored about one workload, or one model's plan, on one target."""

    key: str
    operator: str
    workload: dict[str, Any]
    cpu: str
    threads: int
    versions: dict[str, str]
    records: int
    failed: int
    settled: bool
    best: BestRecord | None
    updated_at: datetime


class RecordPage(Page):
    workloads: list[WorkloadRecords]


class Imported(BaseModel):
    """Counts of records. `replaced` ones outweighed a stored record of their configuration."""

    added: int = 0
    replaced: int = 0
    unchanged: int = 0


class Pruned(BaseModel):
    """Counts of the records of the picked workloads."""

    removed: int = 0
    kept: int = 0
