"""For `tunery doctor`: a bucket can take every call, and still refuse the links to it."""

import re
import tempfile
from typing import Literal
from urllib.parse import urlsplit

import httpx

from tunery.client.client import Client
from tunery.documents.manifest import MANIFEST
from tunery.errors import TuneryError, last_line
from tunery_common.redaction import redacted
from tunery_common.settings import Settings

Verdict = tuple[Literal["ok", "warning", "failed"], str]

_CONTENT = b"Written by `tunery doctor`, which removes it again.\n"
_TIMEOUT_S, _LIFETIME_S = 10, 60


def check_own_link(settings: Settings) -> Verdict:
    from tunery_storage.blobs import open_blobs
    from tunery_storage.blobs.s3 import S3Blobs

    try:
        if not isinstance(blobs := open_blobs(settings), S3Blobs):
            return "ok", "the API serves them: --server fetches one"
        with blobs.trial_link(_CONTENT, _LIFETIME_S) as url:
            return _fetch(url, is_for_others=settings.s3_public_endpoint is not None)
    except TuneryError as error:
        return "failed", error.message


def check_served_link(client: Client) -> Verdict:
    try:
        if (job := next(client.jobs("succeeded"), None)) is None:
            return "ok", "not tried, since no job has succeeded yet"
        with tempfile.TemporaryDirectory() as folder:
            client.download(job.id, folder, only=[MANIFEST])
    except TuneryError as error:
        return "failed", redacted(error.message)
    return "ok", f"fetched the manifest of job {job.id}"


def _fetch(url: str, is_for_others: bool) -> Verdict:
    host = urlsplit(url).netloc
    try:
        answer = httpx.get(url, timeout=_TIMEOUT_S)
    except httpx.HTTPError as error:
        detail = redacted(
            f"Links lead to {host}, which this machine cannot reach: {last_line(error)}"
        )
        # In a container, the address that clients use may well be out of reach.
        return "warning" if is_for_others else "failed", detail
    if answer.status_code == httpx.codes.OK and answer.content == _CONTENT:
        return "ok", f"fetched one from {host}"
    code = re.search(r"<Code>(\w{1,64})</Code>", answer.text)
    return "failed", (
        f"{host} answers a link with HTTP {answer.status_code} "
        f"({code[1] if code else 'not the stored file'}). "
        "Check AWS_REGION, TUNERY_S3_ENDPOINT and TUNERY_S3_PUBLIC_ENDPOINT."
    )
