"""What a route works with."""

from typing import Protocol

from flask import current_app, g

from tunery_api.threads import Threads
from tunery_api.webhooks.sender import WebhookSender
from tunery_common.hardware import Hardware
from tunery_storage.store import Store
from tunery_storage.workers import WorkerStatus


class Dispatcher(Protocol):
    """Who runs the jobs: the Celery workers, or the process of a `tunery compile`."""

    def worker_statuses(self) -> list[WorkerStatus]:
        """The hosts that run jobs, in the order of `Workers.statuses`."""

    def queue_for(self, hardware: Hardware | None) -> str: ...

    def announce(self, job_id: str, queue: str) -> None:
        """Called once the job is stored."""

    def check(self) -> None:
        """Raise `UnavailableError` unless jobs can be announced."""


def store() -> Store:
    return current_app.extensions["tunery.store"]


def dispatcher() -> Dispatcher:
    return current_app.extensions["tunery.dispatcher"]


def threads() -> Threads:
    return current_app.extensions["tunery.threads"]


def webhook_sender() -> WebhookSender | None:
    """None where the process sends no webhooks."""
    return current_app.extensions["tunery.webhook_sender"]


def is_private() -> bool:
    """Whether it runs inside one command, and so has no address."""
    return current_app.extensions["tunery.is_private"]


def project() -> str:
    return g.caller.project
