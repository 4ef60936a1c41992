"""Turns what the compiler reports into the few lines of a job's log."""

import time
from collections.abc import Callable

from tunery.documents import SearchProgress, TuningSummary
from tunery_common.accuracy_words import describe_progress
from tunery_common.cores import LONGEST_TURN_S, WORTH_TELLING_S, CoreNews
from tunery_common.records import Record
from tunery_worker.messages import Progress

_FIRST_PAUSE_S, _PAUSE_SHARE = 10, 0.1  # A day of tuning then takes under a hundred lines.
_MOST_FAILURES = 20


class JobLogWriter:
    def __init__(self, note: Callable[[str], None]) -> None:
        self._note = note
        self._tuning = self._logged = TuningSummary()
        self._search = self._logged_search = SearchProgress()
        self._failures = self._waits = 0
        self._waiting_since = self._waited_s = 0.0

    def stage(self, name: str) -> None:
        if self._search != self._logged_search:
            self._log_search()
        if self._tuning != self._logged:
            self._log_tuning()
        self._note(f"{name.capitalize()}.")

    def progress(self, progress: Progress) -> None:
        if progress.stage:
            self.stage(progress.stage)
        if progress.search:
            self._search = progress.search
            if _is_due(self._search.seconds, self._logged_search.seconds):
                self._log_search()
        if progress.tuning:
            self._tuning = progress.tuning
            if _is_due(self._tuning.seconds, self._logged.seconds):
                self._log_tuning()
        if verdict := progress.verification:
            check = verdict.host_check or verdict
            subject = "A build for the worker's CPU" if verdict.host_check else "The artifact"
            status = "was run" if check.compared_nothing else check.status
            error = "" if check.max_error is None else f", with an error of {check.max_error:.1e}"
            gaps = f", but {check.gaps}" if check.gaps else ""
            self._note(f"{subject} {status} against {check.reference}{error}{gaps}.")
            for note in check.notes:
                self._note(note)

    def record(self, record: Record) -> None:
        if record.error and self._failures < _MOST_FAILURES:
            self._failures += 1
            self._note(f"A candidate of {record.template} failed ({record.status}): {record.error}")

    def cores(self, news: CoreNews) -> None:
        """Jobs that share cores wait every few seconds, so ever fewer waits get their lines."""
        if news == "passed_over":
            self._note(
                f"Another process has kept the cores for {LONGEST_TURN_S:.0f} s with no progress. "
                "This job goes on beside it, so its timings may be noisy."
            )
        elif news == "waiting":
            self._waits, self._waiting_since = self._waits + 1, time.monotonic()
            if self._waits.bit_count() == 1:
                self._note("Waiting for cores, on which another job is timing.")
        else:
            self._waited_s += time.monotonic() - self._waiting_since + WORTH_TELLING_S
            if self._waits.bit_count() == 1:
                self._note(f"It has the cores, and has waited {self._waited_s:.0f} s so far.")

    def _log_search(self) -> None:
        done = self._logged_search = self._search
        self._note(f"{describe_progress(done)} after {done.seconds:.0f} s.")

    def _log_tuning(self) -> None:
        done = self._logged = self._tuning
        self._note(
            f"{done.trials} trials in {done.seconds:.0f} s. Of {done.kernels} kernels, "
            f"{done.tuned} tuned and {done.reused} reused. {done.why_stopped}".rstrip()
        )


def _is_due(seconds: float, logged_s: float) -> bool:
    return seconds > logged_s + max(_FIRST_PAUSE_S, _PAUSE_SHARE * logged_s)
