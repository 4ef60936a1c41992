"""A session of ONNX Runtime's that stops a run whose loops do not end."""

import contextlib
import math
import re
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import psutil

from tunery_common.quantities import in_bytes
from tunery_compiler.frontend.endless_loops import LoopLimit

_LOOK_S = 0.1
_MEMORY_SHARE = 0.4  # Of what is free. A loop that stacks its results grows without end.
_EXTENSION = 4


class LimitedSession:
    """It counts the time on a core, so a busy machine or a suspension fails no model."""

    def __init__(self, session: Any, run_options: Any, limit: LoopLimit) -> None:
        self._session, self._new_options, self._limit = session, run_options, limit
        self._seconds = limit.seconds

    def get_outputs(self) -> Any:
        return self._session.get_outputs()

    def run(self, names: Sequence[str] | None, inputs: Mapping[str, Any]) -> Any:
        room = _MEMORY_SHARE * self._free_memory()
        while True:
            watch = _Watch(self._new_options(), self._seconds, room)
            try:
                with watch.running():
                    return self._session.run(names, inputs, watch.options)
            except Exception as error:
                if watch.spent is None:
                    raise
                if (loops := self._suspects_in(str(error))) is not None:
                    raise self._limit.exceeded(loops, watch.spent) from None
            # It was not in a loop that may be endless, so the model is just slow, or large.
            if watch.is_out_of_time:
                self._seconds *= _EXTENSION
            else:
                room = math.inf

    def _suspects_in(self, message: str) -> list[str] | None:
        """None if the run was stopped in none. Empty if it does not say which."""
        limit, found = self._limit, re.findall(r"running Loop node\. Name:'(.*?)' Status", message)
        doubtful = [name for name in found if name not in limit.sound]
        if not doubtful:
            return None
        # A node with no name, or from a function, has another name there.
        return doubtful if set(doubtful) <= set(limit.suspects) else []

    def _free_memory(self) -> float:
        cap = self._limit.memory_bytes or math.inf
        return min(psutil.virtual_memory().available, cap - psutil.Process().memory_info().rss)


class _Watch:
    def __init__(self, options: Any, seconds: float, room: float) -> None:
        self.options, self._seconds, self._room = options, seconds, room
        self.spent: str | None = None  # Once it has stopped the run.
        self.is_out_of_time = False

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """The session must run on this thread alone."""
        clock, done = time.pthread_getcpuclockid(threading.get_ident()), threading.Event()
        watcher = threading.Thread(target=self._watch, args=(clock, done), daemon=True)
        watcher.start()
        try:
            yield
        finally:
            done.set()
            watcher.join()

    def _watch(self, clock: int, done: threading.Event) -> None:
        process = psutil.Process()
        began_s, before = time.clock_gettime(clock), process.memory_info().rss
        while not done.wait(_LOOK_S):
            spent_s, grown = time.clock_gettime(clock) - began_s, process.memory_info().rss - before
            self.is_out_of_time = spent_s > self._seconds
            if self.is_out_of_time or grown > self._room:
                memory = "" if self.is_out_of_time else f" and {in_bytes(grown)} of memory"
                self.spent, self.options.terminate = f"{spent_s:.0f} s{memory}", True
                return
