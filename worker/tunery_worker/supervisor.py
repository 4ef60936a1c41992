"""Starts the compiler child, watches its deadline, and leaves none of its processes behind."""

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Callable
from multiprocessing.connection import Pipe
from pathlib import Path
from typing import Self

from tunery.errors import TuneryError
from tunery.processes import describe_exit, helper_environment, module_command
from tunery_worker import messages

_POLL_S = 0.1
_LOG_TAIL = 4000


class CompilerChild:
    def __init__(self, folder: Path, deadline_s: float) -> None:
        self._deadline_s = deadline_s
        self._deadline = time.monotonic() + deadline_s
        self._log = folder / "compiler.log"
        self._connection, theirs = Pipe()
        with theirs, self._log.open("wb") as log:
            self._process = subprocess.Popen(
                module_command("tunery_worker.child", str(theirs.fileno())),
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
        self._deadline += seconds

    def send(self, message: messages.Message) -> None:
        with contextlib.suppress(OSError):  # `receive` reports a dead child.
            messages.send(self._connection, message)

    def receive(self, keep_going: Callable[[], None]) -> messages.Message:
        """The child's next message. `keep_going` is called meanwhile, and raises to give up."""
        while True:
            keep_going()
            if time.monotonic() > self._deadline:
                raise TuneryError(
                    "compiler_timeout",
                    f"The compiler was stopped at its deadline of {self._deadline_s:.0f} s. "
                    "The operator can raise TUNERY_BUILD_TIMEOUT_S.",
                )
            if self._connection.poll(_POLL_S):
                break
        try:
            return messages.receive(self._connection)
        except (EOFError, OSError) as error:
            raise TuneryError(
                "compiler_crashed",
                f"The compiler crashed ({describe_exit(self._process.wait())}). "
                "What it had measured is kept, and the worker's log has the details.",
            ) from error

    def log_tail(self) -> str:
        return self._log.read_text(errors="replace")[-_LOG_TAIL:].strip()
