"""Checks dependencies side by side, and answers in time even if one of them hangs."""

import logging
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait

from tunery.errors import TuneryError

logger = logging.getLogger(__name__)

_TIMEOUT_S = 3.5


class Probes:
    def __init__(self) -> None:
        self._latest: dict[str, Future[None]] = {}

    def failures(
        self, checks: Mapping[str, Callable[[], None]], timeout_s: float = _TIMEOUT_S
    ) -> dict[str, str]:
        """The error's code of each that failed. One that still hangs is not started again."""
        if not checks.keys() <= self._latest.keys():
            timeout_s = _TIMEOUT_S  # The first has modules to import.
        for name, check in checks.items():
            if name not in self._latest or self._latest[name].done():
                self._latest[name] = _started(check)
        running = {name: self._latest[name] for name in checks}
        wait(running.values(), timeout_s)
        failed = {}
        for name, probe in running.items():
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
