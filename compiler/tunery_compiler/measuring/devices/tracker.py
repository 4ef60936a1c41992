"""TVM's tracker, which here also remembers the devices that have left."""

import asyncio
import signal
import socket
import time
from typing import Any

from tvm.rpc.tracker import TrackerServerHandler

from tunery_common.rpc.survey import DEPARTED

_REMEMBERED_S = 3600


class _Tracker(TrackerServerHandler):
    def __init__(self, listener: socket.socket) -> None:
        super().__init__(listener, stop_key=object())  # No message can stop it.
        self._departed: list[tuple[float, Any]] = []

    def close(self, connection: Any) -> None:
        super().close(connection)
        if connection.summary().get("key", "").startswith("server:"):
            self._departed = [*self._recent(), (time.monotonic(), connection.summary())]

    def summary(self) -> dict[str, Any]:
        return super().summary() | {DEPARTED: [device for _, device in self._recent()]}

    def _recent(self) -> list[tuple[float, Any]]:
        return [each for each in self._departed if time.monotonic() - each[0] < _REMEMBERED_S]


def run_tracker(listener: socket.socket) -> None:
    """Until SIGTERM or SIGINT."""

    async def serve() -> None:
        stop = asyncio.Event()
        for ending in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(ending, stop.set)
        _Tracker(listener)
        await stop.wait()

    asyncio.run(serve())
