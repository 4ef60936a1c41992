"""Record stores that need no service."""

import fcntl
import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from tunery.errors import InputError
from tunery_common.file_locks import lock_within
from tunery_common.record_files import as_line, read_entries
from tunery_common.records import Effort, Entry, History, Record, workload_digest

_LONGEST_WAIT_S = 60  # For a process that shares the file, and may be frozen.


class MemoryStore:
    def __init__(self, entries: Iterable[Entry] = ()) -> None:
        self._records: dict[str, dict[str, Record]] = defaultdict(dict)
        self._efforts: dict[str, list[Effort]] = defaultdict(list)
        for entry in entries:
            self.add(entry)

    @property
    def records(self) -> list[Record]:
        return [record for by_config in self._records.values() for record in by_config.values()]

    def history(self, keys: Sequence[str]) -> dict[str, History]:
        return {
            key: History(records=list(self._records[key].values()), settled_at=self._efforts[key])
            for key in keys
        }

    def related(self, target: dict[str, Any], templates: Sequence[str], limit: int) -> list[Record]:
        timed = (record for record in self.records if record.seconds and record.target == target)
        return [record for record in timed if record.template_id in templates][-limit:]

    def similar(self, digests: Sequence[str]) -> list[Record]:
        groups = (list(by_config.values()) for by_config in self._records.values() if by_config)
        return [
            r for group in groups if workload_digest(group[0].workload) in digests for r in group
        ]

    def add(self, record: Entry) -> None:
        self._efforts[record.key] += record.settled_at
        if isinstance(record, Record):
            earlier = self._records[record.key].get(record.config_id)
            if earlier is None or record.supersedes(earlier):
                self._records[record.key][record.config_id] = record.settled([])


class RecordFile:
    """Records in a JSON Lines file, which each trial is appended to. Processes may share one."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = Path(path)
        self._memory, self._size = MemoryStore(), 0
        self._current()

    @property
    def records(self) -> list[Record]:
        return self._current().records

    def history(self, keys: Sequence[str]) -> dict[str, History]:
        return self._current().history(keys)

    def related(self, target: dict[str, Any], templates: Sequence[str], limit: int) -> list[Record]:
        return self._current().related(target, templates, limit)

    def similar(self, digests: Sequence[str]) -> list[Record]:
        return self._current().similar(digests)

    def add(self, record: Entry) -> None:
        try:
            with self._path.open("a+b") as file:
                lock_within(file, _LONGEST_WAIT_S)
                size = file.seek(0, os.SEEK_END)
                if b"\0" in os.pread(file.fileno(), 4, 0):
                    message = f"Cannot add to {self._path}, which is not UTF-8. Convert it."
                    raise InputError("unwritable_output", message)
                is_unended = size and os.pread(file.fileno(), 1, size - 1) != b"\n"
                written = file.write((b"\n" if is_unended else b"") + as_line(record).encode())
        except OSError as error:
            message = f"Cannot write {self._path}: {error.strerror}."
            raise InputError("unwritable_output", message) from error
        self._memory.add(record)
        self._size += written

    def _current(self) -> MemoryStore:
        """The file is read again only if another process has written to it."""
        if self._path.is_file() and self._path.stat().st_size != self._size:
            with self._path.open("rb") as file:
                try:
                    lock_within(file, _LONGEST_WAIT_S, fcntl.LOCK_SH)
                except TimeoutError as error:
                    message = f"Cannot read {self._path}: {error.strerror}."
                    raise InputError("unreadable_file", message) from error
                self._memory = MemoryStore(read_entries(self._path))
                self._size = self._path.stat().st_size
        return self._memory
