"""A client for the HTTP API."""

import contextlib
import os
import re
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, Self, TypeVar
from urllib.parse import quote

import httpx
from pydantic import BaseModel, ValidationError

from tunery.digests import FileDigest
from tunery.errors import InputError, TuneryError, UnavailableError, validated
from tunery.manifest import MANIFEST
from tunery.record_types import (
    ExportRequest,
    Imported,
    Pruned,
    PruneRequest,
    RecordFilter,
    RecordPage,
    WorkloadRecords,
)
from tunery.types import (
    Artifact,
    ArtifactList,
    Job,
    JobPage,
    JobPageRequest,
    JobRequest,
    JobState,
    Model,
    Pin,
    Problem,
    Samples,
)

Document = TypeVar("Document", bound=BaseModel)
_Page = TypeVar("_Page", JobPage, RecordPage)
FilePath = str | os.PathLike[str]

_POLL_S = 0.25
_NOT_THE_CALLERS_FAULT = (httpx.codes.GONE, httpx.codes.TOO_MANY_REQUESTS)
_TIMEOUT = httpx.Timeout(600, connect=10)


class Client:
    """Talks to the server at `server`. `transport` replaces the network for that server alone.

    `token` defaults to TUNERY_TOKEN. It goes to the server's routes, and never with a download.
    """

    def __init__(
        self,
        server: str,
        *,
        token: str | None = None,
        transport: httpx.BaseTransport | None = None,
    ) -> None:
        if not server.startswith(("http://", "https://")):
            raise InputError(
                "invalid_server", f"The server must be an http:// or https:// URL, not {server!r}."
            )
        token = (os.environ.get("TUNERY_TOKEN", "") if token is None else token).strip()
        if not re.fullmatch(r"[!-~]*", token):
            raise InputError("invalid_token", "The token holds spaces or signs that none has.")
        self._credentials = {"Authorization": f"Bearer {token}"} if token else {}
        mounts = {server: transport} if transport else None
        self._http = httpx.Client(base_url=server, timeout=_TIMEOUT, mounts=mounts)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._http.close()

    def upload_model(self, *files: FilePath) -> Model:
        """Upload a model and its companion files, in any order."""
        return self._upload("/v1/models", Model, [("file", Path(file)) for file in files])

    def upload_samples(self, inputs: FilePath, outputs: FilePath | None = None) -> Samples:
        parts = [("inputs", Path(inputs))] + ([("outputs", Path(outputs))] if outputs else [])
        return self._upload("/v1/samples", Samples, parts)

    def upload_pin(self, records: FilePath) -> Pin:
        """Upload an earlier job's `records.jsonl`, for a job to be pinned to."""
        return self._upload("/v1/pins", Pin, [("file", Path(records))])

    def submit(self, request: JobRequest) -> Job:
        return self._call("POST", "/v1/jobs", Job, json=request.model_dump(exclude_none=True))

    def job(self, job_id: str) -> Job:
        return self._call("GET", _job_route(job_id), Job)

    def cancel(self, job_id: str) -> Job:
        return self._call("POST", f"{_job_route(job_id)}/cancel", Job)

    def jobs(self, state: JobState | None = None) -> Iterator[Job]:
        """The project's jobs, the newest first."""
        query = validated(JobPageRequest, {"state": state}).model_dump(exclude_none=True)
        for page in self._pages("/v1/jobs", JobPage, query):
            yield from page.jobs

    def delete_job(self, job_id: str) -> None:
        self._send("DELETE", _job_route(job_id))

    def delete_model(self, model_id: str) -> None:
        self._send("DELETE", f"/v1/models/{quote(model_id, safe='')}")

    def wait(self, job_id: str, on_progress: Callable[[Job], None] | None = None) -> Job:
        """Poll until the job has ended, and return it in whichever state that is."""
        while True:
            job = self.job(job_id)
            if on_progress:
                on_progress(job)
            if job.finished:
                return job
            time.sleep(_POLL_S)

    def artifacts(self, job_id: str) -> list[Artifact]:
        return self._call("GET", f"{_job_route(job_id)}/artifacts", ArtifactList).artifacts

    def download(self, job_id: str, directory: FilePath) -> None:
        """Fetch a job's artifacts. Nothing in `directory` changes until all digests match."""
        artifacts = self.artifacts(job_id)
        folder = Path(directory)
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".download-", dir=folder) as staging:
            files = [self._fetch(artifact, Path(staging)) for artifact in artifacts]
            for file in sorted(files, key=lambda file: file.name == MANIFEST):
                file.replace(folder / file.name)

    def list_records(self, **filters: Any) -> Iterator[WorkloadRecords]:
        query = validated(RecordFilter, filters).model_dump(exclude_none=True)
        for page in self._pages("/v1/records", RecordPage, query):
            yield from page.workloads

    def export_records(self, file: IO[bytes], **options: Any) -> None:
        query = validated(ExportRequest, options).model_dump(exclude_none=True)
        lines = self._http.stream(
            "GET", "/v1/records/export", params=query, headers=self._credentials
        )
        with self._network(), lines as reply:
            if not reply.is_success:
                reply.read()
                raise _problem(reply)
            for chunk in reply.iter_bytes():
                file.write(chunk)

    def import_records(self, *files: FilePath, pool: bool = False) -> Imported:
        route = "/v1/records/import" + "?pool=true" * pool
        return self._upload(route, Imported, [("file", Path(file)) for file in files])

    def prune_records(self, **options: Any) -> Pruned:
        request = validated(PruneRequest, options).model_dump()
        return self._call("POST", "/v1/records/prune", Pruned, json=request)

    def _fetch(self, artifact: Artifact, folder: Path) -> Path:
        path = folder / Path(artifact.name).name
        with self._network(), self._http.stream("GET", artifact.url) as response:
            if not response.is_success:
                raise TuneryError(
                    "download_failed", f"Fetching {artifact.name} gave HTTP {response.status_code}."
                )
            with path.open("wb") as file:
                file.writelines(response.iter_bytes())
        if FileDigest.of(path).sha256 != artifact.sha256:
            raise TuneryError("download_failed", f"{artifact.name} does not match its digest.")
        return path

    def _upload(
        self, route: str, kind: type[Document], parts: Sequence[tuple[str, Path]]
    ) -> Document:
        with contextlib.ExitStack() as stack:
            try:
                files = [(part, (p.name, stack.enter_context(p.open("rb")))) for part, p in parts]
            except OSError as error:
                message = f"Cannot read {error.filename}: {error.strerror}."
                raise InputError("unreadable_file", message) from error
            return self._call("POST", route, kind, files=files)

    def _pages(self, route: str, kind: type[_Page], query: dict[str, Any]) -> Iterator[_Page]:
        while True:
            yield (page := self._call("GET", route, kind, params=query))
            if page.next is None:
                return
            query["after"] = page.next

    def _call(self, method: str, route: str, kind: type[Document], **options: Any) -> Document:
        return _document(self._send(method, route, **options), kind)

    def _send(self, method: str, route: str, **options: Any) -> httpx.Response:
        with self._network():
            response = self._http.request(method, route, headers=self._credentials, **options)
        if not response.is_success:
            raise _problem(response)
        return response

    @contextlib.contextmanager
    def _network(self) -> Iterator[None]:
        try:
            yield
        except httpx.RequestError as error:
            host = error.request.url.netloc.decode()
            raise UnavailableError("unreachable", f"Cannot reach {host}: {error}") from error


def _document(response: httpx.Response, kind: type[Document]) -> Document:
    try:
        return kind.model_validate_json(response.content)
    except ValidationError as error:
        raise TuneryError(
            "unexpected_response",
            f"{response.url} gave HTTP {response.status_code} and no Tunery document.",
        ) from error


def _problem(response: httpx.Response) -> TuneryError:
    problem = _document(response, Problem)
    is_ours = response.is_client_error and response.status_code not in _NOT_THE_CALLERS_FAULT
    return (InputError if is_ours else TuneryError)(problem.code, problem.detail)


def _job_route(job_id: str) -> str:
    return f"/v1/jobs/{quote(job_id, safe='')}"
