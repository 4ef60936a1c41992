"""Spreads calls over a job's devices, and tells a device's failure from that of the code."""

import select
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from tunery.errors import UnavailableError
from tunery_common.cores import Cores
from tunery_compiler.measuring.devices.link import Call, DeviceFault, Link
from tunery_compiler.measuring.devices.supply import Supply
from tunery_compiler.measuring.forked import CallFailed

_TICK_S = 0.2
_MOST_FAULTS = 3  # For one call. It may be what brings the devices down.


@dataclass
class Reply:
    device: str = ""
    value: Any = None
    failure: CallFailed | None = None


@dataclass
class _Errand:
    call: Call
    reply: Reply = field(default_factory=Reply)
    began: float = 0.0
    faults: list[str] = field(default_factory=list)


class Pool:
    """It keeps the devices that it has taken until it is told to give them back."""

    def __init__(self, supply: Supply, cores: Cores) -> None:
        self._supply, self._cores = supply, cores
        self._links: list[Link] = []

    def check(self) -> None:
        """Fail now, if no device can serve."""
        if link := self._supply.take(waits=False):
            link.close()

    @property
    def size(self) -> int:
        return max(len(self._links), 1)

    def grow(self, wanted: int) -> None:
        """To as many devices as are free. It waits for the first."""
        with self._supply.working():
            self._have_one()
            self._supply.balance(self._links, wanted)

    def shrink(self, kept: int) -> None:
        while len(self._links) > kept:
            self._links.pop().close()

    def run(self, calls: Sequence[Call]) -> list[Reply]:
        errands = [_Errand(call) for call in calls]
        waiting, active = deque(errands), dict[Link, _Errand]()
        with self._supply.working():
            while waiting or active:
                self._have_one()
                for link in self._links:
                    if waiting and link not in active:
                        active[link] = errand = waiting.popleft()
                        errand.began = self._cores.clock()
                        link.begin(errand.call)
                if not select.select(list(active), [], [], _TICK_S)[0]:
                    with ThreadPoolExecutor(len(active)) as threads:
                        list(threads.map(Link.watch, active))
                for link in [link for link in active if link.is_done]:
                    if not self._is_settled(errand := active.pop(link), link):
                        waiting.append(errand)
                    if not link.is_open:
                        self._links.remove(link)
        return [errand.reply for errand in errands]

    def _have_one(self) -> None:
        if not self._links:
            link = self._supply.take()
            assert link
            self._links.append(link)

    def _is_settled(self, errand: _Errand, link: Link) -> bool:
        try:
            errand.reply = Reply(link.name, link.result())
        except DeviceFault as fault:
            self._supply.note_loss(link, fault.message)
            self._cores.note_wait(max(self._cores.clock() - errand.began, 0))
            errand.faults.append(f"{link.name}: {fault.message}")
            if len(errand.faults) == _MOST_FAULTS:
                message = f"Devices kept failing at one task ({'; '.join(errand.faults)})."
                raise UnavailableError("device_lost", message) from fault
            return False
        except CallFailed as failure:
            # Whatever ended a session may have come from outside, so the code gets a second one.
            is_final = errand.reply.failure is not None or failure.status in ("wrong", "timeout")
            errand.reply = Reply(link.name, failure=failure)
            return is_final
        return True
