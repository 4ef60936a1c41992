"""What has become of some models: their jobs and their releases, in two queries for them all."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple

from sqlalchemy import Connection, case, func, select

from tunery.documents import Job, Model
from tunery.documents.releases import Reference
from tunery_storage.job_rows import JobRow
from tunery_storage.searching import field_of
from tunery_storage.tables import jobs, release_jobs, releases

_MODEL = field_of(jobs.c.request, "model")


class Released(NamedTuple):
    reference: Reference  # The current version if that has the model, or else the last that has.
    is_current: bool


@dataclass
class ModelOverview:
    model: Model
    uploaded_at: datetime
    job_count: int = 0
    jobs: list[Job] = field(default_factory=list)  # The latest.
    releases: list[Released] = field(default_factory=list)


def add_jobs(
    connection: Connection, project: str, by_model: Mapping[str, ModelOverview], most: int
) -> None:
    own = select(jobs.c.id, jobs.c.created_at, _MODEL.label("model"))
    found = own.where(jobs.c.project == project, _MODEL.in_(by_model)).subquery()
    newest_first = found.c.created_at.desc(), found.c.id.desc()
    ranked = select(
        found.c.id,
        func.row_number().over(partition_by=found.c.model, order_by=newest_first).label("place"),
        func.count().over(partition_by=found.c.model).label("total"),
    ).subquery()
    query = select(jobs, ranked.c.total).join_from(ranked, jobs, jobs.c.id == ranked.c.id)
    for row in connection.execute(query.where(ranked.c.place <= most).order_by(ranked.c.place)):
        job = JobRow.model_validate(row).public()
        by_model[job.model].jobs.append(job)
        by_model[job.model].job_count = row.total


def add_releases(
    connection: Connection, project: str, by_model: Mapping[str, ModelOverview]
) -> None:
    kept = release_jobs.c
    current = case((kept.version == releases.c.version, kept.version))
    versions = (
        select(_MODEL.label("model"), kept.release, kept.version, current.label("in_use"))
        .join_from(release_jobs, jobs, jobs.c.id == kept.job)
        .join(releases, (releases.c.project == kept.project) & (releases.c.name == kept.release))
        .where(kept.project == project, _MODEL.in_(by_model))
        .subquery()
    )
    group = versions.c.model, versions.c.release
    query = select(*group, func.max(versions.c.version), func.max(versions.c.in_use))
    for model, name, last, in_use in connection.execute(query.group_by(*group).order_by(*group)):
        by_model[model].releases.append(Released(Reference(name, in_use or last), bool(in_use)))
