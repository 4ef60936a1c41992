"""SIGTERM and SIGINT end a process that serves, however they arrive."""

import random
import signal
import subprocess
import sys
import time

import pytest

from benchmarks.service import environment_for
from tests.commands import TUNERY, wait_for

PROGRAM = """
import os, signal, threading
from tunery_common.stopping import on_stop_signal
stop = threading.Event()
on_stop_signal(stop.set)
"""


@pytest.mark.parametrize(
    ("command", "when_ready"),
    [
        ("worker", "takes jobs"),
        ("serve --port=0 --workers=0", "listening on"),
        ("device --key=board --port=0 --tracker=127.0.0.1:{port}", "keeps trying"),
    ],
    ids=["worker", "serve", "device"],
)
def test_a_signal_may_come_while_the_last_is_handled(tmp_path, closed_port, command, when_ready):
    arguments, log = command.format(port=closed_port).split(), tmp_path / "log"
    with log.open("wb") as file:
        process = subprocess.Popen([TUNERY, *arguments], env=environment_for(tmp_path), stderr=file)
    try:
        wait_for(lambda: when_ready in log.read_text())
        chance = random.Random(0)
        for _ in range(3000):
            process.send_signal(chance.choice([signal.SIGTERM, signal.SIGINT]))
            until = time.perf_counter() + chance.uniform(0, 100e-6)  # Sleeping takes longer.
            while time.perf_counter() < until:
                pass
        process.wait(60)
    finally:
        process.kill()
        process.wait()


def run(lines):
    subprocess.run([sys.executable, "-c", PROGRAM + lines], check=True, timeout=60)


def test_a_signal_may_come_to_any_thread():
    """As after Ctrl-Z and `kill`. A main thread that waits for a lock runs no handler then."""
    run("threading.Timer(0.2, signal.raise_signal, [signal.SIGTERM]).start()\nstop.wait()")


def test_another_signal_and_a_forks_signal_stop_nothing():
    run(
        "signal.signal(signal.SIGUSR1, lambda *_: None)\n"
        "signal.raise_signal(signal.SIGUSR1)\n"
        "if not os.fork():\n"
        "    signal.raise_signal(signal.SIGTERM)\n"
        "    os._exit(0)\n"
        "os.wait()\n"
        "assert not stop.wait(0.3)\n"
        "signal.raise_signal(signal.SIGINT)\n"
        "stop.wait()"
    )
