"""The CPUs that Tunery builds for.

Code is built for a *level*, not for a CPU's name: a hypervisor may hide features that the name
implies, and LLVM answers a name that it does not know with generic code. *Extensions* beyond the
level are used only by the kernels of narrow number types.
"""

from collections.abc import Collection
from dataclasses import dataclass


@dataclass(frozen=True)
class Level:
    """It has the name under which LLVM builds for it."""

    machine: str
    flags: str  # What its code needs, as Linux spells it.
    lanes: int  # Of float32, in a vector.
    registers: int
    cpus: str  # LLVM's names for those that get this level.

    @property
    def features(self) -> tuple[str, ...]:
        return tuple(sorted(self.flags.split()))


@dataclass(frozen=True)
class Extension:
    """It has the name of its flag in Linux."""

    llvm: str
    levels: str  # Those that can have it, and do not include it.
    cpus: str  # LLVM's names for those that have it.
    multiplies: str = "integers"


_V2 = "sse2 cx16 lahf_lm pni popcnt sse4_1 sse4_2 ssse3"
_V3 = f"{_V2} abm avx avx2 bmi1 bmi2 f16c fma movbe xsave"
_V4 = f"{_V3} avx512bw avx512cd avx512dq avx512f avx512vl"
_ARMV8 = "asimd fp crc32"
_ARMV8_2 = f"{_ARMV8} asimddp asimdhp asimdrdm atomics fphp lrcpc"

LEVELS = {
    "x86-64": Level("x86_64", "sse2", 4, 16, "x86-64 core2 penryn"),
    "x86-64-v2": Level(
        "x86_64",
        _V2,
        4,
        16,
        "x86-64-v2 nehalem westmere sandybridge ivybridge silvermont goldmont goldmont-plus "
        "tremont btver2",
    ),
    "x86-64-v3": Level(
        "x86_64",
        _V3,
        8,
        16,
        "x86-64-v3 haswell broadwell skylake alderlake raptorlake meteorlake arrowlake lunarlake "
        "pantherlake gracemont sierraforest clearwaterforest znver1 znver2 znver3",
    ),
    "x86-64-v4": Level(
        "x86_64",
        _V4,
        16,
        32,
        "x86-64-v4 skylake-avx512 cascadelake cooperlake icelake-client icelake-server tigerlake "
        "rocketlake sapphirerapids emeraldrapids graniterapids diamondrapids znver4 znver5",
    ),
    # On Arm, a level also says whether instructions are ordered for an in-order core.
    "generic": Level("aarch64", "asimd fp", 4, 32, "generic"),
    "cortex-a53": Level("aarch64", _ARMV8, 4, 32, "cortex-a35 cortex-a53"),
    "cortex-a72": Level(
        "aarch64", _ARMV8, 4, 32, "cortex-a57 cortex-a72 cortex-a73 kryo carmel a64fx"
    ),
    "cortex-a55": Level("aarch64", _ARMV8_2, 4, 32, "cortex-a55 cortex-a510 cortex-a520"),
    "neoverse-n1": Level(
        "aarch64",
        _ARMV8_2,
        4,
        32,
        "cortex-a75 cortex-a76 cortex-a77 cortex-a78 cortex-a78ae cortex-a78c cortex-a710 "
        "cortex-a715 cortex-a720 cortex-a725 cortex-x1 cortex-x2 cortex-x3 cortex-x4 cortex-x925 "
        "neoverse-n1 neoverse-n2 neoverse-n3 neoverse-v1 neoverse-v2 neoverse-v3 neoverse-v3ae "
        "ampere1 ampere1a grace gb10 oryon-1 apple-m1 apple-m2 apple-m3 apple-m4",
    ),
}
LEVEL_OF_CPU = {cpu: name for name, level in LEVELS.items() for cpu in level.cpus.split()}
# What a worker's own CPU can be, the least first.
HOST_LEVELS = {"x86_64": ("x86-64", "x86-64-v2", "x86-64-v3", "x86-64-v4"), "aarch64": ("generic",)}

EXTENSIONS = {
    "avx512_vnni": Extension(
        "avx512vnni",
        "x86-64-v4",
        "cascadelake cooperlake icelake-client icelake-server tigerlake rocketlake sapphirerapids "
        "emeraldrapids graniterapids diamondrapids znver4 znver5",
    ),
    "avx512_bf16": Extension(
        "avx512bf16",
        "x86-64-v4",
        "cooperlake sapphirerapids emeraldrapids graniterapids diamondrapids znver4 znver5",
        multiplies="bfloat16",
    ),
    "avx_vnni": Extension(
        "avxvnni",
        "x86-64-v3",
        "alderlake raptorlake meteorlake arrowlake lunarlake pantherlake gracemont sierraforest "
        "clearwaterforest",
    ),
    "asimddp": Extension("dotprod", "generic", ""),
    "i8mm": Extension(
        "i8mm",
        "generic cortex-a55 neoverse-n1",
        "cortex-a510 cortex-a520 cortex-a710 cortex-a715 cortex-a720 cortex-a725 cortex-x2 "
        "cortex-x3 cortex-x4 cortex-x925 neoverse-n2 neoverse-n3 neoverse-v1 neoverse-v2 "
        "neoverse-v3 neoverse-v3ae ampere1 ampere1a grace gb10 oryon-1 apple-m2 apple-m3 apple-m4",
    ),
}


def extensions_at(level: str, among: Collection[str] = EXTENSIONS) -> tuple[str, ...]:
    """Those that a CPU of the level may have."""
    return tuple(n for n, each in EXTENSIONS.items() if n in among and level in each.levels.split())


def extensions_of(cpu: str) -> tuple[str, ...]:
    return tuple(name for name, each in EXTENSIONS.items() if cpu in each.cpus.split())
