"""A tracker and devices, each a real process on loopback."""

import contextlib
import functools
import os
import re
import secrets
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np

from tests.commands import TUNERY, wait_for
from tests.graphs import Graph
from tunery_common.hardware import detect_hardware
from tunery_common.rpc.survey import listing, survey
from tunery_common.rpc.wire import Address
from tunery_common.targets import read_targets
from tunery_compiler.measuring.devices import session
from tunery_compiler.target import Target

BOARD = Path(__file__).parents[1] / ".tools/aarch64"
ELF_MACHINES = {"x86_64": 62, "aarch64": 183}  # Byte 18 of an ELF file.

_HOLDING = """
import signal, tvm.rpc
session = tvm.rpc.connect_tracker({!r}, {}).request({!r})
signal.pause()
"""


class Process:
    """In a group of its own, so that a signal reaches it and its sessions, like a power cut."""

    def __init__(self, command, log, **variables):
        self.log = log
        with log.open("wb") as file:
            self.popen = subprocess.Popen(
                list(map(str, command)),
                stdout=file,
                stderr=file,
                env=os.environ | {"TMPDIR": str(log.parent)} | variables,
                start_new_session=True,
            )

    @functools.cached_property
    def address(self):
        def found():
            assert self.popen.poll() is None, self.log.read_text()
            return re.search(r"(?:listening on|bind to) (\S+)", self.log.read_text())

        return Address.parse(wait_for(found)[1])

    def signal(self, number):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.popen.pid, number)

    def sessions(self):
        pid = self.popen.pid
        return list(map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split()))

    def kill(self):
        self.signal(signal.SIGKILL)
        self.popen.wait()


class Lab(contextlib.ExitStack):
    """Its devices have a key of their own, so labs can share a tracker, which is slow to start."""

    def __init__(self, folder, tracker=None):
        super().__init__()
        self.folder, self.key, self._count = folder, f"key-{secrets.token_hex(4)}", 0
        self.tracker = tracker or self.start(TUNERY, "tracker", "--port", 0)
        self.address = self.tracker.address

    def start(self, *command, **variables):
        self._count += 1
        process = Process(command, self.folder / f"process{self._count}.log", **variables)
        self.callback(process.kill)
        return process

    def device(self, key=None, command=(TUNERY,), **variables):
        key = key or self.key
        arguments = "device", "--key", key, "--tracker", self.address
        device = self.start(*command, *arguments, **variables)
        wait_for(lambda: device.address in listing(self.address, key).registered)
        return device

    def board(self, cpu="cortex-a72"):
        assert BOARD.exists(), "The aarch64 stand-in is missing: `make test` installs it."
        return self.device(None, [BOARD / "python", "-m", "tunery_cli"], QEMU_CPU=cpu)

    def other_client(self):
        """It takes a device as a user of TVM would, and keeps it."""
        client = self.start(sys.executable, "-c", _HOLDING.format(*self.address, self.key))
        wait_for(lambda: "busy" in self.states())
        return client

    def states(self):
        return [device.state for device in survey(listing(self.address, self.key))]

    def targets_file(self, **fields):
        """With the target `lab`, which is by default like this machine."""
        own = {} if {"preset", "cpu"} & set(fields) else {"cpu": detect_hardware().level}
        entry = own | {"tracker": str(self.address), "key": self.key} | fields
        lines = (f"{name} = {value!r}\n" for name, value in entry.items())
        (path := self.folder / "targets.toml").write_text(f"[targets.lab]\n{''.join(lines)}")
        return path

    def target(self, threads=1, precision="float32", **fields):
        named = read_targets(self.targets_file(**fields))["lab"]
        return Target(named.hardware, threads, named.setup, precision)


def preset(name, threads=1, precision="float32"):
    named = read_targets(None)[name]
    return Target(named.hardware, threads, named.setup, precision)


def run_on_board(cpu, artifact, inputs):
    np.savez(artifact / "x.npz", **inputs)
    command = [
        BOARD / "python",
        "-m",
        "tunery_cli",
        "run",
        ".",
        "--inputs=x.npz",
        "--outputs=y.npz",
    ]
    environment = os.environ | {"QEMU_CPU": cpu}
    return subprocess.run(command, cwd=artifact, env=environment, capture_output=True, text=True)


def around_one_copy(path):
    """A model whose tensors are empty, or fill a part of one copy to a device, all, or several."""
    graph, full = Graph(), session._CHUNK // 4
    sizes = 1, full - 1, full, full + 1, 2 * full, 2 * full + 7
    sums = [graph.Add(graph.input(f"x{n}", [n]), graph.weights(n)) for n in sizes]
    signs = graph.Greater(graph.input("many", [4 * full + 3]), 0.0)
    nothing = graph.NonZero(graph.Greater(sums[0], 1e9))
    halves = graph.Neg(graph.input("halves", [3, full], "float16"))
    scalar = graph.Neg(graph.input("scalar", [], "int64", values=3))
    return graph.save(path, *sums, signs, nothing, halves, scalar), graph.values
