"""HTTP for the client: what is tried again, and which error an answer becomes."""

import os
import random
import re
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterator
from typing import IO, Any, TypeVar
from urllib.parse import quote

import httpx
from pydantic import ValidationError

from tunery.documents import Page, Problem, check_idempotency_key
from tunery.errors import (
    HTTP_STATUSES,
    AccessError,
    Document,
    InputError,
    NotFoundError,
    TuneryError,
    UnavailableError,
)

Result = TypeVar("Result")
_Page = TypeVar("_Page", bound=Page)

_TIMEOUT = httpx.Timeout(600, connect=10)
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.1, 5.0
_FIRST_CONTACT_S = 5.0  # A server that has never answered is more likely misspelt than restarting.
_PASSING = (408, 429, 500, 502, 503, 504)
_ERRORS = {401: AccessError, 403: AccessError} | {s: kind for kind, s in HTTP_STATUSES.items()}


class TryAgain(Exception):
    """`error` is raised in its place once patience has run out."""

    def __init__(self, error: TuneryError, after_s: float = 0, most_tries: int = 0) -> None:
        self.error, self.after_s, self.most_tries = error, after_s, most_tries


class Connection:
    """Every request that goes through it must be safe to repeat."""

    def __init__(
        self, server: str, token: str | None, transport: httpx.BaseTransport | None, retry_s: float
    ) -> None:
        token = (os.environ.get("TUNERY_TOKEN", "") if token is None else token).strip()
        if not re.fullmatch(r"[!-~]*", token):
            raise InputError(
                "invalid_token", "The token holds spaces or other characters that no token has."
            )
        self._credentials = {"Authorization": f"Bearer {token}"} if token else {}
        mounts = {server: transport} if transport else None
        self._http = httpx.Client(base_url=_checked(server), timeout=_TIMEOUT, mounts=mounts)
        self._retry_s, self._was_reached = retry_s, False

    def close(self) -> None:
        self._http.close()

    def call(self, method: str, route: str, kind: type[Document], **options: Any) -> Document:
        return _document(self.retrying(lambda: self.send(method, route, **options)), kind)

    def pages(self, route: str, kind: type[_Page], query: dict[str, Any]) -> Iterator[_Page]:
        while True:
            yield (page := self.call("GET", route, kind, params=query))
            if page.next is None:
                return
            query["after"] = page.next

    def delete(self, route: str) -> None:
        tries = 0

        def delete() -> None:
            nonlocal tries
            tries += 1
            self.send("DELETE", route)

        try:
            self.retrying(delete)
        except NotFoundError:
            if tries == 1:  # Else an earlier try did it, and its answer was lost.
                raise

    def send(
        self, method: str, route: str, headers: dict[str, str] | None = None, **options: Any
    ) -> httpx.Response:
        """One try. httpx rewinds the files of an upload for each."""
        headers = self._credentials | (headers or {})
        response = self._http.request(method, route, headers=headers, **options)
        self._was_reached = True
        if not response.is_success:
            raise _failure(response)
        return response

    def copy(self, route: str, file: IO[bytes], **options: Any) -> None:
        """One try."""
        with self._http.stream("GET", route, headers=self._credentials, **options) as response:
            self._was_reached = True
            if not response.is_success:
                response.read()
                raise _failure(response)
            file.writelines(response.iter_bytes())

    def copy_link(
        self, url: str, name: str, file: IO[bytes], on_bytes: Callable[[int], None]
    ) -> None:
        """One try, from where `file` ends, and without the token: it may be another host's."""
        # A range counts the bytes that are sent, so they must not be compressed on the way.
        rest = {"Range": f"bytes={file.tell()}-"} if file.tell() else {}
        headers = rest | {"Accept-Encoding": "identity"}
        with self._http.stream("GET", url, headers=headers) as response:
            if not response.is_success:
                message = f"Fetching {name} gave HTTP {response.status_code}."
                if response.status_code in _PASSING:
                    raise TryAgain(UnavailableError("download_failed", message), _wait_s(response))
                # It may have expired, and the next try has a new one.
                raise TryAgain(TuneryError("download_failed", message), most_tries=2)
            if response.status_code != httpx.codes.PARTIAL_CONTENT:
                file.seek(file.truncate(0))
            for chunk in response.iter_bytes():
                file.write(chunk)
                on_bytes(file.tell())

    def retrying(self, action: Callable[[], Result], progress: Callable[[], int] = int) -> Result:
        """Patience starts anew with each try that gets further, by `progress`, than all before."""
        first_failure, tries, furthest = None, 0, 0
        failures = Counter[str]()
        while True:
            try:
                return action()
            except httpx.RequestError as error:
                self._was_reached |= not isinstance(
                    error, httpx.ConnectError | httpx.ConnectTimeout
                )
                message = f"Cannot reach {error.request.url.netloc.decode()}: {error}"
                failure = TryAgain(UnavailableError("unreachable", message))
            except TryAgain as again:
                failure = again
            if progress() > furthest:
                first_failure, tries, furthest = None, 0, progress()
            first_failure, tries = first_failure or time.monotonic(), tries + 1
            failures[failure.error.message] += 1
            patience_s = min(
                self._retry_s, self._retry_s if self._was_reached else _FIRST_CONTACT_S
            )
            backoff_s = min(_FIRST_PAUSE_S * 2 ** min(tries, 10), _LONGEST_PAUSE_S)
            pause_s = max(failure.after_s, backoff_s * random.uniform(0.5, 1))
            is_late = time.monotonic() + pause_s > first_failure + patience_s
            if is_late or 0 < failure.most_tries <= failures[failure.error.message]:
                break
            time.sleep(pause_s)
        raise failure.error


def key_header(key: str | None) -> dict[str, str]:
    """What makes a request safe to repeat. With no key, it has a new one."""
    return {"Idempotency-Key": uuid.uuid4().hex if key is None else check_idempotency_key(key)}


def job_route(job_id: str) -> str:
    return f"/v1/jobs/{quote(job_id, safe='')}"


def _checked(server: str) -> httpx.URL:
    try:
        if (url := httpx.URL(server)).scheme in ("http", "https") and url.host:
            return url
    except httpx.InvalidURL:
        pass
    message = f"The server, or TUNERY_SERVER, must be an http:// or https:// URL, not {server!r}."
    raise InputError("invalid_server", message)


def _document(response: httpx.Response, kind: type[Document]) -> Document:
    try:
        return kind.model_validate_json(response.content)
    except ValidationError as error:
        raise TuneryError("unexpected_response", _foreign(response)) from error


def _failure(response: httpx.Response) -> TuneryError | TryAgain:
    status = response.status_code
    try:
        problem = Problem.model_validate_json(response.content)
        code, message = problem.code, problem.detail
        kind = _ERRORS.get(status, InputError if response.is_client_error else TuneryError)
    except ValidationError:  # A proxy's own page, or another service's.
        code, message, kind = "unexpected_response", _foreign(response), TuneryError
    if status == httpx.codes.INTERNAL_SERVER_ERROR:  # More often a fault that lasts.
        return TryAgain(TuneryError(code, message), most_tries=3)
    if status in _PASSING:
        return TryAgain(UnavailableError(code, message), _wait_s(response))
    return kind(code, message)


def _foreign(response: httpx.Response) -> str:
    return f"{response.url} gave HTTP {response.status_code} and no Tunery document."


def _wait_s(response: httpx.Response) -> float:
    asked = response.headers.get("Retry-After", "")
    return float(asked) if asked.isdecimal() else 0
