"""The record store, as the compiler sees it."""

from collections.abc import Sequence
from typing import Any, Protocol

from tunery_common.records import History, Record


class RecordStore(Protocol):
    def history(self, keys: Sequence[str]) -> dict[str, History]:
        """Has an entry for every key."""

    def related(self, target: dict[str, Any], templates: Sequence[str], limit: int) -> list[Record]:
        """The newest timed records of these templates on a target, whatever their workload."""

    def similar(self, digests: Sequence[str]) -> list[Record]:
        """At least the fastest few records of these workloads, on each kind of hardware."""

    def add(self, record: Record) -> None:
        """Keep a record, unless one of its configuration outweighs it."""
