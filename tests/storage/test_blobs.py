"""One suite for every blob store."""

import hashlib
import random
import re
import time
from urllib.parse import urlsplit

import httpx
import pytest

from tests.stored import overwrite, put
from tunery.digests import FileDigest
from tunery.errors import DamagedError, UnavailableError
from tunery_api.app import create_app
from tunery_storage.blobs.s3 import S3Blobs


@pytest.fixture
def store(open_store, storage_settings):
    return open_store(**storage_settings)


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


@pytest.mark.parametrize("size", [0, 1000, 9 * 2**20], ids=["empty", "small", "multipart"])
def test_what_is_put_comes_back_by_its_digest(store, source, tmp_path, size):
    content = random.Random(0).randbytes(size)
    source.write_bytes(content)
    blob = store.files.put(source)
    store.files.get(blob, tmp_path / "copy")
    assert blob == FileDigest(sha256=hashlib.sha256(content).hexdigest(), size=size)
    assert (tmp_path / "copy").read_bytes() == content
    assert fetch(store, store.blobs.url(blob, "model.so", 60)) == (200, content)


@pytest.mark.parametrize("content", [b"some weightz", b"some", b"", None])
def test_damage_is_caught_and_putting_it_again_repairs_it(store, source, tmp_path, content):
    blob = store.files.put(source)
    url = store.blobs.url(blob, "model.so", 60)
    overwrite(store, blob, content)

    assert not store.files.are_sound([blob]) and not store.files.are_sound([blob])
    assert urlsplit(url).scheme or fetch(store, url)[0] == 410
    with pytest.raises(DamagedError, match="missing or damaged"):
        store.files.get(blob, tmp_path / "copy")
    assert not (tmp_path / "copy").exists()
    assert store.files.are_sound([store.files.put(source)])


def test_a_blob_is_read_again_only_when_it_was_rewritten(store, source, monkeypatch):
    blob, read, digest = store.files.put(source), [], store.blobs.digest
    monkeypatch.setattr(store.blobs, "digest", lambda blob: read.append(blob) or digest(blob))
    assert store.files.are_sound([blob]) and not read
    store.files.suspect(blob.sha256)
    assert store.files.are_sound([blob]) and store.files.are_sound([blob]) and len(read) == 1


@pytest.mark.parametrize("size", [10, 3 * 2**20])
def test_a_download_that_a_failing_disk_has_changed_never_arrives_whole(
    open_store, monkeypatch, size
):
    store = open_store()
    monkeypatch.setattr(store.blobs, "stamp", lambda _: "the same")
    blob, arrived = put(store, bytes(size)), []
    overwrite(store, blob, b"x" + bytes(size - 1))

    response = create_app(store, dispatcher=None).test_client().get
    with pytest.raises(DamagedError):
        arrived.extend(response(f"/{store.blobs.url(blob, 'f', 60)}").response)

    assert sum(map(len, arrived)) < size and not store.files.are_sound([blob])


def test_a_download_can_be_resumed(open_store):
    store = open_store()
    url = store.blobs.url(put(store, b"0123456789"), "f", 60)
    api = create_app(store, dispatcher=None).test_client()
    with api.get(f"/{url}", headers={"Range": "bytes=7-"}) as response:
        assert (response.status_code, response.data) == (206, b"789")


def test_a_link_opens_one_blob_for_a_while(store, source):
    blob = store.files.put(source)
    source.write_bytes(b"another")
    other = store.files.put(source)
    lasting, brief = (store.blobs.url(blob, "model.so", seconds) for seconds in (60, 1))
    redirected = lasting.replace(f"{blob.sha256[:2]}/{blob.sha256}", blob.sha256)
    assert fetch(store, redirected.replace(blob.sha256, other.sha256))[0] == 403
    assert fetch(store, lasting.partition("?")[0])[0] == 403
    longer = re.sub(r"(?i)(expires=)", r"\g<1>1", lasting)
    for changed in (longer, lasting.replace("model.so", "other.so"), f"{lasting}&more=1"):
        assert fetch(store, changed)[0] == 403
    time.sleep(2.1)
    assert (fetch(store, lasting)[0], fetch(store, brief)[0]) == (200, 403)


def test_s3_links_are_signed_for_the_public_endpoint(s3_settings, source):
    endpoint = s3_settings["TUNERY_S3_ENDPOINT"]
    public = endpoint.replace("127.0.0.1", "localhost")
    blobs = S3Blobs(s3_settings["TUNERY_STORAGE_URL"], endpoint, public)
    blobs.put(source, blob := FileDigest.of(source))
    url = blobs.url(blob, "model.so", 60)
    assert url.startswith(public) and httpx.get(url).content == source.read_bytes()


@pytest.mark.parametrize("fault", ["no server", "no bucket"])
def test_s3_faults_stop_at_the_edge(fault, minio, closed_port, source):
    endpoint = f"http://127.0.0.1:{closed_port}" if fault == "no server" else minio.endpoint
    blobs = S3Blobs("s3://absent", endpoint, None)
    for action in (blobs.check, lambda: blobs.put(source, FileDigest.of(source))):
        with pytest.raises(UnavailableError, match="bucket 'absent'"):
            action()
