"""What this machine's CPU can run, and how many of its cores this process may use."""

import ctypes
import math
import os
import platform
from collections.abc import Iterable
from pathlib import Path

CPU_INFO = Path("/proc/cpuinfo")
AT_HWCAP = 16  # Asks `getauxval` for an Arm CPU's features, which are these bits.
_HWCAP_BITS = {
    "fp": 0,
    "asimd": 1,
    "crc32": 7,
    "atomics": 8,
    "fphp": 9,
    "asimdhp": 10,
    "asimdrdm": 12,
    "lrcpc": 15,
    "asimddp": 20,
}


def arm_features(hwcap: int) -> set[str]:
    return {name for name, bit in _HWCAP_BITS.items() if hwcap >> bit & 1}


def arm_hwcap(features: Iterable[str]) -> int:
    return sum(1 << _HWCAP_BITS[name] for name in features)


def first_core(cpuinfo: str) -> dict[str, str]:
    """The fields of the text of /proc/cpuinfo."""
    fields = (line.partition(":") for line in cpuinfo.split("\n\n")[0].splitlines())
    return {key.strip(): value.strip() for key, _, value in fields}


def x86_features(cpuinfo: str) -> set[str]:
    return set(first_core(cpuinfo).get("flags", "").split())


def cpu_features() -> set[str]:
    if platform.machine() == "aarch64":
        return arm_features(ctypes.CDLL(None).getauxval(ctypes.c_ulong(AT_HWCAP)))
    return x86_features(CPU_INFO.read_text())


def allowed_cores() -> int:
    """The cores that this thread may use: its affinity, within its container's CPU quota."""
    cores = len(os.sched_getaffinity(0))
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return min(cores, math.ceil(int(quota) / int(period)))
    except (OSError, ValueError):  # No cgroup, or a quota of "max".
        return cores
