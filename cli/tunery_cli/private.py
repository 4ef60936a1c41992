"""The service inside one command: the same API and job code, with no port or broker."""

import contextlib
import logging
import tempfile
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
from werkzeug.serving import make_server

from tunery.client.client import Client
from tunery.errors import UnavailableError
from tunery.scratch import scratch_folder, sweep
from tunery_api.app import create_app
from tunery_common.hardware import Hardware
from tunery_common.settings import Settings
from tunery_storage.leases import PRIVATE_QUEUE
from tunery_storage.store import Store
from tunery_storage.workers import WorkerStatus
from tunery_worker.running import run_job, this_host

_URL = "http://tunery.invalid"  # Only ever reached through the socket.
_SOCKET_FOLDER = "tunery-socket-"
_LONGEST_OUTAGE_S = 30  # Somebody is waiting for the command.


class _LocalDispatcher:
    """A dispatcher that runs this process's jobs here, in turn, and knows of no other worker."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._host = this_host(store.settings)
        self._stop = threading.Event()
        self._job_ids: list[str] = []
        self._runner = ThreadPoolExecutor(1)
        self._keeper = threading.Thread(target=self._keep_waiting)
        self._keeper.start()

    def worker_statuses(self) -> list[WorkerStatus]:
        return [WorkerStatus(self._host, is_live=True)]

    def queue_for(self, hardware: Hardware | None) -> str:
        return PRIVATE_QUEUE

    def announce(self, job_id: str, queue: str) -> None:
        self._job_ids.append(job_id)
        self._runner.submit(self._run, job_id)

    def check(self) -> None:
        """There is no broker to fail."""

    def close(self) -> None:
        self._stop.set()
        self._runner.shutdown()
        self._keeper.join()

    def _run(self, job_id: str) -> None:
        try:
            run_job(self._store, self._host, job_id, self._stop)
        except Exception:
            logging.getLogger(__name__).exception("The job's result could not be stored.")

    def _keep_waiting(self) -> None:
        """Or a job that waits for its turn would be taken for that of a killed command."""
        while not self._stop.wait(self._store.settings.lease_s / 3):
            with contextlib.suppress(UnavailableError):
                if later := self._job_ids[1:]:
                    self._store.leases.keep_waiting(later)


@contextlib.contextmanager
def private_service(settings: Settings) -> Iterator[Client]:
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    outage_s = min(settings.outage_s, _LONGEST_OUTAGE_S)
    store = Store(settings.model_copy(update={"outage_s": outage_s}))
    store.leases.reclaim_expired()  # There may be no worker to end a killed command's job.
    with contextlib.ExitStack() as stack:
        stack.callback(store.database.close)
        jobs = stack.enter_context(contextlib.closing(_LocalDispatcher(store)))
        # A socket in a folder of our own: unlike a port, no other user can reach it.
        sweep(temporary := Path(tempfile.gettempdir()), _SOCKET_FOLDER)
        socket = f"{stack.enter_context(scratch_folder(temporary, _SOCKET_FOLDER))}/api"
        app = create_app(store, jobs, is_private=True)
        server = make_server(f"unix://{socket}", 0, app, threaded=True)
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        stack.callback(server.shutdown)
        transport, patience_s = httpx.HTTPTransport(uds=socket), store.settings.outage_s
        yield stack.enter_context(Client(_URL, token="", transport=transport, retry_s=patience_s))
