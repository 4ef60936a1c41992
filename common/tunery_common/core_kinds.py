"""Tells performance cores from efficiency cores, so that no timing mixes the two."""

import contextlib
import os
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from tunery_common.host_cpu import first_core

_CPUS = "sys/devices/system/cpu"
_INTEL_KINDS = ("cpu_core", "cpu_atom", "cpu_lowpower")  # Each has its own counters.
# Arm's own in-order cores: Cortex-A53, A35, A55, A510 and A520.
_LITTLE = tuple(f"0x41/{part}" for part in ("0xd03", "0xd04", "0xd05", "0xd46", "0xd80"))
_ALIKE = 0.8  # Of another's capacity. Cores of one kind differ a little in their top clocks.


@dataclass(frozen=True)
class CoreKind:
    rank: int  # From 0, the fastest on the machine.
    numbers: tuple[int, ...]
    design: str  # An Arm core's implementer and part. Else empty.

    @property
    def name(self) -> str:
        if self.rank == 0:
            return "performance cores"
        return "efficiency cores" + f" {self.rank}" * (self.rank > 1)


def chosen_kind(root: Path = Path("/"), allowed: Collection[int] = ()) -> CoreKind | None:
    """The fastest of the `allowed` cores, or of this thread's. None if the machine has one kind."""
    if len(kinds := _kinds(root)) < 2:
        return None
    usable = set(allowed or os.sched_getaffinity(0))
    for rank, (design, numbers) in enumerate(kinds):
        if own := usable.intersection(numbers):
            return CoreKind(rank, tuple(sorted(own)), design)
    return None


def timing_cores(root: Path = Path("/")) -> tuple[int, ...]:
    kind = chosen_kind(root)
    return kind.numbers if kind else tuple(sorted(os.sched_getaffinity(0)))


@contextlib.contextmanager
def on_timing_cores(root: Path = Path("/")) -> Iterator[None]:
    """Keeps this thread, and the threads and processes that it starts, on cores of one kind."""
    before, wanted = os.sched_getaffinity(0), set(timing_cores(root))
    if wanted == before:
        yield
        return
    os.sched_setaffinity(0, wanted)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


def _kinds(root: Path) -> list[tuple[str, list[int]]]:
    """The design and the cores of each, the fastest first."""
    cores = _listed(root / _CPUS / "online") or sorted(
        int(folder.name[3:]) for folder in (root / _CPUS).glob("cpu[0-9]*")
    )
    intel = {
        core: rank
        for rank, name in enumerate(_INTEL_KINDS)
        for core in _listed(root / "sys/devices" / name / "cpus")
    }
    cores = cores or sorted(intel)
    designs, capacities = _designs(root, cores), _figures(root, cores, "cpu_capacity")

    def family(core: int) -> tuple[int, str]:
        return intel.get(core, 0), designs.get(core, "")

    groups = list[list[int]]()
    for _, members in groupby(sorted(cores, key=lambda n: (family(n), -capacities[n])), family):
        groups.append([])
        for core in members:
            if groups[-1] and capacities[core] < _ALIKE * capacities[groups[-1][0]]:
                groups.append([])
            groups[-1].append(core)
    if len(groups) > 1:
        clocks = _figures(root, cores, "cpufreq/cpuinfo_max_freq")

        def slowness(group: list[int]) -> tuple[int, ...]:
            (rank, design), core = family(group[0]), group[0]
            return rank, -capacities[core], design in _LITTLE, -max(clocks[n] for n in group)

        groups.sort(key=slowness)
    return [(family(group[0])[1], group) for group in groups]


def _designs(root: Path, cores: Sequence[int]) -> dict[int, str]:
    """Empty unless they are all Arm's, and all known."""
    found = {}
    for core in cores:
        with contextlib.suppress(ValueError):
            midr = int(_read(root / _CPUS / f"cpu{core}/regs/identification/midr_el1"), 16)
            found[core] = f"{midr >> 24 & 0xFF:#04x}/{midr >> 4 & 0xFFF:#05x}"
    if len(found) < len(cores) and "CPU part" in (cpuinfo := _read(root / "proc/cpuinfo")):
        for info in map(first_core, cpuinfo.split("\n\n")):
            if info.get("processor", "").isdecimal() and "CPU part" in info:
                design = f"{info.get('CPU implementer')}/{info['CPU part']}"
                found.setdefault(int(info["processor"]), design)
    return found if found.keys() >= set(cores) else {}


def _figures(root: Path, cores: Sequence[int], name: str) -> dict[int, int]:
    """All 0 unless every core has one."""
    try:
        return {core: int(_read(root / _CPUS / f"cpu{core}" / name)) for core in cores}
    except ValueError:
        return dict.fromkeys(cores, 0)


def _listed(path: Path) -> list[int]:
    """From a text such as 0-3,8."""
    ranges = [part.split("-") for part in _read(path).split(",") if part]
    return [core for ends in ranges for core in range(int(ends[0]), int(ends[-1]) + 1)]


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
