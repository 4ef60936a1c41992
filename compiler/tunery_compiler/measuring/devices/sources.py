"""Where connections come from: this machine's GPU, or the devices behind a tracker."""

import contextlib
import logging
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator

from tunery.errors import TuneryError, UnavailableError, quoted
from tunery_common.cores import Cores
from tunery_common.rpc.survey import Device, Listing, listing, ping, survey
from tunery_common.rpc.tracker import Ticket, Tracker
from tunery_common.rpc.wire import Address
from tunery_common.targets import Devices
from tunery_compiler.measuring.devices.connection import Call, Connection, DeviceFault
from tunery_compiler.measuring.devices.inspection import Inspection
from tunery_compiler.measuring.forked import CallFailed
from tunery_compiler.target import Target

logger = logging.getLogger(__name__)

_GRACE_S = 4.0  # For a device or a tracker that is just starting again.
_LOOK_EVERY_S, _PAUSE_S = 1.0, 0.2
_LOOK_AFTER_ERROR_S = 15.0
_STARTING_S = 5.0  # What a session's start may take, beyond the patience.
_STARTING_GPU_S = 120.0
_MOST_FALSE_STARTS = 3
_LONGEST_BLIND_WAIT_S = 3600.0  # TVM's own server looks the same whether it is busy or frozen.


class DeviceSource(ABC):
    @abstractmethod
    def take(self, waits: bool = True) -> Connection | None:
        """Raises if no device can serve. None only if all are busy, and it shall not wait."""

    def balance(self, connections: list[Connection], wanted: int) -> None:  # noqa: B027
        """Add devices that are free, or give one back if others wait."""

    def note_loss(self, connection: Connection, cause: str) -> None:  # noqa: B027
        pass

    def working(self) -> contextlib.AbstractContextManager[None]:
        """While the devices work."""
        return contextlib.nullcontext()


class LocalGpu(DeviceSource):
    def __init__(self, target: Target) -> None:
        self._target = target

    def take(self, waits: bool = True) -> Connection:
        connection = Connection(self._target, None)
        try:
            mismatch = connection.call(Call(_STARTING_GPU_S, Inspection, Inspection.mismatch))
        except CallFailed as failure:
            mismatch = f"cannot start CUDA ({failure.message})"
        if mismatch:
            connection.close()
            raise TuneryError(
                "gpu_unusable",
                f"This machine {mismatch}. It needs NVIDIA's driver and Tunery's `cuda` extra, "
                "and a program must not use CUDA before it tunes or builds.",
            )
        return connection


class TrackedDevices(DeviceSource):
    def __init__(
        self, target: Target, devices: Devices, cores: Cores, on_wait: Callable[[bool], None]
    ) -> None:
        """`on_wait` is told when waiting for a busy device begins, and when it ends."""
        self._target, self._devices, self._cores, self._on_wait = target, devices, cores, on_wait
        self._mismatches: dict[Address, str] = {}
        self._losses: dict[Address, str] = {}
        self._false_starts = Counter[Address]()
        self._request: Tracker | None = None
        self._next_look = 0.0

    def take(self, waits: bool = True) -> Connection | None:
        began = hoped = heard = time.monotonic()
        with contextlib.ExitStack() as waiting:
            waiting.callback(self._withdraw)
            is_told = False
            while True:
                start = time.monotonic()
                try:
                    listed = self._listing()
                    usable = self._usable(listed)
                    if not waits and not any(device.state == "free" for device in usable):
                        return None
                    if (ticket := self._ticket(_LOOK_EVERY_S)) and (
                        connection := self._open(ticket, listed)
                    ):
                        return connection
                    hoped = time.monotonic()
                    heard = hoped if any(device.has_answered for device in usable) else heard
                    if hoped - heard > _LONGEST_BLIND_WAIT_S:
                        raise TuneryError(
                            "device_lost", self._about("have been silent for an hour")
                        )
                    if not is_told and not ticket and hoped - began >= _LOOK_EVERY_S and waits:
                        is_told = True
                        waiting.enter_context(self._told())
                except UnavailableError:
                    self._withdraw()
                    if time.monotonic() - hoped > _GRACE_S:
                        raise
                    time.sleep(_PAUSE_S)
                self._cores.note_wait(time.monotonic() - start)

    def balance(self, connections: list[Connection], wanted: int) -> None:
        if time.monotonic() < self._next_look:
            return
        try:
            listed = self._listing()
            if listed.waiting and len(connections) > 1:
                connections.pop().close()
            for _ in range(0 if listed.waiting else min(listed.free, wanted - len(connections))):
                if (ticket := self._ticket(_PAUSE_S)) and (
                    connection := self._open(ticket, listed)
                ):
                    connections.append(connection)
            self._next_look = time.monotonic() + _LOOK_EVERY_S
        except UnavailableError as error:  # The devices in hand need no tracker.
            logger.warning("%s", error)
            self._next_look = time.monotonic() + _LOOK_AFTER_ERROR_S
        finally:
            self._withdraw()

    def note_loss(self, connection: Connection, cause: str) -> None:
        assert connection.address
        logger.warning("The device %s failed: %s", connection.name, cause)
        self._losses[connection.address] = cause

    def working(self) -> contextlib.AbstractContextManager[None]:
        # Also so that no job holds the cores while it waits for one that holds a device.
        return self._cores.lent()

    @contextlib.contextmanager
    def _told(self) -> Iterator[None]:
        self._on_wait(True)
        yield
        self._on_wait(False)

    def _listing(self) -> Listing:
        return listing(self._devices.tracker, self._devices.key)

    def _usable(self, listed: Listing) -> list[Device]:
        """Those that are free or busy. If there are none, this raises why."""
        found = survey(listed)
        alive = [
            device
            for device in found
            if device.state != "gone"
            and (device.has_answered or device.address not in self._losses)
        ]
        if usable := [device for device in alive if device.address not in self._mismatches]:
            return usable
        causes = {device.address: "it does not answer" for device in found} | self._losses
        if alive and not self._losses:
            mismatches = "; ".join(f"{d.address} {self._mismatches[d.address]}" for d in alive)
            raise UnavailableError(
                "wrong_device", self._about(f"do not fit the target: {mismatches}")
            )
        if listed.registered or self._losses:
            causes |= {address: f"it {mismatch}" for address, mismatch in self._mismatches.items()}
            lost = "; ".join(f"{address}: {cause}" for address, cause in causes.items())
            raise UnavailableError("device_lost", self._about(f"are lost ({lost})"))
        left = f" Those at {quoted(map(str, causes))} have left." if causes else ""
        raise UnavailableError(
            "no_device",
            f"No device has the {self._devices}.{left} "
            f"The keys that devices have there: {quoted(listed.other_keys)}. "
            f"Start one with `tunery device --key {self._devices.key}`.",
        )

    def _about(self, problem: str) -> str:
        return f"The devices with the {self._devices} {problem}."

    def _ticket(self, timeout_s: float) -> Ticket | None:
        """The request keeps its place in the tracker's queue until it is withdrawn."""
        if self._request is None:
            self._request = Tracker(self._devices.tracker)
            self._request.request(self._devices.key)
        if ticket := self._request.ticket(timeout_s):
            self._withdraw()
        return ticket

    def _withdraw(self) -> None:
        if self._request:
            self._request.close()
            self._request = None

    def _open(self, ticket: Ticket, listed: Listing) -> Connection | None:
        """A device offers a new ticket when one has gone unused."""
        address = ticket.address
        if address in self._mismatches:
            return None
        connection = Connection(self._target, ticket, listed.registered.get(address, False))
        try:
            if ping(address) not in ("free", "busy"):
                raise DeviceFault("it does not answer")
            limit_s = self._devices.patience_s + _STARTING_S
            mismatch = connection.call(Call(limit_s, Inspection, Inspection.mismatch))
        except CallFailed as failure:
            self._false_starts[address] += 1
            if isinstance(failure, DeviceFault):
                self.note_loss(connection, failure.message)
            if failure.status != "timeout" and self._false_starts[address] < _MOST_FALSE_STARTS:
                return None
            mismatch = f"cannot start a session ({failure.message})"
        if mismatch:
            connection.close()
            logger.warning("The device %s %s.", address, mismatch)
            self._mismatches[address] = mismatch
            return None
        self._losses.pop(address, None)
        del self._false_starts[address]
        return connection
