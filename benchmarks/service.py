"""Runs a real `tunery serve` on a free loopback port, for the benchmark and the tests."""

import contextlib
import os
import re
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import httpx

from tunery_common.processes import module_command

_START_S = 60


@dataclass(frozen=True)
class Service:
    url: str
    process: subprocess.Popen[bytes]
    log: Path


def environment_for(home: Path) -> dict[str, str]:
    """The caller's own Tunery settings are left out, so that no real store is touched."""
    kept = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("TUNERY_") or name == "TUNERY_LOCK_DIR"
    }
    return kept | {"TUNERY_HOME": str(home)}


@contextlib.contextmanager
def running_service(
    home: Path,
    settings: Mapping[str, str] | None = None,
    workers: int = 1,
    wrapper: Sequence[str] = (),
    host: str = "127.0.0.1",
    options: Sequence[str] = (),
) -> Iterator[Service]:
    home.mkdir(parents=True, exist_ok=True)
    log = home / "serve.log"
    command = module_command("tunery_cli", "serve", f"--host={host}", "--port=0")
    command += [f"--workers={workers}", *options]
    environment = environment_for(home) | dict(settings or {})
    with log.open("wb") as file:
        process = subprocess.Popen([*wrapper, *command], env=environment, stdout=file, stderr=file)
    try:
        deadline = time.monotonic() + _START_S
        while not (listening := re.search(r'listening on (http://[^\s"]+)[\s"]', log.read_text())):
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"The service did not start:\n{log.read_text()}")
            time.sleep(0.05)
        # The port is open before the API has started, so the first request waits for it.
        httpx.get(f"{listening[1]}/healthz", timeout=_START_S, trust_env=False).raise_for_status()
        yield Service(listening[1], process, log)
    finally:
        process.terminate()
        process.wait()
