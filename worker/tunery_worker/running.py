"""Takes a job, and decides what each way of ending an attempt means for it."""

import contextlib
import logging
import threading
from functools import partial

from structlog.contextvars import bound_contextvars

from tunery.documents import JobError
from tunery.errors import TuneryError, UnavailableError, last_line
from tunery_common import plugins
from tunery_common.gpus import detect_gpu
from tunery_common.hardware import detect_hardware
from tunery_common.redaction import redacted
from tunery_common.runtimes import runtime_for
from tunery_common.settings import Settings
from tunery_common.targets import check_tools
from tunery_common.versions import compiler_version
from tunery_storage.identical_jobs import work_of
from tunery_storage.job_rows import JobRow
from tunery_storage.leases import PRIVATE_QUEUE, Lease, LeaseLost
from tunery_storage.store import Store
from tunery_storage.workers import Host
from tunery_worker.attempt import Announce, Attempt
from tunery_worker.lease_keeper import LeaseKeeper, ShuttingDown
from tunery_worker.queue import queues_served
from tunery_worker.supervisor import RetryableError

logger = logging.getLogger(__name__)


def this_host(settings: Settings) -> Host:
    check_tools(settings.targets, settings.targets_file)
    tuners = tuple(plugins.installed(plugins.TUNERS))
    lacking = (name for name, t in settings.targets.items() if not runtime_for(t, settings.home))
    return Host(
        hardware=detect_hardware(),
        gpu=detect_gpu(),
        compiler=compiler_version(),
        tuners=tuners,
        without_runtime=tuple(lacking),
    )


def take_next_job(store: Store, host: Host) -> Lease | None:
    queues = queues_served(host.offers)
    return store.leases.claim_next(queues, host.hardware, partial(_work_of, host))


def _work_of(host: Host, job: JobRow) -> str | None:
    if job.queue == PRIVATE_QUEUE:  # A command must not hang on another that was suspended.
        return None
    assert job.hardware is not None
    return work_of(job, job.hardware, host.builder_for(job.hardware))


def run_job(
    store: Store, host: Host, job_id: str, stop: threading.Event, announce: Announce | None = None
) -> None:
    """Run a job for as long as it is queued. Setting `stop` hands it back unfinished.

    If the database cannot be told how it went, this raises, and the lease runs out.
    With no `announce`, the job gets no helpers.
    """
    work = partial(_work_of, host)
    while not stop.is_set() and (lease := store.leases.claim(job_id, host.hardware, work)):
        run_attempt(store, host, lease, stop, announce)


def run_attempt(
    store: Store, host: Host, lease: Lease, stop: threading.Event, announce: Announce | None
) -> None:
    job, keeper = lease.job, LeaseKeeper(lease, stop, store.settings.outage_s)
    with bound_contextvars(
        job_id=job.id, request_id=job.request_id, project=job.project, attempt=job.attempts
    ):
        logger.info("job started")
        lease.note(f"Attempt {job.attempts} has begun.")
        try:
            with contextlib.suppress(ShuttingDown), keeper.renewing():
                _attempt(store, host, lease, keeper, announce)
        except LeaseLost:
            logger.info("job cancelled, or taken over")


def _attempt(
    store: Store, host: Host, lease: Lease, keeper: LeaseKeeper, announce: Announce | None
) -> None:
    try:
        Attempt(store, host, lease, keeper, announce).run()
        logger.info("job succeeded")
    except LeaseLost:
        raise
    except ShuttingDown:
        with contextlib.suppress(UnavailableError):
            lease.note("The worker is stopping, and hands the job back.")
            lease.hand_back()
            logger.info("job handed back")
    except RetryableError as error:
        logger.warning("job broke off: %s", error, extra={"code": error.code})
        lease.note(f"The attempt broke off: {error}")
        keeper.retrying(lease.crash, JobError.of(error))
    except TuneryError as error:
        logger.info("job failed: %s", error, extra={"code": error.code})
        keeper.retrying(lease.fail, JobError.of(error))
    except Exception as error:
        logger.exception("job failed")
        message = redacted(f"The worker failed: {last_line(error)}")
        keeper.retrying(lease.fail, JobError(code="internal_error", message=message))
