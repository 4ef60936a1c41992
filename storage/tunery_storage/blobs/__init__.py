"""Files addressed by their SHA-256, in a folder or in S3."""

from pathlib import Path

from tunery_common.settings import Settings
from tunery_storage.blobs.folder import FolderBlobs
from tunery_storage.blobs.protocol import BlobStore

__all__ = ["BlobStore", "FolderBlobs", "open_blobs"]


def open_blobs(settings: Settings) -> BlobStore:
    url = settings.storage_url
    if url.startswith("s3://"):
        from tunery_storage.blobs.s3 import S3Blobs  # boto3 is slow to import.

        return S3Blobs(url, settings.s3_endpoint, settings.s3_public_endpoint)
    return FolderBlobs(Path(url).expanduser().resolve())
