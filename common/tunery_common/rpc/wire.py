"""Addresses, and the framing that TVM's tracker and devices share."""

import socket
import struct
from typing import NamedTuple, Self
from urllib.parse import urlsplit

from tunery.errors import InputError

TRACKER_PORT = 9190
KEY = r"[A-Za-z0-9_.-]{1,64}"

TRACKER_MAGIC, DEVICE_MAGIC = 0x2F271, 0xFF271
ACCEPTED, OCCUPIED, WRONG_TICKET = DEVICE_MAGIC, DEVICE_MAGIC + 1, DEVICE_MAGIC + 2

_LONGEST_TEXT = 2**20


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @classmethod
    def parse(cls, text: str) -> Self:
        """Of a tracker, whose port may be left out."""
        try:
            parts = urlsplit(f"//{text}")
            host, port = parts.hostname, TRACKER_PORT if parts.port is None else parts.port
            if host and port and parts.netloc == text and not {"@", " "} & set(text):
                host.encode("idna")
                return cls(host, port)
        except ValueError:
            pass
        raise ValueError(f"{text!r} is no address: write it as HOST:PORT")


def listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family)
    except OSError as error:
        message = f"Cannot listen on {Address(host, port)}: {error.strerror}."
        raise InputError("cannot_listen", f"{message} Choose another --port or --host.") from error


def number(value: int) -> bytes:
    return struct.pack("<i", value)


def text(value: str) -> bytes:
    return number(len(value.encode())) + value.encode()


def read_number(connection: socket.socket) -> int:
    return struct.unpack("<i", _read(connection, 4))[0]


def read_text(connection: socket.socket) -> str:
    if not 0 <= (size := read_number(connection)) <= _LONGEST_TEXT:
        raise ConnectionError("it does not speak TVM's protocol")
    return _read(connection, size).decode(errors="replace")


def _read(connection: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (more := connection.recv(size - len(data))):
            raise ConnectionError("it closed the connection")
        data += more
    return data
