"""Blobs in any S3-compatible store."""

import contextlib
import hashlib
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote

import boto3
from boto3.exceptions import Boto3Error
from boto3.s3.transfer import TransferConfig
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from tunery.digests import FileDigest
from tunery.errors import InputError, UnavailableError
from tunery.redaction import redacted

# Some S3 look-alikes refuse SigV2 links and boto3's default checksums. We check digests ourselves.
_CONFIG = Config(
    signature_version="s3v4",
    request_checksum_calculation="when_required",
    response_checksum_validation="when_required",
    connect_timeout=5,
    read_timeout=30,
    max_pool_connections=32,
    retries={"mode": "standard", "total_max_attempts": 3},
)
_TRANSFER = TransferConfig(max_concurrency=4)


class S3Blobs:
    def __init__(self, url: str, endpoint: str | None, public_endpoint: str | None) -> None:
        self._bucket, _, prefix = url.removeprefix("s3://").partition("/")
        self._prefix = f"{prefix.strip('/')}/".lstrip("/")
        self._client = _client(endpoint)
        # A link's signature covers its host.
        self._signer = _client(public_endpoint) if public_endpoint else self._client

    def put(self, source: Path, blob: FileDigest) -> None:
        with self._network():
            self._client.upload_file(str(source), self._bucket, self._key(blob), Config=_TRANSFER)

    def get(self, blob: FileDigest, destination: Path) -> None:
        with self._network(blob):
            self._client.download_file(
                self._bucket, self._key(blob), str(destination), Config=_TRANSFER
            )

    def digest(self, blob: FileDigest) -> str:
        digest = hashlib.sha256()
        with self._network(blob):
            body = self._client.get_object(Bucket=self._bucket, Key=self._key(blob))["Body"]
            for chunk in body.iter_chunks(2**20):
                digest.update(chunk)
        return digest.hexdigest()

    def stamp(self, blob: FileDigest) -> str:
        with self._network(blob):
            head = self._client.head_object(Bucket=self._bucket, Key=self._key(blob))
        return f"{head['ContentLength']} {head['ETag']}"

    def delete(self, blob: FileDigest) -> None:
        with self._network():
            self._client.delete_object(Bucket=self._bucket, Key=self._key(blob))

    def url(self, blob: FileDigest, name: str, lifetime_s: float) -> str:
        parameters = {
            "Bucket": self._bucket,
            "Key": self._key(blob),
            "ResponseContentDisposition": f'attachment; filename="{quote(name)}"',
        }
        with self._network():
            return self._signer.generate_presigned_url(
                "get_object", parameters, ExpiresIn=math.ceil(lifetime_s)
            )

    def check(self) -> None:
        with self._network():
            self._client.head_bucket(Bucket=self._bucket)

    def sweep(self) -> None:
        """A half-written upload is no object. The bucket's own lifecycle rule removes it."""

    def _key(self, blob: FileDigest) -> str:
        return f"{self._prefix}{blob.sha256[:2]}/{blob.sha256}"

    @contextlib.contextmanager
    def _network(self, may_be_missing: FileDigest | None = None) -> Iterator[None]:
        try:
            yield
        except (Boto3Error, BotoCoreError, ClientError) as error:
            status = getattr(error, "response", None) or {}
            if may_be_missing and status.get("ResponseMetadata", {}).get("HTTPStatusCode") == 404:
                raise FileNotFoundError(may_be_missing.sha256) from error
            message = redacted(f"The S3 bucket {self._bucket!r} cannot be used: {error}")
            raise UnavailableError("storage_unavailable", message) from error


def _client(endpoint: str | None) -> Any:
    try:
        return boto3.session.Session().client("s3", endpoint_url=endpoint, config=_CONFIG)
    except (ValueError, BotoCoreError) as error:
        raise InputError("invalid_setting", f"The S3 settings are invalid: {error}") from error
