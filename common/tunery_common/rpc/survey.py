"""Which of a key's devices are free, busy or gone.

A tracker knows only who has connected to it, and goes on listing a device that has frozen. So each
is asked too.
"""

import contextlib
import socket
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Literal

from tunery.documents import DeviceState
from tunery_common.rpc import wire
from tunery_common.rpc.tracker import ANSWER_S, Tracker
from tunery_common.rpc.wire import Address

# What `tunery device` and `tunery tracker` add to a summary. TVM's own server is silent when busy.
ALWAYS_ANSWERS, DEPARTED = "always_answers", "departed"

_MOST_AT_ONCE = 64


@dataclass(frozen=True)
class Listing:
    """What a tracker says of a key."""

    registered: dict[Address, bool]  # Whether each always answers.
    departed: list[Address]
    free: int
    waiting: int
    other_keys: list[str]


@dataclass(frozen=True)
class Device:
    address: Address
    state: DeviceState
    has_answered: bool


def listing(tracker: Address, key: str) -> Listing:
    with contextlib.closing(Tracker(tracker)) as client, client.named_failures():
        summary = client.summary()
        servers, queue = summary["server_info"], summary["queue_info"].get(key, {})
        registered = {a: bool(each.get(ALWAYS_ANSWERS)) for a, each in _of(servers, key).items()}
        return Listing(
            registered,
            departed=sorted(_of(summary.get(DEPARTED, []), key).keys() - registered.keys()),
            free=int(queue.get("free", 0)),
            waiting=int(queue.get("pending", 0)),
            other_keys=sorted({each["key"].removeprefix("server:") for each in servers} - {key}),
        )


def survey(listed: Listing) -> list[Device]:
    def examine(address: Address) -> Device:
        always_answers = listed.registered[address]
        if not always_answers and not listed.free:
            return Device(address, "busy", has_answered=False)
        if (answer := ping(address)) != "silent":
            return Device(address, answer, has_answered=answer != "gone")
        may_be_busy = not always_answers and listed.free < len(listed.registered)
        return Device(address, "busy" if may_be_busy else "gone", has_answered=False)

    with ThreadPoolExecutor(_MOST_AT_ONCE) as pool:
        present = list(pool.map(examine, sorted(listed.registered)))
    return present + [Device(address, "gone", has_answered=False) for address in listed.departed]


def ping(address: Address) -> DeviceState | Literal["silent"]:
    """Knocks with no ticket, which a device that is alive refuses."""
    try:
        with socket.create_connection(address, ANSWER_S) as connection:
            connection.sendall(wire.number(wire.DEVICE_MAGIC) + wire.text("client:ping"))
            answer = wire.read_number(connection)
    except TimeoutError:
        return "silent"
    except OSError:
        return "gone"
    return "free" if answer == wire.WRONG_TICKET else "busy" if answer == wire.OCCUPIED else "gone"


def _of(servers: list[Any], key: str) -> dict[Address, Any]:
    ours = (each for each in servers if each["key"] == f"server:{key}")
    return {Address(str(each["addr"][0]), int(each["addr"][1])): each for each in ours}
