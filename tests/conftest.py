import contextlib
import gc
import os
import signal
import socket
import subprocess

import pytest

from benchmarks.servers import Minio, Postgres, Redis, isolate_aws
from tests import programs
from tunery_common.settings import Settings
from tunery_storage.store import Store

LONGEST_FILES = (
    "test_installation.py",
    "test_real_models.py",
    "test_kills.py",
    "test_deployment.py",
    "test_containers.py",
    "test_quick_part.py",
    "test_non_finite.py",
    "test_records.py",
    "test_device_faults.py",
    "test_emulated.py",
    "test_against_mxnet.py",
    "test_end_to_end.py",
    "test_commands.py",
    "test_user_examples.py",
    "test_operator_examples.py",
    "test_pipeline_commands.py",
    "test_bundle.py",
    "test_browser.py",
    "test_sharing.py",
    "test_served_targets.py",
    "test_cross_builds.py",
    "test_failures.py",
    "test_schemathesis.py",
    "test_full_disk.py",
)

# No test may report usage, or reach a developer's own Tunery or AWS account.
for name in [name for name in os.environ if name.startswith("TUNERY_")]:
    del os.environ[name]
isolate_aws()
os.environ.update(
    ORT_DISABLE_TELEMETRY="1",
    CI="true",
    OPENBLAS_NUM_THREADS="1",  # Its idle threads spin, on cores that other tests need.
)
programs.use_installed()

# A shell starts a background job with SIGINT ignored, and every program that a test starts would
# inherit that. A handler is not inherited, so they can be interrupted as from a terminal.
if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
    signal.signal(signal.SIGINT, lambda *_: None)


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
def open_store(tmp_path, monkeypatch):
    """Takes settings, as variables."""
    with contextlib.ExitStack() as stack:

        def open_store(**variables):
            for name, value in {"TUNERY_HOME": str(tmp_path / "home"), **variables}.items():
                monkeypatch.setenv(name, value)
            store = Store(Settings.from_environment())
            stack.callback(store.database.close)
            return store

        yield open_store


@pytest.fixture
def store(open_store):
    return open_store()


@pytest.fixture
def closed_port():
    """A loopback port that is ours, and on which nothing listens."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]


@pytest.fixture(scope="session")
def certificate(tmp_path_factory):
    """For localhost, and its own authority. Its key lies beside it."""
    folder = tmp_path_factory.mktemp("tls")
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
    command += " -subj /CN=test -addext subjectAltName=DNS:localhost -keyout tls.key -out tls.crt"
    subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    return folder / "tls.crt"


@pytest.fixture(scope="session")
def minio():
    with Minio() as server:
        yield server


@pytest.fixture(scope="session")
def postgres():
    with Postgres(is_durable=False) as server:
        yield server


@pytest.fixture(scope="session")
def redis():
    with Redis() as server:
        yield server


@pytest.fixture(params=["sqlite", "postgresql"])
def database_settings(request):
    is_embedded = request.param == "sqlite"
    return {} if is_embedded else request.getfixturevalue("postgres").new_settings()


@pytest.fixture
def s3_settings(minio):
    return minio.new_settings()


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
