"""What the compiler knows about the machine that it builds for."""

from dataclasses import dataclass
from typing import Any

from tunery.hardware import Hardware

# For each instruction-set level: float32 lanes in a vector, and vector registers.
_VECTOR_UNITS = {
    "x86-64": (4, 16),
    "x86-64-v2": (4, 16),
    "x86-64-v3": (8, 16),
    "x86-64-v4": (16, 32),
    "generic": (4, 32),
}


@dataclass(frozen=True)
class Target:
    hardware: Hardware
    threads: int

    @property
    def lanes(self) -> int:
        return _VECTOR_UNITS[self.hardware.level][0]

    @property
    def registers(self) -> int:
        return _VECTOR_UNITS[self.hardware.level][1]

    @property
    def concurrency(self) -> int:
        """The threads that can really run at once."""
        return min(self.threads, self.hardware.cores)

    @property
    def identity(self) -> dict[str, Any]:
        return self.hardware.identity(self.threads)

    def outgrows_cache(self, elements: int) -> bool:
        """Whether so many float32 values are more than a core's own cache holds."""
        return 4 * elements > self.hardware.l2_bytes

    @property
    def llvm(self) -> dict[str, str]:
        return {"kind": "llvm", "mtriple": self.hardware.triple, "mcpu": self.hardware.level}
