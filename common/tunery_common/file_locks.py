"""Locks on files, with no wait that a frozen holder could make endless."""

import errno
import fcntl
import time
from typing import IO, Any

_POLL_S = 0.01


def try_lock(file: int | IO[Any], mode: int = fcntl.LOCK_EX) -> bool:
    try:
        fcntl.flock(file, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def lock_within(file: int | IO[Any], seconds: float, mode: int = fcntl.LOCK_EX) -> None:
    """It raises `TimeoutError`, which is an `OSError`."""
    deadline = time.monotonic() + seconds
    while not try_lock(file, mode):
        if time.monotonic() > deadline:
            cause = f"another process has kept it locked for {seconds:g} s"
            raise TimeoutError(errno.ETIMEDOUT, cause)
        time.sleep(_POLL_S)
