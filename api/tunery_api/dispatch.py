"""Hands jobs to the Celery workers."""

from tunery_common.hardware import Hardware
from tunery_storage.store import Store
from tunery_storage.workers import WorkerStatus
from tunery_worker.queue import JobQueue, queue_name


class CeleryDispatcher:
    def __init__(self, store: Store) -> None:
        self._workers = store.workers
        self._queue = JobQueue(store.settings)

    def worker_statuses(self) -> list[WorkerStatus]:
        return self._workers.statuses()

    def queue_for(self, hardware: Hardware | None) -> str:
        return queue_name(hardware)

    def announce(self, job_id: str, queue: str) -> None:
        self._queue.announce(job_id, queue)

    def check(self) -> None:
        self._queue.check()
