"""Links are signed for the bucket's region and host, and promise no more than they can keep."""

import contextlib
import os
import socket
from datetime import UTC, datetime, timedelta
from urllib.parse import parse_qs, urlsplit

import httpx
import pytest

from tests.amazon import amazon, write_certificate
from tests.api.calls import client_of
from tests.loopback import serving
from tests.stored import succeeded_job
from tunery import Client
from tunery.digests import FileDigest
from tunery.documents.manifest import MANIFEST
from tunery.errors import UnavailableError
from tunery_cli.link_checks import check_own_link, check_served_link
from tunery_storage.blobs.s3 import S3Blobs

BLOB = FileDigest(sha256="0" * 64, size=0)


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    write_certificate(folder := tmp_path_factory.mktemp("certificates"))
    return folder


@pytest.fixture
def start_amazon(certificates, monkeypatch):
    def on_loopback(host, *arguments, resolve=socket.getaddrinfo, **options):
        assert host == "127.0.0.1", "A request has gone past the stand-in."
        return resolve(host, *arguments, **options)

    def start(bucket, region):
        secret = os.environ["AWS_SECRET_ACCESS_KEY"]
        server = stack.enter_context(amazon(certificates, bucket, region, secret))
        monkeypatch.setenv("https_proxy", f"http://127.0.0.1:{server.server_port}")
        return server

    monkeypatch.setattr(socket, "getaddrinfo", on_loopback)
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    for name in ("AWS_CA_BUNDLE", "SSL_CERT_FILE"):
        monkeypatch.setenv(name, str(certificates / "cert.pem"))
    monkeypatch.delenv("AWS_DEFAULT_REGION")
    with contextlib.ExitStack() as stack:
        yield start


def query(url):
    return {name: values[0] for name, values in parse_qs(urlsplit(url).query).items()}


@pytest.mark.parametrize(
    ("bucket", "region", "variables"),
    [
        ("models", "us-east-1", {}),
        ("models", "eu-central-1", {}),
        ("models", "eu-central-1", {"AWS_REGION": "eu-central-1"}),
        ("models", "eu-central-1", {"AWS_DEFAULT_REGION": "eu-central-1"}),
        ("models", "eu-central-1", {"AWS_REGION": "us-west-2"}),
        ("with.dots", "eu-central-1", {}),
        ("models", "us-west-2", {"TUNERY_S3_ENDPOINT": "https://s3.us-west-2.amazonaws.com"}),
    ],
)
def test_the_api_gives_links_that_amazon_accepts(
    start_amazon, open_store, bucket, region, variables
):
    server = start_amazon(bucket, region)
    store = open_store(TUNERY_STORAGE_URL=f"s3://{bucket}/tunery", **variables)
    job, _ = succeeded_job(store, b"code")

    (file,) = client_of(store, "p").get(f"/v1/jobs/{job}/artifacts").json["artifacts"]

    answer = httpx.get(file["url"])
    assert (answer.status_code, answer.content) == (200, b"code")
    stored = dict(server.objects)
    assert check_own_link(store.settings)[0] == "ok" and server.objects == stored


def test_aws_region_serves_where_a_bucket_reports_none(s3_settings, monkeypatch):
    monkeypatch.setenv("AWS_REGION", "eu-central-1")
    blobs = S3Blobs(s3_settings["TUNERY_STORAGE_URL"], s3_settings["TUNERY_S3_ENDPOINT"], None)
    assert "/eu-central-1/s3/" in query(blobs.url(BLOB, "f", 60))["X-Amz-Credential"]


def test_an_endpoint_from_amazons_own_variable_keeps_the_bucket_in_the_path(
    s3_settings, monkeypatch
):
    endpoint = s3_settings["TUNERY_S3_ENDPOINT"].replace("127.0.0.1", "localhost")
    monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
    assert (
        S3Blobs(s3_settings["TUNERY_STORAGE_URL"], None, None)
        .url(BLOB, "f", 60)
        .startswith(endpoint)
    )


@pytest.mark.parametrize(("left_s", "asked_s"), [(1800, 3600), (300, 3600), (7200, 3600)])
def test_a_link_ends_no_later_than_its_credentials(s3_settings, monkeypatch, left_s, asked_s):
    end = datetime.now(UTC) + timedelta(seconds=left_s)
    monkeypatch.setenv("AWS_CREDENTIAL_EXPIRATION", end.isoformat())
    blobs = S3Blobs(s3_settings["TUNERY_STORAGE_URL"], s3_settings["TUNERY_S3_ENDPOINT"], None)

    link = query(blobs.url(BLOB, "f", asked_s))

    signed = datetime.fromisoformat(link["X-Amz-Date"])
    latest = min(end, signed + timedelta(seconds=asked_s))
    promised = signed + timedelta(seconds=int(link["X-Amz-Expires"]))
    assert latest - timedelta(seconds=10) < promised <= latest


def test_expired_credentials_are_an_outage(s3_settings, monkeypatch):
    monkeypatch.setenv("AWS_CREDENTIAL_EXPIRATION", "2001-01-01T00:00:00Z")
    blobs = S3Blobs(s3_settings["TUNERY_STORAGE_URL"], s3_settings["TUNERY_S3_ENDPOINT"], None)
    for action in (blobs.check, lambda: blobs.url(BLOB, "f", 60)):
        with pytest.raises(UnavailableError, match="expired"):
            action()


def test_the_doctor_names_a_link_that_is_refused(start_amazon, open_store):
    start_amazon("models", "eu-central-1")
    store = open_store(
        TUNERY_STORAGE_URL="s3://models", TUNERY_S3_PUBLIC_ENDPOINT="https://s3.amazonaws.com"
    )
    status, detail = check_own_link(store.settings)
    assert status == "failed" and "HTTP 301 (PermanentRedirect)" in detail


@pytest.mark.parametrize("is_reachable", [True, False])
def test_the_doctor_fetches_a_link_from_where_it_runs(
    open_store, s3_settings, closed_port, is_reachable
):
    public = (
        {} if is_reachable else {"TUNERY_S3_PUBLIC_ENDPOINT": f"http://127.0.0.1:{closed_port}"}
    )
    store = open_store(**s3_settings, **public)
    assert check_own_link(store.settings)[0] == ("ok" if is_reachable else "warning")

    token = store.tokens.create("p", "reader")[1]
    with (
        serving(client_of(store).application) as url,
        Client(url, token=token, retry_s=0) as client,
    ):
        assert "not tried" in check_served_link(client)[1]
        succeeded_job(store, b"{}", name=MANIFEST)
        assert check_served_link(client)[0] == ("ok" if is_reachable else "failed")
