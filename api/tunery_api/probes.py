"""Checks dependencies side by side, and answers in time even if one of them hangs."""

import logging
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait

from tunery.errors import TuneryError

logger = logging.getLogger(__name__)

_TIMEOUT_S = 3.5


class Probes:
    def __init__(self) -> None:
        self._latest: dict[str, Future[None]] = {}

    def failures(
        self, checks: Mapping[str, Callable[[], None]], timeouts_s: Mapping[str, float]
    ) -> dict[str, str]:
        """The error's code of each that failed. One that still hangs is not started again.

        `timeouts_s` gives some of them less time, but not in their first run, which has modules
        to import.
        """
        began, shorter = time.monotonic(), timeouts_s.keys() & self._latest.keys()
        for name, check in checks.items():
            if name not in self._latest or self._latest[name].done():
                self._latest[name] = _started(check)
        running = {name: self._latest[name] for name in checks}
        failed = {}
        for name, probe in running.items():
            timeout_s = timeouts_s[name] if name in shorter else _TIMEOUT_S
            wait([probe], began + timeout_s - time.monotonic())
            if error := probe.exception() if probe.done() else "It does not answer.":
                logger.warning("%s not ready: %s", name, error)
                failed[name] = (
                    error.code if isinstance(error, TuneryError) else f"{name}_unavailable"
                )
        return failed


def _started(check: Callable[[], None]) -> Future[None]:
    result = Future[None]()

    def run() -> None:
        try:
            check()
            result.set_result(None)
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()  # A pool's would hold up the process's exit.
    return result
