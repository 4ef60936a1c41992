"""The second cache: artifacts, by what they were built from."""

import time
from dataclasses import dataclass

from pydantic import BaseModel
from sqlalchemy import Connection, delete, insert, select

from tunery.digests import FileDigest
from tunery.documents import Accuracy, InputTensor, JobRequest, Speed, TuningSummary, Verification
from tunery_common.hardware import Hardware
from tunery_common.keys import json_digest
from tunery_common.records import Lookup, is_plan, needs_trials, pick_best
from tunery_storage import tables
from tunery_storage.database import Database
from tunery_storage.files import Files
from tunery_storage.records import Records

# In every key. With the first, an upgraded API would serve what an older worker still builds.
_GENERATION = 2


class Build(BaseModel):
    key: str
    lookups: list[Lookup]  # Of the plan and the workloads.
    samples: str | None
    files: dict[str, FileDigest]
    verification: Verification
    accuracy: Accuracy | None = None
    latency_ms: float | None
    speed: Speed = Speed()
    warnings: list[str] = []
    shape_sets: list[list[InputTensor]] = []  # As built: the compiler may move a typical size.


@dataclass(frozen=True)
class Hit:
    build: Build
    tuning: TuningSummary
    is_verified: bool  # On the request's own samples or, if it has none, on generated inputs.


def build_key(
    request: JobRequest, shape_sets: list[list[InputTensor]], hardware: Hardware, compiler: str
) -> str:
    threads = request.threads or hardware.cores
    specs = [spec.model_dump() for inputs in shape_sets for spec in inputs]
    # A GPU's identity leaves out its host, and a target's tools and devices are in neither.
    named = [hardware.triple, hardware.level, hardware.label, hardware.setup_digest]
    target = [hardware.identity(threads, uses_extensions=True), threads, named, request.precision]
    parts = [_GENERATION, request.model, specs, target, compiler, request.pin]
    if request.searches_precisions:
        kept = sorted(set(request.keep_float32))
        parts.append([request.calibration, request.effective_max_error, kept])
    return json_digest(parts)


class Builds:
    def __init__(self, database: Database, records: Records, files: Files) -> None:
        self._database = database
        self._records = records
        self._files = files

    def find_hit(self, project: str, key: str, request: JobRequest) -> Hit | None:
        """A build that the request would only repeat: no trials, and the same records applied."""
        sibling = self._latest(project=project, key=key)
        if sibling is None or _would_search_again(sibling, request):
            return None
        kernels = [lookup for lookup in sibling.lookups if not is_plan(lookup.subject.key)]
        applied, settled = _applied(sibling), set[str]()
        if request.pin is None:
            histories = self._records.best(project, sibling.lookups)
            for lookup in kernels:
                settled_at = histories[lookup.subject.key].settled_at
                if needs_trials(settled_at, lookup.effort(request.tuning), request.force):
                    return None
            best = {found: pick_best(history.records) for found, history in histories.items()}
            applied = {found: r.config_id if r else None for found, r in best.items()}
            settled = {found for found, history in histories.items() if history.settled_at}

        same = {"project": project, "key": key, "selection": json_digest(applied)}
        found = (self._latest(**same, **more) for more in ({"samples": request.samples}, {}))
        # An earlier search may have come to the same workloads, and is still superseded.
        build = next((each for each in found if each and each.accuracy == sibling.accuracy), None)
        if build is None or not self._files.are_sound(build.files.values()):
            return None
        reused = sum(k.subject.key in settled or bool(applied[k.subject.key]) for k in kernels)
        tuning = TuningSummary(kernels=len(kernels), reused=reused, default=len(kernels) - reused)
        return Hit(build, tuning, is_verified=request.samples == build.samples)

    def evict(self, project: str, key: str) -> int:
        """All its builds, since the fault may be the graph's. Returns how many there were."""
        builds = delete(tables.builds).filter_by(project=project, key=key)
        with self._database.transaction() as connection:
            return connection.execute(builds).rowcount

    def _latest(self, **columns: str | None) -> Build | None:
        query = select(tables.builds.c.document).filter_by(**columns)
        with self._database.transaction() as connection:
            document = connection.scalar(query.order_by(tables.builds.c.id.desc()).limit(1))
        return None if document is None else Build.model_validate(document)


def _would_search_again(build: Build, request: JobRequest) -> bool:
    cut_at_s = build.accuracy.cut_short_at_s if build.accuracy else None
    has_more_time = cut_at_s is not None and request.tuning.fixed_budget_s > cut_at_s
    return request.searches_precisions and (request.force or has_more_time)


def _applied(build: Build) -> dict[str, str | None]:
    return {lookup.subject.key: lookup.best for lookup in build.lookups}


def is_cached(connection: Connection, project: str, key: str) -> bool:
    query = select(tables.builds.c.id).filter_by(project=project, key=key)
    return connection.scalar(query.limit(1)) is not None


def add_build(connection: Connection, project: str, build: Build) -> None:
    connection.execute(
        insert(tables.builds).values(
            project=project,
            key=build.key,
            selection=json_digest(_applied(build)),
            samples=build.samples,
            document=build.model_dump(),
            created_at=time.time(),
        )
    )
