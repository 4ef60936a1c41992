"""The Celery queue. A message only says "look": the database is the truth."""

import contextlib
import logging
import time
from collections.abc import Iterable, Iterator
from typing import Any

from tunery.errors import UnavailableError, last_line
from tunery_common.file_locks import lock_within
from tunery_common.hardware import Hardware
from tunery_common.redaction import redacted
from tunery_common.settings import Settings

RUN_JOB = "tunery.run_job"
_LOCK_WAIT_S = 3
_SILENCE_S = 10  # After a failure, so that a broker that hangs delays one request and not each.

logger = logging.getLogger(__name__)


def queue_name(hardware: Hardware | None) -> str:
    """Each kind of worker has a queue. The jobs that any worker can take share another."""
    return f"tunery.{hardware.name if hardware and hardware.is_local else 'any'}"


def queues_served(offers: Iterable[Hardware]) -> list[str]:
    return [*map(queue_name, offers), queue_name(None)]


class JobQueue:
    def __init__(self, settings: Settings) -> None:
        # They take a third of a second, and a command with no server needs only `queue_name`.
        from kombu.transport import sqlalchemy as sql_transport

        from tunery_worker.celery_app import celery_app

        # Given as a transport option, this would be passed on to SQLAlchemy, which refuses it.
        sql_transport.Transport.polling_interval = 0.1
        self._is_sql = settings.broker_url.startswith("sqla+")
        self._silent_until = 0.0
        self._lock_file = settings.home / "broker.lock"
        self.celery = celery_app(settings.broker_url)
        self.celery.conf.update(
            task_ignore_result=True,
            task_publish_retry=False,
            task_default_queue=queue_name(None),
            worker_prefetch_multiplier=1,
            worker_enable_remote_control=False,
            worker_hijack_root_logger=False,
            worker_cancel_long_running_tasks_on_connection_loss=False,
            broker_connection_retry_on_startup=True,
            broker_connection_max_retries=None,
        )

    def declare(self, *names: str) -> None:
        with self._channel() as channel:
            for name in names:
                self.celery.amqp.queues[name](channel).declare()

    def check(self) -> None:
        self.declare(queue_name(None))

    def announce(self, job_id: str, queue: str) -> None:
        if time.monotonic() < self._silent_until:
            return
        try:
            with self._channel() as channel:
                producer = self.celery.amqp.Producer(channel, auto_declare=False)
                self.celery.send_task(RUN_JOB, args=[job_id], queue=queue, producer=producer)
        except UnavailableError as error:
            # The job is stored, and an idle worker looks for jobs that no message announced.
            logger.warning("job not announced: %s", error, extra={"job_id": job_id})
            self._silent_until = time.monotonic() + _SILENCE_S

    def forget_delivered(self) -> None:
        """The SQL broker keeps every message, and reads past them all at each poll."""
        if self._is_sql:
            with self._channel() as channel:
                channel.session.query(channel.message_cls).filter_by(visible=False).delete()
                channel.session.commit()

    @contextlib.contextmanager
    def _channel(self) -> Iterator[Any]:
        """On a new connection: one from before the broker's restart would lose a message."""
        try:
            with contextlib.ExitStack() as stack:
                if self._is_sql:  # Its creation of tables and queues races.
                    lock_within(stack.enter_context(self._lock_file.open("w")), _LOCK_WAIT_S)
                connection = stack.enter_context(self.celery.connection_for_write())
                connection.ensure_connection(max_retries=0)
                if self._is_sql:  # Its channel keeps a connection of the pool until it is garbage.
                    stack.enter_context(connection.default_channel.session)
                yield connection.default_channel
        except Exception as error:  # Each transport raises its own driver's errors.
            message = redacted(f"The broker cannot be used: {last_line(error)}")
            raise UnavailableError("broker_unavailable", message) from error
