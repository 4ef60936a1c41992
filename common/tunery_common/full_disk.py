"""Recognises a full disk, and reports one."""

import errno
import os

from tunery.errors import UnavailableError


def tells_of_full_disk(error: BaseException | str) -> bool:
    """By its words, since linkers and native libraries pass on no error number."""
    return any(os.strerror(number) in str(error) for number in (errno.ENOSPC, errno.EDQUOT))


def disk_full() -> UnavailableError:
    return UnavailableError("disk_full", "The disk of TUNERY_HOME is full.")
