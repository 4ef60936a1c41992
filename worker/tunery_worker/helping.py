"""An idle worker makes trials for another worker's job. Nothing that befalls it harms that job."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable
from pathlib import Path

from structlog.contextvars import bound_contextvars

from tunery.errors import TuneryError, UnavailableError
from tunery.scratch import scratch_folder
from tunery_common.targets import NamedTarget
from tunery_storage.leases import LeaseLost
from tunery_storage.offers import HelperLease
from tunery_storage.store import Store
from tunery_worker import messages
from tunery_worker.child_requests import ChildRequests
from tunery_worker.lease_keeper import LeaseKeeper, ShuttingDown
from tunery_worker.supervisor import CompilerChild

logger = logging.getLogger(__name__)

_LOOK_S, _OFFER_POLL_S = 1.0, 0.2
_LONGEST_OUTAGE_S = 10  # Its lease is over by then.


class _CalledAway(Exception):
    """The worker has a job of its own."""


class Helper:
    def __init__(
        self, store: Store, lease: HelperLease, stop: threading.Event, has_job: Callable[[], bool]
    ) -> None:
        """It asks `has_job` once a second, and leaves if that is so."""
        self._store, self._lease, self._has_job = store, lease, has_job
        self._keeper = LeaseKeeper(lease, stop, _LONGEST_OUTAGE_S)
        self._next_look = time.monotonic() + _LOOK_S

    def run(self) -> bool:
        """Returns whether it would be of use to help the same attempt again."""
        job = self._lease.job
        with bound_contextvars(job_id=job.id, project=job.project, attempt=job.attempts):
            logger.info("helping started")
            try:
                with (
                    self._keeper.renewing(),
                    scratch_folder(self._store.settings.scratch, f"{job.id}-") as folder,
                ):
                    self._tune(folder)
            except (LeaseLost, ShuttingDown, _CalledAway, UnavailableError):
                return True
            except TuneryError as error:
                logger.warning("helping broke off: %s", error, extra={"code": error.code})
            except Exception:
                logger.exception("helping broke off")
            finally:
                with contextlib.suppress(UnavailableError):  # Then it lapses.
                    self._lease.end()
                logger.info("helping ended")
        return False

    def _tune(self, folder: Path) -> None:
        job, settings = self._lease.job, self._store.settings
        assert job.threads is not None
        assignment = messages.HelpAssignment(
            lock_dir=settings.lock_dir,
            target=NamedTarget(hardware=self._lease.hardware),
            threads=job.threads,
            precision=job.request.precision,
            tuning=job.request.tuning,
            force=job.request.force,
        )
        requests = ChildRequests(self._store, job.project, self._lease.claims, self._keeper)
        with CompilerChild(folder, assignment.tuning.limit_s, settings) as child:
            child.send(assignment)
            while True:
                match child.receive(self._raise_if_interrupted):
                    case messages.OfferWanted():
                        child.send(self._offer())
                    case messages.Finished():
                        return
                    case message:
                        requests.answer(child, message)

    def _offer(self) -> messages.Offered:
        while (workloads := self._keeper.retrying(self._lease.workloads)) is None:
            time.sleep(_OFFER_POLL_S)
            self._raise_if_interrupted()
        return messages.Offered(workloads=workloads)

    def _raise_if_interrupted(self) -> None:
        self._keeper.raise_if_interrupted()
        if time.monotonic() > self._next_look:
            self._next_look = time.monotonic() + _LOOK_S
            if self._has_job():
                raise _CalledAway
