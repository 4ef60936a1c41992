"""Offers this machine to a tracker, and serves one session of TVM's RPC at a time.

Unlike TVM's own server it outlives a kernel that crashes, ends one whose client has left, answers
while it is busy, and waits for its tracker however long that is away.
"""

import contextlib
import logging
import multiprocessing
import os
import secrets
import select
import socket
import tempfile
import threading
import time
from pathlib import Path

from tunery.errors import UnavailableError
from tunery.runtime.gpus import load_cuda_runtime
from tunery_common import tvm_runtime
from tunery_common.processes import describe_exit, end_with_parent
from tunery_common.rpc import wire
from tunery_common.rpc.survey import ALWAYS_ANSWERS
from tunery_common.rpc.tracker import Tracker
from tunery_common.rpc.wire import Address

START_THREADS = "tunery.start_threads"  # A function that sessions have beside TVM's.

logger = logging.getLogger(__name__)

_TICK_S = 0.05
_TRACKER_EVERY_S = 1.0
_ANSWER_S = 1.0  # Under a ping's deadline, because pings wait meanwhile.
_TICKET_LASTS_S = 3.0  # Once the tracker has handed it out.
_CLIENT_SILENCE = {socket.TCP_KEEPIDLE: 10, socket.TCP_KEEPINTVL: 5, socket.TCP_KEEPCNT: 3}


class _Session:
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._folder = tempfile.TemporaryDirectory(prefix="tunery-device-")
        connection.settimeout(None)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in {socket.TCP_NODELAY: 1, **_CLIENT_SILENCE}.items():
            connection.setsockopt(socket.IPPROTO_TCP, option, value)
        self._hang_up = select.poll()
        self._hang_up.register(connection, select.POLLRDHUP)
        self._process = multiprocessing.get_context("fork").Process(target=self._serve)
        self._process.start()

    @property
    def is_over(self) -> bool:
        assert self._process.pid
        if status := self._process.exitcode:
            logger.warning("a session ended with %s", describe_exit(status))
        if status is not None or self._hang_up.poll(0):
            return True
        with contextlib.suppress(ChildProcessError):  # It has just ended.
            return bool(os.waitid(os.P_PID, self._process.pid, os.WSTOPPED | os.WNOHANG))
        return True

    def close(self) -> None:
        self._process.kill()
        self._process.join()
        self._connection.close()
        self._folder.cleanup()

    def _serve(self) -> None:
        end_with_parent()
        ffi, folder = tvm_runtime.ffi(), Path(self._folder.name)
        load_cuda_runtime()
        for name, function in {
            "tvm.rpc.server.workpath": lambda file: str(folder / Path(file).name),
            "tvm.rpc.server.load_module": lambda f: ffi.load_module(str(folder / Path(f).name)),
            START_THREADS: tvm_runtime.use_threads,
        }.items():
            ffi.register_global_func(name, function, override=True)
        with contextlib.suppress(Exception):  # TVM raises when its client leaves unannounced.
            ffi.get_global_func("rpc.ServerLoop")(self._connection.fileno())


class DeviceServer:
    def __init__(
        self, listener: socket.socket, tracker: Address, key: str, host: str | None
    ) -> None:
        """`host` is where clients reach it. With None, that is where the tracker sees it."""
        self._listener, self._tracker_address = listener, tracker
        self._key, self._host, self._port = key, host, listener.getsockname()[1]
        self._tracker: Tracker | None = None
        self._session: _Session | None = None
        self._ticket = ""
        self._offered_at = self._tracker_due = 0.0
        self._complaint = ""

    def run(self, stop: threading.Event) -> None:
        tvm_runtime.ffi()  # Once, and not in each session.
        try:
            while not stop.is_set():
                if self._session and self._session.is_over:
                    self._session.close()
                    self._session, self._tracker_due = None, 0
                if time.monotonic() >= self._tracker_due:
                    self._stay_registered()
                    self._tracker_due = time.monotonic() + _TRACKER_EVERY_S
                if select.select([self._listener], [], [], _TICK_S)[0]:
                    with contextlib.suppress(OSError):  # The caller has given up.
                        self._answer()
        finally:
            for part in (self._session, self._tracker):
                if part:
                    part.close()

    def _answer(self) -> None:
        with contextlib.ExitStack() as unless_served:
            connection = unless_served.enter_context(self._listener.accept()[0])
            connection.settimeout(_ANSWER_S)
            if wire.read_number(connection) != wire.DEVICE_MAGIC:
                return
            ticket = wire.read_text(connection).partition(" ")[0].removeprefix("client:")
            if not self._ticket or ticket != self._ticket:
                refusal = wire.OCCUPIED if self._session else wire.WRONG_TICKET
                connection.sendall(wire.number(refusal))
                return
            connection.sendall(wire.number(wire.ACCEPTED) + wire.text(f"server:{self._key}"))
            self._session, self._ticket = _Session(connection), ""
            unless_served.pop_all()

    def _stay_registered(self) -> None:
        try:
            if self._tracker is None:
                self._tracker, self._ticket = Tracker(self._tracker_address, _ANSWER_S), ""
                self._tracker.introduce(self._key, self._host, self._port, **{ALWAYS_ANSWERS: True})
                logger.info("registered as %r at %s", self._key, self._tracker_address)
                self._complaint = ""
            if self._tracker.still_offers(self._ticket):
                self._offered_at = time.monotonic()
            has_lapsed = time.monotonic() - self._offered_at > _TICKET_LASTS_S
            if not self._session and (has_lapsed or not self._ticket):
                self._ticket = f"{self._key}:{secrets.token_hex(8)}"
                self._tracker.offer(self._key, self._host, self._port, self._ticket)
                self._offered_at = time.monotonic()
        except UnavailableError as error:
            self._tracker = None
            if error.message != self._complaint:
                logger.warning("%s This device keeps trying.", error)
            self._complaint = error.message
