"""Calls an object in a process of its own, so that a crash or a hang costs one call."""

import contextlib
import multiprocessing
import signal
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

from tunery.errors import last_line
from tunery_common import tvm_runtime
from tunery_common.processes import describe_exit, end_with_parent
from tunery_common.records import TrialStatus

Served = TypeVar("Served")
Parameters = ParamSpec("Parameters")
Value = TypeVar("Value")


class CallFailed(Exception):
    def __init__(self, status: TrialStatus, message: str) -> None:
        super().__init__(status, message)
        self.status, self.message = status, message


class Forked(Generic[Served]):
    """The object is made at the first call, and again after one that ended its process."""

    def __init__(self, make: Callable[[], Served], threads: int) -> None:
        self._make, self._threads = make, threads
        self._child: tuple[BaseProcess, Connection] | None = None

    @property
    def is_running(self) -> bool:
        return self._child is not None

    def call(
        self,
        timeout_s: float,
        method: Callable[Concatenate[Served, Parameters], Value],
        /,
        *arguments: Parameters.args,
        **keywords: Parameters.kwargs,
    ) -> Value:
        """`method` is taken from the object's class, as in `KernelBench.seconds`."""
        self.begin(method, *arguments, **keywords)
        return self.result(timeout_s)

    def begin(
        self,
        method: Callable[Concatenate[Served, Parameters], object],
        /,
        *arguments: Parameters.args,
        **keywords: Parameters.kwargs,
    ) -> None:
        _, connection = self._child or self._start()
        with contextlib.suppress(OSError):  # `result` reports a dead process.
            connection.send((method, arguments, keywords))

    def fileno(self) -> int:
        assert self._child
        return self._child[1].fileno()

    def has_result(self, wait_s: float = 0) -> bool:
        assert self._child
        return self._child[1].poll(wait_s)

    def result(self, timeout_s: float) -> Any:
        assert self._child
        process, connection = self._child
        try:
            if not connection.poll(timeout_s):
                self.close()
                raise CallFailed("timeout", f"It took over {timeout_s:.3g} s.")
            result = connection.recv()
        except (EOFError, OSError) as error:
            process.join()
            self.close()
            # No kernel raises SIGKILL: that is the machine's doing.
            status: TrialStatus = "error" if process.exitcode == -signal.SIGKILL else "crashed"
            cause = describe_exit(process.exitcode or 0)
            raise CallFailed(status, f"It crashed ({cause}).") from error
        if isinstance(result, CallFailed):
            raise result
        return result

    def close(self) -> None:
        if self._child:
            process, connection = self._child
            process.kill()
            process.join()
            connection.close()
            self._child = None

    def _start(self) -> tuple[BaseProcess, Connection]:
        # Forked, because a new interpreter would spend seconds of the budget importing TVM.
        context = multiprocessing.get_context("fork")
        ours, theirs = context.Pipe()
        process = context.Process(target=self._serve, args=(theirs,), daemon=True)
        process.start()
        theirs.close()
        self._child = process, ours
        return self._child

    def _serve(self, connection: Connection) -> None:
        end_with_parent()
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        tvm_runtime.use_threads(self._threads)
        served = self._make()
        while True:
            method, arguments, keywords = connection.recv()
            try:
                result = method(served, *arguments, **keywords)
            except CallFailed as failure:
                result = failure
            except Exception as error:
                result = CallFailed("error", last_line(error))
            connection.send(result)
