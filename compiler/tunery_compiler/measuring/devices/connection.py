"""A session with one device, in a process of its own, and the signs that the device is alive."""

import ctypes
import functools
import mmap
import socket
import time
from collections.abc import Callable
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

from tunery_common.rpc.survey import ping
from tunery_common.rpc.tracker import Ticket
from tunery_compiler.measuring.devices.session import DeviceSession
from tunery_compiler.measuring.forked import CallFailed, Forked
from tunery_compiler.target import Target

Role = TypeVar("Role")
Parameters = ParamSpec("Parameters")
Value = TypeVar("Value", covariant=True)

_QUIET_S = 2.0  # After which a device is asked whether it is there.


class Call(Generic[Value]):
    """A method of `role`, a class of which each connection makes one object from its session."""

    def __init__(
        self,
        timeout_s: float,
        role: Callable[[DeviceSession], Role],
        method: Callable[Concatenate[Role, Parameters], Value],
        /,
        *arguments: Parameters.args,
        **keywords: Parameters.kwargs,
    ) -> None:
        self.timeout_s, self.role = timeout_s, role
        self._method: Callable[..., Value] = method
        self._arguments, self._keywords = arguments, keywords

    def on(self, served: object) -> Value:
        return self._method(served, *self._arguments, **self._keywords)


class DeviceFault(CallFailed):
    """The failure says nothing about the code that was sent."""

    def __init__(self, cause: str) -> None:
        super().__init__("error", cause)
        self.args = (cause,)  # For pickling.


class _Agent:
    def __init__(self, target: Target, ticket: Ticket | None, heard: Any) -> None:
        self._session = functools.cache(lambda: DeviceSession(target, ticket, heard))
        self._role = functools.cache(lambda role: role(self._session()))

    def serve(self, call: Call[Value]) -> Value:
        return call.on(self._role(call.role))


class Connection:
    def __init__(self, target: Target, ticket: Ticket | None, always_answers: bool = False) -> None:
        """With no ticket, it is to this machine's GPU."""
        self.address = ticket.address if ticket else None
        self.name = str(self.address or socket.gethostname())
        self._patience_s = target.setup.devices.patience_s if target.setup.devices else 0
        self._always_answers = always_answers
        self._heard = ctypes.c_double.from_buffer(mmap.mmap(-1, 8))  # Shared with the fork.
        self._forked = Forked(lambda: _Agent(target, ticket, self._heard), threads=1)
        self._answered = self._deadline = self._timeout_s = 0.0
        self._has_stalled = False

    def fileno(self) -> int:
        """It can be read once the call has ended."""
        return self._forked.fileno()

    def begin(self, call: Call[object]) -> None:
        self._heard.value = now = time.monotonic()
        self._deadline, self._timeout_s = now + call.timeout_s, call.timeout_s
        self._has_stalled = False
        self._forked.begin(_Agent.serve, call)

    def watch(self) -> None:
        """While a call is under way. It can take as long as a ping."""
        if self.address and self._always_answers and self._silence_s > _QUIET_S:
            self._has_stalled |= not self._is_there()

    @property
    def is_done(self) -> bool:
        return self._forked.has_result() or self._is_lost or time.monotonic() > self._deadline

    def result(self) -> Any:
        """Once it `is_done`. A failure closes the connection, unless the result was only wrong."""
        try:
            if not self._forked.has_result():
                raise CallFailed("timeout", f"It took over {self._timeout_s:.3g} s.")
            return self._forked.result(timeout_s=0)
        except CallFailed as failure:
            if failure.status == "wrong":
                raise
            self.close()
            if self.address and (cause := self._own_fault()):
                raise DeviceFault(cause) from failure
            raise

    def call(self, call: Call[Value]) -> Value:
        self.begin(call)
        while not self.is_done:
            if not self._forked.has_result(wait_s=0.1):
                self.watch()
        return self.result()

    @property
    def is_open(self) -> bool:
        return self._forked.is_running

    def close(self) -> None:
        self._forked.close()
        self._heard.value = min(self._heard.value, time.monotonic())

    @property
    def _silence_s(self) -> float:
        return time.monotonic() - max(self._heard.value, self._answered)

    @property
    def _is_lost(self) -> bool:
        return self.address is not None and self._silence_s > self._patience_s

    def _is_there(self) -> bool:
        assert self.address
        if found := ping(self.address) in ("free", "busy"):
            self._answered = time.monotonic()
        return found

    def _own_fault(self) -> str | None:
        """After a failure: a device that is sound still answers, and did so all along."""
        assert self.address
        while not self._is_lost:
            if (answer := ping(self.address)) == "gone":
                return "it has gone"
            if answer != "silent":
                return "it stalled" if self._has_stalled else None
            self._has_stalled |= self._always_answers  # TVM's own is silent until a kernel ends.
        return f"it has been silent for {self._patience_s:g} s"
