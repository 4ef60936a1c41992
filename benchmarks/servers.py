"""Runs real PostgreSQL, Redis and MinIO on loopback, for the load benchmark and the tests."""

import itertools
import os
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
import time
import uuid
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, Self

import boto3
import httpx
import psycopg

PROGRAMS = Path(__file__).parents[1] / ".tools/servers/bin"

_START_S = 60
_NOBODY = 65534


class Server(ABC):
    """It keeps its port and its folder through a `kill` and a `start`."""

    _ending = signal.SIGKILL

    def __init__(self) -> None:
        if not PROGRAMS.exists():
            raise RuntimeError("The servers are missing: `make servers` installs them.")
        self.password = secrets.token_hex(12)
        self.folder = Path(tempfile.mkdtemp(prefix="tunery-server-"))
        self._options: dict[str, Any] = {}
        # Bound and never listening, so that nothing else gets the port while the server is away.
        self._reserved = socket.socket()
        self._reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._reserved.bind(("127.0.0.1", 0))
        self.port = self._reserved.getsockname()[1]

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
        self._reserved.close()
        shutil.rmtree(self.folder)

    def start(self) -> None:
        with (log := self.folder / "log").open("ab") as file:
            self.process = subprocess.Popen(
                self._command(), stdout=file, stderr=file, cwd=self.folder, **self._options
            )
        deadline = time.monotonic() + _START_S
        while not self._answers():
            if self.process.poll() is not None or time.monotonic() > deadline:
                self.kill()
                raise RuntimeError(f"{type(self).__name__} did not start:\n{log.read_text()}")
            time.sleep(0.05)

    def kill(self) -> None:
        self.process.send_signal(self._ending)
        self.process.wait()

    def _not_as_root(self) -> list[str]:
        """For one that refuses root. In a namespace it has another name, and reads as root."""
        if os.geteuid() != 0:
            return []
        wrapper = ["unshare", "--user", f"--map-user={_NOBODY}", f"--map-group={_NOBODY}"]
        if subprocess.run([*wrapper, "true"], capture_output=True).returncode == 0:
            return wrapper
        os.chown(self.folder, _NOBODY, _NOBODY)
        self._options = {"user": _NOBODY, "group": _NOBODY}
        return []

    @abstractmethod
    def new_settings(self) -> dict[str, str]:
        """Those of an empty database or bucket."""

    @abstractmethod
    def _command(self) -> list[Any]: ...

    def _answers(self) -> bool:
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0


class Postgres(Server):
    _ending = signal.SIGQUIT  # A crash that takes its backends along.

    def __init__(self, is_durable: bool = True) -> None:
        super().__init__()
        self._fsync = "on" if is_durable else "off"
        self._wrapper = self._not_as_root()
        (self.folder / "password").write_text(self.password)
        command = [str(PROGRAMS / "initdb"), "--no-sync", "--username=tunery", "--encoding=UTF8"]
        command += ["--no-locale", "--auth=scram-sha-256", "--pwfile=password", "data"]
        subprocess.run(
            [*self._wrapper, *command],
            cwd=self.folder,
            check=True,
            stdout=subprocess.DEVNULL,
            **self._options,
        )

    def new_settings(self) -> dict[str, str]:
        name = f"d{uuid.uuid4().hex}"
        with psycopg.connect(self._url("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return {"TUNERY_DATABASE_URL": self._url(name)}

    def _url(self, name: str) -> str:
        return f"postgresql://tunery:{self.password}@127.0.0.1:{self.port}/{name}"

    def _command(self) -> list[Any]:
        place = ["-D", "data", "-h", "127.0.0.1", "-p", str(self.port), "-k", ""]
        return [*self._wrapper, PROGRAMS / "postgres", *place, f"--fsync={self._fsync}"]

    def _answers(self) -> bool:
        try:
            psycopg.connect(self._url("postgres")).close()
        except psycopg.OperationalError:
            return False
        return True


class Redis(Server):
    """It saves nothing, so it comes back empty."""

    _numbers = itertools.count()

    def new_settings(self) -> dict[str, str]:
        place = f"127.0.0.1:{self.port}/{next(self._numbers) % 16}"
        return {"TUNERY_BROKER_URL": f"redis://:{self.password}@{place}"}

    def _command(self) -> list[Any]:
        place = ["--bind", "127.0.0.1", "--port", str(self.port)]
        return [PROGRAMS / "redis-server", *place, "--save", "", "--requirepass", self.password]


class Minio(Server):
    """Its account is that of this process's AWS_ variables."""

    def __init__(self) -> None:
        super().__init__()
        self.endpoint = f"http://127.0.0.1:{self.port}"
        self.password = os.environ["AWS_SECRET_ACCESS_KEY"]
        self._options["env"] = {
            "HOME": str(self.folder),
            "PATH": os.environ["PATH"],
            "MINIO_UPDATE": "off",
            "MINIO_BROWSER": "off",
            "MINIO_ROOT_USER": os.environ["AWS_ACCESS_KEY_ID"],
            "MINIO_ROOT_PASSWORD": self.password,
        }

    def new_settings(self) -> dict[str, str]:
        bucket = uuid.uuid4().hex
        boto3.client("s3", endpoint_url=self.endpoint).create_bucket(Bucket=bucket)
        return {
            "TUNERY_STORAGE_URL": f"s3://{bucket}/some/prefix",
            "TUNERY_S3_ENDPOINT": self.endpoint,
        }

    def _command(self) -> list[Any]:
        return [PROGRAMS / "minio", "server", "--quiet", f"--address=127.0.0.1:{self.port}", "data"]

    def _answers(self) -> bool:
        try:
            return httpx.get(f"{self.endpoint}/minio/health/cluster", trust_env=False).is_success
        except httpx.TransportError:
            return False


def isolate_aws() -> None:
    """Give this process an account for MinIO, and no way to its user's real one."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ.update(
        AWS_EC2_METADATA_DISABLED="true",
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
        AWS_ACCESS_KEY_ID="tunery-tests",
        AWS_SECRET_ACCESS_KEY=secrets.token_hex(16),
        AWS_DEFAULT_REGION="us-east-1",
    )
