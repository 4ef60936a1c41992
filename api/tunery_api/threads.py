"""Splits a request between the server's event loop and threads.

The loop waits for clients, so a paused transfer holds no thread. All that can block on a disk, a
database or a lock runs in a thread, so the loop never stalls. No library is patched for the loop.
"""

import contextvars
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import Literal, Protocol, TypeVar

# Each kind of work has threads of its own, so that a flood of one holds up no other.
Pool = Literal["requests", "probes", "ingestion", "transfers"]
_Result = TypeVar("_Result")

_SIZES: dict[Pool, int] = {"requests": 16, "probes": 8, "ingestion": 8, "transfers": 8}
_LEAST_CHUNK = 2**16


class ThreadPool(Protocol):
    def apply(self, function: Callable[[], None], /) -> None:
        """Call it in a thread. The loop goes on meanwhile."""


class Threads:
    """Made on the loop's thread. With no `new_pool` there is no loop, and calls are direct."""

    def __init__(self, new_pool: Callable[[int], ThreadPool] | None = None) -> None:
        self._loop = threading.get_ident() if new_pool else None
        self._pools = {name: new_pool(size) for name, size in _SIZES.items()} if new_pool else {}

    def run(self, pool: Pool, function: Callable[[], _Result]) -> _Result:
        if threading.get_ident() != self._loop:
            return function()
        context = contextvars.copy_context()
        outcome = Future[_Result]()

        def call() -> None:
            try:
                outcome.set_result(context.run(function))
            except Exception as error:  # The pool would print it.
                outcome.set_exception(error)

        self._pools[pool].apply(call)
        for variable, value in context.items():  # Such as the project, for the log.
            variable.set(value)
        return outcome.result()

    def pull(self, chunks: Iterable[bytes]) -> Iterator[bytes]:
        """A response's body. It is made in threads, and only as fast as the client takes it."""
        source = iter(chunks)

        def take() -> bytes:
            taken = bytearray()
            while len(taken) < _LEAST_CHUNK and (chunk := next(source, None)) is not None:
                taken += chunk
            return bytes(taken)

        while chunk := self.run("transfers", take):
            yield chunk
