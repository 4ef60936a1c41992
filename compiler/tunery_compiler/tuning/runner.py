"""Measures candidates in a process of their own, so that a crash or a hang costs one trial."""

import multiprocessing
import signal
from dataclasses import dataclass
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Protocol

from tunery import native
from tunery.errors import last_line
from tunery.processes import describe_exit, end_with_parent
from tunery.records import TrialStatus
from tunery_compiler.kernels.catalogue import Candidate
from tunery_compiler.tuning.bench import Bench, WrongResult


@dataclass(frozen=True)
class Timed:
    candidate: Candidate
    seconds: float


@dataclass(frozen=True)
class Outcome:
    status: TrialStatus
    seconds: float | None = None
    error: str | None = None


class Runner(Protocol):
    def measure(self, candidate: Candidate, best: Timed | None, timeout_s: float) -> Outcome:
        """Check and time a candidate. Its seconds are on the scale of those of `best`."""


class LocalRunner:
    """Builds and times by turns, so that a build never disturbs a timing."""

    def __init__(self) -> None:
        self._child: tuple[BaseProcess, Connection] | None = None

    def measure(self, candidate: Candidate, best: Timed | None, timeout_s: float) -> Outcome:
        process, connection = self._child or self._start(candidate.template.target.concurrency)
        try:
            connection.send((candidate, best))
            if connection.poll(timeout_s):
                return connection.recv()
            outcome = Outcome("timeout", error=f"It took over {timeout_s:.0f} s.")
        except (EOFError, OSError):
            process.join()
            outcome = Outcome(
                "crashed", error=f"It crashed ({describe_exit(process.exitcode or 0)})."
            )
        self.close()
        return outcome

    def close(self) -> None:
        if self._child:
            process, connection = self._child
            process.kill()
            process.join()
            connection.close()
            self._child = None

    def _start(self, threads: int) -> tuple[BaseProcess, Connection]:
        # Forked, because a new interpreter would spend seconds of the budget importing TVM.
        context = multiprocessing.get_context("fork")
        ours, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(theirs, threads), daemon=True)
        process.start()
        theirs.close()
        self._child = process, ours
        return self._child


def _serve(connection: Connection, threads: int) -> None:
    end_with_parent()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if threads > 1:
        native.start_thread_pool(threads)
    bench = Bench()
    while True:
        connection.send(_trial(bench, *connection.recv()))


def _trial(bench: Bench, candidate: Candidate, best: Timed | None) -> Outcome:
    try:
        if best is None:
            return Outcome("ok", bench.seconds(candidate))
        return Outcome("ok", best.seconds * bench.ratio(candidate, best.candidate))
    except WrongResult as error:
        return Outcome("wrong", error=str(error))
    except Exception as error:
        return Outcome("error", error=last_line(error))
