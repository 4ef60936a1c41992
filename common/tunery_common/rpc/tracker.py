"""A client of TVM's tracker in which every step has a deadline. TVM's own has none."""

import contextlib
import json
import select
import socket
from collections.abc import Iterator
from typing import Any, NamedTuple

from tunery.errors import UnavailableError, last_line
from tunery_common.rpc import wire
from tunery_common.rpc.wire import Address

ANSWER_S = 2.0

_PUT, _REQUEST, _UPDATE_INFO, _SUMMARY, _PENDING_TICKETS = 3, 4, 5, 6, 7


class Ticket(NamedTuple):
    """The right to one session with a device."""

    address: Address
    code: str


class Tracker:
    """One connection. The tracker forgets whatever was said on it once it is closed."""

    def __init__(self, address: Address, answer_s: float = ANSWER_S) -> None:
        self._address = address
        self._socket: socket.socket | None = None
        with self.named_failures():
            self._socket = socket.create_connection(address, answer_s)
            self._socket.sendall(wire.number(wire.TRACKER_MAGIC))
            if wire.read_number(self._socket) != wire.TRACKER_MAGIC:
                raise ConnectionError("it is no TVM tracker")

    def close(self) -> None:
        if self._socket:
            with self._socket, contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)  # A fork may have a copy.

    def summary(self) -> Any:
        return self._ask(_SUMMARY)[1]

    def request(self, key: str) -> None:
        """Join the queue for a device. `ticket` gives the answer."""
        with self.named_failures():
            self._send(_REQUEST, key, "tunery", 1)

    def ticket(self, timeout_s: float) -> Ticket | None:
        assert self._socket
        if not select.select([self._socket], [], [], timeout_s)[0]:
            return None
        with self.named_failures():
            host, port, code = self._receive()[1]
            return Ticket(Address(str(host), int(port)), str(code))

    def introduce(self, key: str, host: str | None, port: int, **more: object) -> None:
        """As a device. With no `host`, the tracker takes the address that it sees."""
        self._ask(_UPDATE_INFO, {"key": f"server:{key}", "addr": [host, port], **more})

    def offer(self, key: str, host: str | None, port: int, code: str) -> None:
        self._ask(_PUT, key, [port, code], host)

    def still_offers(self, code: str) -> bool:
        return code in self._ask(_PENDING_TICKETS)

    @contextlib.contextmanager
    def named_failures(self) -> Iterator[None]:
        """Those of the network, and of reading what is not the tracker's answer."""
        try:
            yield
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            self.close()
            cause = getattr(error, "strerror", None) or last_line(error)
            raise UnavailableError(
                "tracker_unreachable",
                f"The tracker at {self._address} does not answer ({cause}). "
                "Start it with `tunery tracker`, or correct its address.",
            ) from error

    def _ask(self, *message: object) -> Any:
        with self.named_failures():
            self._send(*message)
            return self._receive()

    def _send(self, *message: object) -> None:
        assert self._socket
        self._socket.sendall(wire.text(json.dumps(message)))

    def _receive(self) -> Any:
        assert self._socket
        return json.loads(wire.read_text(self._socket))
