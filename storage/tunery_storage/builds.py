"""The second cache: artifacts, by what they were built from."""

import time
from dataclasses import dataclass

from pydantic import BaseModel
from sqlalchemy import Connection, insert, select

from tunery.digests import FileDigest, json_digest
from tunery.hardware import Hardware
from tunery.records import Effort, is_plan, needs_trials, pick_best
from tunery.types import FixedTensor, JobRequest, TuningSummary, Verification
from tunery_storage import tables
from tunery_storage.blobs import BlobStore
from tunery_storage.database import Database
from tunery_storage.records import Records


class Build(BaseModel):
    """`applied` maps the keys of the plan and the workloads to their best record's `config_id`."""

    key: str
    applied: dict[str, str | None]
    samples: str | None
    files: dict[str, FileDigest]
    verification: Verification
    latency_ms: float | None


@dataclass(frozen=True)
class Hit:
    build: Build
    tuning: TuningSummary
    is_verified: bool  # False if the request brings samples that the build has not met.


def build_key(
    request: JobRequest, inputs: list[FixedTensor], hardware: Hardware, compiler: str
) -> str:
    threads = request.threads or hardware.cores
    specs = [spec.model_dump() for spec in inputs]
    return json_digest([request.model, specs, hardware.identity(threads), threads, compiler])


class Builds:
    def __init__(self, database: Database, records: Records, blobs: BlobStore) -> None:
        self._database = database
        self._records = records
        self._blobs = blobs

    def find_hit(self, project: str, key: str, request: JobRequest) -> Hit | None:
        """A build that the request would only repeat: no trials, and the same records applied."""
        sibling = self._latest(project=project, key=key)
        if sibling is None:
            return None
        histories = self._records.history(project, sibling.applied, best_only=True)
        kernels = [history for workload, history in histories.items() if not is_plan(workload)]
        effort = Effort.of(request.tuning)
        if any(needs_trials(history.settled_at, effort, request.force) for history in kernels):
            return None

        best = {workload: pick_best(history.records) for workload, history in histories.items()}
        applied = {workload: record and record.config_id for workload, record in best.items()}
        same = {"project": project, "key": key, "selection": json_digest(applied)}
        build = self._latest(**same, samples=request.samples) or self._latest(**same)
        if build is None or not all(map(self._blobs.has, build.files.values())):
            return None
        reused = sum(history.is_reusable for history in kernels)
        tuning = TuningSummary(kernels=len(kernels), reused=reused, default=len(kernels) - reused)
        return Hit(build, tuning, is_verified=request.samples in (None, build.samples))

    def _latest(self, **columns: str | None) -> Build | None:
        query = select(tables.builds.c.document).filter_by(**columns)
        with self._database.transaction() as connection:
            document = connection.scalar(query.order_by(tables.builds.c.id.desc()).limit(1))
        return None if document is None else Build.model_validate(document)


def add_build(connection: Connection, project: str, build: Build) -> None:
    connection.execute(
        insert(tables.builds).values(
            project=project,
            key=build.key,
            selection=json_digest(build.applied),
            samples=build.samples,
            document=build.model_dump(),
            created_at=time.time(),
        )
    )
