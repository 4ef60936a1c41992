"""Lets the processes of one machine take turns on its cores, so that each times alone."""

import contextlib
import fcntl
import itertools
import os
import re
import socket
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from pydantic import BaseModel

from tunery.errors import TuneryError

_POLL_S = 0.05
_POLLS_PER_LOOK = 20


class CoreSet(BaseModel, frozen=True):
    """The cores that a worker runs on, as other workers can compare them with their own."""

    machine: str
    numbers: tuple[int, ...]

    def overlaps(self, other: "CoreSet") -> bool:
        return self.machine == other.machine and not set(self.numbers).isdisjoint(other.numbers)


def own_cores() -> CoreSet:
    return CoreSet(machine=_machine(), numbers=tuple(sorted(os.sched_getaffinity(0))))


def _machine() -> str:
    """Containers on one machine have host names of their own, but one kernel."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return socket.gethostname()


class Cores:
    """Those that this process may run on. Processes with no core in common never wait.

    A core's lock is on a folder, which any user can open. The kernel frees it if its holder dies.
    A holder that is suspended uses no core, and is passed over.
    """

    def __init__(self, folder: Path, on_wait: Callable[[float], None] = lambda _: None) -> None:
        """`on_wait` is told of each stretch of waiting, in seconds."""
        self._folder = folder
        self._on_wait = on_wait
        self._locks = contextlib.ExitStack()
        self._is_held = False
        self._waited_s = 0.0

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

    def _take(self) -> None:
        for core in sorted(os.sched_getaffinity(0)):
            # Whoever waits keeps the queue's lock, so the last holder cannot go again at once.
            with contextlib.ExitStack() as queue:
                queue.enter_context(self._locked(f"queue{core}"))
                if not self._locks.enter_context(self._locked(f"core{core}")):
                    self._locks.enter_context(queue.pop_all())  # It stands in for the core's.
        self._is_held = True

    def _release(self) -> None:
        self._is_held = False
        self._locks.close()

    @contextlib.contextmanager
    def _locked(self, name: str) -> Iterator[bool]:
        """False if its holder was passed over."""
        descriptor = self._open(name)
        try:
            for polls in itertools.count(1):
                if (is_taken := _try_lock(descriptor)) or (
                    polls % _POLLS_PER_LOOK == 0 and _holder_is_suspended(descriptor)
                ):
                    break
                start = time.monotonic()
                time.sleep(_POLL_S)
                self.note_wait(time.monotonic() - start)
            yield is_taken
        finally:
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # Closing is not enough: a fork may have a copy.
            os.close(descriptor)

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


def _holder_is_suspended(descriptor: int) -> bool:
    held = rf"FLOCK +\w+ +WRITE (\d+) \w+:\w+:{os.fstat(descriptor).st_ino} "
    try:
        holders = re.findall(held, Path("/proc/locks").read_text())
        states = {Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] for pid in holders}
    except OSError:  # It has just ended, or is another container's.
        return False
    return states == {"T"}


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
