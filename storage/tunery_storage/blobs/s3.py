"""Blobs in any S3-compatible store."""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote

import boto3
from boto3.exceptions import Boto3Error
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from tunery.digests import FileDigest
from tunery.errors import InputError, UnavailableError
from tunery_storage.blobs.protocol import check_copy, damaged

# Some S3 look-alikes refuse SigV2 links and boto3's default checksums. We check digests ourselves.
_CONFIG = Config(
    signature_version="s3v4",
    request_checksum_calculation="when_required",
    response_checksum_validation="when_required",
    connect_timeout=5,
    retries={"mode": "standard", "total_max_attempts": 3},
)


class S3Blobs:
    def __init__(self, url: str, endpoint: str | None, public_endpoint: str | None) -> None:
        self._bucket, _, prefix = url.removeprefix("s3://").partition("/")
        self._prefix = f"{prefix.strip('/')}/".lstrip("/")
        self._client = _client(endpoint)
        # A link's signature covers its host.
        self._signer = _client(public_endpoint) if public_endpoint else self._client

    def put(self, source: Path) -> FileDigest:
        blob = FileDigest.of(source)
        with self._network():
            self._client.upload_file(str(source), self._bucket, self._key(blob))
        return blob

    def get(self, blob: FileDigest, destination: Path) -> None:
        if not self.has(blob):
            raise damaged(blob)
        with self._network():
            self._client.download_file(self._bucket, self._key(blob), str(destination))
        check_copy(blob, destination)

    def has(self, blob: FileDigest) -> bool:
        with self._network():
            try:
                head = self._client.head_object(Bucket=self._bucket, Key=self._key(blob))
            except ClientError as error:
                if error.response["ResponseMetadata"]["HTTPStatusCode"] == 404:
                    return False
                raise
        return head["ContentLength"] == blob.size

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

    def _key(self, blob: FileDigest) -> str:
        return f"{self._prefix}{blob.sha256[:2]}/{blob.sha256}"

    @contextlib.contextmanager
    def _network(self) -> Iterator[None]:
        try:
            yield
        except (Boto3Error, BotoCoreError, ClientError) as error:
            message = f"The S3 bucket {self._bucket!r} cannot be used: {error}"
            raise UnavailableError("storage_unavailable", message) from error


def _client(endpoint: str | None) -> Any:
    try:
        return boto3.session.Session().client("s3", endpoint_url=endpoint, config=_CONFIG)
    except (ValueError, BotoCoreError) as error:
        raise InputError("invalid_setting", f"The S3 settings are invalid: {error}") from error
