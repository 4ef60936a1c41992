"""Keeps a job's trials in step with those of its helpers, and of other jobs."""

from collections.abc import Sequence
from typing import Protocol

from tunery_common.records import Record
from tunery_common.shared_tuning import OfferedWorkload, Tally
from tunery_compiler.tuning.records.store import RecordStore


class Coordinator(Protocol):
    def tallies(self) -> dict[str, Tally]:
        """By key, for the workloads that the job has made trials of."""

    def helpers(self) -> int:
        """How many the job had when the tallies were last read."""

    def claim(self, key: str, is_waiting: bool) -> bool:
        """False if another is at this workload. A job that `is_waiting` gets the next turn."""

    def release(self) -> None:
        """Give up all claims."""

    def add_trial(self, record: Record, is_gain: bool) -> None:
        """Store its record, and count it."""

    def offer(self, workloads: Sequence[OfferedWorkload], most_helpers: int) -> None:
        """Let other workers make trials of these."""

    def withdraw(self) -> None:
        """Once this returns, no helper adds a record."""


class Alone:
    """The coordinator where there is no service."""

    def __init__(self, store: RecordStore) -> None:
        self._store = store
        self._tallies: dict[str, Tally] = {}

    def tallies(self) -> dict[str, Tally]:
        return dict(self._tallies)

    def helpers(self) -> int:
        return 0

    def claim(self, key: str, is_waiting: bool) -> bool:
        return True

    def release(self) -> None:
        pass

    def add_trial(self, record: Record, is_gain: bool) -> None:
        self._store.add(record)
        self._tallies[record.key] = self._tallies.get(record.key, Tally()).after(is_gain)

    def offer(self, workloads: Sequence[OfferedWorkload], most_helpers: int) -> None:
        pass

    def withdraw(self) -> None:
        pass
