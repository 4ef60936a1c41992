"""The worker, as its compiler child sees it: a record store, a coordinator and a listener."""

import time
from collections.abc import Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from tunery.documents import SearchProgress, TuningSummary, Verification
from tunery_common.cores import CoreNews, Cores
from tunery_common.records import History, Record
from tunery_common.shared_tuning import OfferedWorkload, Tally
from tunery_worker import messages

_PATIENCE_S, _TELLING_S = 5.0, 1.0
_SEARCH_PAUSE_S = 0.25  # Each report is a write to the database, and there can be many inputs.


class Parent:
    def __init__(self, connection: Connection, lock_dir: Path) -> None:
        self._connection = connection
        self._untold_s = self._next_search_report = 0.0
        self._helpers = 0
        self.cores = Cores(lock_dir, self._waited, self._tell_of_cores)

    def history(self, keys: Sequence[str]) -> dict[str, History]:
        reply = self._ask(messages.HistoryWanted(keys=list(keys)))
        assert isinstance(reply, messages.Histories)
        return reply.by_key

    def related(self, target: dict[str, Any], templates: Sequence[str], limit: int) -> list[Record]:
        reply = self._ask(
            messages.RelatedWanted(target=target, templates=list(templates), limit=limit)
        )
        assert isinstance(reply, messages.Related)
        return reply.records

    def similar(self, digests: Sequence[str]) -> list[Record]:
        reply = self._ask(messages.SimilarWanted(digests=list(digests)))
        assert isinstance(reply, messages.Related)
        return reply.records

    def add(self, record: Record) -> None:
        messages.send(self._connection, messages.Measured(record=record))

    def tallies(self) -> dict[str, Tally]:
        reply = self._ask(messages.TalliesWanted())
        assert isinstance(reply, messages.Tallies)
        self._helpers = reply.helpers
        return reply.by_key

    def helpers(self) -> int:
        return self._helpers

    def claim(self, key: str, is_waiting: bool) -> bool:
        reply = self._ask(messages.ClaimWanted(key=key, is_waiting=is_waiting))
        assert isinstance(reply, messages.ClaimAnswer)
        return reply.is_granted

    def release(self) -> None:
        messages.send(self._connection, messages.Released())

    def add_trial(self, record: Record, is_gain: bool) -> None:
        messages.send(self._connection, messages.Measured(record=record, is_gain=is_gain))

    def offer(self, workloads: Sequence[OfferedWorkload], most_helpers: int) -> None:
        offered = messages.Offered(workloads=list(workloads), most_helpers=most_helpers)
        messages.send(self._connection, offered)

    def withdraw(self) -> None:
        messages.send(self._connection, messages.Withdrawn())

    def offered(self) -> list[OfferedWorkload]:
        """For a helper's child. It waits until the job has imported its model."""
        reply = self._ask(messages.OfferWanted())
        assert isinstance(reply, messages.Offered)
        return reply.workloads

    def stage(self, name: str) -> None:
        messages.send(self._connection, messages.Progress(stage=name))

    def search(self, progress: SearchProgress) -> None:
        if progress.done in (0, progress.total) or time.monotonic() >= self._next_search_report:
            self._next_search_report = time.monotonic() + _SEARCH_PAUSE_S
            messages.send(self._connection, messages.Progress(search=progress))

    def tuning(self, summary: TuningSummary) -> None:
        messages.send(self._connection, messages.Progress(tuning=summary))

    def verification(self, result: Verification) -> None:
        messages.send(self._connection, messages.Progress(verification=result))

    def _ask(self, question: messages.Message) -> messages.Message:
        messages.send(self._connection, question)
        if not self._connection.poll(_PATIENCE_S):
            # The worker is suspended, or its database is away. Other jobs need not wait for that.
            with self.cores.lent():
                start = time.monotonic()
                self._connection.poll(None)
                self.cores.note_wait(_PATIENCE_S + time.monotonic() - start)
        return messages.receive(self._connection)

    def _tell_of_cores(self, news: CoreNews) -> None:
        messages.send(self._connection, messages.AboutCores(news=news))

    def _waited(self, seconds: float) -> None:
        self._untold_s += seconds
        if self._untold_s >= _TELLING_S:
            messages.send(self._connection, messages.Waited(seconds=self._untold_s))
            self._untold_s = 0.0
