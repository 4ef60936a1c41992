import gc
import os
import secrets
import socket
import subprocess
import time
import uuid
from pathlib import Path

import boto3
import httpx
import pytest

from tunery.settings import Settings
from tunery_storage.store import Store

MINIO = Path(__file__).parents[1] / ".tools/minio/bin/minio"
LONGEST_FILES = (
    "test_installation.py",
    "test_real_models.py",
    "test_failures.py",
    "test_quick_part.py",
    "test_device_faults.py",
    "test_emulated.py",
    "test_against_mxnet.py",
    "test_end_to_end.py",
    "test_commands.py",
    "test_sharing.py",
    "test_served_targets.py",
    "test_cross_builds.py",
)

# No test may report usage, or reach a developer's own Tunery or AWS account.
for name in [name for name in os.environ if name.startswith(("TUNERY_", "AWS_"))]:
    del os.environ[name]
os.environ.update(
    ORT_DISABLE_TELEMETRY="1",
    CI="true",
    OPENBLAS_NUM_THREADS="1",  # Its idle threads spin, on cores that other tests need.
    AWS_EC2_METADATA_DISABLED="true",
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    AWS_ACCESS_KEY_ID="tunery-tests",
    AWS_SECRET_ACCESS_KEY=secrets.token_hex(16),
    AWS_DEFAULT_REGION="us-east-1",
)


def pytest_collection_modifyitems(items):
    """The longest files start first, so that the test processes end together."""
    items.sort(key=lambda item: item.path.name not in LONGEST_FILES)


def pytest_collection_finish():
    """Each import of a model collects garbage, which need not walk every module again."""
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def _own_core_locks(tmp_path_factory):
    """No test asserts a speed, so test processes need not take turns on the cores."""
    os.environ["TUNERY_LOCK_DIR"] = str(tmp_path_factory.mktemp("locks"))


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("TUNERY_HOME", str(tmp_path / "home"))
    store = Store(Settings.from_environment())
    yield store
    store.database.close()


@pytest.fixture
def closed_port():
    """A loopback port that is ours, and on which nothing listens."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]


@pytest.fixture(scope="session")
def minio_endpoint(tmp_path_factory):
    assert MINIO.exists(), "MinIO is missing: `make test` installs it."
    folder = tmp_path_factory.mktemp("minio")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    environment = {
        "HOME": str(folder),
        "PATH": os.environ["PATH"],
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
        "MINIO_ROOT_USER": os.environ["AWS_ACCESS_KEY_ID"],
        "MINIO_ROOT_PASSWORD": os.environ["AWS_SECRET_ACCESS_KEY"],
    }
    command = [MINIO, "server", "--quiet", "--address", address, folder / "data"]
    with subprocess.Popen(command, env=environment) as server:
        try:
            while not _answers(f"http://{address}/minio/health/cluster"):
                assert server.poll() is None, "MinIO did not start."
                time.sleep(0.1)
            yield f"http://{address}"
        finally:
            server.kill()


def _answers(url):
    try:
        return httpx.get(url).is_success
    except httpx.TransportError:
        return False


@pytest.fixture
def s3_settings(minio_endpoint):
    bucket = uuid.uuid4().hex
    boto3.client("s3", endpoint_url=minio_endpoint).create_bucket(Bucket=bucket)
    return {
        "TUNERY_STORAGE_URL": f"s3://{bucket}/some/prefix",
        "TUNERY_S3_ENDPOINT": minio_endpoint,
    }


@pytest.fixture(params=["folder", "s3"])
def storage_settings(request):
    return request.getfixturevalue("s3_settings") if request.param == "s3" else {}


@pytest.fixture(scope="session")
def shared_tracker(tmp_path_factory):
    from tests.devices import Lab  # Not before the environment above is set.

    with Lab(tmp_path_factory.mktemp("tracker")) as lab:
        yield lab.tracker


@pytest.fixture
def lab(request, tmp_path):
    from tests.devices import Lab

    harms_tracker = request.node.get_closest_marker("own_tracker")
    with Lab(tmp_path, None if harms_tracker else request.getfixturevalue("shared_tracker")) as lab:
        yield lab
