"""Describes a CPU, and detects the one that this process runs on."""

import math
import os
import platform
import re
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from tunery.errors import TuneryError

# Each instruction-set level with the flags that it adds, as Linux spells them. Code is built for
# a level, not for a CPU's name: a hypervisor may hide features that the name implies.
_LEVELS = {
    "x86_64": {
        "x86-64": "sse2",
        "x86-64-v2": "cx16 lahf_lm pni popcnt sse4_1 sse4_2 ssse3",
        "x86-64-v3": "abm avx avx2 bmi1 bmi2 f16c fma movbe xsave",
        "x86-64-v4": "avx512bw avx512cd avx512dq avx512f avx512vl",
    },
    "aarch64": {"generic": "asimd fp"},
}
_FALLBACK_L2_BYTES = 512 * 1024


class Hardware(BaseModel, frozen=True):
    cpu: str
    triple: str
    level: str
    features: tuple[str, ...]
    l2_bytes: int
    cores: int

    @property
    def name(self) -> str:
        """The target name by which clients pick this hardware."""
        words = f"{self.cpu} {self.level} {self.cores}c".lower()
        return re.sub(r"[^a-z0-9]+", "-", re.sub(r"\((r|tm)\)", "", words)).strip("-")

    def identity(self, threads: int) -> dict[str, Any]:
        """All that a timing depends on. It counts the threads that can really run at once."""
        described = self.model_dump(mode="json", exclude={"cores"})
        return described | {"threads": min(threads, self.cores)}


def detect_hardware() -> Hardware:
    machine = platform.machine()
    if platform.system() != "Linux" or machine not in _LEVELS:
        raise TuneryError(
            "unsupported_host",
            f"Tunery needs Linux on x86-64 or aarch64, not {platform.system()} on {machine}.",
        )
    present = cpu_features()
    level = ""
    features: set[str] = set()
    for name, flags in _LEVELS[machine].items():
        if not present.issuperset(flags.split()):
            break
        level = name
        features.update(flags.split())
    return Hardware(
        cpu=_cpu_model(),
        triple=f"{machine}-linux-gnu",
        level=level,
        features=tuple(sorted(features)),
        l2_bytes=_l2_bytes(),
        cores=allowed_cores(),
    )


def cpu_features() -> set[str]:
    info = _cpu_info()
    return set(info.get("flags", info.get("Features", "")).split())


def allowed_cores() -> int:
    """The cores that this thread may use: its affinity, within its container's CPU quota."""
    cores = len(os.sched_getaffinity(0))
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return min(cores, math.ceil(int(quota) / int(period)))
    except (OSError, ValueError):  # No cgroup, or a quota of "max".
        return cores


def _cpu_info() -> dict[str, str]:
    first_core = Path("/proc/cpuinfo").read_text().split("\n\n")[0]
    fields = (line.partition(":") for line in first_core.splitlines())
    return {key.strip(): value.strip() for key, _, value in fields}


def _cpu_model() -> str:
    info = _cpu_info()
    if "cpu family" in info:
        # Clouds give several generations one marketing name.
        return f"{info['model name']} ({info['cpu family']}/{info['model']})"
    return f"Arm ({info.get('CPU implementer')}/{info.get('CPU part')})"


def _l2_bytes() -> int:
    try:
        size = Path("/sys/devices/system/cpu/cpu0/cache/index2/size").read_text()
        return int(size.strip().removesuffix("K")) * 1024
    except (OSError, ValueError):
        return _FALLBACK_L2_BYTES
