"""What a process that waits for a lock can learn of its holder."""

import contextlib
import fcntl
import os
import re
import struct
import time
from pathlib import Path

_RANGE = struct.Struct("hhqqi4x")  # Linux's `struct flock`: type, whence, start, length and pid.


def is_suspended(descriptor: int) -> bool:
    """By a signal or a debugger."""
    held = rf"FLOCK +\w+ +WRITE (\d+) \w+:\w+:{os.fstat(descriptor).st_ino} "
    try:
        holders = re.findall(held, Path("/proc/locks").read_text())
        states = {Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] for pid in holders}
    except OSError:  # It has just ended, or is another container's.
        return False
    return bool(states) and states <= {"T", "t"}


def stamp(descriptor: int) -> None:
    """Says that the holder is making progress now.

    The time is the start of a lock on a range of bytes. Unlike a file's contents, that needs no
    right to write, shows in other containers, and ends with its process.
    """
    now = int(time.time())
    _set(descriptor, fcntl.F_RDLCK, now, 1)
    _set(descriptor, fcntl.F_UNLCK, 0, now)
    _set(descriptor, fcntl.F_UNLCK, now + 1, 0)


def remove_stamp(descriptor: int) -> None:
    _set(descriptor, fcntl.F_UNLCK, 0, 0)


def age_of_stamp(descriptor: int) -> float | None:
    """None if the holder has left none."""
    try:
        answer = fcntl.fcntl(descriptor, fcntl.F_OFD_GETLK, _RANGE.pack(fcntl.F_WRLCK, 0, 0, 0, 0))
    except OSError:
        return None
    kind, _, start, *_ = _RANGE.unpack(answer)
    age_s = time.time() - start
    return None if kind == fcntl.F_UNLCK or age_s < 0 else age_s  # The clock may be set back.


def _set(descriptor: int, kind: int, start: int, length: int) -> None:
    with contextlib.suppress(OSError):  # Some file systems have no such locks.
        fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, _RANGE.pack(kind, 0, start, length, 0))
