"""The most memory that a process and its descendants hold at once."""

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass

import psutil

_INTERVAL_S = 0.5  # Reading more often would disturb the tuning that it watches.


@dataclass
class Memory:
    peak: int = 0  # In bytes. A page that several processes share counts once.


@contextlib.contextmanager
def watching_memory(pid: int, interval_s: float = _INTERVAL_S) -> Iterator[Memory]:
    memory, done, root = Memory(), threading.Event(), psutil.Process(pid)

    def watch() -> None:
        while not done.wait(interval_s):
            total = 0
            for process in [root, *root.children(recursive=True)]:
                with contextlib.suppress(psutil.Error):  # It has just ended.
                    total += process.memory_full_info().pss
            memory.peak = max(memory.peak, total)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield memory
    finally:
        done.set()
        watcher.join()
