"""`tunery serve`: keeps gunicorn and the workers running, and stops them together."""

import ipaddress
import logging
import signal
import socket
import subprocess

from tunery.processes import describe_exit, end_with_parent, module_command
from tunery.rpc.wire import Address, listen
from tunery.settings import Settings
from tunery.targets import check_tools
from tunery_api.dispatch import CeleryDispatcher
from tunery_cli.options import stop_signals
from tunery_storage.store import Store

logger = logging.getLogger(__name__)

_GRACE_S = 10
_WATCH_S = 1.0


class _Part:
    def __init__(self, name: str, command: list[str], descriptors: tuple[int, ...] = ()) -> None:
        self._name = name
        self._command = command
        self._descriptors = descriptors
        self.process = self._start()

    def revive(self) -> None:
        if (status := self.process.poll()) is not None:
            logger.warning("%s ended (%s); starting it again", self._name, describe_exit(status))
            self.process = self._start()

    def _start(self) -> subprocess.Popen[bytes]:
        # Its own session: Ctrl-C reaches only this process, which then stops each part once.
        return subprocess.Popen(
            self._command,
            pass_fds=self._descriptors,
            stdin=subprocess.DEVNULL,
            start_new_session=True,
            preexec_fn=lambda: end_with_parent(signal.SIGTERM),
        )


def run_service(settings: Settings, host: str, port: int, workers: int) -> None:
    if workers:
        check_tools(settings.targets, settings.targets_file)
    _check_dependencies(settings)
    stop = stop_signals()

    with listen(host, port) as listener:
        parts = [_Part("the API", _api_command(listener), (listener.fileno(),))]
        parts += [_Part("a worker", module_command("tunery_cli", "worker")) for _ in range(workers)]
        address = Address(*listener.getsockname()[:2])
        logger.info("listening on http://%s", address)
        if not ipaddress.ip_address(address.host).is_loopback:
            logger.warning("the API has no authentication: whoever reaches it can use it")
        while not stop.wait(_WATCH_S):
            for part in parts:
                part.revive()

    for part in parts:
        part.process.terminate()
    for part in parts:
        try:
            part.process.wait(_GRACE_S)
        except subprocess.TimeoutExpired:
            part.process.kill()


def _check_dependencies(settings: Settings) -> None:
    """Migrate once, and fail with one clear message, not with every part restarting."""
    store = Store(settings)
    store.blobs.check()
    CeleryDispatcher(store).check()
    store.database.close()


def _api_command(listener: socket.socket) -> list[str]:
    return module_command(
        "gunicorn",
        f"--bind=fd://{listener.fileno()}",
        "--config=python:tunery_cli.gunicorn_config",
        "tunery_api.wsgi:application()",
    )
