"""Asks Linux which account holds the other end of a loopback connection."""

import ipaddress
import os
import socket
import struct
from collections.abc import Mapping
from typing import Any

Endpoint = tuple[str, int]

_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST = 4, 20, 1
_HEADER = struct.Struct("=IHHII")  # nlmsghdr
_REQUEST = struct.Struct("=BBxxI36s4x8s")  # inet_diag_req_v2
_ANSWER = struct.Struct("=xB62xII")  # Of inet_diag_msg: the state, the account and the inode.
_ENDPOINTS = struct.Struct("!HH16s16s")
_ANY_STATE, _NO_COOKIE, _LISTENING = 2**32 - 1, b"\xff" * 8, 10


def is_from_own_account(environ: Mapping[str, Any]) -> bool:
    """For a WSGI request. False if that cannot be told."""
    try:
        client = environ["REMOTE_ADDR"], int(environ["REMOTE_PORT"])
        server = environ["SERVER_NAME"], int(environ["SERVER_PORT"])
        return account_of(client, server) == os.geteuid()
    except (KeyError, ValueError, OSError):
        return False


def account_of(client: Endpoint, server: Endpoint) -> int | None:
    """One look-up, whereas /proc/net/tcp lists all of the machine's sockets at each reading."""
    source, destination = _packed(client[0]), _packed(server[0])
    family = socket.AF_INET if len(source) == 4 else socket.AF_INET6
    endpoints = _ENDPOINTS.pack(client[1], server[1], source, destination)
    request = _REQUEST.pack(family, socket.IPPROTO_TCP, _ANY_STATE, endpoints, _NO_COOKIE)
    header = _HEADER.pack(_HEADER.size + len(request), _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST, 0, 0)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
        kernel.send(header + request)
        answer = kernel.recv(4096)
    if _HEADER.unpack_from(answer)[1] != _SOCK_DIAG_BY_FAMILY:
        return None
    state, account, inode = _ANSWER.unpack_from(answer, _HEADER.size)
    # A closed socket lingers with no inode, as if it were root's. For one that is gone, the kernel
    # offers whichever listens on its port.
    return account if inode and state != _LISTENING else None


def _packed(host: str) -> bytes:
    address = ipaddress.ip_address(host)
    return (getattr(address, "ipv4_mapped", None) or address).packed
