"""`tunery serve`: keeps gunicorn and the workers running, and stops them together."""

import contextlib
import logging
import signal
import subprocess
import threading
import time

from tunery.errors import InputError, UnavailableError
from tunery_api.access import is_loopback
from tunery_api.dispatch import CeleryDispatcher
from tunery_api.webhooks.endpoints import read_endpoints
from tunery_common.host_cpu import allowed_cores
from tunery_common.processes import describe_exit, end_with_parent, module_command
from tunery_common.rpc.wire import Address, listen
from tunery_common.settings import Settings
from tunery_common.stopping import on_stop_signal
from tunery_storage.store import Store
from tunery_worker.running import this_host

logger = logging.getLogger(__name__)

_GRACE_S = 25
_WATCH_S = 1.0
_MOST_DEFAULT_PROCESSES = 4


class _Subprocess:
    def __init__(self, name: str, command: list[str], descriptors: tuple[int, ...] = ()) -> None:
        self._name = name
        self._command = command
        self._descriptors = descriptors
        self.process = self._start()

    def restart_if_ended(self) -> None:
        if (status := self.process.poll()) is not None:
            logger.warning("%s ended (%s); starting it again", self._name, describe_exit(status))
            self.process = self._start()

    def _start(self) -> subprocess.Popen[bytes]:
        # Its own session: Ctrl-C reaches only this process, which then stops each child once.
        return subprocess.Popen(
            self._command,
            pass_fds=self._descriptors,
            stdin=subprocess.DEVNULL,
            start_new_session=True,
            preexec_fn=lambda: end_with_parent(signal.SIGTERM),
        )


def run_service(
    settings: Settings, host: str, port: int, workers: int, api_processes: int | None
) -> None:
    if workers:
        this_host(settings)  # It checks the targets' tools.
    read_endpoints(settings.webhooks)
    has_tokens = _check_dependencies(settings)
    stop = threading.Event()
    on_stop_signal(stop.set)

    with listen(host, port) as listener:
        address = Address(*listener.getsockname()[:2])
        if not (has_tokens or is_loopback(address.host)):
            raise InputError(
                "token_required",
                f"With no tokens, the service listens on loopback only, not on {host}. "
                "Make the first with `tunery tokens create`.",
            )
        processes = api_processes or min(allowed_cores(), _MOST_DEFAULT_PROCESSES)
        api = module_command("tunery_cli.gunicorn_server", str(listener.fileno()), str(processes))
        children = [_Subprocess("the API", api, (listener.fileno(),))]
        children += [
            _Subprocess("a worker", module_command("tunery_cli", "worker")) for _ in range(workers)
        ]
        logger.info("listening on http://%s", address)
        while not stop.wait(_WATCH_S):
            for child in children:
                child.restart_if_ended()

    for child in children:
        child.process.terminate()
    deadline = time.monotonic() + _GRACE_S
    for child in children:
        try:
            child.process.wait(deadline - time.monotonic())
        except subprocess.TimeoutExpired:
            child.process.kill()


def _check_dependencies(settings: Settings) -> bool:
    """Migrate once, and fail with one message, not with every part. Says if there are tokens."""
    store = Store(settings)
    store.blobs.check()
    try:
        CeleryDispatcher(store).check()
    except UnavailableError as error:
        logger.warning("%s Until it can, workers find their jobs in the database.", error)
    with contextlib.closing(store.database):
        return store.tokens.were_ever_made()
