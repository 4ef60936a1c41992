"""A client for the HTTP API."""

import contextlib
import math
import os
import re
import shutil
import tempfile
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import IO, Any, Self
from urllib.parse import quote

import httpx

from tunery.client.calibration_files import calibration_files, encodable
from tunery.client.connection import Connection, job_route, key_header
from tunery.client.downloads import download
from tunery.client.gates import Gates
from tunery.client.job_errors import GateError, JobFailedError, WaitTimeoutError
from tunery.client.releases import ReleaseCalls, folders_of
from tunery.client.upload_body import UploadFile
from tunery.constants import JobState
from tunery.digests import FileDigest
from tunery.documents import (
    Artifact,
    ArtifactList,
    Calibration,
    CalibrationLookup,
    Job,
    JobLog,
    JobPage,
    JobPageRequest,
    JobRequest,
    LogLine,
    Model,
    Pin,
    Samples,
    TargetInfo,
    TargetList,
)
from tunery.documents.health import Readiness
from tunery.documents.precision_options import check_precision_for
from tunery.documents.records import (
    ExportRequest,
    Imported,
    Pruned,
    PruneRequest,
    RecordFilter,
    RecordPage,
    WorkloadRecords,
)
from tunery.documents.releases import is_job_id
from tunery.documents.uploads import SHA256
from tunery.errors import (
    ConflictError,
    Document,
    InputError,
    NotFoundError,
    quoted,
    reading_files,
    validated,
)
from tunery.placing import check_job_folder
from tunery.sample_files import not_of_the_model, split_samples

FilePath = str | os.PathLike[str]
OnJob = Callable[[Job], None]
OnBytes = Callable[[int, int], None]  # It gets the bytes so far, and those in all.

_POLL_S = 0.25


class Client(ReleaseCalls):
    """Talks to the server at `server`. `transport` replaces the network for that server alone.

    They default to TUNERY_SERVER and TUNERY_TOKEN. The token never goes with a download.
    A request that fails for a reason that may pass is sent again, for up to `retry_s` seconds.
    """

    def __init__(
        self,
        server: str | None = None,
        *,
        token: str | None = None,
        transport: httpx.BaseTransport | None = None,
        retry_s: float = 120,
    ) -> None:
        server = os.environ.get("TUNERY_SERVER", "").strip() if server is None else server
        self._server = Connection(server, token, transport, retry_s)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._server.close()

    def compile(
        self,
        *files: FilePath,
        output: FilePath | None = None,
        calibration: FilePath | None = None,
        gates: Gates | None = None,
        on_progress: OnJob | None = None,
        timeout_s: float | None = None,
        **fields: Any,
    ) -> Job:
        """Upload, submit, wait, check the gates and download. `fields` are a `JobRequest`'s.

        `calibration` is a folder, an archive, or the id of an earlier upload.
        """
        uploads = {"model": "", "calibration": None if calibration is None else ""}
        request = validated(JobRequest, {**uploads, "gates": gates, **fields})
        paths, samples = split_samples(list(map(Path, files)))
        if samples and request.samples:
            raise not_of_the_model([samples.name])
        if output is not None:
            check_job_folder(Path(output), paths, request.searches_precisions)
        if calibration is not None:
            check_targets(self, request, [request.target])
            is_id = isinstance(calibration, str) and re.fullmatch(SHA256, calibration)
            request.calibration = (
                str(calibration) if is_id else self.upload_calibration(calibration).id
            )
        request = with_model(request, self.upload_model(*paths))
        if samples:
            request.samples = self.upload_samples(samples).id
        job = self.wait(self.submit(request).id, on_progress, timeout_s)
        if job.state != "succeeded":
            raise JobFailedError(job)
        if job.failed_gates:
            raise GateError(job, job.failed_gates)
        if output is not None:
            self.download(job.id, output)
        return job

    def upload_model(self, *files: FilePath, on_progress: OnBytes | None = None) -> Model:
        """Upload a model and its companion files, in any order, unless the server has them."""
        parts = [_part("file", file) for file in files]
        with reading_files():
            digests = [{"name": name, "sha256": FileDigest.of(p).sha256} for _, name, p in parts]
        with contextlib.suppress(NotFoundError):
            return self._server.call("POST", "/v1/models/lookup", Model, json={"files": digests})
        return self._upload("/v1/models", Model, parts, on_progress)

    def upload_samples(self, inputs: FilePath, outputs: FilePath | None = None) -> Samples:
        parts = [_part("inputs", inputs)] + ([_part("outputs", outputs)] if outputs else [])
        return self._upload("/v1/samples", Samples, parts)

    def upload_calibration(
        self, path: FilePath, *, on_progress: OnBytes | None = None
    ) -> Calibration:
        """Upload a folder of .npz files, or an archive of them, unless the server has them."""
        files, route = calibration_files(Path(path)), "/v1/calibrations"
        with reading_files():
            wanted = CalibrationLookup.of(files).model_dump()
        with contextlib.suppress(NotFoundError):
            return self._server.call("POST", f"{route}/lookup", Calibration, json=wanted)
        parts = [("file", name, file) for name, file in files]
        name = encodable(Path(path).resolve().name)
        return self._upload(route, Calibration, parts, on_progress, name=name)

    def upload_pin(self, records: FilePath) -> Pin:
        """Upload an earlier job's `records.jsonl`, for a job to be pinned to."""
        return self._upload("/v1/pins", Pin, [_part("file", records)])

    def submit(self, request: JobRequest, idempotency_key: str | None = None) -> Job:
        """A key makes one job however often it is sent. By default each call has a new one."""
        body, headers = request.model_dump(exclude_none=True), key_header(idempotency_key)
        return self._server.call("POST", "/v1/jobs", Job, json=body, headers=headers)

    def job(self, id: str) -> Job:
        return self._server.call("GET", job_route(id), Job)

    def logs(self, id: str) -> list[LogLine]:
        return self._server.call("GET", f"{job_route(id)}/logs", JobLog).lines

    def cancel(self, id: str) -> Job:
        return self._server.call("POST", f"{job_route(id)}/cancel", Job)

    def jobs(
        self,
        state: JobState | None = None,
        *,
        name: str | None = None,
        target: str | None = None,
        model: str | None = None,
    ) -> Iterator[Job]:
        """The project's jobs that match, the newest first. `name` and `target` may be parts."""
        wanted = {"state": state, "name": name, "target": target, "model": model}
        query = validated(JobPageRequest, wanted).model_dump(exclude_none=True)
        for page in self._server.pages("/v1/jobs", JobPage, query):
            yield from page.jobs

    def targets(self) -> list[TargetInfo]:
        return self._server.call("GET", "/v1/targets", TargetList).targets

    def check_ready(self) -> Readiness:
        """Raise unless the server can use its database, blob store and disk."""
        return self._server.call("GET", "/readyz", Readiness)

    def delete_job(self, id: str) -> None:
        self._server.delete(job_route(id))

    def delete_model(self, id: str) -> None:
        self._server.delete(f"/v1/models/{quote(id, safe='')}")

    def wait(
        self, id: str, on_progress: OnJob | None = None, timeout_s: float | None = None
    ) -> Job:
        """Poll until the job has ended, and return it in whichever state that is."""
        deadline = time.monotonic() + (math.inf if timeout_s is None else timeout_s)
        while True:
            job = self.job(id)
            if on_progress:
                on_progress(job)
            if job.finished:
                return job
            if time.monotonic() >= deadline:
                raise WaitTimeoutError(job)
            time.sleep(_POLL_S)

    def artifacts(self, id: str) -> list[Artifact]:
        return self._server.call("GET", f"{job_route(id)}/artifacts", ArtifactList).artifacts

    def download(
        self,
        id: str,
        directory: FilePath,
        only: Collection[str] | None = None,
        on_progress: OnBytes | None = None,
        *,
        target: str | None = None,
    ) -> None:
        """Fetch the artifact of a job, or of a release such as "fraud" or "fraud@3".

        Nothing in its folder changes until all digests match. It replaces only files that Tunery
        wrote. Any other in the way is a `ConflictError`.
        """
        if not is_job_id(id):
            folders = folders_of(self.release(id), Path(directory), target)
        elif target is None:
            folders = {id: Path(directory)}
        else:
            raise InputError("invalid_request", "A job has one target. `target` is for a release.")
        for job_id, folder in folders.items():
            self._download(job_id, folder, only, on_progress)

    def _download(
        self, id: str, directory: Path, only: Collection[str] | None, on_progress: OnBytes | None
    ) -> None:
        offered = {artifact.name: artifact for artifact in self.artifacts(id)}
        if missing := [name for name in only or () if name not in offered]:
            message = f"The job has no {quoted(missing)}. It has {quoted(offered)}."
            raise NotFoundError("artifact_not_found", message)
        wanted = {Path(n).name: each for n, each in offered.items() if only is None or n in only}

        def new_link(artifact: Artifact) -> str:
            return next(each.url for each in self.artifacts(id) if each.name == artifact.name)

        with _kept_by(id):
            download(
                self._server,
                wanted,
                directory,
                is_whole=only is None,
                new_link=new_link,
                on_progress=on_progress,
            )

    def list_records(self, **filters: Any) -> Iterator[WorkloadRecords]:
        query = validated(RecordFilter, filters).model_dump(exclude_none=True)
        for page in self._server.pages("/v1/records", RecordPage, query):
            yield from page.workloads

    def export_records(self, file: IO[bytes], **options: Any) -> None:
        """`file` gets all of them or nothing."""
        query = validated(ExportRequest, options).model_dump(exclude_none=True)

        def export() -> None:
            with tempfile.TemporaryFile() as lines:
                self._server.copy("/v1/records/export", lines, params=query)
                lines.seek(0)
                shutil.copyfileobj(lines, file)

        self._server.retrying(export)

    def import_records(self, *files: FilePath, pool: bool = False) -> Imported:
        route = "/v1/records/import" + "?pool=true" * pool
        return self._upload(route, Imported, [_part("file", file) for file in files])

    def prune_records(self, **options: Any) -> Pruned:
        request = validated(PruneRequest, options).model_dump()
        return self._server.call("POST", "/v1/records/prune", Pruned, json=request)

    def _upload(
        self,
        route: str,
        kind: type[Document],
        parts: Sequence[tuple[str, str, Path]],
        on_progress: OnBytes | None = None,
        **fields: str,
    ) -> Document:
        """A part has its own name, its file's name, and the file."""

        def report(before: int, read: int) -> None:
            if on_progress:
                on_progress(before + read, total)

        with contextlib.ExitStack() as stack:
            files, total = [], 0
            for part, name, path in parts:
                file = stack.enter_context(UploadFile(path, partial(report, total)))
                files.append((part, (name, file)))
                total += file.size
            return self._server.call("POST", route, kind, files=files, data=fields)


def with_model(request: JobRequest, uploaded: Model) -> JobRequest:
    """It names the file, since another upload of the same bytes may come before the job."""
    name = request.model_name or next(iter(uploaded.names), None)
    return request.model_copy(update={"model": uploaded.id, "model_name": name})


def check_targets(client: Client, request: JobRequest, names: Collection[str]) -> None:
    """Refuse a precision before the uploads, as the server would after them."""
    for target in client.targets():
        if target.name in names:
            check_precision_for(request.precision, target.name, target.gpu is not None)


@contextlib.contextmanager
def _kept_by(job_id: str) -> Iterator[None]:
    try:
        yield
    except ConflictError as error:
        message = f"{error} The artifact can still be downloaded from job {job_id}."
        raise ConflictError(error.code, message) from None


def _part(part: str, file: FilePath) -> tuple[str, str, Path]:
    return part, encodable(Path(file).name), Path(file)
