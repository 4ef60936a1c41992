"""Blobs in any S3-compatible store."""

import contextlib
import hashlib
import secrets
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import quote

from boto3.exceptions import Boto3Error
from boto3.s3.transfer import TransferConfig
from botocore.exceptions import BotoCoreError, ClientError

from tunery.digests import FileDigest
from tunery.errors import UnavailableError
from tunery_common.redaction import redacted
from tunery_storage.blobs.protocol import BLOB, OWNER_FILE, SHARD
from tunery_storage.blobs.s3_clients import Clients

_TRANSFER = TransferConfig(max_concurrency=4)


class S3Blobs:
    def __init__(self, url: str, endpoint: str | None, public_endpoint: str | None) -> None:
        self._bucket, _, prefix = url.removeprefix("s3://").partition("/")
        self._prefix = f"{prefix.strip('/')}/".lstrip("/")
        self._clients = Clients(self._bucket, endpoint, public_endpoint)
        self._client = self._clients.for_calls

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
        return self._link(self._key(blob), name, lifetime_s)

    @contextlib.contextmanager
    def trial_link(self, content: bytes, lifetime_s: float) -> Iterator[str]:
        """To an object that is no blob, and that is removed afterwards."""
        key = f"{self._prefix}tunery-trial-{secrets.token_hex(8)}"
        with self._network():
            self._client.put_object(Bucket=self._bucket, Key=key, Body=content)
            try:
                yield self._link(key, "trial", lifetime_s)
            finally:
                self._client.delete_object(Bucket=self._bucket, Key=key)

    def names(self) -> Iterator[str]:
        """Folder by folder, since the bucket may hold any amount of other things."""
        pages = self._client.get_paginator("list_objects_v2").paginate
        with self._network():
            top = pages(Bucket=self._bucket, Prefix=self._prefix, Delimiter="/")
            for folder in filter(None, top.search("CommonPrefixes[].Prefix")):
                if SHARD.fullmatch(folder[len(self._prefix) : -1]):
                    keys = pages(Bucket=self._bucket, Prefix=folder).search("Contents[].Key")
                    found = (BLOB.fullmatch(key, len(self._prefix)) for key in keys if key)
                    yield from (each["sha256"] for each in found if each)

    def read_owner(self) -> bytes | None:
        with self._network(), contextlib.suppress(self._client.exceptions.NoSuchKey):
            answer = self._client.get_object(Bucket=self._bucket, Key=self._prefix + OWNER_FILE)
            return bytes(answer["Body"].read())
        return None

    def write_owner(self, content: bytes) -> None:
        with self._network():
            key = self._prefix + OWNER_FILE
            self._client.put_object(Bucket=self._bucket, Key=key, Body=content)

    def check(self) -> None:
        with self._network():
            self._client.head_bucket(Bucket=self._bucket)

    def sweep(self) -> None:
        """A half-written upload is no object. The bucket's own lifecycle rule removes it."""

    def _link(self, key: str, name: str, lifetime_s: float) -> str:
        disposition = f'attachment; filename="{quote(name)}"'
        parameters = {"Bucket": self._bucket, "Key": key, "ResponseContentDisposition": disposition}
        with self._network():
            signer = self._clients.for_links()
            seconds = self._clients.within_credentials(lifetime_s)
            return str(signer.generate_presigned_url("get_object", parameters, ExpiresIn=seconds))

    def _key(self, blob: FileDigest) -> str:
        return f"{self._prefix}{blob.sha256[:2]}/{blob.sha256}"

    @contextlib.contextmanager
    def _network(self, may_be_missing: FileDigest | None = None) -> Iterator[None]:
        try:
            yield
        # The last is botocore's for credentials that have expired.
        except (Boto3Error, BotoCoreError, ClientError, RuntimeError) as error:
            status = getattr(error, "response", None) or {}
            if may_be_missing and status.get("ResponseMetadata", {}).get("HTTPStatusCode") == 404:
                raise FileNotFoundError(may_be_missing.sha256) from error
            message = redacted(f"The S3 bucket {self._bucket!r} cannot be used: {error}")
            raise UnavailableError("storage_unavailable", message) from error
