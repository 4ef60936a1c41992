"""Starts the compiler child, holds it to its caps, and leaves none of its processes behind."""

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Callable
from multiprocessing.connection import Pipe
from pathlib import Path
from typing import Self

import psutil

from tunery.errors import TuneryError
from tunery_common.limits import setting_of
from tunery_common.processes import describe_exit, helper_environment, module_command
from tunery_common.quantities import in_bytes
from tunery_common.settings import Settings
from tunery_worker import messages
from tunery_worker.child_confinement import ConfinementPaths
from tunery_worker.memory import memory_cap, takes_more_than

_POLL_S, _INSPECTION_S = 0.1, 0.5
_LOG_TAIL = 4000


class RetryableError(TuneryError):
    """The attempt ended in a way that another may not."""


class CompilerChild:
    def __init__(self, folder: Path, budget_s: float, settings: Settings) -> None:
        self._deadline_s = self._left_s = budget_s + settings.build_timeout_s
        self._most_frozen_s, self._frozen_s = settings.lease_s, 0.0
        self._memory_cap = memory_cap(settings.limits)
        self._inspected = time.monotonic()
        self._log = folder / "compiler.log"
        self._connection, theirs = Pipe()
        paths = ConfinementPaths.of(folder, settings).model_dump_json()
        with theirs, self._log.open("wb") as log:
            self._process = subprocess.Popen(
                module_command("tunery_worker.child", str(theirs.fileno()), paths),
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=helper_environment() | {"TMPDIR": str(folder)},
                start_new_session=True,
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._connection.close()

    def extend_deadline(self, seconds: float) -> None:
        self._left_s += seconds

    def send(self, message: messages.Message) -> None:
        with contextlib.suppress(OSError):  # `receive` reports a dead child.
            messages.send(self._connection, message)

    def receive(self, raise_if_interrupted: Callable[[], None]) -> messages.Message:
        """The child's next message. `raise_if_interrupted` is called while it waits."""
        while True:
            raise_if_interrupted()
            if time.monotonic() > self._inspected + _INSPECTION_S:
                self._inspect()
            if self._connection.poll(_POLL_S):
                break
        try:
            return messages.receive(self._connection)
        except (EOFError, OSError) as error:
            raise _crashed(describe_exit(self._process.wait())) from error

    def log_tail(self) -> str:
        return self._log.read_text(errors="replace")[-_LOG_TAIL:].strip()

    def _inspect(self) -> None:
        # A longer gap is the worker's own doing: it was frozen, or waited for its database.
        elapsed_s = min(time.monotonic() - self._inspected, 4 * _INSPECTION_S)
        self._inspected = time.monotonic()
        self._left_s -= elapsed_s
        if self._left_s < 0:
            raise TuneryError(
                "compiler_timeout",
                f"The compiler was stopped at its deadline of {self._deadline_s:.0f} s. "
                "The operator can raise TUNERY_BUILD_TIMEOUT_S.",
            )
        # Its forks share its end of the connection, so its death alone need not close that.
        if (status := self._process.poll()) is not None:
            if self._connection.poll():
                return
            raise _crashed(describe_exit(status))
        process = psutil.Process(self._process.pid)
        is_frozen = process.status() == psutil.STATUS_STOPPED
        self._frozen_s = self._frozen_s + elapsed_s if is_frozen else 0
        if self._frozen_s > self._most_frozen_s:
            raise _crashed(f"it was suspended for {self._frozen_s:.0f} s")
        if takes_more_than(process, self._memory_cap):
            raise TuneryError(
                "compiler_out_of_memory",
                f"The compiler was stopped at its cap of {in_bytes(self._memory_cap)} of memory. "
                f"The operator can raise {setting_of('compiler_memory_bytes')}.",
            )


def _crashed(cause: str) -> RetryableError:
    return RetryableError(
        "compiler_crashed",
        f"The compiler crashed ({cause}). "
        "What it had measured is kept, and the worker's log has the details.",
    )
