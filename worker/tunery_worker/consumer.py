"""The Celery worker. It runs one job at a time, because timing needs the machine to itself."""

import logging
import socket
import threading
import uuid

from celery import signals

from tunery.errors import UnavailableError
from tunery_storage.store import Store
from tunery_worker.attempt import run_job, this_host
from tunery_worker.queue import RUN_JOB, JobQueue, queue_name

logger = logging.getLogger(__name__)

_HEARTBEAT_S = 3.0


class Consumer:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._queue = JobQueue(store.settings)
        self._host = this_host(store.settings)
        self._id = f"{socket.gethostname()}-{uuid.uuid4().hex[:8]}"
        self._queue_names = [*map(queue_name, self._host.offers), queue_name(None)]
        self._stop = threading.Event()
        self._busy = threading.Lock()

    def run(self) -> None:
        """Take jobs until SIGTERM or SIGINT, which hand the running one back."""

        @self._queue.celery.task(name=RUN_JOB, shared=False)
        def look_at(job_id: str) -> None:
            with self._busy:
                run_job(self._store, self._host, job_id, self._stop)

        signals.worker_shutting_down.connect(lambda **_: self._stop.set(), weak=False)
        self._queue.declare(*self._queue_names)
        worker = self._queue.celery.Worker(
            hostname=self._id,
            queues=self._queue_names,
            pool="solo",
            quiet=True,
            redirect_stdouts=False,
            without_gossip=True,
            without_mingle=True,
            without_heartbeat=True,
        )
        housekeeper = threading.Thread(target=self._keep_house, daemon=True)
        housekeeper.start()
        names = " and ".join(hardware.name for hardware in self._host.offers)
        logger.info("worker %s takes jobs for %s", self._id, names)
        try:
            worker.start()
        finally:
            self._stop.set()
            housekeeper.join()
            self._store.workers.register(self._id, self._host, alive_for_s=0)

    def _keep_house(self) -> None:
        """Stay registered, and recover the jobs whose worker or message was lost."""
        lease_s = self._store.settings.lease_s
        while not self._stop.is_set():
            try:
                self._store.workers.register(self._id, self._host, alive_for_s=lease_s)
                self._store.leases.reclaim_expired()
                if not self._busy.locked() and (
                    job := self._store.leases.oldest_waiting(self._queue_names)
                ):
                    self._queue.announce(job.id, job.queue)
            except UnavailableError as error:
                logger.warning("%s", error)
            self._stop.wait(min(_HEARTBEAT_S, lease_s / 3))
