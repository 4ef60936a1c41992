"""One suite for every blob store."""

import hashlib
import random
import time
from urllib.parse import urlsplit

import boto3
import httpx
import pytest

from tunery.digests import FileDigest
from tunery.errors import TuneryError, UnavailableError
from tunery.settings import Settings
from tunery_api.app import create_app
from tunery_storage.blobs import FolderBlobs
from tunery_storage.blobs.s3 import S3Blobs
from tunery_storage.store import Store


@pytest.fixture
def store(storage_settings, tmp_path, monkeypatch):
    for name, value in {"TUNERY_HOME": str(tmp_path / "home"), **storage_settings}.items():
        monkeypatch.setenv(name, value)
    return Store(Settings.from_environment())


@pytest.fixture
def source(tmp_path):
    path = tmp_path / "source"
    path.write_bytes(b"some weights")
    return path


def fetch(store, url):
    """Status and body. The folder store's links are served by the API."""
    if urlsplit(url).scheme:
        response = httpx.get(url)
        return response.status_code, response.content
    with create_app(store, dispatcher=None).test_client().get(f"/{url}") as response:
        return response.status_code, response.data


def overwrite(store, blob, content):
    if isinstance(store.blobs, FolderBlobs):
        store.blobs.path(blob.sha256).write_bytes(content)
        return
    client = boto3.client("s3", endpoint_url=store.settings.s3_endpoint)
    bucket = urlsplit(store.settings.storage_url).netloc
    (stored,) = client.list_objects_v2(Bucket=bucket, Prefix="some/prefix/")["Contents"]
    client.put_object(Bucket=bucket, Key=stored["Key"], Body=content)


@pytest.mark.parametrize("size", [0, 1000, 9 * 2**20], ids=["empty", "small", "multipart"])
def test_what_is_put_comes_back_by_its_digest(store, source, tmp_path, size):
    content = random.Random(0).randbytes(size)
    source.write_bytes(content)
    blob = store.blobs.put(source)
    store.blobs.get(blob, tmp_path / "copy")
    assert blob == FileDigest(sha256=hashlib.sha256(content).hexdigest(), size=size)
    assert (tmp_path / "copy").read_bytes() == content
    assert fetch(store, store.blobs.url(blob, "model.so", 60)) == (200, content)


def test_a_missing_blob_is_a_clear_error(store, source, tmp_path):
    blob = FileDigest.of(source)
    assert not store.blobs.has(blob)
    with pytest.raises(TuneryError, match="missing or damaged"):
        store.blobs.get(blob, tmp_path / "copy")


def test_a_changed_blob_is_caught_and_putting_it_again_repairs_it(store, source, tmp_path):
    blob = store.blobs.put(source)
    overwrite(store, blob, b"some weightz")
    with pytest.raises(TuneryError, match="missing or damaged"):
        store.blobs.get(blob, tmp_path / "copy")
    assert not (tmp_path / "copy").exists()
    store.blobs.get(store.blobs.put(source), tmp_path / "copy")


def test_a_link_opens_one_blob_for_a_while(store, source):
    blob = store.blobs.put(source)
    source.write_bytes(b"another")
    other = store.blobs.put(source)
    lasting, brief = (store.blobs.url(blob, "model.so", seconds) for seconds in (60, 1))
    redirected = lasting.replace(f"{blob.sha256[:2]}/{blob.sha256}", blob.sha256)
    assert fetch(store, redirected.replace(blob.sha256, other.sha256))[0] == 403
    assert fetch(store, lasting.partition("?")[0])[0] == 403
    time.sleep(2.1)
    assert (fetch(store, lasting)[0], fetch(store, brief)[0]) == (200, 403)


def test_s3_links_are_signed_for_the_public_endpoint(s3_settings, source):
    endpoint = s3_settings["TUNERY_S3_ENDPOINT"]
    public = endpoint.replace("127.0.0.1", "localhost")
    blobs = S3Blobs(s3_settings["TUNERY_STORAGE_URL"], endpoint, public)
    url = blobs.url(blobs.put(source), "model.so", 60)
    assert url.startswith(public) and httpx.get(url).content == source.read_bytes()


@pytest.mark.parametrize("fault", ["no server", "no bucket"])
def test_s3_faults_stop_at_the_edge(fault, minio_endpoint, closed_port, source):
    endpoint = f"http://127.0.0.1:{closed_port}" if fault == "no server" else minio_endpoint
    blobs = S3Blobs("s3://absent", endpoint, None)
    for action in (blobs.check, lambda: blobs.put(source)):
        with pytest.raises(UnavailableError, match="bucket 'absent'"):
            action()
