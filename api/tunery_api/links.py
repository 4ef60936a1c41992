"""A job's files, with the links at which they can be fetched."""

from urllib.parse import urljoin

from flask import request

from tunery.digests import FileDigest
from tunery.documents import Artifact
from tunery.errors import ConflictError, DamagedError, NotFoundError, quoted
from tunery_api.context import store
from tunery_storage.job_rows import JobRow


def files_of(job: JobRow) -> dict[str, FileDigest]:
    if job.artifacts is None:
        raise ConflictError(
            "no_artifacts", f"Only a succeeded job has artifacts, and this one is {job.state}."
        )
    if not store().files.are_sound(job.artifacts.values()):
        message = "A stored file of this job is missing or damaged. Submit the job again."
        raise DamagedError("blob_damaged", message)
    return job.artifacts


def file_of(job: JobRow, name: str) -> FileDigest:
    if name not in (files := files_of(job)):
        message = f"The job has no {name!r}. It has {quoted(files)}."
        raise NotFoundError("artifact_not_found", message)
    return files[name]


def linked(name: str, blob: FileDigest) -> Artifact:
    url = store().blobs.url(blob, name, store().settings.url_lifetime_s)
    return Artifact(name=name, **blob.model_dump(), url=urljoin(request.url_root, url))
