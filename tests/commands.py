"""Runs the `tunery` command as a user would."""

import contextlib
import subprocess
import sys
import time
from pathlib import Path

import psutil

from benchmarks.service import environment_for

TUNERY = Path(sys.executable).with_name("tunery")


def tunery_command(home, *arguments, **variables):
    return subprocess.run(
        [TUNERY, *map(str, arguments)],
        env=environment_for(home) | variables,
        capture_output=True,
        text=True,
    )


def wait_for(condition, timeout_s=120):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, "The condition was never met."
        time.sleep(0.05)
    return result


def have_ended(*processes):
    def is_alive(process):
        with contextlib.suppress(psutil.NoSuchProcess):  # A zombie's threads can outlive it.
            return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1

    return not any(map(is_alive, processes))
