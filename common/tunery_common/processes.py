"""How Tunery starts its helper processes, and says how one ended."""

import ctypes
import gc
import os
import signal
import sys

from tunery_common.redaction import is_secret

_PR_SET_PDEATHSIG = 1
_SERVICE_VARIABLES = ("AWS_", "CELERY_", "MINIO_", "PG", "POSTGRES", "REDIS", "TUNERY_")


def module_command(module: str, *arguments: str) -> list[str]:
    # -P: a user's folder, which may hold an onnx.py, stays off the import path.
    return [sys.executable, "-P", "-m", module, *arguments]


def helper_environment() -> dict[str, str]:
    """For a process that reads users' files: none of our credentials, and no thread pools."""
    kept = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(_SERVICE_VARIABLES) and not is_secret(name, value)
    }
    return kept | {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}


def collect_less_often() -> None:
    """Imports make many objects and little garbage. Walking them takes a sixth of a start."""
    gc.set_threshold(50_000)


def return_freed_memory() -> None:
    """glibc keeps it for the process, which is a waste after a model's weights have been read."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def end_with_parent(ending: signal.Signals = signal.SIGKILL) -> None:
    """Have Linux signal this process when the thread that started it ends, however it ends."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(ending), 0, 0, 0)


def describe_exit(status: int) -> str:
    if status >= 0:
        return f"exit status {status}"
    ending = signal.Signals(-status)
    hint = ", perhaps for lack of memory" if ending == signal.SIGKILL else ""
    return f"{ending.name}: {(signal.strsignal(ending) or '').lower()}{hint}"
