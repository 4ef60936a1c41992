"""The Celery worker. It runs one job at a time, because timing needs the machine to itself."""

import contextlib
import logging
import socket
import threading
import time
import uuid
import warnings
from collections import deque
from collections.abc import Callable

from celery import signals
from celery.apps.worker import Worker
from celery.exceptions import SecurityWarning
from celery.worker import state

from tunery.errors import UnavailableError
from tunery_common.cores import own_cores
from tunery_common.stopping import on_stop_signal
from tunery_formats.confinement import landlock_version
from tunery_storage.job_rows import JobRow
from tunery_storage.leases import Lease
from tunery_storage.offers import HelperLease
from tunery_storage.store import Store
from tunery_worker.helping import Helper
from tunery_worker.queue import RUN_JOB, JobQueue, queue_name, queues_served
from tunery_worker.running import run_attempt, run_job, take_next_job, this_host

logger = logging.getLogger(__name__)

_HEARTBEAT_S = 3.0
_TIDYING_S = 3600
_REMEMBERED = 100


class _QuietWorker(Worker):
    def install_platform_tweaks(self, worker: Worker) -> None:
        """Celery's handlers print past the log, can hang on a second signal, and act on SIGHUP."""


class Consumer:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._queue = JobQueue(store.settings)
        self._host = this_host(store.settings)
        self._id = f"{socket.gethostname()}-{uuid.uuid4().hex[:8]}"
        self._queue_names = queues_served(self._host.offers)
        self._stop = threading.Event()
        self._busy = threading.Lock()
        self._helped = deque[tuple[str, int]](maxlen=_REMEMBERED)  # It can do no more for them.
        self._is_in_touch = False
        self._next_tidying = 0.0

    def run(self) -> None:
        """Take jobs until SIGTERM or SIGINT, which hand the running one back."""

        @self._queue.celery.task(name=RUN_JOB, shared=False)
        def look_at(job_id: str) -> None:
            _guarded(self._work)  # The database says which job is next, whichever was announced.

        signals.setup_logging.connect(lambda **_: None, weak=False)  # Or Celery sets up its own.
        _guarded(lambda: self._queue.declare(*self._queue_names))  # Celery keeps trying.
        # It is about running as root with pickled messages, and ours are JSON.
        warnings.simplefilter("ignore", SecurityWarning)
        worker = _QuietWorker(
            app=self._queue.celery,
            hostname=self._id,
            queues=self._queue_names,
            pool="solo",
            quiet=True,
            redirect_stdouts=False,
            without_gossip=True,
            without_mingle=True,
            without_heartbeat=True,
        )
        chores = [
            threading.Thread(target=self._repeat, args=[chore], daemon=True)
            for chore in (self._heartbeat, self._poll_for_jobs)
        ]
        on_stop_signal(self._shut_down)
        names = " and ".join(hardware.name for hardware in self._host.offers)
        logger.info("worker %s takes jobs for %s", self._id, names)
        if not landlock_version():
            logger.warning("the compiler is not confined: this kernel offers no Landlock")
        for chore in chores:
            chore.start()
        try:
            worker.start()
        finally:
            self._stop.set()
            for chore in chores:
                chore.join()
            with contextlib.suppress(UnavailableError):
                self._store.workers.register(self._id, self._host, alive_for_s=0)

    def _shut_down(self) -> None:
        self._stop.set()
        state.should_stop = 0  # Celery's loop ends when it sees an exit status here.

    def _repeat(self, chore: Callable[[], None]) -> None:
        while not self._stop.is_set():
            _guarded(chore)
            self._stop.wait(min(_HEARTBEAT_S, self._store.settings.lease_s / 3))

    def _work(self) -> None:
        """All jobs that wait, in turn. So none depends on its message, or on the broker.

        While none waits, it helps those that are running.
        """
        with self._busy:
            while not self._stop.is_set():
                if own := take_next_job(self._store, self._host):
                    self._run(own)
                elif lease := self._store.offers.join(self._host, own_cores(), self._helped):
                    self._help(lease)
                else:
                    return

    def _run(self, lease: Lease) -> None:
        """An attempt that breaks off is repeated within the same turn."""
        run_attempt(self._store, self._host, lease, self._stop, self._announce)
        run_job(self._store, self._host, lease.job.id, self._stop, self._announce)

    def _help(self, lease: HelperLease) -> None:
        taken: list[Lease] = []

        def has_job() -> bool:
            """It takes the job first, so that only one helper leaves for it."""
            if own := take_next_job(self._store, self._host):
                taken.append(own)
            return bool(taken)

        self._announce(lease.job)  # A message reaches one worker, and there may be more.
        if not Helper(self._store, lease, self._stop, has_job).run():
            self._helped.append((lease.job.id, lease.job.attempts))
        for own in taken:
            self._run(own)

    def _announce(self, job: JobRow) -> None:
        with contextlib.suppress(UnavailableError):  # Idle workers also look for themselves.
            if sum(status.is_live for status in self._store.workers.statuses()) > 1:
                self._queue.announce(job.id, queue_name(job.hardware))

    def _heartbeat(self) -> None:
        """Stay registered, and clear up after the workers that were lost."""
        self._store.sweep()
        was_in_touch, self._is_in_touch = self._is_in_touch, False
        self._store.workers.register(self._id, self._host, self._store.settings.lease_s)
        if was_in_touch:  # After an outage, live workers get a moment to renew their leases.
            self._store.leases.reclaim_expired()
            self._store.offers.remove_ended()
        self._is_in_touch = True

    def _poll_for_jobs(self) -> None:
        self._work()
        if time.monotonic() > self._next_tidying:
            self._next_tidying = time.monotonic() + _TIDYING_S
            self._queue.forget_delivered()


def _guarded(action: Callable[[], None]) -> None:
    try:
        action()
    except UnavailableError as error:
        logger.warning("%s", error)
    except Exception:
        logger.exception("the worker goes on after an error")
