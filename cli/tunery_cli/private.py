"""The service inside one command: the same API and job code, with no port or broker."""

import contextlib
import logging
import tempfile
import threading
from collections.abc import Iterator

import httpx
from werkzeug.serving import make_server

from tunery.client import Client
from tunery.hardware import Hardware
from tunery.settings import Settings
from tunery_api.app import create_app
from tunery_storage.leases import PRIVATE_QUEUE
from tunery_storage.store import Store
from tunery_storage.workers import Sighting
from tunery_worker.attempt import run_job, this_host

_URL = "http://tunery.invalid"  # Only ever reached through the socket.


class _OwnJobs:
    """A dispatcher that runs this process's jobs here, and knows of no other job or worker."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._host = this_host(store.settings)
        self._stop = threading.Event()
        self._threads: list[threading.Thread] = []

    def sightings(self) -> list[Sighting]:
        return [Sighting(self._host, is_live=True)]

    def queue_for(self, hardware: Hardware | None) -> str:
        return PRIVATE_QUEUE

    def announce(self, job_id: str, queue: str) -> None:
        arguments = (self._store, self._host, job_id, self._stop)
        self._threads.append(threading.Thread(target=run_job, args=arguments))
        self._threads[-1].start()

    def check(self) -> None:
        """There is no broker to fail."""

    def close(self) -> None:
        self._stop.set()
        for thread in self._threads:
            thread.join()


@contextlib.contextmanager
def private_service(settings: Settings) -> Iterator[Client]:
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    store = Store(settings)
    with contextlib.ExitStack() as stack:
        stack.callback(store.database.close)
        jobs = stack.enter_context(contextlib.closing(_OwnJobs(store)))
        # A socket in a folder of our own: unlike a port, no other user can reach it.
        socket = f"{stack.enter_context(tempfile.TemporaryDirectory(prefix='tunery-'))}/api"
        server = make_server(f"unix://{socket}", 0, create_app(store, jobs), threaded=True)
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        stack.callback(server.shutdown)
        yield stack.enter_context(Client(_URL, transport=httpx.HTTPTransport(uds=socket)))
