"""The Celery queue. A message only says "look at job N": the database is the truth."""

import fcntl
import logging

from celery import Celery
from kombu.transport import sqlalchemy as sql_transport

from tunery.errors import UnavailableError, last_line
from tunery.hardware import Hardware
from tunery.settings import Settings

RUN_JOB = "tunery.run_job"

logger = logging.getLogger(__name__)

# Given as a transport option, this would be passed on to SQLAlchemy, which refuses it.
sql_transport.Transport.polling_interval = 0.1


def queue_name(hardware: Hardware | None) -> str:
    """Each kind of worker has a queue. The jobs that any worker can take share another."""
    return f"tunery.{hardware.name if hardware and hardware.is_local else 'any'}"


class JobQueue:
    def __init__(self, settings: Settings) -> None:
        self._lock_file = settings.home / "broker.lock"
        self.celery = Celery("tunery", broker=settings.broker_url, set_as_current=False)
        self.celery.conf.update(
            task_ignore_result=True,
            task_publish_retry=False,
            task_default_queue=queue_name(None),
            worker_prefetch_multiplier=1,
            worker_enable_remote_control=False,
            worker_hijack_root_logger=False,
            broker_connection_retry_on_startup=True,
            broker_connection_max_retries=None,
        )

    def declare(self, *names: str) -> None:
        """Create queues one process at a time: the SQL broker's own creation races."""
        with self._lock_file.open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            try:
                with self.celery.connection_for_write() as connection:
                    connection.ensure_connection(max_retries=0)
                    for name in names:
                        self.celery.amqp.queues[name](connection.default_channel).declare()
            except Exception as error:  # Each transport raises its own driver's errors.
                message = f"The broker cannot be used: {last_line(error)}"
                raise UnavailableError("broker_unavailable", message) from error

    def check(self) -> None:
        self.declare(queue_name(None))

    def announce(self, job_id: str, queue: str) -> None:
        try:
            self.celery.send_task(RUN_JOB, args=[job_id], queue=queue)
        except Exception:
            # The job is stored, and an idle worker looks for jobs that no message announced.
            logger.exception("job %s: could not be announced", job_id)
