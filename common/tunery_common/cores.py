"""Lets the processes of one machine take turns on its cores, so that each times alone."""

import contextlib
import fcntl
import itertools
import math
import os
import socket
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from tunery.errors import TuneryError
from tunery_common import lock_holders
from tunery_common.core_kinds import timing_cores
from tunery_common.file_locks import try_lock

LONGEST_TURN_S = 90.0
WORTH_TELLING_S = 1.0  # Of a wait.

_POLL_S = 0.05
_POLLS_PER_LOOK = 10

# A long wait has begun or ended, or a holder that kept the cores too long was passed over.
CoreNews = Literal["waiting", "resumed", "passed_over"]


class CoreSet(BaseModel, frozen=True):
    """The cores that a worker runs on, as other workers can compare them with their own."""

    machine: str
    numbers: tuple[int, ...]

    def overlaps(self, other: "CoreSet") -> bool:
        return self.machine == other.machine and not set(self.numbers).isdisjoint(other.numbers)


def own_cores() -> CoreSet:
    return CoreSet(machine=_machine(), numbers=timing_cores())


def _machine() -> str:
    """Containers on one machine have host names of their own, but one kernel."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return socket.gethostname()


class Cores:
    """Those that this process may run on. Processes with no core in common never wait.

    A core's lock is on a folder, which any user can open. The kernel frees it if its holder dies.
    A holder is passed over at once if it is suspended, and else after `longest_turn_s` in which
    it has shown no progress. So one that hangs, or whose container is frozen, delays the others
    once.
    """

    def __init__(
        self,
        folder: Path,
        on_wait: Callable[[float], None] = lambda _: None,
        on_news: Callable[[CoreNews], None] = lambda _: None,
        longest_turn_s: float = LONGEST_TURN_S,
    ) -> None:
        """`on_wait` is told of each stretch of waiting, in seconds."""
        self._folder, self._longest_turn_s = folder, longest_turn_s
        self._on_wait, self._on_news = on_wait, on_news
        self._locks = contextlib.ExitStack()
        self._descriptors = set[int]()  # Of the locks that it has.
        self._overdue = set[str]()  # The locks that it has passed over, and not had since.
        self._is_held = self._has_told = False
        self._waited_s = self._began_s = 0.0

    def clock(self) -> float:
        """Monotonic seconds, which stand still while this process waits for its turn."""
        return time.monotonic() - self._waited_s

    def note_wait(self, seconds: float) -> None:
        self._waited_s += seconds
        self._on_wait(seconds)

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        try:
            self._take()
            yield
        finally:
            self._release()

    @contextlib.contextmanager
    def lent(self) -> Iterator[None]:
        """Let others have the cores for a while, if they are held."""
        was_held = self._is_held
        self._release()
        yield
        if was_held:
            self._take()

    def renew(self) -> None:
        """A step of a long turn is done, so the others go on waiting."""
        for descriptor in self._descriptors:
            lock_holders.stamp(descriptor)

    def _take(self) -> None:
        self._began_s, self._has_told = self._waited_s, False
        for core in sorted(os.sched_getaffinity(0)):
            # Whoever waits keeps the queue's lock, so the last holder cannot go again at once.
            with contextlib.ExitStack() as queue:
                queue.enter_context(self._locked(f"queue{core}"))
                if not self._locks.enter_context(self._locked(f"core{core}")):
                    self._locks.enter_context(queue.pop_all())  # It stands in for the core's.
        self._is_held = True
        if self._has_told:
            self._on_news("resumed")

    def _release(self) -> None:
        self._is_held = False
        self._locks.close()

    @contextlib.contextmanager
    def _locked(self, name: str) -> Iterator[bool]:
        """False if its holder was passed over."""
        descriptor = self._open(name)
        try:
            if is_taken := self._wait_for(name, descriptor):
                self._overdue.discard(name)
                self._descriptors.add(descriptor)
                lock_holders.stamp(descriptor)
            yield is_taken
        finally:
            self._descriptors.discard(descriptor)
            lock_holders.remove_stamp(descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # Closing is not enough: a fork may have a copy.
            os.close(descriptor)

    def _wait_for(self, name: str, descriptor: int) -> bool:
        for polls in itertools.count():
            if try_lock(descriptor):
                break
            if polls % _POLLS_PER_LOOK == 0:
                if lock_holders.is_suspended(descriptor) or self._is_overdue(name, descriptor):
                    return False
                self.renew()  # Those behind it wait for the same holder.
            start = time.monotonic()
            time.sleep(_POLL_S)
            self.note_wait(time.monotonic() - start)
            if not self._has_told and self._waited_s - self._began_s >= WORTH_TELLING_S:
                self._has_told = True
                self._on_news("waiting")
        return True

    def _is_overdue(self, name: str, descriptor: int) -> bool:
        if (age_s := lock_holders.age_of_stamp(descriptor)) is None:  # As of an earlier release.
            age_s = math.inf if name in self._overdue else self._waited_s - self._began_s
        if age_s <= self._longest_turn_s:
            return False
        if not self._overdue:
            self._on_news("passed_over")
        self._overdue.add(name)
        return True

    def _open(self, name: str) -> int:
        try:
            make_lock_dir(self._folder)
            _make(self._folder / name, 0o755)
            return os.open(self._folder / name, os.O_RDONLY | os.O_DIRECTORY)
        except OSError as error:
            message = f"TUNERY_LOCK_DIR ({self._folder}) cannot be used: {error.strerror}."
            raise TuneryError("invalid_setting", message) from error


def make_lock_dir(folder: Path) -> None:
    _make(folder, 0o1777)


def _make(folder: Path, mode: int) -> None:
    with contextlib.suppress(FileExistsError):
        folder.mkdir(parents=True)
        folder.chmod(mode)
