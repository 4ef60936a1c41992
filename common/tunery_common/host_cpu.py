"""What this machine's CPU can run, and how many of its cores this process may use."""

import ctypes
import platform
from collections.abc import Iterable
from pathlib import Path

from tunery.native.library import own_library

CPU_INFO = Path("/proc/cpuinfo")
# These ask `getauxval` for two words of an Arm CPU's features. The second has the bits from 64 on.
AT_HWCAPS = (16, 26)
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
    "i8mm": 64 + 13,
}


def arm_features(hwcap: int, hwcap2: int) -> set[str]:
    return {name for name, bit in _HWCAP_BITS.items() if (hwcap2 << 64 | hwcap) >> bit & 1}


def arm_hwcaps(features: Iterable[str]) -> tuple[int, int]:
    hwcap2, hwcap = divmod(sum(1 << _HWCAP_BITS[name] for name in features), 2**64)
    return hwcap, hwcap2


def first_core(cpuinfo: str) -> dict[str, str]:
    """The fields of the text of /proc/cpuinfo."""
    fields = (line.partition(":") for line in cpuinfo.split("\n\n")[0].splitlines())
    return {key.strip(): value.strip() for key, _, value in fields}


def x86_features(cpuinfo: str) -> set[str]:
    return set(first_core(cpuinfo).get("flags", "").split())


def cpu_features() -> set[str]:
    if platform.machine() == "aarch64":
        read = ctypes.CDLL(None).getauxval
        read.restype = ctypes.c_ulong
        return arm_features(*(read(ctypes.c_ulong(word)) for word in AT_HWCAPS))
    return x86_features(CPU_INFO.read_text())


def allowed_cores() -> int:
    """The cores that this thread may use: its affinity, within its container's CPU quota."""
    return own_library().tunery_allowed_cores()
