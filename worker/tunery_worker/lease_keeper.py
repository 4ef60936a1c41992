"""Renews a worker's lease, notices cancellation, and retries through outages of storage."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator
from typing import ParamSpec, Protocol, TypeVar

from tunery.errors import UnavailableError
from tunery_storage.job_rows import JobRow
from tunery_storage.leases import LeaseLost

logger = logging.getLogger(__name__)

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

_RENEWAL_S = 1.0  # Also how soon a cancelled job is noticed.
_RETRY_S = 0.5


class ShuttingDown(Exception):
    """The worker is shutting down."""


class _Renewable(Protocol):
    job: JobRow
    duration_s: float

    def renew(self) -> None: ...


class LeaseKeeper:
    def __init__(self, lease: _Renewable, stop: threading.Event, outage_s: float) -> None:
        self._lease = lease
        self._stop = stop
        self._outage_s = outage_s
        self._lost = threading.Event()

    @contextlib.contextmanager
    def renewing(self) -> Iterator[None]:
        done = threading.Event()

        def renew() -> None:
            while not done.wait(min(_RENEWAL_S, self._lease.duration_s / 3)):
                try:
                    self._lease.renew()
                except UnavailableError:
                    continue
                except LeaseLost:
                    self._lost.set()
                    return

        threading.Thread(target=renew, daemon=True).start()
        try:
            yield
        finally:
            done.set()

    def raise_if_interrupted(self) -> None:
        if self._lost.is_set():
            raise LeaseLost(self._lease.job.id)
        if self._stop.is_set():
            raise ShuttingDown

    def retrying(
        self,
        action: Callable[_Arguments, _Result],
        *arguments: _Arguments.args,
        **options: _Arguments.kwargs,
    ) -> _Result:
        """Repeat it until what it needs is back. Doing it twice must do no harm."""
        deadline = None
        while True:
            try:
                return action(*arguments, **options)
            except UnavailableError as error:
                if deadline is None:
                    deadline = time.monotonic() + self._outage_s
                    logger.warning("the job waits: %s", error)
                if time.monotonic() > deadline:
                    raise
            self._stop.wait(_RETRY_S)
            self.raise_if_interrupted()
