"""Spreads calls over a job's devices, and tells a device's failure from that of the code."""

import select
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from tunery.errors import UnavailableError
from tunery_common.cores import Cores
from tunery_compiler.measuring.devices.connection import Call, Connection, DeviceFault
from tunery_compiler.measuring.devices.sources import DeviceSource
from tunery_compiler.measuring.forked import CallFailed

Value = TypeVar("Value", covariant=True)

_TICK_S = 0.2
_MOST_FAULTS = 3  # For one call. It may be what brings the devices down.


@dataclass(frozen=True)
class Reply(Generic[Value]):
    device: str
    result: Value | CallFailed

    def value(self) -> Value:
        if isinstance(self.result, CallFailed):
            raise self.result
        return self.result


@dataclass
class _Pending:
    call: Call[object]
    reply: Reply[Any] | None = None
    began: float = 0.0
    faults: list[str] = field(default_factory=list)


class DevicePool:
    """It keeps the devices that it has taken until it is told to give them back."""

    def __init__(self, source: DeviceSource, cores: Cores) -> None:
        self._source, self._cores = source, cores
        self._connections: list[Connection] = []

    def check(self) -> None:
        """Fail now, if no device can serve."""
        if connection := self._source.take(waits=False):
            connection.close()

    @property
    def size(self) -> int:
        return max(len(self._connections), 1)

    def grow(self, wanted: int) -> None:
        """To as many devices as are free. It waits for the first."""
        with self._source.working():
            self._have_one()
            self._source.balance(self._connections, wanted)

    def shrink(self, kept: int) -> None:
        while len(self._connections) > kept:
            self._connections.pop().close()

    def run(self, calls: Sequence[Call[Value]]) -> list[Reply[Value]]:
        all_pending = [_Pending(call) for call in calls]
        waiting, active = deque(all_pending), dict[Connection, _Pending]()
        with self._source.working():
            while waiting or active:
                self._have_one()
                for connection in self._connections:
                    if waiting and connection not in active:
                        active[connection] = pending = waiting.popleft()
                        pending.began = self._cores.clock()
                        connection.begin(pending.call)
                if not select.select(list(active), [], [], _TICK_S)[0]:
                    with ThreadPoolExecutor(len(active)) as threads:
                        list(threads.map(Connection.watch, active))
                for connection in [connection for connection in active if connection.is_done]:
                    if not self._is_finished(pending := active.pop(connection), connection):
                        waiting.append(pending)
                    if not connection.is_open:
                        self._connections.remove(connection)
        return [pending.reply for pending in all_pending if pending.reply]

    def _have_one(self) -> None:
        if not self._connections:
            connection = self._source.take()
            assert connection
            self._connections.append(connection)

    def _is_finished(self, pending: _Pending, connection: Connection) -> bool:
        try:
            pending.reply = Reply(connection.name, connection.result())
        except DeviceFault as fault:
            self._source.note_loss(connection, fault.message)
            self._cores.note_wait(max(self._cores.clock() - pending.began, 0))
            pending.faults.append(f"{connection.name}: {fault.message}")
            if len(pending.faults) == _MOST_FAULTS:
                message = f"Devices kept failing at one task ({'; '.join(pending.faults)})."
                raise UnavailableError("device_lost", message) from fault
            return False
        except CallFailed as failure:
            # Whatever ended a session may have come from outside, so the code gets a second one.
            is_final = pending.reply is not None or failure.status in ("wrong", "timeout")
            pending.reply = Reply(connection.name, failure)
            return is_final
        return True
