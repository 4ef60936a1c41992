"""`tunery doctor`: tries each part that a job needs. It migrates nothing, and keeps nothing."""

import contextlib
import json
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

import click

from tunery.client.client import Client
from tunery.constants import VERSION
from tunery.documents import TargetInfo
from tunery.errors import TuneryError, last_line
from tunery_cli import statuses
from tunery_cli.link_checks import check_own_link, check_served_link
from tunery_cli.tables import table
from tunery_common.gpus import detect_gpu
from tunery_common.hardware import detect_hardware
from tunery_common.processes import describe_exit, helper_environment, module_command
from tunery_common.quantities import in_bytes
from tunery_common.redaction import redacted
from tunery_common.runtimes import is_published, runtime_for
from tunery_common.settings import Settings, misspelt_settings
from tunery_common.versions import ffi_version, tvm_version
from tunery_formats.confinement import landlock_version

_TRIAL_S = 300


class Finding(NamedTuple):
    check: str
    status: Literal["ok", "warning", "failed"]
    detail: str


def run_doctor(server: str | None, as_json: bool) -> None:
    findings = list(_of_server(server) if server else _of_this_machine())
    if as_json:
        click.echo(json.dumps([finding._asdict() for finding in findings], indent=2))
    else:
        click.echo(table(("CHECK", "STATUS", "DETAIL"), findings))
    if any(finding.status == "failed" for finding in findings):
        raise SystemExit(statuses.FAILED)


def _tried(check: str, action: Callable[[], str | None]) -> Finding:
    try:
        return Finding(check, "ok", action() or "")
    except (TuneryError, OSError) as error:
        return Finding(check, "failed", redacted(str(error)))


def _of_server(server: str) -> Iterator[Finding]:
    with Client(server, retry_s=0) as client:
        brokers: list[str] = []
        yield _tried("server", lambda: brokers.append(client.check_ready().broker))
        if "unavailable" in brokers:
            detail = "The server cannot reach it, so jobs start a few seconds late. See its log."
            yield Finding("broker", "warning", detail)
        targets: list[TargetInfo] = []
        yield _tried("access", lambda: targets.extend(client.targets()))
        if targets:
            yield Finding("links", *check_served_link(client))
    if targets:
        live = max(target.workers for target in targets)
        detail = f"{live} live" if live else "None is live, so jobs will wait. See `tunery worker`."
        yield Finding("workers", "ok" if live else "failed", detail)
    yield from _of_devices(targets)


def _of_this_machine() -> Iterator[Finding]:
    from tunery_api.targets import list_targets
    from tunery_api.webhooks.endpoints import read_endpoints
    from tunery_storage.blobs import open_blobs
    from tunery_storage.database import Database
    from tunery_worker.queue import JobQueue
    from tunery_worker.running import this_host

    yield Finding("versions", "ok", f"Tunery {VERSION}, TVM {tvm_version()}, FFI {ffi_version()}")
    yield _tried("hardware", _hardware)
    yield _confinement()
    yield _tried("compiler", _trial_build)
    for name, meant in misspelt_settings().items():
        yield Finding(
            "settings", "warning", f"{name} is no setting, and is ignored. {meant} is one."
        )
    try:
        settings = Settings.from_environment()
    except TuneryError as error:
        yield Finding("settings", "failed", error.message)
        return

    def database() -> None:
        with contextlib.closing(Database(settings.database_url)) as opened:
            opened.check()

    yield _tried("home", lambda: _home(settings))
    yield _tried("database", database)
    yield (storage := _tried("storage", lambda: open_blobs(settings).check()))
    if storage.status == "ok":
        yield Finding("links", *check_own_link(settings))
    yield _tried("broker", lambda: JobQueue(settings).check())
    yield _tried("webhooks", lambda: ", ".join(read_endpoints(settings.webhooks)) or "none")
    yield (tools := _tried("targets", lambda: f"tuners: {', '.join(this_host(settings).tuners)}"))
    if tools.status == "ok":
        yield from _of_runtimes(settings)
    yield from _of_devices(list_targets([], settings.targets))


def _hardware() -> str:
    cpu, gpu = detect_hardware(), detect_gpu()
    found = f"{gpu.model} ({gpu.arch})" if gpu else "no NVIDIA GPU"
    return f"{cpu.cpu}, {cpu.level}, {cpu.cores} cores, {found}"


def _confinement() -> Finding:
    if version := landlock_version():
        detail = f"Landlock {version} keeps the compiler to its job's files"
        return Finding("confinement", "ok", detail)
    detail = (
        "This kernel has no Landlock, or a container forbids it, so the compiler can read all that "
        "its account can. It needs Linux 5.13, with landlock among the security modules (lsm=)."
    )
    return Finding("confinement", "warning", detail)


def _trial_build() -> str:
    """In a child, since a broken TVM can segfault."""
    try:
        with tempfile.TemporaryDirectory(prefix="tunery-") as folder:
            command = module_command("tunery_cli.trial_build", folder)
            done = subprocess.run(
                command, capture_output=True, text=True, env=helper_environment(), timeout=_TRIAL_S
            )
    except subprocess.TimeoutExpired as error:
        raise TuneryError("compiler_timeout", f"A tiny model took over {_TRIAL_S} s.") from error
    if done.returncode:
        cause = last_line(done.stderr) if done.stderr.strip() else describe_exit(done.returncode)
        raise TuneryError("compiler_error", f"A tiny model does not compile: {cause}")
    return "it builds, links and verifies a tiny model"


def _home(settings: Settings) -> str:
    from tunery_storage.privacy import prepare_home

    prepare_home(settings)
    with tempfile.TemporaryFile(dir=settings.scratch, buffering=0) as file:
        file.write(b"room")
    return f"{settings.home}, with {in_bytes(shutil.disk_usage(settings.scratch).free)} free"


def _of_runtimes(settings: Settings) -> Iterator[Finding]:
    lacking = [
        name
        for name, target in settings.targets.items()
        if is_published(target.hardware) and not runtime_for(target, settings.home)
    ]
    if lacking:
        detail = f"No bundles for {', '.join(lacking)} until `tunery runtime {lacking[0]}` has run."
        yield Finding("runtimes", "warning", detail)


def _of_devices(targets: list[TargetInfo]) -> Iterator[Finding]:
    for target in targets:
        if target.runs_on == "devices":
            there = sum(device.state != "gone" for device in target.devices)
            detail = target.tracker_error or f"{there} registered"
            yield Finding(f"devices of {target.name}", "ok" if there else "failed", detail)
